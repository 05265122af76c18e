"""`Service`: a worker's handlers and labels. A `Responder` runs the calls of each connection."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, overload

import anyio

import aiordma

from .._base import services
from .._base.log import log
from .._loop import Changes, current_driver, run_all
from ._backoff import Backoff
from ._client import check_method
from ._method import Method, Reply, Request, current
from ._responder import Registered, Responder


class _Registration(Generic[Request, Reply]):
    """The decorator that `Service.handle` returns. It is a class so that it can be overloaded."""

    def __init__(self, register: Callable[[Any], None]) -> None:
        self._register = register

    @overload
    def __call__(
        self, handler: Callable[[Request], Awaitable[Reply]]
    ) -> Callable[[Request], Awaitable[Reply]]: ...
    @overload
    def __call__(self, handler: Callable[[Request], Reply]) -> Callable[[Request], Reply]: ...
    def __call__(self, handler: Any) -> Any:
        self._register(handler)
        return handler


class Service:
    """A worker's methods. Pass it to `aiordma.serve`, or have it `join` a pool.

    On `Server.shutdown`, running calls get the grace to finish, and new ones get `Unavailable`.

    Args:
        labels: What this worker has to offer. A `Pool` picks workers by them.
    """

    def __init__(self, labels: Iterable[str] = ()) -> None:
        self._labels = _checked_labels(labels)
        self._methods: dict[str, Registered] = {}
        self._responders: set[Responder] = set()
        self._joins: set[anyio.CancelScope] = set()  # of those that are between connections
        self._changes = Changes()
        self._closing = False

    @property
    def labels(self) -> frozenset[str]:
        """Setting them, from any thread, tells every pool. Running calls are not affected."""
        return self._labels

    @labels.setter
    def labels(self, labels: Iterable[str]) -> None:
        self._labels = _checked_labels(labels)
        for responder in tuple(self._responders):
            responder.driver.call_in_loop(partial(self._share_labels, responder))

    def _share_labels(self, responder: Responder) -> None:
        with responder.driver.guard:
            responder.set_labels(self._labels)

    def handle(
        self, method: Method[Request, Reply], *, threads: int = 0
    ) -> _Registration[Request, Reply]:
        """Decorate the function that takes `method`'s request and returns its reply.

        An async function runs on the loop. A plain one runs in up to `threads` threads, and can
        notice that its call was cancelled with `anyio.from_thread.check_cancelled`.
        """
        check_method(method)
        if type(threads) is not int or threads < 0:
            raise ValueError(f"threads must be a whole number from 0 up, not {threads!r}")

        def register(handler: Any) -> None:
            if method.name in self._methods:
                raise ValueError(f"the service already has a method {method.name!r}")
            if _is(inspect.isasyncgenfunction, handler) or _is(
                inspect.isgeneratorfunction, handler
            ):
                raise TypeError(
                    f"the handler of {method.name!r} is a generator; it must return a reply"
                )
            if _is(inspect.iscoroutinefunction, handler) == bool(threads):
                raise TypeError(
                    f"the handler of {method.name!r} must be an async function with threads=0, "
                    "or a plain function with threads=1 or more"
                )
            self._methods[method.name] = Registered(
                method, handler, _threads(threads) if threads else None
            )

        return _Registration(register)

    @services.provides(services.RPC)
    async def __call__(self, conn: aiordma.Connection) -> None:
        """Answer calls on `conn` until it ends, or the service or its server shuts down."""
        responder = Responder(conn, self._methods)
        self._responders.add(responder)
        try:
            self._share_labels(responder)  # only now, since another thread may be setting them
            if self._closing:
                responder.drain()
            with responder.driver.guard:
                await responder.run()
        finally:
            self._responders.remove(responder)
            self._changes.announce()

    async def join(self, address: str, *, config: aiordma.Config | None = None) -> None:
        """Work for the pool at `address`, dialling again whenever need be, until `shutdown`.

        Raises:
            AuthError: the controller holds another secret.
        """
        backoff, warned = Backoff(), False
        while not self._closing:
            conn = None
            try:
                conn = await self._unless_closing(partial(aiordma.connect, address, config=config))
                if conn is not None:
                    warned = False
                    async with conn:
                        await self(conn)
            except aiordma.AuthError:
                raise
            except (aiordma.ConnectError, aiordma.BrokenError) as error:
                if not warned and not self._closing:
                    log("warning", "cannot reach the pool, and will keep trying", why=str(error))
                warned = True
            delay = backoff.next_delay(was_connected=conn is not None)
            await self._unless_closing(partial(anyio.sleep, delay))

    async def _unless_closing(self, step: Callable[[], Awaitable[Any]]) -> Any:
        with anyio.CancelScope() as scope:
            self._joins.add(scope)
            try:
                return None if self._closing else await step()
            finally:
                self._joins.remove(scope)

    async def shutdown(self, grace: float = 0.0) -> None:
        """Refuse new calls for good, give running ones `grace` seconds, and make `join` return.

        A connection that still has calls running after that is aborted. Called from a handler, it
        returns at once, so that the handler's own call can finish.
        """
        if not grace >= 0:
            raise ValueError(f"grace must be seconds from 0 up, not {grace!r}")
        for responder in self._responders:
            responder.driver.check_thread()
        self._closing = True
        for scope in self._joins:
            scope.cancel()
        for responder in tuple(self._responders):
            responder.drain()
        if current.get(None) is None:
            await self._finish_within(grace)
        else:
            current_driver().spawn(partial(self._finish_within, grace))

    async def _finish_within(self, grace: float) -> None:
        try:
            with anyio.move_on_after(grace):
                await self._changes.until(lambda: not self._responders)
        finally:
            for responder in tuple(self._responders):
                responder.abort_if_busy()


def _checked_labels(labels: Iterable[str]) -> frozenset[str]:
    checked = frozenset(labels)
    if isinstance(labels, str) or not all(isinstance(label, str) for label in checked):
        raise TypeError(f'labels are a collection of strings, such as ["gpu"], not {labels!r}')
    "".join(checked).encode()  # a lone surrogate should fail here, not in every connection
    return checked


def _is(test: Callable[[object], bool], handler: object) -> bool:
    return test(handler) or test(type(handler).__call__)


def _threads(count: int) -> Callable[[Callable[[], Any]], Awaitable[Any]]:
    """A function that runs its argument in one of `count` threads."""
    limiter: anyio.lowlevel.RunVar[anyio.CapacityLimiter] = anyio.lowlevel.RunVar("threads")

    async def run(work: Callable[[], Any]) -> Any:
        if limiter.get(None) is None:
            limiter.set(anyio.CapacityLimiter(count))
        results = []

        async def in_a_thread() -> None:
            results.append(await anyio.to_thread.run_sync(work, limiter=limiter.get()))

        await run_all(in_a_thread)  # so that a cancelled call keeps its place until it returns
        if not results:  # a task group takes the function's own CancelledError for a quiet end
            raise asyncio.CancelledError
        return results.pop()

    return run
