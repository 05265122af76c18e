"""`ObjectService`: answering clients' requests from a store, by accessing their memory."""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio

import aiordma

from .._base import services
from .._base.log import log, printable
from .._loop import Changes, run_all
from . import _wire
from ._buffers import DiskBuffers
from ._errors import Forbidden, RangeError, StoreError, TooShort
from ._mover import Mover
from ._store import OpenObject, Store, Upload, checked_key

M = TypeVar("M")

_KEYS_PER_MESSAGE = 64
_PEER_LEFT = aiordma.EndOfQueue, aiordma.BrokenError, aiordma.ClosedError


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
        self._key_locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._movers: dict[aiordma.Connection, Mover] = {}

    @services.provides(services.OBJECTS)
    async def __call__(self, conn: aiordma.Connection) -> None:
        """Serve an `ObjectClient` on `conn`, until the connection ends."""
        mover = self._movers[conn] = Mover(conn, self._disk_buffers)
        try:
            await _Visit(conn, lambda queue, request: self._operate(queue, mover, request)).run()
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
        lengths = []

        async def send() -> None:
            async with self._store.open(checked_key(key)) as opened:
                lengths.append(nbytes := _length_of_range(opened, key, offset, length))
                if nbytes > len(remote):
                    raise TooShort(f"{nbytes} bytes do not fit a descriptor of {len(remote)}")
                await conn.write(remote, b"")  # checks it, even for an empty object
                await opened.send(self._mover(conn), offset, remote[:nbytes])

        await run_all(send)
        return lengths[0]

    async def put(self, conn: aiordma.Connection, key: str, remote: aiordma.RemoteBuffer) -> None:
        """Store all of `remote` as an object, for a request that came another way."""

        async def receive() -> None:
            async with self._creating(key) as upload:
                await conn.read(remote[:0])  # checks it, even for an empty object
                await upload.append(self._mover(conn), remote)
                async with self._key_lock(key):
                    await upload.commit()

        await run_all(receive)

    def _mover(self, conn: aiordma.Connection) -> Mover:
        return self._movers.get(conn) or Mover(conn, self._disk_buffers)

    def _key_lock(self, key: str) -> anyio.Lock:
        """Changes to a key apply in order, or a cancelled put could land on top of a later one."""
        return self._key_locks.setdefault(key, anyio.Lock(fast_acquire=True))

    def _check_writable(self) -> None:
        if self._read_only:
            raise Forbidden(errno.EROFS, "the store is read-only")

    @asynccontextmanager
    async def _creating(self, key: str) -> AsyncIterator[Upload]:
        self._check_writable()
        async with self._store.create(checked_key(key)) as upload:
            yield upload

    async def _operate(
        self, queue: aiordma.Queue[Any], mover: Mover, request: _wire.Request
    ) -> None:
        key = request.key
        match request.operation:
            case "get":
                await self._answer_get(queue, mover, request)
            case "put":
                await self._answer_put(queue, mover, key)
            case "stat":
                await queue.send(_wire.Info(await self._store.stat(checked_key(key))))
            case "list":
                keys = await self._store.keys(key)
                for start in range(0, len(keys), _KEYS_PER_MESSAGE):
                    await queue.send(_wire.Keys(keys[start : start + _KEYS_PER_MESSAGE]))
                await queue.send(_wire.Keys([]))
            case "delete":
                self._check_writable()
                async with self._key_lock(key):
                    await self._store.delete(checked_key(key))
                await queue.send(_wire.Done())
            case _:
                raise StoreError(errno.ENOSYS, "it does not know that operation")

    async def _answer_get(
        self, queue: aiordma.Queue[Any], mover: Mover, request: _wire.Request
    ) -> None:
        async with self._store.open(checked_key(request.key)) as opened:
            offset = request.offset
            left = _length_of_range(opened, request.key, offset, request.length)
            await queue.send(_wire.Done(left))
            while left:
                remote = _expect(await queue.recv(), _wire.Window).remote[:left]
                await opened.send(mover, offset, remote)
                offset, left = offset + len(remote), left - len(remote)
                await queue.send(_wire.Done(len(remote)))

    async def _answer_put(self, queue: aiordma.Queue[Any], mover: Mover, key: str) -> None:
        async with self._creating(key) as upload:
            await queue.send(_wire.Done())
            while not isinstance(message := await queue.recv(), _wire.Commit):
                await upload.append(mover, _expect(message, _wire.Window).remote)
                await queue.send(_wire.Done())
            async with self._key_lock(key):
                await upload.commit()
        await queue.send(_wire.Done())


class _Visit:
    """One connection: a task for each queue that its client has used, and one for the next."""

    def __init__(
        self,
        conn: aiordma.Connection,
        operate: Callable[[aiordma.Queue[Any], _wire.Request], Awaitable[None]],
    ) -> None:
        self._conn = conn
        self._operate = operate
        self._tasks = anyio.create_task_group()
        self._changes = Changes()
        self._running = 0
        self._closing = False

    async def run(self) -> None:
        async with self._tasks as tasks:
            tasks.start_soon(self._attend, 0)
            if (server := aiordma.Server.of(self._conn)) is not None:
                tasks.start_soon(self._drain_with, server)
            await self._conn.wait_closed()
            tasks.cancel_scope.cancel()

    async def _drain_with(self, server: aiordma.Server) -> None:
        await server.wait_closing()
        self._closing = True
        await self._changes.until(lambda: not self._running)
        self._tasks.cancel_scope.cancel()

    async def _attend(self, number: int) -> None:
        has_successor = number + 1 == _wire.CHANNELS
        while self._conn.is_connected:
            async with _wire.channel(self._conn, number) as queue:
                try:
                    first = await queue.recv()
                except aiordma.Error as error:
                    first = error
                if not has_successor and self._conn.is_connected:
                    has_successor = True
                    self._tasks.start_soon(self._attend, number + 1)
                self._running += 1
                try:
                    with suppress(*_PEER_LEFT):
                        await self._answer(queue, first)
                finally:
                    self._running -= 1
                    self._changes.announce()

    async def _answer(self, queue: aiordma.Queue[Any], first: object) -> None:
        try:
            if isinstance(first, aiordma.Error):
                raise first
            request = _expect(first, _wire.Request)
            if request.version != _wire.VERSION:
                versions = f"version {_wire.VERSION} of the protocol, not {request.version}"
                raise StoreError(errno.EPROTO, f"it speaks {versions}")
            if self._closing:
                raise StoreError(errno.ESHUTDOWN, "it is shutting down")
            await self._operate(queue, request)
        except _PEER_LEFT:
            raise
        except (aiordma.Error, OSError, MemoryError) as error:
            if not isinstance(error, aiordma.Error):
                log("warning", "the store failed", key=printable(request.key), why=repr(error))
            await queue.send(_wire.failure_of(error))


def _expect(message: object, kind: type[M]) -> M:
    if not isinstance(message, kind):
        raise aiordma.MessageError(f"expected {kind.__name__}, not {type(message).__name__}")
    return message


def _length_of_range(opened: OpenObject, key: str, offset: int, length: int | None) -> int:
    end = max(opened.size, offset) if length is None else offset + length
    if not 0 <= offset <= end <= opened.size:
        asked = f"offset {offset}" if length is None else f"the range {offset} to {end}"
        raise RangeError(f"{asked} goes past the end of {key!r}, which has {opened.size} bytes")
    return end - offset
