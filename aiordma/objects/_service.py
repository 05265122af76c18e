"""`ObjectService`: answering clients' requests from a store, by accessing their memory."""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio

import aiordma

from .._base import services
from .._base.log import log, printable
from .._loop import Changes, run_all
from . import _wire
from ._buffers import DiskBuffers
from ._errors import Forbidden, NoSuchKey, StoreError, TooShort, changed_error, exists_error
from ._mover import Mover
from ._peeks import answer_peeks
from ._store import Store, Upload, checked_key, length_of_range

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
            await _Visit(conn, self._store, partial(self._operate, mover)).run()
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
                lengths.append(nbytes := length_of_range(opened.info, offset, length))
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
                    await upload.commit(exclusive=False)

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
        self, mover: Mover, queue: aiordma.Queue[Any], request: _wire.Request
    ) -> None:
        key = request.key
        match request:
            case _wire.Get():
                try:
                    await self._answer_get(queue, mover, request)
                except NoSuchKey:
                    if request.version is None:
                        raise
                    raise changed_error() from None
            case _wire.Put():
                await self._answer_put(queue, mover, key, exclusive=request.exclusive)
            case _wire.Copy():
                async with (
                    self._store.open(checked_key(request.source)) as source,
                    self._creating(key) as upload,
                ):
                    await upload.copy(source)
                    async with self._key_lock(key):
                        await upload.commit(exclusive=False)
                await queue.send(_wire.Done())
            case _wire.Scan():
                infos, resume = await self._store.scan(key, request.after, request.recursive)
                for start in range(0, len(infos), _KEYS_PER_MESSAGE):
                    await queue.send(_wire.Infos(infos[start : start + _KEYS_PER_MESSAGE]))
                await queue.send(_wire.Infos([], resume))
            case _wire.Stat():
                await queue.send(_wire.Info(await self._store.stat(checked_key(key))))
            case _wire.Delete():
                self._check_writable()
                async with self._key_lock(key):
                    await self._store.delete(checked_key(key))
                await queue.send(_wire.Done())

    async def _answer_get(
        self, queue: aiordma.Queue[Any], mover: Mover, request: _wire.Get
    ) -> None:
        async with self._store.open(checked_key(request.key)) as opened:
            if request.version not in (None, opened.info.version):
                raise changed_error()
            offset = request.offset
            left = length_of_range(opened.info, offset, request.length)
            await queue.send(_wire.Opened(left, opened.info.version))
            while left:
                remote = _expect(await queue.recv(), _wire.Window).remote[:left]
                await opened.send(mover, offset, remote)
                offset, left = offset + len(remote), left - len(remote)
                await queue.send(_wire.Done(len(remote)))

    async def _answer_put(
        self, queue: aiordma.Queue[Any], mover: Mover, key: str, *, exclusive: bool
    ) -> None:
        async with self._creating(key) as upload:
            if exclusive:
                with suppress(NoSuchKey):  # now too, so that no byte moves in vain
                    await self._store.stat(key)
                    raise exists_error()
            await queue.send(_wire.Done())
            while not isinstance(message := await queue.recv(), _wire.Commit):
                await upload.append(mover, _expect(message, _wire.Window).remote)
                await queue.send(_wire.Done())
            async with self._key_lock(key):
                await upload.commit(exclusive=exclusive)
        await queue.send(_wire.Done())


class _Visit:
    """One connection: a task for each queue that its client has used, and one for the next."""

    def __init__(
        self,
        conn: aiordma.Connection,
        store: Store,
        operate: Callable[[aiordma.Queue[Any], _wire.Request], Awaitable[None]],
    ) -> None:
        self._conn = conn
        self._store = store
        self._operate = operate
        self._tasks = anyio.create_task_group()
        self._changes = Changes()
        self._running = 0
        self._closing = False

    async def run(self) -> None:
        async with self._tasks as tasks:
            tasks.start_soon(self._attend, 0)
            tasks.start_soon(answer_peeks, self._conn, self._store, lambda: not self._closing)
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
