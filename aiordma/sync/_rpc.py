"""The blocking twins of `rpc.Client` and `rpc.Pool`."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

import aiordma
from aiordma import rpc

from ._connection import Connection, checked_connection
from ._entered import Entered, Items
from ._thread import loop_thread
from ._twin import on_loop, twin

Request = TypeVar("Request")
Reply = TypeVar("Reply")


class Client:
    """As `rpc.Client`, on a blocking `Connection`. Many threads may use it at once."""

    def __init__(self, conn: Connection) -> None:
        self._gate = checked_connection(conn)._gate
        self._inner = on_loop(self._gate, partial(rpc.Client, conn._inner)).result

    @twin(uses_memory=True, passes_timeout=True)
    def call(
        self, method: rpc.Method[Request, Reply], request: Request, *, timeout: float | None = None
    ) -> Reply:
        """As `rpc.Client.call`."""

    def stream(
        self, method: rpc.Stream[Request, Reply], request: Request, *, timeout: float | None = None
    ) -> Items[Reply]:
        return Items(self._gate, partial(self._inner.stream, method, request, timeout=timeout))


class Pool(Entered):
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

    @property
    def workers(self) -> list[rpc.Worker]:
        return on_loop(self._gate, lambda: self._inner.workers).result

    @property
    def admit(self) -> Callable[[aiordma.Connection], Awaitable[None]]:
        """A handler for `serve`, for workers that `Service.join`."""
        return self._inner.admit

    @twin()
    def add(self, address: str, *, timeout: float | None = None) -> None:
        """It waits until the worker is ready or down. The worker stays added after a timeout."""

    @twin()
    def remove(self, address: str, *, timeout: float | None = None) -> None:
        """It waits until the worker's calls are done. The worker still leaves after a timeout."""

    @twin()
    def wait_ready(
        self, label: str | None = None, *, count: int = 1, timeout: float | None = None
    ) -> None:
        """As `rpc.Pool.wait_ready`."""

    @twin(uses_memory=True, passes_timeout=True)
    def call(
        self,
        method: rpc.Method[Request, Reply],
        request: Request,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait_for_ready: bool = False,
    ) -> Reply:
        """As `rpc.Pool.call`."""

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
