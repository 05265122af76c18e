"""The blocking twin of `objects.ObjectClient`."""

import builtins
import itertools
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, closing
from contextvars import copy_context
from functools import partial
from typing import Any, Self, TypeVar

import anyio

from aiordma import objects

from .._base.timeouts import checked_timeout
from .._connection import addons
from .._connection.stalls import when_stalled
from .._loop import OwnThread, off_loop
from ._call import ALL_OR_NOTHING, Resource
from ._connection import Connection, checked_connection
from ._gate import Gate
from ._twin import on_loop, twin

T = TypeVar("T")


class ObjectReader(Resource):
    """As `objects.ObjectReader`. Get one from `ObjectClient.open`, and use it in a `with`."""

    _reader: objects.ObjectReader | None = None

    def __init__(self, gate: Gate, open: Callable[[], Any], timeout: float | None) -> None:
        self._gate, self._inner, self._timeout = gate, open(), timeout

    def __enter__(self) -> Self:
        enter = self._inner.__aenter__
        return on_loop(self._gate, enter, self._timeout, ALL_OR_NOTHING, then=self._opened).result

    def _opened(self, reader: objects.ObjectReader) -> Self:
        self._reader = reader
        return self

    def _entered(self) -> objects.ObjectReader:
        if self._reader is None:
            raise RuntimeError("a reader works only inside `with`")
        return self._reader

    @property
    def size(self) -> int:
        return self._entered().size

    @property
    def version(self) -> str | None:
        return self._entered().version

    def readinto(self, into: Any, *, timeout: float | None = None) -> int:
        """`timeout` is as in `ObjectClient.get`."""
        reader = self._entered()
        read = partial(_fill, reader._server, partial(reader.readinto, into))
        return on_loop(
            self._gate, read, timeout, ALL_OR_NOTHING, uses_memory=True, passes_timeout=True
        ).result


class ObjectClient:
    """As `objects.ObjectClient`, on a blocking `Connection`. Many threads may use it at once."""

    def __init__(self, conn: Connection) -> None:
        self._gate = checked_connection(conn)._gate
        self._inner = on_loop(self._gate, partial(objects.ObjectClient, conn._inner)).result

    def get(
        self,
        key: str,
        *,
        into: Any = None,
        offset: int = 0,
        length: int | None = None,
        version: str | None = None,
        timeout: float | None = None,
    ) -> memoryview:
        """With `into`, `timeout` bounds the wait for the first byte, and leaves it untouched.

        After that, only a stall longer than both it and `peer_timeout` ends the call.
        """
        get = partial(
            self._inner.get, key, into=into, offset=offset, length=length, version=version
        )
        if into is None:
            return on_loop(self._gate, get, timeout).result
        fill = partial(_fill, self._inner._server, get)
        return on_loop(self._gate, fill, timeout, uses_memory=True, passes_timeout=True).result

    def open(
        self,
        key: str,
        *,
        offset: int = 0,
        length: int | None = None,
        version: str | None = None,
        timeout: float | None = None,
    ) -> ObjectReader:
        open = partial(self._inner.open, key, offset=offset, length=length, version=version)
        return ObjectReader(self._gate, open, timeout)

    def put(
        self, key: str, data: Any, *, exclusive: bool = False, timeout: float | None = None
    ) -> None:
        """An iterator takes the place of an async iterable. It is advanced in another thread."""
        if isinstance(data, Iterator):
            return on_loop(
                self._gate, partial(self._put_chunks, key, data, exclusive), timeout
            ).result
        put = partial(self._inner.put, key, data, exclusive=exclusive)
        return on_loop(self._gate, put, timeout, uses_memory=True).result

    async def _put_chunks(self, key: str, data: Iterator[Any], exclusive: bool) -> None:
        async with aclosing(_off_the_loop(data)) as chunks:
            await self._inner.put(key, chunks, exclusive=exclusive)

    @twin()
    def stat(self, key: str, *, timeout: float | None = None) -> objects.ObjectInfo:
        """As `objects.ObjectClient.stat`."""

    @twin()
    def list(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[str]:
        """As `objects.ObjectClient.list`."""

    def scan(
        self,
        prefix: str = "",
        *,
        recursive: bool = True,
        strict: bool = False,
        timeout: float | None = None,
    ) -> Iterator[objects.ObjectInfo]:
        """`timeout` is for each page of the answer."""
        pages: Any = self._inner.scan(prefix, recursive=recursive, strict=strict)
        while (page := on_loop(self._gate, pages.next_page, timeout).result) is not None:
            yield from page

    @twin()
    def copy(self, source: str, key: str, *, timeout: float | None = None) -> None:
        """As `objects.ObjectClient.copy`."""

    @twin()
    def delete(self, key: str, *, timeout: float | None = None) -> None:
        """As `objects.ObjectClient.delete`."""


async def _fill(server: Any, read: Callable[[], Awaitable[T]], timeout: float | None) -> T:
    """Await `read`. Once `server` may have written a byte, only a stall ends it."""
    if (timeout := checked_timeout(timeout)) is None:
        return await read()
    patience = max(timeout, addons.config_of(server.conn).peer_timeout)
    problem = f"the server did not answer within the timeout ({timeout:g} s)"

    def before_filling() -> None:
        nonlocal problem
        if scope.cancel_called:
            raise TimeoutError(problem)
        problem = f"no byte has moved for {patience:g} s, and `into` may be partly written"
        scope.deadline = math.inf
        stack.callback(when_stalled(server.conn, patience, scope.cancel))

    with ExitStack() as stack, anyio.move_on_after(timeout) as scope:
        stack.callback(server.before_filling.reset, server.before_filling.set(before_filling))
        return await read()
    raise TimeoutError(problem)


async def _off_the_loop(data: Iterator[Any]) -> AsyncGenerator[Any, None]:
    """The program's iterator may block for long, so it takes no shared worker."""
    advance = partial(copy_context().run, lambda: list(itertools.islice(data, 1)))
    with closing(OwnThread("aiordma-put")) as thread:
        while chunks := await off_loop(advance, to_the_end=True, thread=thread):
            yield chunks.pop()
