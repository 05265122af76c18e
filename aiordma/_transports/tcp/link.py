"""The TCP link: frames on one socket."""

import socket
import threading
import time
from contextlib import suppress

from ..._base.errors import TransferError
from ..._base.interruptions import raise_if_from_signal
from ..._loop import Stop, nothing
from ..._protocol.frames import VOID, Part
from .. import sockets
from ..handshake import Handshake
from ..link import PARTLY, REFUSED, SENT, Link, LinkStatistics, Sink
from ..stream import SocketStream
from .door import Door
from .lookout import Lookout
from .pace import Pace
from .spreader import Spreader

# Bytes that are read into the buffer are copied again. So a read is short if it may run into a long
# payload, and long once that has proved to be many short ones.
_SHORT_READ, _LONG_READ = 1 << 16, 1 << 18
_DIRECT_READ = (1 << 14) + 1  # from this length, a payload is read straight into its destination
_READ_PER_ITERATION = 4 << 20
_UNPACED = 1 << 13  # frames up to this length go whatever is unsent
_MOST_UNSENT_PIECES = 256
_BEAT_SECONDS, _HOLD_SECONDS = 0.1, 1.0


class _ThreadState(threading.local):
    """A read buffer is empty again before any callback returns, so a thread's links share one."""

    def __init__(self) -> None:
        self.read_buffer = memoryview(bytearray(_LONG_READ))


_thread = _ThreadState()


class TcpLink(Link):
    """The `Link` over a non-blocking socket. It has no direct access, but may have lanes.

    If the kernel takes only part of a send, the link keeps the rest, and refuses further sends
    until that has gone. What had arrived is delivered before a loss is reported.
    """

    def __init__(
        self,
        handshake: Handshake,
        stream: SocketStream,
        door: Door,
        watch: socket.socket | None,
        most_lanes: int,
    ) -> None:
        self._driver = driver = handshake.driver
        self._stream, self._socket, self._door = stream, stream.socket, door
        self._leftover = handshake.leftover()
        timeout = handshake.config.peer_timeout
        self._lookout = Lookout(driver, self._socket, watch, timeout, self._give_up, self._hold)
        self._next_beat = time.monotonic() + _BEAT_SECONDS
        self._pace = Pace()
        self.max_piece = self._pace.piece
        self._unsent_pieces = 1.0
        self._is_pacing = False  # so the socket counts as writable only once little is unsent
        self._last_piece_at = self._waiting_since = self._waited = self._peer_was_full = 0.0
        self._backlog: list[Part] = []
        self._stop_reading: Stop = nothing
        self._stop_writing: Stop = nothing
        self._stop_timer: Stop = nothing
        self._closed = False
        self._is_sending = True
        self._write_error: OSError | None = None
        self._wakeups = 0
        door.takes = lambda number, sock: False
        if most_lanes:
            timeout = handshake.config.connect_timeout
            self.spreader = Spreader(driver, door, self._socket, self._pace, most_lanes, timeout)

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._parser = sink.parser
        if self.spreader is not None:
            self.spreader.start(sink)
        self._stop_reading = self._driver.watch(self._socket.fileno(), self._readable)
        self._lookout.start()
        try:
            self._parser.feed(self._leftover)
        except Exception as error:
            sink.link_lost(error)

    def _hold(self) -> None:
        """The peer may have gone while its kernel is still sending what it wrote.

        That would drop the rest if anything more reached it. If this socket falls quiet without
        ending, the peer is still there.
        """
        self._is_sending = False
        self._stop_waiting_for_room()
        self._stop_timer = self._sink.when_stalled(_HOLD_SECONDS, self._resume)

    def _resume(self) -> None:
        if self._write_error is None:
            self._is_sending = True
            self._wait_for_room()

    def _give_up(self, cause: Exception) -> None:
        while not self._closed and self._read():
            pass
        if not self._closed:
            self._sink.link_lost(cause)

    def _write_failed(self, error: OSError) -> None:
        """Refuse all further sends, since part of a frame may have gone.

        The loss is reported from the loop, because the caller is in the middle of a send.
        """
        raise_if_from_signal(error)
        self._write_error = error.with_traceback(None)
        self._is_sending = False
        self._stop_writing()
        self._driver.call_from_thread(self.poll)

    def _readable(self) -> None:
        self._wakeups += 1
        self._read()
        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + _BEAT_SECONDS
            self._lookout.beat()

    def poll(self) -> None:
        if self._write_error is not None:
            self._give_up(self._write_error)
        elif not self._closed:
            self._read()

    def _read(self) -> bool:
        """Read what has arrived. Return True if it stopped only to let other tasks run."""
        parser, buffer = self._parser, _thread.read_buffer
        budget, most = _READ_PER_ITERATION, _SHORT_READ
        recv_into, scatter = self._socket.recv_into, self._socket.recvmsg_into
        try:
            while budget > 0:
                window = parser.window(_DIRECT_READ)
                count = recv_into(buffer, most) if window is None else scatter(window)[0]
                if not count:
                    raise EOFError
                if window is not None:
                    parser.advance(count)
                    most = _SHORT_READ
                else:
                    parser.feed(buffer[:count])
                    if count < most or self._closed:
                        return False
                    most = min(2 * most, _LONG_READ)
                budget -= count
        except BlockingIOError:
            return False
        except Exception as error:
            if not self._closed:
                self._sink.link_lost(error)
            return False
        return True

    def try_send(self, *parts: Part) -> int:
        if self._backlog or not self._is_sending:
            return REFUSED
        if self._lookout.wants_sends:
            self._lookout.sent()
        try:
            if len(parts) == 1:
                sent = self._socket.send(parts[0], socket.MSG_NOSIGNAL)
                if sent == len(parts[0]):
                    return SENT
            else:
                sent = self._socket.sendmsg(parts, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            self._wait_for_room()
            return REFUSED
        except OSError as error:
            self._write_failed(error)
            return REFUSED
        if sent == sum(map(len, parts)):
            return SENT
        self._backlog = _after(list(parts), sent)
        self._wait_for_room()
        return PARTLY

    def try_send_paced(self, *parts: Part) -> int:
        nbytes = sum(map(len, parts))
        if nbytes <= _UNPACED or self._backlog or not self._is_sending:
            return self.try_send(*parts)
        allowed = int(self._unsent_pieces * self.max_piece)
        if sockets.unsent(self._socket) > allowed:
            self._is_pacing = True
            self._wake_below(allowed)
            self._wait_for_room()
            return REFUSED
        if (outcome := self.try_send(*parts)) != REFUSED:
            self._note_piece(nbytes)
        return outcome

    def _wake_below(self, unsent: int) -> None:
        """0 is for no limit. The kernel wakes a writer at half of its setting."""
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * unsent)

    def _note_piece(self, nbytes: int) -> None:
        now = time.monotonic()
        elapsed, waited = now - (self._last_piece_at or now), self._waited
        self._last_piece_at, self._waited = now, 0.0
        if self._pace.add(nbytes, waited=waited, elapsed=elapsed):
            before, self._peer_was_full = self._peer_was_full, sockets.tcp_info(self._socket).full
            self._pace.conclude(excused=self._peer_was_full - before)
            self.max_piece = self._pace.piece

    def could_take(self, nbytes: int) -> bool:
        return not self._closed and nbytes <= self._socket.getsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF
        )

    def _wait_for_room(self) -> None:
        if self._stop_writing is nothing:
            fd, self._waiting_since = self._socket.fileno(), time.monotonic()
            self._stop_writing = self._driver.watch(fd, self._writable, writable=True)

    def _stop_waiting_for_room(self) -> None:
        self._stop_writing()
        self._stop_writing = nothing
        if self._is_pacing:
            self._is_pacing = False
            self._wake_below(0)

    def _judge_wait(self) -> None:
        """If the socket ran dry, this loop was late. It then needs more unsent to keep it busy."""
        if sockets.unsent(self._socket):
            self._waited += time.monotonic() - self._waiting_since
            self._unsent_pieces = max(0.9 * self._unsent_pieces, 1)
        else:
            self._unsent_pieces = min(1.5 * self._unsent_pieces, _MOST_UNSENT_PIECES)

    def _writable(self) -> None:
        self._wakeups += 1
        try:
            if self._backlog:
                sent = self._socket.sendmsg(self._backlog, (), socket.MSG_NOSIGNAL)
                self._backlog = _after(self._backlog, sent)
        except BlockingIOError:
            return
        except OSError as error:
            return self._write_failed(error)
        if not self._backlog:
            self._judge_wait()
            self._stop_waiting_for_room()
            self._sink.writable()

    def detach(self) -> None:
        if self._backlog:
            self._backlog = [b"".join(self._backlog)]

    def retract(self) -> None:
        self._backlog = [b"".join(self._backlog)[:-1] + VOID]

    def drained(self) -> int:
        return self._stream.drain.count()

    def direct_bytes(self) -> int:
        return 0 if self.spreader is None else self.spreader.moved_bytes

    def statistics(self) -> LinkStatistics:
        if (spreader := self.spreader) is None:
            return LinkStatistics(wakeups=self._wakeups)
        return LinkStatistics(
            wakeups=self._wakeups,
            lanes=spreader.lanes,
            lane_resets=spreader.resets,
            lanes_declined=spreader.failure,
        )

    def abort(self) -> None:
        self._closed, self._is_sending = True, False
        self._backlog = []
        self._stop_reading()
        self._stop_writing()
        self._stop_timer()
        self._door.close()
        self._lookout.close()
        if self.spreader is not None:
            self.spreader.abort(TransferError("the connection ended"))
        # Closing with unread bytes resets the connection, and throws away what is still unsent.
        with suppress(OSError):
            self._socket.recv(1 << 20, socket.MSG_TRUNC)
        self._stream.abort()


def _after(parts: list[Part], sent: int) -> list[Part]:
    for index, part in enumerate(parts):
        if sent < len(part):
            return [memoryview(part)[sent:], *parts[index + 1 :]]
        sent -= len(part)
    return []
