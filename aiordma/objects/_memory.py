"""`MemoryStore`: objects kept in the server's memory, in segments that are pinned one by one."""

import bisect
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager

import aiordma

from ._blank import blank
from ._errors import NoSuchKey, exists_error
from ._mover import Mover
from ._paging import first_sorted
from ._store import ObjectInfo, Page, Picker

_SEGMENT = 64 << 20  # the most that is pinned for one transfer


class _Object:
    """It grows until it is committed, and never changes afterwards."""

    info: ObjectInfo

    def __init__(self, objects: dict[str, "_Object"], key: str) -> None:
        self.size = 0
        self._objects, self._key = objects, key
        self._starts: list[int] = []
        self._segments: list[memoryview] = []

    async def append(self, mover: Mover, remote: aiordma.RemoteBuffer) -> None:
        for position in range(0, len(remote), _SEGMENT):
            chunk = remote[position : position + _SEGMENT]
            self._segments.append(await mover.conn.read(chunk, blank(len(chunk))))
            self._starts.append(self.size)
            self.size += len(chunk)

    async def copy(self, source: "_Object") -> None:
        self.size, self._starts, self._segments = source.size, source._starts, source._segments

    async def commit(self, *, exclusive: bool = False) -> None:
        if exclusive and self._key in self._objects:
            raise exists_error()
        self.info = ObjectInfo(self._key, self.size, time.time(), secrets.token_hex(12))
        self._objects[self._key] = self

    def views(self, offset: int, length: int) -> Iterator[memoryview]:
        end = offset + length
        while offset < end:
            index = bisect.bisect(self._starts, offset) - 1
            yield (view := self._segments[index][offset - self._starts[index] :][: end - offset])
            offset += len(view)

    async def send(self, mover: Mover, offset: int, remote: aiordma.RemoteBuffer) -> None:
        for view in self.views(offset, len(remote)):
            await mover.conn.write(remote, view)
            remote = remote[len(view) :]


class MemoryStore:
    """Objects in the server's own memory, which move with no buffer between. It has no limit."""

    def __init__(self) -> None:
        self._objects: dict[str, _Object] = {}

    def _find(self, key: str) -> _Object:
        if (found := self._objects.get(key)) is None:
            raise NoSuchKey(key)
        return found

    @asynccontextmanager
    async def open(self, key: str) -> AsyncIterator[_Object]:
        yield self._find(key)

    @asynccontextmanager
    async def create(self, key: str) -> AsyncIterator[_Object]:
        yield _Object(self._objects, key)

    async def stat(self, key: str) -> ObjectInfo:
        return self._find(key).info

    async def peek(self, key: str, pick: Picker) -> bytes:
        return self.peek_at_once(key, pick)

    def peek_at_once(self, key: str, pick: Picker) -> bytes:
        found = self._find(key)
        return b"".join(found.views(*pick(found.info)))

    async def scan(self, prefix: str, after: str, recursive: bool) -> Page:
        keys: Iterable[str] = (key for key in self._objects if key.startswith(prefix))
        if not recursive:
            keys = _one_level(keys, len(prefix))
        page, is_all = first_sorted(key for key in keys if key > after)
        infos = [ObjectInfo(k, 0, 0.0) if k.endswith("/") else self._objects[k].info for k in page]
        return Page(infos, None if is_all else page[-1])

    async def delete(self, key: str) -> None:
        self._find(key)
        del self._objects[key]


def _one_level(keys: Iterable[str], start: int) -> Iterator[str]:
    folders = set()
    for key in keys:
        if not (end := key.find("/", start) + 1):
            yield key
        elif key[:end] not in folders:
            folders.add(key[:end])
            yield key[:end]
