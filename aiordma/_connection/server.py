"""`serve`: a listener with one handler task for each connection."""

import contextvars
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Self

import anyio

from .._base import services
from .._base.config import Config, config_or_default
from .._base.errors import BrokenError, ClosedError, EndOfQueue
from .._base.log import log
from .._loop import Flag, Stop, current_driver, despite_cancellation
from .._loop.opening import Opening
from .connection import Connection
from .listener import Listener, address_to_listen_on, open_listener

Handler = Callable[[Connection], Awaitable[object]]

# Seconds that a handler may keep running even when `grace` is 0, if its peer has disconnected or it
# called `shutdown` itself.
_MIN_GRACE_SECONDS = 1.0


_servers: "dict[Connection, Server]" = {}  # of the connections whose handlers are running
_handling = contextvars.ContextVar[Connection | None]("handling", default=None)


class Server:
    """Runs a handler for each connection. Get one from `serve`.

    When a handler returns, its connection is closed. When it raises, the error is logged and that
    connection alone is aborted.

    Leaving `async with` is `shutdown` with no grace. But a handler whose peer has already left
    gets a second to finish. If it still has messages to take, it goes on for as long as it takes
    one within each `close_timeout`.

    Attributes:
        port: The port that it listens on.
        connections: The connections whose handlers are running, by `Connection.id`.
    """

    def __init__(self, handler: Handler, listener: Listener) -> None:
        self._connections: dict[str, Connection] = {}
        self.port = listener.port
        self.connections: Mapping[str, Connection] = MappingProxyType(self._connections)
        self._listener = listener
        self._driver = current_driver()
        self._handler = handler
        self._context = contextvars.copy_context()
        self._cancel: dict[Connection, Stop] = {}  # of handlers that have not returned
        self._exempt: set[Connection] = set()  # of handlers that have called `shutdown`
        self._exempt_seconds = _MIN_GRACE_SECONDS
        self._changed = self._driver.waiters()
        self._closing = Flag(self._driver)
        self._closed = Flag(self._driver)
        listener._hand_over = self._start

    @staticmethod
    def of(connection: Connection) -> "Server | None":
        """The server that is handling `connection`, if any, whose `wait_closing` it can await."""
        return _servers.get(connection)

    def _start(self, connection: Connection) -> None:
        self._connections[connection.id] = connection
        run = partial(self._run, connection)
        self._cancel[connection] = self._driver.spawn(run, self._context.copy())

    async def _run(self, connection: Connection) -> None:
        peer = connection._session.peer
        peer_left = True
        _handling.set(connection)
        _servers[connection] = self
        try:
            async with connection:
                try:
                    await self._driver.call_program(self._handler, connection)
                except Exception:
                    peer_left = not connection.is_connected
                    raise
                del self._cancel[connection]
                self._changed.wake_all()
        except Exception as error:
            cut_off = self._closing.is_set and isinstance(error, ClosedError)  # by `shutdown`
            if peer_left and (cut_off or isinstance(error, BrokenError | EndOfQueue)):
                log("info", "a handler's peer went away", peer=peer, reason=str(error))
            else:
                log("error", "a handler failed", peer=peer, id=connection.id, exc_info=error)
        finally:
            self._cancel.pop(connection, None)
            del self._connections[connection.id], _servers[connection]
            self._changed.wake_all()

    async def serve_forever(self) -> None:
        """Wait until `shutdown` has finished."""
        self._driver.check_thread()
        await self._closed.wait()
        with anyio.move_on_after(self._exempt_seconds):
            await self._until(lambda: not self._cancel)

    async def wait_closing(self) -> None:
        """Wait until `shutdown` has begun. It tells a handler to finish up."""
        self._driver.check_thread()
        await self._closing.wait()

    async def shutdown(self, grace: float = 0.0) -> None:
        """Stop accepting, give handlers `grace` seconds to return, and cancel the rest.

        A cancelled handler's connection is aborted. One that has returned still gets its
        `close_timeout` to deliver what it sent. If this is cancelled, every connection is aborted.

        A handler that calls this is exempt from cancellation, and `serve_forever` then gives it
        `grace` more seconds to return, or at least one.
        """
        if not grace >= 0:
            raise ValueError(f"grace must be seconds from 0 up, not {grace!r}")
        self._driver.check_thread(waits=bool(self._connections))
        exempt: set[Connection] = set()
        if (caller := _handling.get()) is not None and caller in self._cancel:
            (exempt := self._exempt).add(caller)
            self._exempt_seconds = max(self._exempt_seconds, grace)
            self._changed.wake_all()
        self._begin_closing()
        try:
            with anyio.move_on_after(grace):
                await self._until(lambda: self._cancel.keys() <= exempt)
            for connection in self._cancel.keys() - exempt:
                if not connection.is_connected and (unread := _unread(connection)):
                    event = "cancelled a handler before it had taken all that its peer sent"
                    log("warning", event, peer=connection._session.peer, messages=unread)
                self._cancel[connection]()
            await self._until(lambda: exempt.issuperset(self._connections.values()))
            await self._listener.aclose()
        except BaseException:
            self._abort()
            raise
        finally:
            self._closed.set()

    def _begin_closing(self) -> None:
        self._listener.close()
        self._closing.set()

    def _abort(self) -> None:
        self._begin_closing()
        for cancel in self._cancel.values():
            cancel()
        for connection in self._connections.values():
            connection.abort()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def _let_departed_peers_be_heard(self) -> None:
        """A peer that has closed believes that its messages were delivered, and cannot resend."""

        def backlogs() -> dict[Connection, int]:
            return {each: _unread(each) for each in self._cancel if not each.is_connected}

        patience = max(self._listener._config.close_timeout, _MIN_GRACE_SECONDS)
        before = backlogs()
        deadline = anyio.current_time() + (patience if any(before.values()) else _MIN_GRACE_SECONDS)
        while before and (left := deadline - anyio.current_time()) > 0:
            with anyio.move_on_after(min(left, _MIN_GRACE_SECONDS)):
                await self._until(lambda: all(each.is_connected for each in self._cancel))
            now = backlogs()
            if any(unread != before.get(each, 0) for each, unread in now.items()):
                deadline = anyio.current_time() + patience
            before = now

    async def __aenter__(self) -> Self:
        return self

    def _exit_at_once(self) -> None:
        if not self._listener._driver.inherited:
            self._abort()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._listener._driver.inherited:
            return
        try:
            if kind is None:
                self._begin_closing()
                await self._driver.pause()  # for handlers that `wait_closing`
                await self._let_departed_peers_be_heard()
                await self.shutdown()
        finally:
            self._abort()
            await despite_cancellation(self.shutdown)


def _unread(connection: Connection) -> int:
    return sum(pair.receiver.flow.unread for pair in connection._queues.pairs)


def serve(
    handler: Handler,
    host: str = "127.0.0.1",
    port: int | None = None,
    *,
    config: Config | None = None,
) -> Opening[Server]:
    """Listen, and run `handler(connection)` in a task for each connection.

    The other arguments are those of `listen`.
    """
    if not callable(handler):
        raise TypeError(f"the handler must be an async function, not {type(handler).__name__}")
    address, settings = address_to_listen_on(host, port), config_or_default(config)

    async def open() -> Server:
        return Server(handler, await open_listener(address, settings, services.kind_of(handler)))

    return Opening("aiordma.serve", open())
