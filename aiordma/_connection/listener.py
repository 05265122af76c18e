"""`listen`: accepting sockets, and running each handshake in a task of its own."""

import errno
import itertools
import math
import os
import socket
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Self

import anyio

from .._base import fork
from .._base.address import DEFAULT_PORT, Address, is_loopback, parse_address
from .._base.config import Config, config_or_default
from .._base.errors import BusyError, ClosedError, ConnectError, ProtocolError, VersionError
from .._base.log import address_text, log
from .._base.secret import Secret, secret_of
from .._loop import Driver, Flag, Stop, current_driver, public_call
from .._loop.opening import Opening
from .._protocol.handshake import ASTRAY, Attach, Hello
from .._session.shares import Pool, Share
from .._transports import sockets
from .._transports.handshake import Doors, Handshake
from .._transports.stream import SocketStream
from .connection import Connection
from .descriptors import OUT_OF_DESCRIPTORS, room_for_a_client
from .negotiate import attempt, authenticate, negotiate

_LISTENER_BYTES = 1 << 30
_MAX_UNAUTHENTICATED = 1024  # past it, the oldest is sent away
_IDLER_SECONDS = 1.0  # when descriptors run out, one that is this old may be sent away too
_BACK_OFF_SECONDS = 0.05
_SECONDS_BETWEEN_WARNINGS = 60


class _Stranger(NamedTuple):
    """A client that has not proved the secret yet."""

    accepted_at: float
    scope: "anyio.CancelScope"  # cancelling it sends the client away, to dial again


def listener_bytes(config: Config) -> int:
    return config.listener_bytes or max(_LISTENER_BYTES, 4 * config.queue_bytes)


class Listener:
    """Accepts connections from peers that have its secret. Get one from `listen`.

    `async for` accepts until it is closed. It closes by itself when its loop ends.

    Attributes:
        port: The port that it listens on.
    """

    def __init__(
        self,
        driver: Driver,
        listening: list[socket.socket],
        config: Config,
        secret: Secret,
        service: str,
        doors: Doors | None = None,  # of one that has closed, for which it takes further sockets
    ) -> None:
        self.port: int = listening[0].getsockname()[1]
        self._driver = driver
        self._config = config
        self._secret = secret
        self._service = service
        self._ready: deque[Connection] = deque()
        self._acceptors = self._driver.waiters()
        self._handshakes: dict[socket.socket, Stop] = {}
        self._unauthenticated: dict[socket.socket, _Stranger] = {}
        self._idle = self._driver.waiters()
        self._doors = Doors() if doors is None else doors
        self._takes_clients = doors is None
        self._admitted = 0
        self._pool = Pool(self._driver, listener_bytes(config))
        self._warned_at = -math.inf
        self._closed: str | None = None
        self._hand_over: Callable[[Connection], None] = self._queue_for_accept
        self._watches: dict[socket.socket, Stop] = {}
        for sock in listening:
            self._watch(sock)
        self._has_closed = Flag(self._driver)
        self._driver.spawn(partial(_close_with_the_loop, weakref.ref(self), self._has_closed))
        fork.notify(self)

    @public_call
    async def accept(self) -> Connection:
        """Wait for the next connection. If cancelled, it takes none.

        Raises:
            ClosedError: the listener is closed.
        """
        while self._closed is None:
            if self._ready:
                return self._ready.popleft()
            await self._acceptors.wait()
        raise ClosedError(self._closed)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except ClosedError:
            raise StopAsyncIteration from None

    def close(self) -> None:
        """Stop listening. Connections that `accept` has returned go on; the rest are aborted."""
        if self._closed is not None:
            return
        self._driver.check_thread(waits=False)
        self._closed = "the listener is closed"
        driver, settings = self._driver, (self._config, self._secret, self._service, self._doors)
        self._doors.listen_again = lambda sock: Listener(driver, [sock], *settings).close
        for sock, stop in self._watches.items():
            stop()
            sock.close()
        for stop in self._handshakes.values():
            stop()
        while self._ready:
            self._ready.pop().abort()
        self._acceptors.wake_all()
        self._has_closed.set()

    async def aclose(self) -> None:
        """`close`, and wait for the handshakes that it cut short."""
        self.close()
        while self._handshakes and not self._driver.was_interrupted:  # when one may be lost
            await self._idle.wait()

    async def __aenter__(self) -> Self:
        return self

    def _exit_at_once(self) -> None:
        self.close()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.aclose()

    def _forked(self) -> None:
        self._closed = "the listener belongs to the parent process"
        self._driver.inherited = True
        self._handshakes = {}

    def _watch(self, listening: socket.socket) -> None:
        readable = partial(self._accept_sockets, listening)
        self._watches[listening] = self._driver.watch(listening.fileno(), readable)

    def _accept_sockets(self, listening: socket.socket) -> None:
        for _ in range(64):
            try:
                sock = sockets.accept(listening)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    return self._back_off(listening, error)
                continue  # that client's own failure
            self._handshakes[sock] = self._driver.spawn(partial(self._greet, sock))

    def _back_off(self, listening: socket.socket, error: OSError) -> None:
        """Stop accepting for a moment. The socket stays readable, so watching it would spin."""
        self._make_room(error.strerror, idlers=8)
        self._watches[listening]()
        resume = partial(self._watch, listening)
        self._watches[listening] = self._driver.call_later(_BACK_OFF_SECONDS, resume)

    def _make_room(self, reason: str | None, idlers: int) -> None:
        """Send away only a few at a time, since in a crowd honest clients are slow too."""
        for stranger in itertools.islice(self._unauthenticated.values(), idlers):
            if time.monotonic() - stranger.accepted_at > _IDLER_SECONDS:
                stranger.scope.cancel()
        if time.monotonic() >= self._warned_at + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log("warning", "cannot accept for now; see `ulimit -n`", reason=reason)

    async def _greet(self, sock: socket.socket) -> None:
        if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
            self._unauthenticated.pop(next(iter(self._unauthenticated))).scope.cancel()
        stranger = self._unauthenticated[sock] = _Stranger(time.monotonic(), anyio.CancelScope())
        peer = "a client"
        try:
            with ExitStack() as undo, attempt("no connection", self._config.connect_timeout):
                driver = current_driver()  # the connection's own
                stream = SocketStream(driver, sock)
                undo.callback(stream.abort)
                undo.callback(driver.fail, ClosedError("the handshake has ended"))
                peer = address_text(stream.peer_address)
                handshake = Handshake(
                    driver,
                    stream,
                    self._config,
                    initiator=False,
                    doors=self._doors,
                    service=self._service,
                )
                with stranger.scope:
                    first = await self._authenticate(handshake)
                self._unauthenticated.pop(sock, None)
                if stranger.scope.cancelled_caught:
                    await handshake.refuse("too many clients are dialling the listener", "later")
                elif isinstance(first, Attach):
                    await self._attach(handshake, first, stream)
                elif first is not None:
                    connection = await self._admit(handshake)
                    undo.pop_all()
                    self._offer(connection)
        except BusyError:
            self._make_room(os.strerror(errno.EMFILE), idlers=1)
        except ConnectError as error:
            log("warning", "turned a client away", peer=peer, reason=str(error))
        except Exception:
            log("error", "a handshake failed unexpectedly", peer=peer, exc_info=True)
        finally:
            self._handshakes.pop(sock, None)
            self._unauthenticated.pop(sock, None)
            self._idle.wake_all()

    async def _authenticate(self, handshake: Handshake) -> Hello | Attach | None:
        """Return the client's first record, or None for a port probe, as health checks make."""
        either: Any = Hello | Attach
        try:
            first: Hello | Attach = await handshake.receive(either)
        except (ProtocolError, VersionError):
            with suppress(OSError):
                await handshake.send(None)  # our preamble, so that another version can say which
            raise
        except (EOFError, ConnectionResetError):
            return None
        if isinstance(first, Hello):
            if not self._takes_clients:
                return None
            await authenticate(handshake, self._secret, first)
        return first

    async def _attach(self, handshake: Handshake, attach: Attach, stream: SocketStream) -> None:
        """Behind a load balancer it is often for another server, which is no fault."""
        if (admit := self._doors.get(attach.connection)) is None:
            await handshake.refuse(ASTRAY, "connection")
        elif not admit(attach, stream):
            await handshake.refuse("the listener has no room for a further socket", "connection")

    async def _admit(self, handshake: Handshake) -> Connection:
        # A connection that has ended still holds its messages until it is accepted.
        if self._admitted + len(self._ready) >= self._config.max_connections:
            ended = sum(waiting._session.freed.is_set for waiting in self._ready)
            if self._admitted + ended >= self._config.max_connections:
                reason = f"the listener is at max_connections ({self._config.max_connections})"
                await handshake.refuse(reason, "connection")
                raise ConnectError(reason)
        with ExitStack() as undo:
            self._admitted += 1
            undo.callback(self._left)
            undo.callback((share := Share(self._pool)).close)
            try:
                with room_for_a_client():
                    connection = await negotiate(handshake, share)
            except BusyError:
                await handshake.refuse(OUT_OF_DESCRIPTORS, "later")
                raise
            undo.pop_all()
        connection._session.when_freed(self._left)
        return connection

    def _left(self) -> None:
        self._admitted -= 1

    def _offer(self, connection: Connection) -> None:
        if self._closed is not None:
            connection.abort()
        else:
            self._hand_over(connection)

    def _queue_for_accept(self, connection: Connection) -> None:
        self._ready.append(connection)
        self._acceptors.wake()


def listen(
    host: str = "127.0.0.1", port: int | None = None, *, config: Config | None = None
) -> Opening[Listener]:
    """Listen for connections, which the program then accepts from the `Listener`.

    Args:
        host: ``"0.0.0.0"`` or ``"::"`` accepts from other hosts, and ``""`` is every address.
        port: It is 7471 by default, and 0 picks a free one.

    Raises:
        OSError: the address cannot be bound.
    """
    address = address_to_listen_on(host, port)
    return Opening("aiordma.listen", open_listener(address, config_or_default(config)))


def address_to_listen_on(host: str, port: int | None) -> Address:
    # A port in `host` beside an explicit 7471 is not an error, since programs pass that on as
    # their own default.
    address = parse_address(host, None if port == DEFAULT_PORT else port)
    if port == DEFAULT_PORT != address[1]:
        message = f"the address {host!r} and the port {port} disagree, and {address[1]} is used"
        warnings.warn(f"{message}; give the port once", stacklevel=3)
    return address


async def open_listener(address: Address, config: Config, service: str = "") -> Listener:
    secret = secret_of(config)
    listening = await sockets.bind(*address)
    if config.insecure and not all(is_loopback(sock.getsockname()[0]) for sock in listening):
        log(
            "warning",
            "listening beyond loopback with no secret, so anyone who reaches it can connect",
            address=address_text(listening[0].getsockname()[:2]),
            remedy="leave out insecure, and AIORDMA_INSECURE",
        )
    listener = Listener(current_driver(), listening, config, secret, service)
    try:
        await listener._driver.pause()  # or its task could be cancelled before it had begun
    except BaseException:
        listener.close()
        raise
    return listener


async def _close_with_the_loop(listener: Callable[[], Listener | None], closed: Flag) -> None:
    """A loop that ends cancels its tasks. If one is only dropped, the listener must be free too."""
    try:
        await closed.wait()
    except anyio.get_cancelled_exc_class():
        if (alive := listener()) is not None:
            alive.close()
        raise
