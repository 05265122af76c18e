"""`connect` and `upgrade`: making a connection by dialling, or over the program's own stream."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from anyio.abc import ByteStream

from .._base.address import Address, parse_peer_address
from .._base.backoff import FIRST_SECONDS, Backoff
from .._base.config import Config, config_or_default
from .._base.errors import AuthError, BusyError, ClosedError, ConnectError, VersionError
from .._base.log import address_text
from .._base.secret import secret_of
from .._loop import Driver, current_driver
from .._loop.opening import Opening
from .._transports import sockets
from .._transports.handshake import Handshake
from .._transports.stream import SocketStream, adopt
from .connection import Connection
from .negotiate import as_connect_error, attempt, authenticate, negotiate, slow_handshake


def connect(
    host: str,
    port: int | None = None,
    *,
    config: Config | None = None,
    wait_for_ready: bool = False,
) -> Opening[Connection]:
    """Connect to a listener.

    Args:
        host: It may hold the port: ``"node1:7471"``, ``"[::1]:7471"`` or ``"aiordma://node1"``.
        port: It is 7471 by default.
        wait_for_ready: Keep trying until `connect_timeout`, for a peer that may not be up yet.

    Raises:
        ConnectError: no connection came about within `connect_timeout`, or the peer speaks another
            version of the protocol.
        AuthError: the two sides do not hold the same secret.
    """
    address = parse_peer_address(host, port)
    dialling = _Dialling(address, config_or_default(config))
    return Opening("aiordma.connect", dialling.keep_trying(wait_for_ready))


class _Dialling:
    """One call of `connect`. It notes how far it has come, so that a timeout names its cause."""

    def __init__(self, address: Address, config: Config) -> None:
        self._address, self._config = address, config
        self._silence = ""

    async def keep_trying(self, wait_for_ready: bool) -> Connection:
        what = f"cannot connect to {address_text(self._address)}"
        timeout, failure = self._config.connect_timeout, ""
        backoff, when_busy = Backoff(FIRST_SECONDS), Backoff(1.0)
        with anyio.move_on_after(timeout):
            while True:
                try:
                    with as_connect_error(what), _new_driver() as driver:
                        return await self._try_once(driver)
                except ConnectError as error:
                    if isinstance(error, BusyError):
                        backoff = when_busy
                    elif not wait_for_ready or isinstance(error, AuthError | VersionError):
                        raise
                    failure = f"{error} (it was tried for connect_timeout, {timeout:g} s)"
                await anyio.sleep(backoff.next_delay())
        raise ConnectError(failure or f"{what}: {self._silence}")

    async def _try_once(self, driver: Driver) -> Connection:
        config = self._config
        timeout = config.connect_timeout
        self._silence = f"the name was not looked up within connect_timeout ({timeout:g} s)"
        addresses = await sockets.resolve(*self._address)
        self._silence = (
            f"nothing answered at that port within connect_timeout ({timeout:g} s); "
            "is the host up, and does its firewall let that port in?"
        )
        sock = await _dial(driver, addresses, timeout)
        self._silence = slow_handshake(timeout)
        stream = SocketStream(driver, sock)
        return await _establish(Handshake(driver, stream, config, initiator=True))


def upgrade(
    stream: ByteStream | tuple[asyncio.StreamReader, asyncio.StreamWriter],
    *,
    initiator: bool,
    config: Config | None = None,
) -> Opening[Connection]:
    """Make a connection over a stream that the program already has, and take the stream over.

    The other end is an `upgrade` too, or a listener. If neither shm nor verbs works, messages use
    the stream. If the handshake fails, the stream is closed, and the errors are those of `connect`.

    Verbs is not encrypted, so over TLS it is taken only if both sides name it in `transports`.
    Otherwise no data leaves the host outside TLS.

    Args:
        stream: An asyncio ``(reader, writer)`` pair or an anyio `ByteStream`, TLS included.
        initiator: True at one end, and False at the other.
    """
    settings = config_or_default(config)

    async def open() -> Connection:
        what = "cannot upgrade the stream"
        with attempt(what, settings.connect_timeout), _new_driver() as driver:
            handshake = Handshake(driver, adopt(driver, stream), settings, initiator=initiator)
            return await _establish(handshake)

    return Opening("aiordma.upgrade", open())


@contextmanager
def _new_driver() -> Iterator[Driver]:
    """For one attempt. If that fails at any line, the loop is left watching none of its sockets."""
    driver = current_driver()
    try:
        with driver.guard:
            yield driver
    except BaseException:
        driver.fail(ClosedError("the handshake has ended"))
        raise


async def _establish(handshake: Handshake) -> Connection:
    try:
        await authenticate(handshake, secret_of(handshake.config))
        return await negotiate(handshake)
    except BaseException:
        handshake.stream.abort()
        raise


async def _dial(driver: Driver, addresses: list[tuple[int, Any]], timeout: float) -> socket.socket:
    failure = "no answer"
    for index, (family, address) in enumerate(addresses):
        # An address that stays silent must leave time for the next.
        last = index == len(addresses) - 1
        with anyio.move_on_after(None if last else timeout / 2 / len(addresses)):
            try:
                return await sockets.dial(driver, family, address)
            except ConnectionRefusedError:
                failure = "connection refused; is an aiordma listener running on that address?"
            except OSError as error:
                failure = str(error)
                if address[0].startswith("fe80:") and not address[3]:
                    failure = f'a link-local address needs its interface, as "[{address[0]}%eth0]"'
    raise ConnectError(failure)
