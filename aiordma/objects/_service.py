"""`ObjectService`: answering clients' calls from a store, by accessing their memory."""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakValueDictionary

import aiordma
from aiordma import rpc

from .._base import services
from .._base.log import log, printable
from .._loop import Semaphore
from . import _wire
from ._errors import Forbidden, NoSuchKey, StoreError, TooShort, changed_error, exists_error
from ._mover import DiskBuffers, Mover
from ._store import OpenObject, Store, Upload, checked_key, length_of
from ._visit import Visit

_FAILURES = aiordma.Error, OSError, MemoryError


class _Service(rpc.Service):
    _kind = services.OBJECTS

    def __init__(self, visits: dict[aiordma.Connection, Visit]) -> None:
        super().__init__()
        self._visits = visits

    def _awaits_steps(self, conn: aiordma.Connection) -> bool:
        return bool(self._visits[conn].held)


class ObjectService:
    """Serves a `MemoryStore` or a `DirectoryStore`. Pass it to `aiordma.serve`.

    A store is only for giving to a service: its methods are not public. On `Server.shutdown`,
    operations that have begun get the grace to finish.

    Args:
        read_only: Refuse `put`, `copy` and `delete`.
        buffers: With `buffer_size`, all the memory that files pass through, for all clients.
    """

    def __init__(
        self,
        store: Store,
        *,
        read_only: bool = False,
        buffers: int = 16,
        buffer_size: int = 4 << 20,
    ) -> None:
        if not hasattr(store, "create"):
            raise TypeError(f"expected a MemoryStore or DirectoryStore, not {type(store).__name__}")
        for name, value in (("buffers", buffers), ("buffer_size", buffer_size)):
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
        self._store = store
        self._read_only = read_only
        self._disk_buffers = DiskBuffers(buffers, buffer_size)
        self._key_locks: WeakValueDictionary[str, Semaphore] = WeakValueDictionary()
        self._visits: dict[aiordma.Connection, Visit] = {}
        self._service = service = _Service(self._visits)
        service.handle(_wire.GET)(_batched(self._get))
        service.handle(_wire.PUT)(_batched(self._put))
        service.handle(_wire.COPY)(_batched(self._copy))
        service.handle(_wire.STAT)(_batched(self._stat))
        service.handle(_wire.DELETE)(_batched(self._delete))
        service.handle(_wire.SCAN)(_batched(store.scan))
        service.handle(_wire.OPEN)(_batched(self._open))
        service.handle(_wire.READ)(_batched(self._read))
        service.handle(_wire.CREATE)(_batched(self._create))
        service.handle(_wire.APPEND)(_batched(self._append))
        service.handle(_wire.CLOSE)(_batched(lambda close: self._visit().close(close.handle)))

    @services.provides(services.OBJECTS)
    async def __call__(self, conn: aiordma.Connection) -> None:
        """Serve an `ObjectClient` on `conn`, until the connection ends."""
        self._visits[conn] = Visit(conn, self._disk_buffers)
        try:
            await self._service(conn)
        finally:
            await self._visits.pop(conn).close_all()

    async def get(
        self,
        conn: aiordma.Connection,
        key: str,
        remote: aiordma.RemoteBuffer,
        *,
        offset: int = 0,
        length: int | None = None,
    ) -> int:
        """Write an object to `remote`, for a request that came another way. Returns its length."""
        get = _wire.Get(checked_key(key), offset, length, None, 0, remote)
        await conn.write(remote, b"")  # checks it, even for an empty object
        if (size := (await self._write(get, self._visit(conn))).size) > len(remote):
            raise TooShort(f"{size} bytes do not fit a descriptor of {len(remote)}")
        return size

    async def put(self, conn: aiordma.Connection, key: str, remote: aiordma.RemoteBuffer) -> None:
        """Store all of `remote` as an object, for a request that came another way."""
        await conn.read(remote[:0])  # checks it, even for an empty object
        await self._put(_wire.Put(key, False, False, None, remote), conn)

    def _visit(self, conn: aiordma.Connection | None = None) -> Visit:
        conn = conn or rpc.context().connection
        return self._visits.get(conn) or Visit(conn, self._disk_buffers)

    def _key_lock(self, key: str) -> Semaphore:
        """Changes to a key apply in order, or a cancelled put could land on top of a later one."""
        return self._key_locks.setdefault(key, Semaphore(1))

    def _check_writable(self, key: str) -> None:
        if self._read_only:
            raise Forbidden(errno.EROFS, "the store is read-only")
        checked_key(key)

    def _get(self, get: _wire.Get) -> Awaitable[_wire.Got]:
        checked_key(get.key)
        return self._store.peek(get) if get.remote is None else self._write(get, self._visit())

    async def _write(self, get: _wire.Get, visit: Visit) -> _wire.Got:
        with visit.watched():
            async with self._store.open(get.key, visit.conn) as opened:
                return await _send(opened, visit.mover, get)

    async def _put(self, put: _wire.Put, conn: aiordma.Connection | None = None) -> None:
        visit = self._visit(conn)
        with nullcontext() if put.remote is None else visit.watched():
            async with self._creating(put, visit.conn) as upload:
                await upload.append(visit.mover, put)
                await self._commit(upload, put)

    async def _copy(self, copy: _wire.Copy) -> None:
        self._check_writable(copy.key)
        async with self._store.copy(checked_key(copy.source), copy.key) as upload:
            await self._commit(upload, copy)

    async def _stat(self, request: _wire.Request) -> _wire.Info:
        return _wire.Info(await self._store.stat(checked_key(request.key)))

    async def _delete(self, request: _wire.Request) -> None:
        self._check_writable(request.key)
        async with self._key_lock(request.key):
            await self._store.delete(request.key)

    @asynccontextmanager
    async def _creating(self, put: _wire.Put, conn: aiordma.Connection) -> AsyncIterator[Upload]:
        self._check_writable(put.key)
        if put.exclusive:
            with suppress(NoSuchKey):  # now too, so that no byte moves in vain
                await self._store.stat(put.key)
                raise exists_error()
        async with self._store.create(put.key, conn) as upload:
            yield upload

    async def _commit(self, upload: Upload, put: _wire.Put) -> None:
        async with self._key_lock(put.key):
            await upload.commit(put)

    async def _open(self, read: _wire.Read) -> _wire.Opened:
        visit = self._visit()
        opened = await visit.hold(read.handle, self._store.open(checked_key(read.key), visit.conn))
        return _wire.Opened(length_of(read, opened), opened.version)

    async def _read(self, read: _wire.Read) -> _wire.Got:
        async with (visit := self._visit()).turn(read.handle) as held:
            if held.opened is None:  # by a last read that was cancelled, and is now repeated
                return await self._get(read)
            got = await _send(held.opened, visit.mover, read)
            if read.is_last and (read.remote is not None or got.data is not None):
                await held.stack.aclose()
            return got

    async def _create(self, append: _wire.Append) -> None:
        visit = self._visit()
        await visit.hold(append.handle, self._creating(append, visit.conn))

    async def _append(self, append: _wire.Append) -> None:
        self._check_writable(append.key)
        async with (visit := self._visit()).turn(append.handle) as held:
            if held.opened is None:
                raise StoreError(errno.EBADF, "it is no longer open")
            await held.opened.append(visit.mover, append)
            if append.is_last:
                await self._commit(held.opened, append)
                await held.stack.aclose()


async def _send(opened: OpenObject, mover: Mover, get: _wire.Get) -> _wire.Got:
    if get.remote is None:
        return await opened.peek(get)
    if (size := length_of(get, opened)) <= len(get.remote):
        await opened.send(mover, get.offset, get.remote[:size])
    return _wire.Got(size)


def _batched(handler: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[list[Any]]]:
    async def answer(batch: list[_wire.Request]) -> list[Any]:
        outcomes = []
        for request in batch:
            try:
                outcomes.append(await handler(request))
            except _FAILURES as error:
                outcomes.append(_failure(request, error))
        return outcomes

    return answer


def _failure(request: _wire.Request, error: Exception) -> _wire.Failure:
    if not isinstance(error, aiordma.Error):
        log("warning", "the store failed", key=printable(request.key), why=repr(error))
    elif isinstance(error, NoSuchKey) and getattr(request, "version", None) is not None:
        error = changed_error()
    return _wire.failure_of(error)
