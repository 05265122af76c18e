"""`ObjectClient`: calling the server, and exposing the caller's memory for it to read or write."""

import builtins
import errno
import itertools
import operator
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, cast
from weakref import WeakKeyDictionary

from msgspec.structs import replace

import aiordma
from aiordma import rpc

from .._base import services
from .._base.raw import check_views
from .._connection import addons
from .._loop import Semaphore, public_call
from . import _wire
from ._blank import blank
from ._errors import RangeError, TooShort
from ._store import ObjectInfo, checked_key, flaw_of

_FIRST_PAGE = 4096  # bytes, since many a caller only wants to know that a folder exists
_PAGE = 128 << 10


class _Places:
    """Limits for one connection, which all its clients share."""

    def __init__(self) -> None:
        # These may wait for the server's files, so they leave room for the calls that close some.
        self.transfers = Semaphore(128)
        # These run the caller's code, which may begin another operation and wait for it.
        self.readers = Semaphore(64)
        self.streaming_puts = Semaphore(32)
        self.handles = itertools.count()


_places: WeakKeyDictionary[aiordma.Connection, _Places] = WeakKeyDictionary()


class _Server(rpc.Client):
    """Sends requests as batches of one, and raises their failures."""

    _kind = services.OBJECTS
    # For the blocking calls' timeouts. If set, it is called once the server has answered a get,
    # and before the server is given any of the caller's memory to fill.
    before_filling = ContextVar[Callable[[], None] | None]("before_filling", default=None)

    def __init__(self, conn: aiordma.Connection) -> None:
        super().__init__(conn)
        self.conn, self.driver = conn, addons.driver_of(conn)
        self.places = _places.get(conn) or _places.setdefault(conn, _Places())
        self.room = max(0, min(_wire.SHORT_GET, addons.max_message(conn) - _wire.OVERHEAD))

    async def ask(self, method: _wire.Method, request: _wire.Request) -> Any:
        try:  # not by `call`, which would repeat what `public_call` does
            outcome = (await self._caller.call(method, [request], None, None))[0]
        except aiordma.ConnectError:
            raise
        except (rpc.Unavailable, rpc.RemoteError) as error:
            if not self.conn.is_connected:
                raise aiordma.BrokenError(str(error)) from None
            is_ending = isinstance(error, rpc.Unavailable) and not self._caller.accepts_calls
            number = errno.ESHUTDOWN if is_ending else errno.EIO
            outcome = _wire.Failure("store", str(error), number)
        if type(outcome) is _wire.Failure:
            raise _wire.error_of(outcome, method, request.key)
        return outcome

    async def hold(
        self, method: _wire.Method, step: _wire.Read | _wire.Append, stack: AsyncExitStack
    ) -> Any:
        """Have the server hold an object until `stack` closes, or `step` is marked as the last."""

        async def close() -> None:
            with suppress(aiordma.Error):
                await self.ask(_wire.CLOSE, _wire.Close(step.key, step.handle))

        def leave() -> None:  # without waiting, since the task may have been cancelled
            if not step.is_last and self.conn.is_connected and not self.driver.inherited:
                self.driver.spawn(close)

        step.handle = next(self.places.handles)
        stack.callback(leave)
        return await self.ask(method, step)

    def place_for(self, method: _wire.Method) -> Semaphore | nullcontext[None]:
        return nullcontext() if method._is_step else self.places.transfers

    async def send(self, method: _wire.Method, put: _wire.Put, data: Any) -> None:
        async with self.place_for(method):
            view = None if addons.is_in_parts(data) else addons.flat_view(data)
            if type(view) is memoryview and len(view) <= min(self.room, _wire.SHORT_PUT):
                await self.ask(method, replace(put, data=view))
            else:
                async with self.conn.expose(data, "r") as grant:
                    await self.ask(method, replace(put, remote=grant.remote))

    async def fetch(self, method: _wire.Method, get: _wire.Get, into: Any) -> memoryview:
        """Ask for the bytes in the reply, unless they are sure not to come that way."""
        memory = None if into is None else _flat(into)
        if is_plain := memory is None or (type(memory) is memoryview and not memory.readonly):
            get.room = self.room if memory is None else min(self.room, len(memory))
        may_fit = is_plain and (get.length or 0) <= get.room
        if not (memory is None or may_fit or self.before_filling.get()):
            return await self._fetch_by_grant(method, get, into, memory, None)
        got: _wire.Got = await self.ask(method, get)
        if is_plain and got.data is not None:
            return _delivered(got.data, get, memory)
        return await self._fetch_by_grant(method, get, into, memory, got.size)

    async def _fetch_by_grant(
        self, method: _wire.Method, get: _wire.Get, into: Any, memory: Any, size: int | None
    ) -> memoryview:
        """`memory` is `into` made flat, and `size` is what the server has said, if it has."""
        size, room = (0, get.length or len(memory)) if size is None else (size, size)
        while True:  # it goes round again only if the object does not fit
            whole = blank(room) if memory is None else memory
            if size > len(whole):
                raise TooShort(
                    f"`into` has {len(whole)} bytes, and {size} of {get.key!r} were asked for"
                )
            part = whole[:room] if type(whole) is memoryview else whole  # to pin no more
            async with self.place_for(method), self.conn.expose(part, "w") as grant:
                if before_filling := self.before_filling.get():
                    before_filling()
                size = (await self.ask(method, replace(get, remote=grant.remote))).size
            if size <= len(part):
                break
            room = max(size, 2 * room)
        if addons.is_in_parts(whole) or type(addons.flat_view(whole)) is not memoryview:
            return cast(memoryview, into)
        return memoryview(whole)[:size]


class ObjectReader:
    """One version of an object, read in order. Get one from `ObjectClient.open`.

    Attributes:
        size: Of the object, or of the range that was asked for.
        version: As in `ObjectInfo`.
    """

    def __init__(self, server: _Server, read: _wire.Read, opened: _wire.Opened) -> None:
        self.size, self.version = opened.size, opened.version
        self._server, self._driver = server, server.driver
        self._next, read.version = read, opened.version
        self._left, self._is_open = opened.size, True
        self._reading = Semaphore(1)

    @public_call
    async def readinto(self, into: Any) -> int:
        """Fill `into` as far as there are bytes left, and return their number: 0 at the end.

        If it raises or is cancelled, part of `into` may have been written, and the position stays.
        """
        memory = _flat(into)
        async with self._reading:
            if nbytes := min(len(memory), self._left):
                if not self._is_open:
                    raise aiordma.ClosedError("the reader's block has been left")
                read = replace(self._next, length=nbytes, is_last=nbytes == self._left)
                await self._server.fetch(_wire.READ, read, memory)
                self._next.offset += nbytes
                self._left -= nbytes
                self._next.is_last = read.is_last
            return nbytes


class Pages:
    """A scan. Unlike a generator, it needs no closing when the caller stops early."""

    def __init__(
        self, server: _Server, prefix: str, *, recursive: bool, strict: bool, keys_only: bool
    ) -> None:
        self._server, self._driver = server, server.driver
        room = min(server.room, _PAGE if recursive else _FIRST_PAGE)
        self._scan = _wire.Scan(prefix, recursive, strict, keys_only, room)
        self._has_ended = False
        self._left_out: _wire.Failure | None = None
        self._unread: deque[ObjectInfo] = deque()

    @public_call
    async def next_page(self) -> list[Any] | None:
        """None after the last, unless something was left out."""
        scan = self._scan
        if self._has_ended:
            if self._left_out is not None:
                raise _wire.error_of(self._left_out, _wire.SCAN, scan.key)
            return None
        if not isinstance(scan.key, str):
            raise TypeError(f"a prefix is a string, not {type(scan.key).__name__}")
        scan.key.encode()  # raises for a lone surrogate
        page: _wire.Page = await self._server.ask(_wire.SCAN, scan)
        for entry in page.entries:  # a program may well make a path of a key
            key = entry if isinstance(entry, str) else entry.key
            if not key.startswith(scan.key) or flaw_of(key.removesuffix("/")):
                raise aiordma.MessageError(f"the server listed {key[:200]!r}, which it must not")
            scan.after = key
        scan.began, scan.room = page.began, min(self._server.room, _PAGE)
        self._has_ended = page.began is None
        self._left_out = _wire.graver(self._left_out, page.left_out)
        return page.entries

    def __aiter__(self) -> "Pages":
        return self

    async def __anext__(self) -> ObjectInfo:
        while not self._unread:
            if (page := await self.next_page()) is None:
                raise StopAsyncIteration
            self._unread += page
        return self._unread.popleft()


class ObjectClient:
    """Talks to the `ObjectService` at the other end of `conn`. Many tasks may use it at once.

    A key is a relative path of up to 1,024 bytes and 64 parts. A part has at most 255 bytes, and is
    not empty, ``.`` or ``..``. Names that begin with ``.aiordma-partial-`` are reserved.

    Any call may raise the errors below, each of which is an `aiordma.Error` too.

    Raises:
        KeyError: there is no such object.
        ValueError: the key cannot be one.
        StoreError: the store failed.
        PermissionError: the server is read-only, or may not touch the file. It is a `StoreError`.
        ConnectError: the server runs another kind of service, or has started none within
            `connect_timeout`.
    """

    _as_files = False  # fsspec sets it; see `_wire.Put`

    def __init__(self, conn: aiordma.Connection) -> None:
        self._server = _Server(conn)
        self._driver = self._server.driver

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
            into: A buffer, array or tensor, or a list of them, which may be longer than needed. The
                bytes go to its start. Memory from `aiordma.allocate` is the fastest. A list and GPU
                memory have no single view, so they are returned themselves.
            version: Read only this version, as `stat` or `scan` gave it.

        Raises:
            ChangedError: `version` was given, and the object is no longer that, or is gone.
            RangeError: the range goes past the end of the object.
            ValueError: `into` is too short. Nothing was written to it.
        """
        try:  # as `public_call` does, without the cost of another coroutine
            self._driver.guard.check_thread()
            get = _checked_get(key, offset, length, version)
            return await self._server.fetch(_wire.GET, get, into)
        except BaseException as error:
            del into
            await self._driver.call_failed(error)
            raise

    @asynccontextmanager
    async def open(
        self, key: str, *, offset: int = 0, length: int | None = None, version: str | None = None
    ) -> AsyncIterator[ObjectReader]:
        """Read an object in parts, in an `async with`. A `put` meanwhile does not show."""
        async with AsyncExitStack() as stack:
            reader = await self._enter_reader(stack, key, offset, length, version)
            try:
                yield reader
            finally:
                reader._is_open = False

    @public_call
    async def _enter_reader(self, stack: AsyncExitStack, *request: Any) -> ObjectReader:
        get, server = _checked_get(*request), self._server
        await stack.enter_async_context(server.places.readers)
        read = _wire.Read(get.key, get.offset, get.length, get.version)
        return ObjectReader(server, read, await server.hold(_wire.OPEN, read, stack))

    @public_call
    async def put(self, key: str, data: Any, *, exclusive: bool = False) -> None:
        """Store `data`, atomically. In a `DirectoryStore` it is durable when this returns.

        If cancelled, or if the connection breaks, the key has the old object or the new one.

        Args:
            data: A contiguous buffer, array or tensor, or a list of them. Or an async iterable of
                those, each of which may be reused as soon as the next is asked for.
            exclusive: Do not replace an object. Of two such puts at once, only one succeeds.

        Raises:
            FileExistsError: `exclusive` is true, and there is such an object. It is a `StoreError`.
        """
        server, target = self._server, (checked_key(key), bool(exclusive), self._as_files)
        if not isinstance(data, AsyncIterable):
            return await server.send(_wire.PUT, _wire.Put(*target), data)
        async with server.places.streaming_puts, AsyncExitStack() as stack:
            await server.hold(_wire.CREATE, append := _wire.Append(*target), stack)
            chunks = aiter(data)
            with suppress(StopAsyncIteration):
                while True:
                    next_chunk = self._driver.call_program(anext, chunks)
                    await server.send(_wire.APPEND, append, await next_chunk)
            await server.ask(_wire.APPEND, replace(append, is_last=True))
            append.is_last = True

    @public_call
    async def stat(self, key: str) -> ObjectInfo:
        """An object's size and version, and when it was stored."""
        found: _wire.Info = await self._server.ask(_wire.STAT, _wire.Request(checked_key(key)))
        return found.info

    async def list(self, prefix: str = "") -> builtins.list[str]:
        """The sorted keys that begin with `prefix`. It raises if a `scan` would.

        It is faster than a `scan`, since only keys are read and sent.
        """
        keys, pages = [], Pages(self._server, prefix, recursive=True, strict=False, keys_only=True)
        while (page := await pages.next_page()) is not None:
            keys += page
        return keys

    def scan(
        self, prefix: str = "", *, recursive: bool = True, strict: bool = False
    ) -> AsyncIterator[ObjectInfo]:
        """The objects whose keys begin with `prefix`, in order, for `async for`.

        The client holds one page of about a thousand. What is put or deleted meanwhile may or may
        not show.

        Args:
            recursive: If false, it goes no further than the next ``/``. A folder is then listed
                once, with a key that ends in that.
            strict: Raise for what a scan otherwise passes over: a name that cannot be a key, a
                pipe, or a link that leads outside the store, in a circle or to nothing. Use it for
                a copy that must be complete. If `recursive` is false, it instead shows each link,
                with size 0 and no version if that leads to no object, and passes over pipes,
                sockets and devices.

        Raises:
            StoreError: after the last object, if a folder could not be read, or a `strict` scan had
                to leave something out. It names the first. A disk's unreadable ``lost+found`` does
                not count.
        """
        recursive, strict = bool(recursive), bool(strict)
        return Pages(self._server, prefix, recursive=recursive, strict=strict, keys_only=False)

    @public_call
    async def copy(self, source: str, key: str) -> None:
        """Store the object `source` as `key` too, as `put` would. The server makes the copy.

        It refuses two keys that are one file, as through a link.
        """
        copy = _wire.Copy(checked_key(key), False, self._as_files, source=checked_key(source))
        async with self._server.places.transfers:
            await self._server.ask(_wire.COPY, copy)

    @public_call
    async def delete(self, key: str) -> None:
        """Remove an object. Reads that have begun still finish."""
        await self._server.ask(_wire.DELETE, _wire.Request(checked_key(key)))


def _checked_get(key: str, offset: int, length: int | None, version: str | None) -> _wire.Get:
    offset, length = operator.index(offset), None if length is None else operator.index(length)
    if not (0 <= offset < 1 << 63 and 0 <= (length or 0) < 1 << 63):
        raise RangeError(f"offset {offset} and length {length} are not a range of bytes")
    if version is not None and not isinstance(version, str):
        raise TypeError(f"a version is text from `stat`, not {type(version).__name__}")
    return _wire.Get(checked_key(key), offset, length, version)


def _delivered(data: memoryview, get: _wire.Get, memory: memoryview | None) -> memoryview:
    if len(data) > get.room or get.length not in (None, len(data)):
        raise aiordma.TransferError("the server sent more or less than was asked for")
    if memory is None:
        return memoryview(bytearray(data))
    addons.flat_view(memory, True)  # which raises if it has been freed meanwhile
    (start := memory[: len(data)])[:] = data
    addons.filled(memory)
    return start


def _flat(memory: Any) -> Any:
    """Something whose length is in bytes."""
    if isinstance(memory, aiordma.Buffer) and addons.is_in_parts(memory):
        return memory
    with suppress(TypeError, ValueError, BufferError), memoryview(memory) as view:
        check_views(view)
        return view.cast("B")
    return aiordma.register(memory)  # a list, tensor or unusual array, or this says what is wrong
