"""`Service`: a worker's handlers and labels. A `Responder` runs the calls of each connection."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from typing import Any, Generic, SupportsIndex, overload

import anyio

import aiordma

from .._base import services
from .._base.backoff import Backoff
from .._base.errors import VersionError
from .._base.log import log
from .._connection import addons
from .._connection.keeping import Redialler
from .._loop import Changes, current_driver
from ._admission import Admission
from ._errors import NoService
from ._method import Method, Reply, Request, Signature, Stream, check_method, current
from ._responder import Registered, Responder
from ._threads import Threads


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


class _StreamRegistration(Generic[Request, Reply]):
    """The same, for a generator."""

    def __init__(self, register: Callable[[Any], None]) -> None:
        self._register = register

    @overload
    def __call__(
        self, handler: Callable[[Request], AsyncIterator[Reply]]
    ) -> Callable[[Request], AsyncIterator[Reply]]: ...
    @overload
    def __call__(
        self, handler: Callable[[Request], Iterator[Reply]]
    ) -> Callable[[Request], Iterator[Reply]]: ...
    def __call__(self, handler: Any) -> Any:
        self._register(handler)
        return handler


class Service:
    """A worker's methods. Pass it to `aiordma.serve`, or have it `join` a pool.

    A handler of your own can also run it on its connection, with ``await service(conn)``.

    Args:
        labels: What this worker has to offer. A `Pool` picks workers by them.
        max_calls: How many calls may be running or waiting, over all connections. One more gets
            `Unavailable`, and its request is not taken in if it is large. As many streams may run
            beside them.
    """

    # An add-on's subclass names its own kind, and can then share a connection with the program's.
    _kind = services.RPC

    def __init__(self, labels: Iterable[str] = (), *, max_calls: int | None = None) -> None:
        if max_calls is not None and not _is_whole(max_calls, 1):
            raise ValueError(f"max_calls must be a whole number from 1, or None, not {max_calls!r}")
        self._admission = None if max_calls is None else Admission(int(max_calls))
        self._labels = _checked_labels(labels)
        self._methods: dict[str, Registered] = {}
        self._responders: set[Responder] = set()
        self._joins: set[Redialler] = set()
        self._changes = Changes()
        self._closing = False

    @property
    def labels(self) -> frozenset[str]:
        """What this worker has to offer.

        Setting them, from any thread, tells every pool. Running calls are not affected.
        """
        return self._labels

    @labels.setter
    def labels(self, labels: Iterable[str]) -> None:
        self._labels = _checked_labels(labels)
        for responder in tuple(self._responders):
            responder.driver.call_in_loop(partial(self._share_labels, responder))

    def _share_labels(self, responder: Responder) -> None:
        with responder.driver.guard:
            responder.set_labels(self._labels)

    @overload
    def handle(
        self,
        method: Method[Request, Reply],
        *,
        threads: int = 0,
        initializer: Callable[[], object] | None = None,
    ) -> _Registration[Request, Reply]: ...
    @overload
    def handle(
        self,
        method: Stream[Request, Reply],
        *,
        threads: int = 0,
        initializer: Callable[[], object] | None = None,
    ) -> _StreamRegistration[Request, Reply]: ...
    def handle(
        self,
        method: Signature,
        *,
        threads: int = 0,
        initializer: Callable[[], object] | None = None,
    ) -> Any:
        """Decorate the function that takes `method`'s request and returns or yields its answer.

        An async function runs on the loop, and a plain one needs `threads`. See
        docs/explanation/rpc.md#threads.

        Args:
            threads: How many calls of a plain function may run at a time. Up to that many threads
                are kept and used again.
            initializer: Sets up each thread before the handler first runs there, as with
                `torch.cuda.set_device`. It also runs in one more thread for each further stream
                that is open, so load a model once, outside it.
        """
        check_method(method, Signature)
        if not _is_whole(threads, 0):
            raise ValueError(f"threads must be a whole number from 0 up, not {threads!r}")
        if initializer is not None and not (threads and callable(initializer)):
            raise TypeError("initializer must be a function, and needs threads=1 or more")

        def register(handler: Any) -> None:
            if method.name in self._methods:
                raise ValueError(f"the service already has a method {method.name!r}")
            _check_handler(handler, method, bool(threads))
            pool = Threads(int(threads), initializer) if threads else None
            self._methods[method.name] = Registered(method, handler, pool)

        return (_StreamRegistration if isinstance(method, Stream) else _Registration)(register)

    @services.provides(services.RPC)
    async def __call__(self, conn: aiordma.Connection) -> None:
        """Answer calls on `conn` until it ends, or the service or its server shuts down."""
        responder = Responder(
            conn, self._kind, self._methods, self._admission, partial(self._awaits_steps, conn)
        )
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

    def _awaits_steps(self, conn: aiordma.Connection) -> bool:
        """An add-on's subclass says here that work has begun, which a drain must wait for."""
        return False

    async def join(self, address: str, *, config: aiordma.Config | None = None) -> None:
        """Work for the pool at `address`, dialling again whenever need be, until `shutdown`.

        Raises:
            AuthError: the controller holds another secret.
            ConnectError: the server runs another kind of service.
        """
        warned_of: set[bool] = set()  # a pool that is away, and one of another version

        async def work(conn: aiordma.Connection) -> None:
            warned_of.clear()
            if reason := addons.wrong_service(conn, services.POOL):
                raise NoService(reason)
            await self(conn)

        self._joins.add(dialler := Redialler(address, config, Backoff()))
        try:
            while not self._closing:
                if (error := await dialler.visit(work)) is not None:
                    if _is_final(error):
                        raise error
                    needs_upgrade, why = isinstance(error, VersionError), str(error)
                    if needs_upgrade not in warned_of and not self._closing:
                        log("warning", "cannot reach the pool, and will keep trying", why=why)
                    warned_of.add(needs_upgrade)
                await dialler.pause()
        finally:
            self._joins.remove(dialler)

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
        for dialler in self._joins:
            dialler.stop()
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


def _is_final(error: aiordma.Error) -> bool:
    """Whether dialling the pool again would be of no use."""
    if isinstance(error, aiordma.AuthError | NoService):
        return True
    return not isinstance(error, aiordma.ConnectError | aiordma.BrokenError)


def _is_whole(number: object, least: int) -> bool:
    return (
        isinstance(number, SupportsIndex) and not isinstance(number, bool) and int(number) >= least
    )


def _checked_labels(labels: Iterable[str]) -> frozenset[str]:
    checked = frozenset(labels)
    if isinstance(labels, str) or not all(isinstance(label, str) for label in checked):
        raise TypeError(f'labels are a collection of strings, such as ["gpu"], not {labels!r}')
    "".join(checked).encode()  # a lone surrogate should fail here, not in every connection
    return checked


def _check_handler(handler: object, method: Signature, has_threads: bool) -> None:
    whose, is_async_generator = f"the handler of {method.name!r}", _is(isasyncgenfunction, handler)
    is_generator = is_async_generator or _is(isgeneratorfunction, handler)
    if is_generator and not isinstance(method, Stream):
        raise TypeError(f"{whose} is a generator; it must return a reply, or be a Stream's")
    if isinstance(method, Stream) and not is_generator:
        raise TypeError(f"{whose} must be a generator, which yields the stream's items")
    if (is_async_generator or _is(iscoroutinefunction, handler)) == has_threads:
        raise TypeError(
            f"{whose} must be an async function with threads=0, "
            "or a plain function with threads=1 or more"
        )


def _is(test: Callable[[object], bool], handler: object) -> bool:
    return test(handler) or test(type(handler).__call__)
