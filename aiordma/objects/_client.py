"""`ObjectClient`: each operation exposes the caller's memory, for the server to read or write."""

import builtins
import heapq
import operator
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import aiordma

from .._base import services
from .._base.raw import check_views
from .._connection import addons
from .._loop import Driver, Semaphore, public_call
from . import _wire
from ._blank import blank
from ._errors import RangeError, TooShort
from ._store import ObjectInfo, checked_key

M = TypeVar("M")


class _Channels:
    """Which queues of a connection are free. All its clients share them."""

    def __init__(self) -> None:
        self.free = list(range(_wire.CHANNELS))
        self.places = Semaphore(_wire.CHANNELS)
        # These run the caller's code, which may begin another operation and wait for it.
        self.readers = Semaphore(_wire.CHANNELS // 2)
        self.streaming_puts = Semaphore(_wire.CHANNELS // 4)


_channels: WeakKeyDictionary[aiordma.Connection, _Channels] = WeakKeyDictionary()


class _Operation:
    """The client's side of one request, on a queue of its own. It raises the server's failures."""

    def __init__(
        self, conn: aiordma.Connection, queue: aiordma.Queue[Any], request: _wire.Request
    ) -> None:
        self._conn = conn
        self._queue = queue
        self._request = request

    async def say(self, message: _wire.Message) -> None:
        with suppress(aiordma.BrokenError):  # the answer says why
            await self._queue.send(message)

    async def hear(self, kind: type[M]) -> M:
        try:
            answer = await self._queue.recv()
        except aiordma.EndOfQueue:
            raise aiordma.BrokenError("the object server left without answering") from None
        if isinstance(answer, _wire.Failure):
            raise _wire.error_of(answer, self._request)
        if not isinstance(answer, kind):
            raise aiordma.MessageError(f"the server answered with {type(answer).__name__}")
        return answer

    async def offer(self, memory: Any, access: Any, nbytes: int | None = None) -> int:
        """Expose `memory` until the server has used it. Return the size that the server reports."""
        async with self._conn.expose(memory, access) as grant:
            await self.say(_wire.Window(grant.remote[:nbytes]))
            return (await self.hear(_wire.Done)).size

    async def abandon(self) -> None:
        await self._queue.aclose()


class ObjectReader:
    """One version of an object, read in order. Get one from `ObjectClient.open`.

    Attributes:
        size: Of the object, or of the range that was asked for.
    """

    def __init__(self, driver: Driver, operation: _Operation, size: int) -> None:
        self._driver = driver
        self.size = size
        self._left = size
        self._operation = operation
        self._reading = Semaphore(1)

    @public_call
    async def readinto(self, into: Any) -> int:
        """Fill `into`, or as much of it as there is left to read. Returns the number of bytes.

        After an error or a cancellation the position is unknown, so the reader is closed.
        """
        memory = _flat(into)
        async with self._reading:
            if not (nbytes := min(len(memory), self._left)):
                return 0
            try:
                part = memory[:nbytes] if isinstance(memory, memoryview) else memory
                if await self._operation.offer(part, "w", nbytes) != nbytes:
                    raise aiordma.TransferError("the server wrote less than was asked for")
                self._left -= nbytes
                return nbytes
            except BaseException:
                await self._operation.abandon()
                raise


class ObjectClient:
    """Talks to the `ObjectService` at the other end of `conn`. Many tasks may use it at once.

    Its calls raise `KeyError` for a missing object, `ValueError` for what cannot be a key,
    `PermissionError` from a read-only server, and `StoreError` when the store fails.
    """

    def __init__(self, conn: aiordma.Connection) -> None:
        if not isinstance(conn, aiordma.Connection):
            raise TypeError(f"expected a Connection, not {type(conn).__name__}")
        self._conn = conn
        self._driver = addons.driver_of(conn)
        self._channels = _channels.get(conn) or _channels.setdefault(conn, _Channels())

    @public_call
    async def get(
        self, key: str, *, into: Any = None, offset: int = 0, length: int | None = None
    ) -> memoryview:
        """Read an object or a range of it, and return a view of the bytes read.

        If cancelled, part of `into` may have been written, and no more will be.

        Args:
            into: A buffer, array or tensor, or a list of them, to write them to the start of.
                Memory from `aiordma.allocate` is the fastest. A list and GPU memory have no single
                view, so they are returned themselves.

        Raises:
            RangeError: the range goes past the end of the object.
            ValueError: `into` is too short. Nothing was written to it.
        """
        memory = None if into is None else _flat(into)
        async with self._open(key, offset, length) as reader:
            memory = blank(reader.size) if memory is None else memory
            if len(memory) < reader.size:
                raise TooShort(
                    f"`into` has {len(memory)} bytes, and {reader.size} of {key!r} were asked for"
                )
            await reader.readinto(memory)
        if addons.is_in_parts(memory) or getattr(memory, "device", "cpu") != "cpu":
            return cast(memoryview, into)
        return memoryview(memory)[: reader.size]

    @asynccontextmanager
    async def open(
        self, key: str, *, offset: int = 0, length: int | None = None
    ) -> AsyncIterator[ObjectReader]:
        """Read an object in parts, in an `async with`. A `put` meanwhile does not show."""
        async with AsyncExitStack() as stack:
            yield await self._enter_reader(stack, key, offset, length)

    @public_call
    async def _enter_reader(
        self, stack: AsyncExitStack, key: str, offset: int, length: int | None
    ) -> ObjectReader:
        await stack.enter_async_context(self._channels.readers)
        return await stack.enter_async_context(self._open(key, offset, length))

    @asynccontextmanager
    async def _open(self, key: str, offset: int, length: int | None) -> AsyncIterator[ObjectReader]:
        offset, length = operator.index(offset), None if length is None else operator.index(length)
        if not (0 <= offset < 1 << 63 and 0 <= (length or 0) < 1 << 63):
            raise RangeError(f"offset {offset} and length {length} are not a range of bytes")
        async with self._begin("get", checked_key(key), offset, length) as operation:
            yield ObjectReader(self._driver, operation, (await operation.hear(_wire.Done)).size)

    @public_call
    async def put(self, key: str, data: Any) -> None:
        """Store `data`, atomically. In a `DirectoryStore` it is durable when this returns.

        If cancelled, or if the connection breaks, the key has the old object or the new one.

        Args:
            data: A contiguous buffer, array or tensor, or a list of them. Or an async iterable of
                those, each of which may be reused as soon as the next is asked for.
        """
        streaming = isinstance(data, AsyncIterable)
        async with (
            self._channels.streaming_puts if streaming else nullcontext(),
            self._begin("put", checked_key(key)) as operation,
        ):
            await operation.hear(_wire.Done)
            if streaming:
                chunks = aiter(data)
                with suppress(StopAsyncIteration):
                    while True:
                        await operation.offer(await self._driver.call_program(anext, chunks), "r")
            else:
                await operation.offer(data, "r")
            await operation.say(_wire.Commit())
            await operation.hear(_wire.Done)

    @public_call
    async def stat(self, key: str) -> ObjectInfo:
        """An object's size, and when it was stored."""
        async with self._begin("stat", checked_key(key)) as operation:
            return (await operation.hear(_wire.Info)).info

    @public_call
    async def list(self, prefix: str = "") -> builtins.list[str]:
        """The keys that begin with `prefix`, sorted."""
        if not isinstance(prefix, str):
            raise TypeError(f"a prefix is a string, not {type(prefix).__name__}")
        prefix.encode()  # raises for a lone surrogate
        keys: builtins.list[str] = []
        async with self._begin("list", prefix) as operation:
            while more := (await operation.hear(_wire.Keys)).keys:
                keys += more
        return keys

    @public_call
    async def delete(self, key: str) -> None:
        """Remove an object. Reads that have begun still finish."""
        async with self._begin("delete", checked_key(key)) as operation:
            await operation.hear(_wire.Done)

    @asynccontextmanager
    async def _begin(self, name: str, *arguments: Any) -> AsyncIterator[_Operation]:
        channels, request = self._channels, _wire.Request(_wire.VERSION, name, *arguments)
        if reason := addons.wrong_service(self._conn, services.OBJECTS):
            raise aiordma.ConnectError(reason)
        async with channels.places:
            queue = _wire.channel(self._conn, channels.free[0])
            number = heapq.heappop(channels.free)
            try:
                async with queue:
                    operation = _Operation(self._conn, queue, request)
                    await operation.say(request)
                    yield operation
            finally:
                # If closing it was interrupted, the next operation would read this one's answers.
                await queue.aclose()
                heapq.heappush(channels.free, number)


def _flat(memory: Any) -> Any:
    """Something whose length is in bytes."""
    if isinstance(memory, aiordma.Buffer) and addons.is_in_parts(memory):
        return memory
    with suppress(TypeError, ValueError, BufferError), memoryview(memory) as view:
        check_views(view)
        return view.cast("B")
    return aiordma.register(memory)  # a list, tensor or unusual array, or this says what is wrong
