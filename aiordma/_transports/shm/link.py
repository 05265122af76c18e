"""The shm link: frames go through a ring in shared memory, and an eventfd wakes the reader."""

import socket
from functools import partial

from ..._base import fork
from ..._base.raw import Memory
from ..._loop import Stop, nothing
from ..._protocol.frames import Part
from ..handshake import Handshake
from ..link import Link, LinkStatistics, Sink
from .attachment import Attachment
from .direct import ShmAccess
from .ring import Ring, SharedGrants


class ShmLink(Link):
    """The `Link` that `rendezvous.py` returns. A send is taken whole or refused.

    The end of the handshake socket shows that the peer has gone. What the ring holds is delivered
    before the loss is reported.
    """

    max_piece = 1 << 19  # several fit in the ring, so that both sides copy at once
    max_whole = (1 << 20) + 4096  # an array of 1 MiB, with its header
    all_or_nothing = True
    direct: ShmAccess

    def __init__(
        self,
        handshake: Handshake,
        sock: socket.socket,
        segment: Memory,
        attachment: Attachment,
        own_wakeup_fd: fork.WithheldFd,
        peer_wakeup_fd: fork.WithheldFd,
    ) -> None:
        self._driver = handshake.driver
        self._stream = handshake.stream
        self._wakeup_fds = own_wakeup_fd, peer_wakeup_fd
        self._ring = Ring(
            segment, handshake.initiator, own_wakeup_fd.fileno(), peer_wakeup_fd.fileno()
        )
        table, peer_left = (
            SharedGrants(segment, handshake.initiator),
            partial(self._stream_ended, EOFError()),
        )
        self.direct = ShmAccess(self._driver, sock, table, attachment, peer_left)
        self._attachment = attachment
        self._stop_watching: Stop = nothing
        self._closed = False
        self.try_send = self._ring.try_send  # type: ignore[method-assign]
        self.poll = self._ring.poll  # type: ignore[method-assign]

    def forked(self) -> None:
        self._closed = True
        self._ring.close()
        self.direct.forked()

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._stop_watching = self._driver.watch(self._wakeup_fds[0].fileno(), self._ring.woken)
        self._stream.watch_for_end(self._stream_ended)
        self.direct.watch()
        self._ring.start(sink.parser.feed, sink.writable, sink.link_lost)

    def try_send(self, *parts: Part) -> int:
        """`__init__` replaces this with the ring's own method, to save a Python call."""
        return self._ring.try_send(*parts)

    def _stream_ended(self, cause: Exception) -> None:
        self._ring.poll()
        if not self._closed:
            self._sink.link_lost(cause)

    def direct_bytes(self) -> int:
        return self.direct.copied_bytes

    def statistics(self) -> LinkStatistics:
        return LinkStatistics(
            wakeups=self._ring.wakeups,
            cross_memory_bytes=self._attachment.copier.attached_bytes,
            cross_memory_declined=self._attachment.explain(),
        )

    def abort(self) -> None:
        self._closed = True
        self.direct.close()
        self._stop_watching()
        self._ring.close()
        for wakeup_fd in self._wakeup_fds:
            wakeup_fd.close()
        self._stream.abort()
