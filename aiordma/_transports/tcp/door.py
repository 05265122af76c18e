"""A connection's further sockets: the initiator dials them, and the listener lets them in."""

import hmac
import socket
from collections.abc import Callable
from contextlib import ExitStack

from ..._base.errors import AuthError, ConnectError, ProtocolError
from ..._base.interruptions import raise_if_from_signal
from ..._loop import Stop, nothing
from ..._protocol.handshake import PREAMBLE, Attach, Proof, encode
from .. import sockets
from ..handshake import Handshake
from ..link import Declined
from ..stream import SocketStream

WATCH = 0  # the number of the watch socket. Lanes have the others, rising
DIAL_ERRORS = OSError, EOFError, ConnectError, ProtocolError, Declined
_REMEMBERED = 256  # numbers, since sockets that are dialled together arrive in any order


class Door:
    """Each socket shows a token for its number, which serves once, and gets another in return.

    So it is known to be from the peer, and to have reached this connection's own listener.

    Attributes:
        takes: At a listener, it is asked whether a socket with that number is wanted.
        taken: It is then given the socket.
    """

    takes: Callable[[int, socket.socket], bool]
    taken: Callable[[int, socket.socket], object]

    def __init__(self, handshake: Handshake, stream: SocketStream) -> None:
        frames = stream.socket
        self.dials = handshake.initiator
        self._driver, self._config, self._keys = handshake.driver, handshake.config, handshake.keys
        self._doors = handshake.doors
        self._family, self._peer = frames.family, frames.getpeername()
        self.own_address, self.peer_address = stream.local_address, stream.peer_address
        self._local = frames.getsockname()
        self._floor, self._used = -1, set[int]()
        if self._doors is not None:
            self._doors[self._keys.connection_id] = self._admit

    def close(self) -> None:
        if self._doors is not None:
            self._doors.pop(self._keys.connection_id, None)

    def open_side_door(self) -> tuple[int, Stop]:
        """A port for further sockets if the listener has closed, or else 0, and what closes it."""
        if self._doors is None or self._doors.listen_again is None:
            return 0, nothing
        with ExitStack() as undo:
            sock = undo.enter_context(sockets.new_socket(self._family))
            sock.bind((self._local[0], 0, *self._local[2:]))
            sock.listen(socket.SOMAXCONN)
            opened = sock.getsockname()[1], self._doors.listen_again(sock)
            undo.pop_all()
        return opened

    def _token(self, side: str, number: int) -> bytes:
        return self._keys.token(f"tcp {side} {number}")

    def _answer(self, number: int) -> bytes:
        return PREAMBLE + encode(Proof(self._token("acceptor", number)))

    async def dial(self, number: int, port: int = 0) -> socket.socket:
        """Raises one of `DIAL_ERRORS` if the socket cannot be had."""
        address = self._peer[0], port or self._peer[1], *self._peer[2:]
        stream = SocketStream(self._driver, await sockets.dial(self._driver, self._family, address))
        try:
            handshake = Handshake(self._driver, stream, self._config, initiator=True)
            id = self._keys.connection_id
            await handshake.send(Attach(id, number, self._token("initiator", number)))
            proof = await handshake.receive(Proof, reads_ahead=False)  # chunks may follow
            if not hmac.compare_digest(proof.digest, self._token("acceptor", number)):
                raise AuthError("what answered does not have the secret")
        except BaseException:
            stream.abort()
            raise
        return stream.detach()

    def _admit(self, attach: Attach, stream: SocketStream) -> bool:
        number = attach.number
        is_fresh = number > self._floor and number not in self._used
        if not (is_fresh and hmac.compare_digest(attach.token, self._token("initiator", number))):
            raise ConnectError("it sent a wrong token for a further socket, or one that was used")
        self._used.add(number)
        if len(self._used) > _REMEMBERED:
            self._floor = min(self._used)
            self._used.remove(self._floor)
        if not self.takes(number, stream.socket):
            return False
        stream.socket.send(self._answer(number), socket.MSG_NOSIGNAL)  # a new socket takes it all
        with self._driver.guard:  # the connection's, since this is the listener's task
            try:
                self.taken(number, stream.detach())
            except OSError as error:  # it has been closed, as the peer will find
                raise_if_from_signal(error)
        return True
