"""Making the TCP link, during the handshake."""

import socket

import anyio

from ..._base.interruptions import raise_if_from_signal
from ..._protocol.handshake import Ready, Record
from .. import sockets
from ..handshake import Handshake
from ..link import Link
from ..stream import SocketStream
from ..stream_link import StreamLink
from .door import DIAL_ERRORS, WATCH, Door
from .link import TcpLink

_WATCH_SECONDS = 1.0  # or a few round trips: a connection can do without that socket


class Sockets(Record, frozen=True):
    """The most lanes that this side allows. None if it has only a stream, as after `upgrade`."""

    lanes: int | None


async def open_link(handshake: Handshake) -> Link:
    """Called on both sides. Frames use the socket or stream that the handshake has run over."""
    stream, config = handshake.stream, handshake.config
    if not isinstance(stream, SocketStream):
        await handshake.swap(Sockets(None))
        return StreamLink(handshake)
    door = Door(handshake, stream)
    watch: list[socket.socket] = []
    door.takes = lambda number, sock: number == WATCH
    door.taken = lambda number, sock: watch.append(sock)
    try:
        theirs = await handshake.swap(Sockets(config.tcp_lanes))
        if theirs.lanes is not None:
            if door.dials:
                watch += await _dial_watch_socket(door, stream.socket, config.connect_timeout)
            await handshake.swap(Ready())
        lanes = max(0, min(config.tcp_lanes, theirs.lanes or 0))
        return TcpLink(handshake, stream, door, watch[0] if watch else None, lanes)
    except BaseException:
        door.close()
        for sock in watch:
            sock.close()
        raise


async def _dial_watch_socket(
    door: Door, frames: socket.socket, connect_timeout: float
) -> list[socket.socket]:
    patience = _WATCH_SECONDS + 4 * sockets.tcp_info(frames).round_trip
    with anyio.move_on_after(min(patience, connect_timeout / 4)):
        try:
            return [await door.dial(WATCH)]
        except DIAL_ERRORS as error:
            raise_if_from_signal(error)
    return []
