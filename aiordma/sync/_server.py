"""The blocking twins of `listen` and `serve`."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from types import MappingProxyType
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio

import aiordma

from .._base.config import config_or_default
from .._base.log import log
from .._loop import Flag, OwnThread, call_off_loop, current_driver
from ._call import ALL_OR_NOTHING, CLOSE, Resource
from ._connection import Connection
from ._gate import Gate
from ._thread import loop_thread
from ._twin import on_loop, twin


class Listener(Resource):
    """As `aiordma.Listener`. Get one from `listen`."""

    _inner: aiordma.Listener

    def __init__(self, gate: Gate, listener: aiordma.Listener) -> None:
        self._gate, self._inner = gate, listener
        self.port = listener.port

    @twin(ALL_OR_NOTHING, gives=Connection)
    def accept(self, *, timeout: float | None = None) -> Connection:
        """If it raises `TimeoutError` or `KeyboardInterrupt`, it has taken none."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Connection:
        try:
            return self.accept()
        except aiordma.ClosedError:
            raise StopIteration from None

    @twin(CLOSE, of="aclose")
    def close(self, *, timeout: float | None = None) -> None:
        """As `aiordma.Listener.aclose`."""


def listen(
    host: str = "127.0.0.1",
    port: int | None = None,
    *,
    config: aiordma.Config | None = None,
    timeout: float | None = None,
) -> Listener:
    """As `aiordma.listen`. Peers connect while the program does other things."""
    gate, bind = loop_thread(), partial(aiordma.listen, host, port, config=config)
    return on_loop(gate, bind, timeout, ALL_OR_NOTHING, then=partial(Listener, gate)).result


_handled: WeakKeyDictionary[Connection, "Server"] = WeakKeyDictionary()


class Server(Resource):
    """As `aiordma.Server`. Get one from `serve`."""

    _inner: aiordma.Server
    port: int

    def __init__(self, gate: Gate, handler: Callable[[Any], object], patience: float) -> None:
        self._gate, self._handler, self._patience = gate, handler, patience
        self._twins: WeakValueDictionary[str, Connection] = WeakValueDictionary()

    def _opened(self, server: aiordma.Server) -> Self:
        self._inner, self.port = server, server.port
        return self

    @staticmethod
    def of(connection: Connection) -> "Server | None":
        """It finds the server only while the handler that was given `connection` runs."""
        return _handled.get(connection)

    @property
    def connections(self) -> Mapping[str, Connection]:
        """It is a copy, where the async server's follows later changes."""
        live = self._inner.connections
        twins = on_loop(self._gate, lambda: {id: self._twin_of(live[id]) for id in live}).result
        return MappingProxyType(twins)

    def _twin_of(self, conn: aiordma.Connection) -> Connection:
        return self._twins.setdefault(conn.id, Connection(self._gate, conn))

    async def _handle_in_thread(self, conn: aiordma.Connection) -> None:
        driver, blocking = current_driver(), self._twin_of(conn)
        returned, errors = Flag(driver), list[Exception]()

        def handle() -> None:
            try:
                if inspect.iscoroutine(outcome := self._handler(blocking)):
                    outcome.close()
                    raise TypeError("the handler returned a coroutine; make it an `async def`")
            except Exception as error:
                errors.append(error)
            except BaseException:  # `sys.exit`, which in a thread ends only that thread
                blocking.abort()

        _handled[blocking] = self
        # With the context, by which `shutdown` knows that a handler calls it.
        job = partial(contextvars.copy_context().run, handle)
        try:
            with closing(OwnThread("aiordma handler")) as thread:  # it ends after its one job
                call_off_loop(driver, job, lambda _: returned.set(), thread=thread)
            await returned.wait()
        except asyncio.CancelledError:
            conn.abort()  # a thread cannot be cancelled, but its calls now raise
            with anyio.move_on_after(self._patience):
                await returned.wait()
            if not returned.is_set:
                log("warning", "left a handler's thread running after close_timeout", id=conn.id)
            raise
        finally:
            del _handled[blocking]
        if errors:
            raise errors.pop()

    @twin()
    def serve_forever(self, *, timeout: float | None = None) -> None:
        """As `aiordma.Server.serve_forever`."""

    @twin()
    def wait_closing(self, *, timeout: float | None = None) -> None:
        """As `aiordma.Server.wait_closing`."""

    @twin()
    def shutdown(self, grace: float = 0.0, *, timeout: float | None = None) -> None:
        """After `grace`, a handler's connection is aborted, so that its calls raise `ClosedError`.

        Its thread is then waited for, for up to `close_timeout`.
        """


def serve(
    handler: Callable[[Connection], object] | Callable[[aiordma.Connection], Any],
    host: str = "127.0.0.1",
    port: int | None = None,
    *,
    config: aiordma.Config | None = None,
    timeout: float | None = None,
) -> Server:
    """As `aiordma.serve`. It returns once it is listening; use the result in a `with`.

    Args:
        handler: A plain function, which gets a thread and a blocking `Connection` for each peer.
            Or a `Service`, an `ObjectService` or an async function, which runs on the loop thread.
    """
    if not callable(handler):
        raise TypeError(f"the handler must be a function, not {type(handler).__name__}")
    gate, config = loop_thread(), config_or_default(config)
    server = Server(gate, handler, config.close_timeout)
    is_async = any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))
    serving: Any = handler if is_async else server._handle_in_thread
    bind = partial(aiordma.serve, serving, host, port, config=config)
    return on_loop(gate, bind, timeout, ALL_OR_NOTHING, then=server._opened).result
