"""The blocking twins of `rpc.Client` and `rpc.Pool`."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, Self, TypeVar

import aiordma
from aiordma import rpc

from ._call import ALL_OR_NOTHING, Call, Gate, Resource
from ._connection import Connection, checked_connection
from ._thread import loop_thread

Request = TypeVar("Request")
Reply = TypeVar("Reply")


class Items(Resource, Generic[Reply]):
    """A stream's items, for `with` and then `for`. Ctrl-C loses none."""

    def __init__(self, gate: Gate, open: Callable[[], Any]) -> None:
        self._gate, self._open = gate, open
        self._leftovers: list[Reply] = []

    def __enter__(self) -> Self:
        return Call(self._gate, self._enter, None, ALL_OR_NOTHING, uses_memory=True).result

    async def _enter(self) -> Self:
        if self._inner is not None:
            raise RuntimeError("a stream can be entered only once")
        self._inner = self._open()
        del self._open  # which holds the request
        await self._inner.__aenter__()
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply:
        if self._inner is None:
            raise RuntimeError("a stream works only inside `with`")
        take: Callable[[], Awaitable[Reply]] = self._inner.__anext__
        try:
            return Call(self._gate, take, leftovers=self._leftovers, uses_memory=True).result
        except StopAsyncIteration:
            raise StopIteration from None


class Client:
    """As `rpc.Client`, on a blocking `Connection`. Many threads may use it at once."""

    def __init__(self, conn: Connection) -> None:
        self._gate = checked_connection(conn)._gate
        self._inner = Call(self._gate, partial(rpc.Client, conn._inner)).result

    def call(
        self, method: rpc.Method[Request, Reply], request: Request, *, timeout: float | None = None
    ) -> Reply:
        call = partial(self._inner.call, method, request)
        return Call(self._gate, call, timeout, uses_memory=True, passes_timeout=True).result

    def stream(
        self, method: rpc.Stream[Request, Reply], request: Request, *, timeout: float | None = None
    ) -> Items[Reply]:
        return Items(self._gate, partial(self._inner.stream, method, request, timeout=timeout))


class Pool(Resource):
    """As `rpc.Pool`. Use it in a `with`. Many threads may use it at once."""

    _inner: rpc.Pool

    def __init__(
        self,
        addresses: Iterable[str] = (),
        *,
        attempt_timeout: float | None = None,
        config: aiordma.Config | None = None,
    ) -> None:
        self._inner = rpc.Pool(addresses, attempt_timeout=attempt_timeout, config=config)
        self._gate = loop_thread()

    def __enter__(self) -> Self:
        if self._gate.inherited:  # it may have been made before a fork, for the child to enter
            self._gate = loop_thread()
        enter = self._inner.__aenter__
        return Call(self._gate, enter, None, ALL_OR_NOTHING, then=lambda _: self).result

    @property
    def workers(self) -> list[rpc.Worker]:
        return Call(self._gate, lambda: self._inner.workers).result

    @property
    def admit(self) -> Callable[[aiordma.Connection], Awaitable[None]]:
        """A handler for `serve`, for workers that `Service.join`."""
        return self._inner.admit

    def add(self, address: str, *, timeout: float | None = None) -> None:
        """Add a worker, and wait until it is ready or down. It stays added after a timeout."""
        return Call(self._gate, partial(self._inner.add, address), timeout).result

    def remove(self, address: str, *, timeout: float | None = None) -> None:
        """Remove a worker, and wait until its calls are done. It still leaves after a timeout."""
        return Call(self._gate, partial(self._inner.remove, address), timeout).result

    def wait_ready(
        self, label: str | None = None, *, count: int = 1, timeout: float | None = None
    ) -> None:
        return Call(self._gate, partial(self._inner.wait_ready, label, count=count), timeout).result

    def call(
        self,
        method: rpc.Method[Request, Reply],
        request: Request,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait_for_ready: bool = False,
    ) -> Reply:
        call = partial(
            self._inner.call, method, request, label=label, wait_for_ready=wait_for_ready
        )
        return Call(self._gate, call, timeout, uses_memory=True, passes_timeout=True).result

    def stream(
        self,
        method: rpc.Stream[Request, Reply],
        request: Request,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait_for_ready: bool = False,
    ) -> Items[Reply]:
        open = partial(self._inner.stream, method, request, label=label, timeout=timeout)
        return Items(self._gate, partial(open, wait_for_ready=wait_for_ready))
