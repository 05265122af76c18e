"""The TCP link: frames on one socket."""

import socket
from contextlib import ExitStack, suppress

from ..._base.errors import TransferError
from ..._base.interruptions import raise_if_from_signal
from ..._loop import Stop, nothing
from ..._protocol.frames import Part
from ..handshake import Handshake
from ..link import Link, LinkStatistics, Sink
from ..stream import SocketStream
from .door import Door
from .lookout import Lookout
from .pace import Throttle
from .pipe import Pipe
from .spreader import Spreader

_HOLD_SECONDS = 1.0
_TRICKLE = 8 << 10  # bytes a second: less than a kernel with a backlog would send


class TcpLink(Link):
    """The `Link` over a non-blocking socket. It has no direct access, but may have lanes.

    What had arrived is delivered before a loss is reported.
    """

    def __init__(
        self,
        handshake: Handshake,
        stream: SocketStream,
        door: Door,
        watch: socket.socket | None,
        most_lanes: int,
    ) -> None:
        driver, config, sock = handshake.driver, handshake.config, stream.socket
        self._driver, self._stream, self._socket, self._door = driver, stream, sock, door
        self._leftover = handshake.leftover()
        self._pipe = pipe = Pipe(self, sock)
        self.try_send = pipe.try_send  # type: ignore[method-assign]
        self.try_send_paced = pipe.try_send_paced
        self._throttle = Throttle(sock)
        self.max_piece = pipe.piece = self._throttle.pace.piece
        self._peer_timeout = timeout = config.peer_timeout
        self._lookout = Lookout(driver, pipe, sock, watch, timeout, self._give_up, self._hold)
        self.heard_from_peer, self.sending = self._lookout.beat, self._lookout.check_later
        self._stop_reading: Stop = nothing
        self._stop_writing: Stop = nothing
        self._timers = ExitStack()
        self._closed = False
        self._write_error: OSError | None = None
        door.takes = lambda number, sock: False
        if most_lanes:
            pace, timeout = self._throttle.pace, config.connect_timeout
            self.spreader = Spreader(driver, door, sock, pace, most_lanes, timeout)

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._pipe.start(sink.parser)
        if self.spreader is not None:
            self.spreader.start(sink)
        self._stop_reading = self._driver.watch(self._socket.fileno(), self._pipe.readable)
        self._lookout.start()
        try:
            sink.parser.feed(self._leftover)
        except Exception as error:
            sink.link_lost(error)

    def _hold(self) -> None:
        """The peer may have gone while its kernel is still sending what it wrote.

        That would drop the rest if anything more reached it. If this socket falls quiet without
        ending, the peer is still there. So it is if a mere trickle goes on for `peer_timeout`.
        """
        self._pipe.is_sending = False
        self._stop_waiting_for_room()
        self._timers.callback(self._sink.when_stalled(_HOLD_SECONDS, self._resume))
        self._resume_unless_draining()

    def _resume_unless_draining(self) -> None:
        def check() -> None:
            self._resume() if parser.payload_bytes < least else self._resume_unless_draining()

        parser = self._sink.parser
        least = parser.payload_bytes + _TRICKLE * self._peer_timeout
        self._timers.callback(self._driver.call_later(self._peer_timeout, check))

    def _resume(self) -> None:
        self._timers.close()
        if self._write_error is None:
            self._pipe.is_sending = True
            self.wait_for_room()

    def _give_up(self, cause: Exception) -> None:
        while self._pipe.read():
            pass
        if not self._closed:
            self._sink.link_lost(cause)

    def read_failed(self, error: Exception) -> None:
        self._sink.link_lost(error)

    def write_failed(self, error: OSError) -> None:
        """Refuse all further sends, since part of a frame may have gone.

        The loss is reported from the loop, because the caller is in the middle of a send.
        """
        raise_if_from_signal(error)
        self._write_error = error.with_traceback(None)
        self._pipe.is_sending = False
        self._stop_writing()
        self._driver.call_from_thread(self.poll)

    def poll(self) -> None:
        if self._write_error is not None:
            self._give_up(self._write_error)
        else:
            self._pipe.read()

    def try_send(self, *parts: Part) -> int:
        """`__init__` replaces this with the pipe's own method, to save a Python call."""
        return self._pipe.try_send(*parts)

    def holds_back(self) -> bool:
        if must_wait := self._throttle.holds_back():
            self.wait_for_room()
        return must_wait

    def sent_bulk(self, nbytes: int) -> None:
        if (seconds := self._throttle.sent(nbytes)) and self.spreader is not None:
            self.spreader.sent_in_frames(nbytes, seconds)
        self.max_piece = self._pipe.piece = self._throttle.pace.piece

    def could_take(self, nbytes: int) -> bool:
        return not self._closed and nbytes <= self._socket.getsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF
        )

    def wait_for_room(self) -> None:
        if self._stop_writing is nothing:
            self._throttle.begin_wait()
            fd = self._socket.fileno()
            self._stop_writing = self._driver.watch(fd, self._writable, writable=True)

    def _stop_waiting_for_room(self) -> None:
        if self._stop_writing is not nothing:
            self._stop_writing()
            self._stop_writing = nothing
            self._throttle.end_wait()

    def _writable(self) -> None:
        if self._pipe.send_backlog():
            self._stop_waiting_for_room()
            self._sink.writable()

    def detach(self) -> None:
        self._pipe.detach()

    def retract(self) -> None:
        self._pipe.retract()

    def drained(self) -> int:
        return self._stream.drain.count()

    def direct_bytes(self) -> int:
        return 0 if self.spreader is None else self.spreader.moved_bytes

    def statistics(self) -> LinkStatistics:
        if (spreader := self.spreader) is None:
            return LinkStatistics(wakeups=self._pipe.wakeups)
        return LinkStatistics(
            wakeups=self._pipe.wakeups,
            lanes=spreader.lanes,
            lane_resets=spreader.resets,
            lanes_declined=spreader.failure,
        )

    def abort(self) -> None:
        self._closed = True
        self._pipe.close()
        self._stop_reading()
        self._stop_writing()
        self._timers.close()
        self._door.close()
        self._lookout.close()
        if self.spreader is not None:
            self.spreader.abort(TransferError("the connection ended"))
        # Closing with unread bytes resets the connection, and throws away what is still unsent.
        with suppress(OSError):
            self._socket.recv(1 << 20, socket.MSG_TRUNC)
        self._stream.abort()
