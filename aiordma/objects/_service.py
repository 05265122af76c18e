"""`ObjectService`: answering clients' calls from a store, by accessing their memory."""

import errno
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio

import aiordma
from aiordma import rpc

from .._base import services
from .._base.log import log, printable
from .._loop import Semaphore, despite_cancellation
from . import _wire
from ._errors import Forbidden, NoSuchKey, StoreError, TooShort, changed_error, exists_error
from ._mover import DiskBuffers, Mover
from ._store import OpenObject, Store, Upload, checked_key, length_of

_FAILURES = aiordma.Error, OSError, MemoryError


class _Held(NamedTuple):
    """An open object or an upload, which a stream keeps for its steps. They take turns."""

    opened: Any
    turn: Semaphore
    has_ended: anyio.Event


class _Service(rpc.Service):
    _kind = services.OBJECTS


class ObjectService:
    """Serves a `MemoryStore` or a `DirectoryStore`. Pass it to `aiordma.serve`.

    On `Server.shutdown`, operations that have begun get the grace to finish.

    Args:
        read_only: Refuse `put` and `delete`.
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
        self._movers: dict[aiordma.Connection, Mover] = {}
        self._handles = itertools.count()
        self._held: dict[tuple[aiordma.Connection, int], _Held] = {}
        self._service = service = _Service()
        service.handle(_wire.GET)(_batched(self._get))
        service.handle(_wire.PUT)(_batched(self._put))
        service.handle(_wire.COPY)(_batched(self._copy))
        service.handle(_wire.STAT)(_batched(self._stat))
        service.handle(_wire.DELETE)(_batched(self._delete))
        service.handle(_wire.SCAN)(_batched(store.scan))
        service.handle(_wire.OPEN)(self._hold)
        service.handle(_wire.READ)(_batched(self._read))
        service.handle(_wire.CREATE)(self._hold)
        service.handle(_wire.APPEND)(_batched(self._append))

    @services.provides(services.OBJECTS)
    async def __call__(self, conn: aiordma.Connection) -> None:
        """Serve an `ObjectClient` on `conn`, until the connection ends."""
        self._movers[conn] = Mover(conn, self._disk_buffers)
        try:
            await self._service(conn)
        finally:
            del self._movers[conn]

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
        if (size := (await self._get(get, conn)).size) > len(remote):
            raise TooShort(f"{size} bytes do not fit a descriptor of {len(remote)}")
        return size

    async def put(self, conn: aiordma.Connection, key: str, remote: aiordma.RemoteBuffer) -> None:
        """Store all of `remote` as an object, for a request that came another way."""
        await conn.read(remote[:0])  # checks it, even for an empty object
        await self._put(_wire.Put(key, False, False, None, remote), conn)

    def _mover(self, conn: aiordma.Connection | None = None) -> Mover:
        conn = conn or rpc.context().connection
        return self._movers.get(conn) or Mover(conn, self._disk_buffers)

    def _key_lock(self, key: str) -> Semaphore:
        """Changes to a key apply in order, or a cancelled put could land on top of a later one."""
        return self._key_locks.setdefault(key, Semaphore(1))

    def _check_writable(self, key: str) -> None:
        if self._read_only:
            raise Forbidden(errno.EROFS, "the store is read-only")
        checked_key(key)

    async def _get(self, get: _wire.Get, conn: aiordma.Connection | None = None) -> _wire.Got:
        checked_key(get.key)
        if get.remote is None:
            return await self._store.peek(get)
        mover = self._mover(conn)
        async with self._store.open(get.key, mover.conn) as opened:
            return await _send(opened, mover, get)

    async def _put(self, put: _wire.Put, conn: aiordma.Connection | None = None) -> None:
        mover = self._mover(conn)
        async with self._creating(put, mover.conn) as upload:
            await upload.append(mover, put)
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

    async def _hold(self, request: _wire.Get | _wire.Put) -> AsyncIterator[_wire.Outcome]:
        """Keep an object open until its last step, or until the client leaves the stream."""
        conn, answer = rpc.context().connection, _wire.Opened(next(self._handles))
        opened: Any
        try:
            async with (
                self._creating(request, conn)
                if isinstance(request, _wire.Put)
                else self._store.open(checked_key(request.key), conn)
            ) as opened:
                if isinstance(request, _wire.Get):
                    answer.size = length_of(request, opened.info)
                    answer.version = opened.info.version
                self._held[conn, answer.handle] = held = _Held(opened, Semaphore(1), anyio.Event())
                try:
                    yield answer
                    await held.has_ended.wait()
                finally:
                    del self._held[conn, answer.handle]
                    if not held.turn.try_acquire():  # a step still uses the file
                        await despite_cancellation(held.turn.acquire)
        except _FAILURES as error:
            yield _failure(request, error)

    def _held_for(self, step: _wire.Read | _wire.Append) -> _Held:
        if (held := self._held.get((rpc.context().connection, step.handle))) is None:
            raise StoreError(errno.EBADF, "it is no longer open")
        return held

    async def _read(self, read: _wire.Read) -> _wire.Got:
        async with (held := self._held_for(read)).turn:
            got = await _send(held.opened, self._mover(), read)
        if read.is_last and (read.remote is not None or got.data is not None):
            held.has_ended.set()
        return got

    async def _append(self, append: _wire.Append) -> None:
        self._check_writable(append.key)
        async with (held := self._held_for(append)).turn:
            await held.opened.append(self._mover(), append)
            if append.is_last:
                await self._commit(held.opened, append)
                held.has_ended.set()


async def _send(opened: OpenObject, mover: Mover, get: _wire.Get) -> _wire.Got:
    if get.remote is None:
        return await opened.peek(get)
    if (size := length_of(get, opened.info)) <= len(get.remote):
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
