"""`MemoryStore`: objects kept in the server's memory, in segments that are pinned one by one."""

import bisect
import copy
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager

from sortedcontainers import SortedDict

import aiordma

from ._blank import blank
from ._errors import NoSuchKey, clash_error, exists_error
from ._fd_budget import Client
from ._mover import Mover
from ._store import Entry, ObjectInfo, length_of, page_of
from ._wire import Get, Got, Page, Put, Scan

_SEGMENT = 64 << 20  # the most that is pinned for one transfer


class _Object:
    """It grows until it is committed, and never changes afterwards."""

    info: ObjectInfo

    def __init__(self, store: "MemoryStore") -> None:
        self.size = 0
        self._store = store
        self._starts: list[int] = []
        self._segments: list[memoryview] = []

    @property
    def version(self) -> str | None:
        return self.info.version

    def _add(self, segment: memoryview) -> None:
        self._segments.append(segment)
        self._starts.append(self.size)
        self.size += len(segment)

    async def append(self, mover: Mover, put: Put) -> None:
        if put.remote is not None:
            for position in range(0, len(put.remote), _SEGMENT):
                chunk = put.remote[position : position + _SEGMENT]
                self._add(await mover.conn.read(chunk, blank(len(chunk))))
        elif put.data:
            self._add(memoryview(bytearray(put.data)))

    async def commit(self, put: Put) -> None:
        self.info = ObjectInfo(put.key, self.size, time.time(), secrets.token_hex(12))
        self._store._publish(put, self)

    async def peek(self, get: Get) -> Got:
        if (size := length_of(get, self)) > get.room:
            return Got(size)
        if len(self._segments) == 1:  # so it needs no copy
            return Got(size, self._segments[0][get.offset : get.offset + size])
        return Got(size, memoryview(b"".join(self.views(get.offset, size))))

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
        self._objects = SortedDict()

    def _find(self, key: str) -> _Object:
        found: _Object | None = self._objects.get(key)
        if found is None:
            raise NoSuchKey(key)
        return found

    def _publish(self, put: Put, made: _Object) -> None:
        key = put.key
        if put.as_file and key not in self._objects:
            folders = (key[:end] for end, char in enumerate(key) if char == "/")
            below = self._objects.irange(key + "/", _past(key + "/"), (True, False))
            if any(below) or any(folder in self._objects for folder in folders):
                raise clash_error(key)
        if put.exclusive and key in self._objects:
            raise exists_error()
        self._objects[key] = made

    @asynccontextmanager
    async def open(self, key: str, client: Client) -> AsyncIterator[_Object]:
        yield self._find(key)

    @asynccontextmanager
    async def create(self, key: str, client: Client) -> AsyncIterator[_Object]:
        yield _Object(self)

    @asynccontextmanager
    async def copy(self, source: str, key: str) -> AsyncIterator[_Object]:
        yield copy.copy(self._find(source))  # which shares the segments

    async def stat(self, key: str) -> ObjectInfo:
        return self._find(key).info

    def peek(self, get: Get) -> Awaitable[Got]:
        return self._find(get.key).peek(get)

    async def scan(self, scan: Scan) -> Page:
        return page_of(scan, self._entries(scan))

    def _entries(self, scan: Scan) -> Iterator[Entry]:
        keys = self._objects.irange(max(scan.key, _past(scan.after)))
        while (key := next(keys, "")) and key.startswith(scan.key):
            if not scan.recursive and (end := key.find("/", len(scan.key)) + 1):
                yield ObjectInfo(key[:end], 0, 0.0)
                keys = self._objects.irange(_past(key[:end]))
            else:
                yield key if scan.keys_only else self._objects[key].info

    async def delete(self, key: str) -> None:
        self._find(key)
        del self._objects[key]


def _past(listed: str) -> str:
    """The least text after a key, or after all that a folder holds. `0` follows the slash."""
    return listed[:-1] + "0" if listed.endswith("/") else listed + "\0"
