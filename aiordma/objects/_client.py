"""`ObjectClient`: each operation exposes the caller's memory, for the server to read or write."""

import builtins
import heapq
import operator
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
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
from ._peeks import Peeker
from ._store import ObjectInfo, Page, checked_key, flaw_of

M = TypeVar("M")


class _Channels:
    """Which queues of a connection are free. All its clients share them."""

    def __init__(self) -> None:
        self.free = list(range(_wire.CHANNELS))
        self.places = Semaphore(_wire.CHANNELS)
        # These run the caller's code, which may begin another operation and wait for it.
        self.readers = Semaphore(_wire.CHANNELS // 2)
        self.streaming_puts = Semaphore(_wire.CHANNELS // 4)
        self.peeker: Peeker | None = None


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
        version: As in `ObjectInfo`.
    """

    def __init__(self, driver: Driver, operation: _Operation, opened: _wire.Opened) -> None:
        self._driver = driver
        self.size = self._left = opened.size
        self.version = opened.version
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


class _Scan:
    """Unlike a generator, it needs no closing when the caller stops early."""

    def __init__(self, page_after: Callable[[str], Awaitable[Page]]) -> None:
        self._page_after = page_after
        self._resume: str | None = ""
        self._left: deque[ObjectInfo] = deque()

    def __aiter__(self) -> "_Scan":
        return self

    async def __anext__(self) -> ObjectInfo:
        while not self._left:
            if self._resume is None:
                raise StopAsyncIteration
            infos, self._resume = await self._page_after(self._resume)
            self._left += infos
        return self._left.popleft()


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
        self._may_peek = not addons.wrong_service(conn, services.OBJECTS)

    @public_call
    async def get(
        self,
        key: str,
        *,
        into: Any = None,
        offset: int = 0,
        length: int | None = None,
        version: str | None = None,
    ) -> memoryview:
        """Read an object or a range of it, and return a view of the bytes read.

        If cancelled, part of `into` may have been written, and no more will be.

        Args:
            into: A buffer, array or tensor, or a list of them, to write them to the start of.
                Memory from `aiordma.allocate` is the fastest. A list and GPU memory have no single
                view, so they are returned themselves.

        Raises:
            ChangedError: `version` was given, and the object is no longer that, or is gone.
            RangeError: the range goes past the end of the object.
            ValueError: `into` is too short. Nothing was written to it.
        """
        memory = None if into is None else _flat(into)
        request = self._checked_get(key, offset, length, version)
        if (peeked := await self._peek(memory, request)) is not None:
            return peeked
        async with self._open(request) as reader:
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
        self, key: str, *, offset: int = 0, length: int | None = None, version: str | None = None
    ) -> AsyncIterator[ObjectReader]:
        """Read an object in parts, in an `async with`. A `put` meanwhile does not show."""
        async with AsyncExitStack() as stack:
            yield await self._enter_reader(stack, key, offset, length, version)

    @public_call
    async def _enter_reader(self, stack: AsyncExitStack, *request: Any) -> ObjectReader:
        checked = self._checked_get(*request)
        await stack.enter_async_context(self._channels.readers)
        return await stack.enter_async_context(self._open(checked))

    def _checked_get(
        self, key: str, offset: int, length: int | None, version: str | None
    ) -> _wire.Get:
        offset, length = operator.index(offset), None if length is None else operator.index(length)
        if not (0 <= offset < 1 << 63 and 0 <= (length or 0) < 1 << 63):
            raise RangeError(f"offset {offset} and length {length} are not a range of bytes")
        if not isinstance(version, str | None):
            raise TypeError(f"a version is text from `stat`, not {type(version).__name__}")
        return _wire.Get(checked_key(key), offset, length, version)

    async def _peek(self, memory: Any, get: _wire.Get) -> memoryview | None:
        if not self._may_peek or not self._conn.is_connected:
            return None
        if not (memory is None or (type(memory) is memoryview and not memory.readonly)):
            return None
        peeker = self._channels.peeker = self._channels.peeker or Peeker(self._conn)
        most = peeker.most if memory is None else min(peeker.most, len(memory))
        if (get.length or 0) > most or (data := await peeker.peek(get, most)) is None:
            return None
        if len(data) > most or get.length not in (None, len(data)):
            raise aiordma.TransferError("the server sent more or less than was asked for")
        if memory is None:
            return memoryview(data)
        addons.flat_view(memory, True)  # which raises if it has been freed meanwhile
        memory[: len(data)] = data
        return cast(memoryview, memory[: len(data)])

    @asynccontextmanager
    async def _open(self, get: _wire.Get) -> AsyncIterator[ObjectReader]:
        async with self._begin(get) as operation:
            yield ObjectReader(self._driver, operation, await operation.hear(_wire.Opened))

    @public_call
    async def put(self, key: str, data: Any, *, exclusive: bool = False) -> None:
        """Store `data`, atomically. In a `DirectoryStore` it is durable when this returns.

        If cancelled, or if the connection breaks, the key has the old object or the new one.

        Args:
            data: A contiguous buffer, array or tensor, or a list of them. Or an async iterable of
                those, each of which may be reused as soon as the next is asked for.
            exclusive: Raise `FileExistsError` if there is such an object. Of two at once, one does.
        """
        streaming = isinstance(data, AsyncIterable)
        async with (
            self._channels.streaming_puts if streaming else nullcontext(),
            self._begin(_wire.Put(checked_key(key), bool(exclusive))) as operation,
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
        """An object's size and version, and when it was stored."""
        async with self._begin(_wire.Stat(checked_key(key))) as operation:
            return (await operation.hear(_wire.Info)).info

    @public_call
    async def list(self, prefix: str = "") -> builtins.list[str]:
        """The keys that begin with `prefix`, sorted."""
        return [info.key async for info in self.scan(prefix)]

    def scan(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[ObjectInfo]:
        """The objects whose keys begin with `prefix`, in order, fetched a page at a time.

        What is put or deleted meanwhile may or may not show.

        Args:
            recursive: If false, it goes no further than the next ``/``. A folder is then listed
                once, with a key that ends in that.
        """
        return _Scan(lambda after: self._scan_page(prefix, after, bool(recursive)))

    @public_call
    async def _scan_page(self, prefix: str, after: str, recursive: bool) -> Page:
        infos: builtins.list[ObjectInfo] = []
        async with self._begin(_wire.Scan(_checked_prefix(prefix), after, recursive)) as operation:
            while (more := await operation.hear(_wire.Infos)).infos:
                infos += more.infos
        for key in (info.key for info in infos):  # a program may well make a path of it
            if not key.startswith(prefix) or flaw_of(key.removesuffix("/")):
                raise aiordma.MessageError(f"the server listed {key[:200]!r}, which it must not")
        return Page(infos, more.resume)

    @public_call
    async def copy(self, source: str, key: str) -> None:
        """Store the object `source` as `key` too, as `put` would. The server makes the copy."""
        async with self._begin(_wire.Copy(checked_key(key), checked_key(source))) as operation:
            await operation.hear(_wire.Done)

    @public_call
    async def delete(self, key: str) -> None:
        """Remove an object. Reads that have begun still finish."""
        async with self._begin(_wire.Delete(checked_key(key))) as operation:
            await operation.hear(_wire.Done)

    @asynccontextmanager
    async def _begin(self, request: _wire.Request) -> AsyncIterator[_Operation]:
        channels = self._channels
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


def _checked_prefix(prefix: str) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"a prefix is a string, not {type(prefix).__name__}")
    prefix.encode()  # raises for a lone surrogate
    return prefix


def _flat(memory: Any) -> Any:
    """Something whose length is in bytes."""
    if isinstance(memory, aiordma.Buffer) and addons.is_in_parts(memory):
        return memory
    with suppress(TypeError, ValueError, BufferError), memoryview(memory) as view:
        check_views(view)
        return view.cast("B")
    return aiordma.register(memory)  # a list, tensor or unusual array, or this says what is wrong
