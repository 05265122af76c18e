"""`MemoryStore`: objects kept in the server's memory, in segments that are pinned one by one."""

import bisect
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import aiordma

from ._blank import blank
from ._errors import NoSuchKey
from ._mover import Mover
from ._store import ObjectInfo

_SEGMENT = 64 << 20  # the most that is pinned for one transfer


class _Object:
    """It grows until it is committed, and never changes afterwards."""

    def __init__(self, publish: Callable[["_Object"], None]) -> None:
        self.size = 0
        self.modified = 0.0
        self._publish = publish
        self._starts: list[int] = []
        self._segments: list[memoryview] = []

    async def append(self, mover: Mover, remote: aiordma.RemoteBuffer) -> None:
        for position in range(0, len(remote), _SEGMENT):
            chunk = remote[position : position + _SEGMENT]
            self._segments.append(await mover.conn.read(chunk, blank(len(chunk))))
            self._starts.append(self.size)
            self.size += len(chunk)

    async def commit(self) -> None:
        self.modified = time.time()
        self._publish(self)

    async def send(self, mover: Mover, offset: int, remote: aiordma.RemoteBuffer) -> None:
        while len(remote):
            index = bisect.bisect(self._starts, offset) - 1
            chunk = self._segments[index][offset - self._starts[index] :][: len(remote)]
            await mover.conn.write(remote, chunk)
            offset, remote = offset + len(chunk), remote[len(chunk) :]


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
        yield _Object(partial(self._objects.__setitem__, key))

    async def stat(self, key: str) -> ObjectInfo:
        found = self._find(key)
        return ObjectInfo(key, found.size, found.modified)

    async def keys(self, prefix: str) -> list[str]:
        return sorted(key for key in self._objects if key.startswith(prefix))

    async def delete(self, key: str) -> None:
        self._find(key)
        del self._objects[key]
