"""The TCP transport.

Frames use a second socket. The handshake socket stays open and idle, to detect a dead peer: the
timeout that does so would also end a busy socket whose peer is only slow to read.
"""

import socket
import threading
from contextlib import suppress
from functools import partial

from .._base.errors import BusyError
from .._base.interruptions import raise_if_from_signal
from .._loop import Stop, nothing
from .._protocol.frames import VOID, Part
from .._protocol.handshake import Ready
from . import sockets
from .handshake import Handshake
from .link import PARTLY, REFUSED, SENT, Declined, Link, LinkStatistics, Sink
from .stream_link import StreamLink

# Bytes that are read into the buffer are copied again. So a read is short if it may run into a long
# payload, and long once that has proved to be many short ones.
_SHORT_READ, _LONG_READ = 1 << 16, 1 << 18
_DIRECT_READ = (1 << 14) + 1  # from this length, a payload is read straight into its destination
_READ_PER_ITERATION = 4 << 20


class _ThreadState(threading.local):
    """A read buffer is empty again before any callback returns, so a thread's links share one."""

    def __init__(self) -> None:
        self.read_buffer = memoryview(bytearray(_LONG_READ))


_thread = _ThreadState()


async def open_link(handshake: Handshake) -> Link:
    """Called on both sides during the handshake. With no second socket, frames use the stream."""
    if handshake.second_socket is None:
        await handshake.swap(Ready())
        return StreamLink(handshake)
    token = handshake.keys.token("tcp")
    sock = None
    try:
        if handshake.initiator:
            try:
                sock = await handshake.second_socket(token)
            except BusyError:
                raise
            except (OSError, EOFError) as error:
                raise Declined(f"cannot open a second socket to the listener: {error}") from None
        await handshake.swap(Ready())
        sock = sock or await handshake.second_socket(token)
        return StreamLink(handshake) if sock is None else TcpLink(handshake, sock)
    except BaseException:
        if sock is not None:
            sock.close()
        raise


class TcpLink(Link):
    """The `Link` over a non-blocking socket. It has no direct access.

    If the kernel takes only part of a send, the link keeps the rest, and refuses further sends
    until that has gone. What had arrived is delivered before a loss is reported.
    """

    max_piece = 1 << 20

    def __init__(self, handshake: Handshake, sock: socket.socket) -> None:
        sockets.notice_silence(sock, handshake.config.peer_timeout, idle=False)
        self._driver = handshake.driver
        self._stream = handshake.stream
        self._peer_timeout = handshake.config.peer_timeout
        self._socket = sock
        self._drain = sockets.Drain(sock)
        self._backlog: list[Part] = []
        self._stop_reading: Stop = nothing
        self._stop_writing: Stop = nothing
        self._stop_timer: Stop = nothing
        self._closed = False
        self._is_sending = True
        self._write_error: OSError | None = None
        self._wakeups = 0

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._parser = sink.parser
        self._stop_reading = self._driver.watch(self._socket.fileno(), self._readable)
        self._stream.watch_for_end(self._stream_ended)

    def _stream_ended(self, cause: Exception) -> None:
        if isinstance(cause, EOFError):
            # The peer's kernel is still sending what the peer wrote, and then ends this socket too.
            # It would drop the rest if anything more reached it.
            self._is_sending = False
            self._stop_writing()
            give_up = partial(self._give_up, cause)
            self._stop_timer = self._sink.when_stalled(self._peer_timeout, give_up)
        else:
            self._give_up(cause)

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

    def could_take(self, nbytes: int) -> bool:
        return not self._closed and nbytes <= self._socket.getsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF
        )

    def _wait_for_room(self) -> None:
        if self._stop_writing is nothing:
            fd = self._socket.fileno()
            self._stop_writing = self._driver.watch(fd, self._writable, writable=True)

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
            self._stop_writing()
            self._stop_writing = nothing
            self._sink.writable()

    def detach(self) -> None:
        if self._backlog:
            self._backlog = [b"".join(self._backlog)]

    def retract(self) -> None:
        self._backlog = [b"".join(self._backlog)[:-1] + VOID]

    def drained(self) -> int:
        return self._drain.count()

    def statistics(self) -> LinkStatistics:
        return LinkStatistics(wakeups=self._wakeups)

    def abort(self) -> None:
        self._closed, self._is_sending = True, False
        self._backlog = []
        self._stop_reading()
        self._stop_writing()
        self._stop_timer()
        # Closing with unread bytes resets the connection, and throws away what is still unsent.
        with suppress(OSError):
            self._socket.recv(1 << 20, socket.MSG_TRUNC)
        self._socket.close()
        self._stream.abort()


def _after(parts: list[Part], sent: int) -> list[Part]:
    for index, part in enumerate(parts):
        if sent < len(part):
            return [memoryview(part)[sent:], *parts[index + 1 :]]
        sent -= len(part)
    return []
