"""At a listener: matching the socket that a client dials for TCP frames with its handshake."""

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._base.errors import BusyError, ConnectError
from .._loop import Driver
from .._protocol.handshake import Ready
from .._transports import sockets
from .._transports.handshake import Handshake

OUT_OF_DESCRIPTORS = "the listener is out of file descriptors; raise `ulimit -n` there"
_HEADROOM = 4  # descriptors that must stay free, so that the listener can go on accepting


class SecondSockets:
    """Each handshake holds a spare descriptor until its second socket takes that place.

    Otherwise a crowd's first sockets could take every descriptor, and nobody would get in.
    """

    def __init__(self, driver: Driver) -> None:
        self._spares: dict[bytes, socket.socket] = {}
        self._arrived: dict[bytes, socket.socket] = {}
        self._attaching: set[bytes] = set()
        self._attached = driver.waiters()

    @contextmanager
    def expecting(self, token: bytes) -> Iterator[None]:
        """Around a handshake. Raises `BusyError` if descriptors are short, before or during it."""
        try:
            with ExitStack() as probes:
                for _ in range(_HEADROOM):
                    probes.enter_context(sockets.placeholder())
                self._spares[token] = sockets.placeholder()
            yield
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise BusyError(OUT_OF_DESCRIPTORS) from None
            raise
        finally:
            for held in (self._spares, self._arrived):
                if (sock := held.pop(token, None)) is not None:
                    sock.close()

    async def attach(self, handshake: Handshake, token: bytes) -> None:
        """`handshake` is on a new socket, which says that it is the second one for `token`."""
        if token not in self._spares or token in self._attaching:
            await handshake.refuse("no such connection is being made here", "later")
            raise ConnectError("it sent an unknown token")
        self._attaching.add(token)
        try:
            await handshake.send(Ready())
            if (spare := self._spares.pop(token, None)) is not None:
                spare.close()
                self._arrived[token] = handshake.stream.detach_socket()
        finally:
            self._attaching.discard(token)
            self._attached.wake_all()

    async def claim(self, token: bytes) -> socket.socket | None:
        """Take the socket that the client dialled, or None if it dialled none.

        The client says that it is ready only after its second socket was acknowledged. So if none
        has come by now, the client is an `upgrade`, which has only its one stream.
        """
        while token in self._attaching:
            await self._attached.wait()
        return self._arrived.pop(token, None)
