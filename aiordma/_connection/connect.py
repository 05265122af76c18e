"""`connect` and `upgrade`: making a connection by dialling, or over the program's own stream."""

import asyncio
import socket
from typing import Any

import anyio
from anyio.abc import ByteStream

from .._base.address import parse_peer_address
from .._base.config import Config, config_or_default
from .._base.errors import AuthError, ConnectError, VersionError
from .._base.log import address_text
from .._loop import Driver, current_driver
from .._loop.opening import Opening
from .._protocol.handshake import Attach, Ready
from .._transports import sockets
from .._transports.handshake import Handshake
from .._transports.stream import adopt, over_socket
from .connection import Connection
from .negotiate import attempt, authenticate, negotiate

_RETRY_SECONDS = 0.05


def connect(
    host: str,
    port: int | None = None,
    *,
    config: Config | None = None,
    wait_for_ready: bool = False,
) -> Opening[Connection]:
    """Connect to a listener. `await` it, or use `async with` to have it closed as well.

    Args:
        host: It may hold the port: ``"node1:7471"``, ``"[::1]:7471"`` or ``"aiordma://node1"``.
        port: 7471 by default.
        wait_for_ready: Keep trying until `connect_timeout`, for a peer that may not be up yet.

    Raises:
        ConnectError: no connection came about within `connect_timeout`, or the peer speaks
            another version of the protocol.
        AuthError: the two sides do not hold the same secret.
    """
    address = parse_peer_address(host, port)
    settings = config_or_default(config)

    async def open(timeout: float) -> Connection:
        driver = current_driver()
        with attempt(f"cannot connect to {address_text(address)}", timeout):
            sock = await _dial(driver, *address, timeout)
            family, listener = sock.family, sock.getpeername()

            async def second_socket(token: bytes) -> socket.socket:
                return await _attach(driver, family, listener, token, settings)

            stream = await over_socket(driver, sock)
            return await _establish(
                Handshake(driver, stream, settings, initiator=True, second_socket=second_socket)
            )

    async def keep_trying(timeout: float) -> Connection:
        failure = f"cannot connect to {address_text(address)}: no answer"
        with anyio.move_on_after(timeout):
            while True:
                try:
                    return await open(timeout)
                except (AuthError, VersionError):
                    raise
                except ConnectError as error:
                    failure = str(error)
                await anyio.sleep(_RETRY_SECONDS)
        raise ConnectError(f"{failure} (it was tried for connect_timeout, {timeout:g} s)")

    dial = keep_trying if wait_for_ready else open
    return Opening("aiordma.connect", dial(settings.connect_timeout))


def upgrade(
    stream: ByteStream | tuple[asyncio.StreamReader, asyncio.StreamWriter],
    *,
    initiator: bool,
    config: Config | None = None,
) -> Opening[Connection]:
    """Make a connection over a stream that the program already has, and take the stream over.

    If neither shm nor verbs works, messages use that stream. If the handshake fails, it is closed.

    Args:
        stream: An asyncio ``(reader, writer)`` pair or an anyio `ByteStream`, TLS included.
        initiator: True at one end, and False at the other.
    """
    settings = config_or_default(config)

    async def open() -> Connection:
        driver = current_driver()
        with attempt("cannot upgrade the stream", settings.connect_timeout):
            handshake = Handshake(driver, adopt(driver, stream), settings, initiator=initiator)
            return await _establish(handshake)

    return Opening("aiordma.upgrade", open())


async def _establish(handshake: Handshake) -> Connection:
    try:
        await authenticate(handshake)
        return await negotiate(handshake)
    except BaseException:
        handshake.stream.abort()
        raise


async def _dial(driver: Driver, host: str, port: int, timeout: float) -> socket.socket:
    addresses = await sockets.resolve(host, port)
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
    raise ConnectError(failure)


async def _attach(
    driver: Driver, family: int, listener: Any, token: bytes, config: Config
) -> socket.socket:
    """Dial the second socket, for TCP frames. `token` tells the listener whose it is."""
    stream = await over_socket(driver, await sockets.dial(driver, family, listener))
    try:
        handshake = Handshake(driver, stream, config, initiator=True)
        await handshake.send(Attach(token))
        await handshake.receive(Ready)
        return stream.detach_socket()
    finally:
        stream.abort()
