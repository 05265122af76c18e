"""A connection's open lanes, and moving their bytes whenever the kernel can."""

import errno
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from ..._base import fork
from ..._base.errors import ProtocolError
from ..._base.interruptions import raise_if_from_signal
from ..._loop import Driver, Stop, nothing
from ..._protocol.frames import MAX_SCATTERED_RANGES, RANGE, Part
from .chunks import HEADER, MAX_CHUNK
from .runs import Run, advance

TICK_SECONDS = 0.25
_IDLE_TICKS = 8
IDLE_SECONDS = _IDLE_TICKS * TICK_SECONDS
_TURN_SECONDS = 0.001  # after which other tasks run
_WORTH_WAKING = 1 << 20  # waking for each packet would cost as much as copying it
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # which drops what is unsent, and frees the port at once
_IN, _OUT = select.EPOLLIN, select.EPOLLOUT


class Lane:
    """One further socket. Each way, it carries one chunk at a time."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.socket = sock
        self.fd = sock.fileno()
        self.outgoing: Run | None = None
        self.incoming: Run | None = None
        self.opened_at = time.monotonic()
        self.idle_ticks = 0
        self.wants_room = False  # as the epoll has it
        self._head = b""
        self._low_water = 1

    def wake_at(self, nbytes: int) -> None:
        """Count as readable only once that much has arrived, or the socket has ended."""
        if nbytes != self._low_water:
            self._low_water = nbytes
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)

    def read_head(self) -> tuple[int, int, int, int, bytes] | None:
        """The next chunk's number, id, kind, length and table, once all of that has arrived."""
        wanted = HEADER.size + RANGE.size
        while True:
            if len(self._head) >= HEADER.size:
                number, id, kind, ranges, length = HEADER.unpack_from(self._head)
                if not (0 < ranges <= MAX_SCATTERED_RANGES and 0 < length <= MAX_CHUNK):
                    raise ProtocolError("it sent a chunk of an impossible size")
                wanted = HEADER.size + ranges * RANGE.size
            if len(self._head) == wanted:
                table, self._head = self._head[HEADER.size :], b""
                return number, id, kind, length, table
            try:
                data = self.socket.recv(wanted - len(self._head))
            except BlockingIOError:
                return None
            if not data:
                raise ConnectionResetError
            self._head += data


class Sending(Protocol):
    """The `Spreader`, which gives lanes their `outgoing` runs."""

    def feed(self) -> None: ...
    def source_has_gone(self, lane: Lane) -> None: ...
    def awaits(self, lane: Lane) -> bool: ...
    def lane_closed(self, lane: Lane) -> None: ...
    def tick(self) -> None: ...


class Receiving(Protocol):
    """The `Landings`, which give lanes their `incoming` runs."""

    def begin(self, lane: Lane, number: int, id: int, kind: int, length: int, table: bytes) -> None:
        """A chunk's head has arrived."""

    def refuse(self, lane: Lane) -> None: ...
    def finish(self, lane: Lane) -> None: ...
    def confirm(self) -> None: ...
    def lane_closed(self, lane: Lane) -> None: ...


class Lanes:
    """The loop watches one epoll for all of them, so that a round can share their calls out.

    With none open, it holds no descriptor and no timer.
    """

    sending: Sending
    receiving: Receiving

    def __init__(self, driver: Driver, failed: Callable[[Exception], object]) -> None:
        self.open: dict[int, Lane] = {}
        self._driver = driver
        self._failed = failed
        self._epoll: select.epoll | None = None
        self._rest = ExitStack()  # which closes that
        self._stop_timer: Stop = nothing
        self._last_round_bytes = 0

    def add(self, sock: socket.socket) -> None:
        """It takes the socket over, even if it raises `OSError`."""
        try:
            if self._epoll is None:
                self._epoll = epoll = self._rest.enter_context(select.epoll())
                self._rest.callback(fork.WithheldFd(epoll.fileno(), owned=False).close)
                self._rest.callback(self._driver.watch(epoll.fileno(), self._ready))
                self._stop_timer = self._driver.call_later(TICK_SECONDS, self._tick)
            lane = Lane(sock)
            self._epoll.register(lane.fd, _IN)
            self.open[lane.fd] = lane
        except BaseException:
            sock.close()
            raise

    def send(self, lane: Lane, parts: list[Part]) -> int:
        """They go in the coming rounds. Returns their length."""
        lane.outgoing = run = Run(lane.fd, parts, True)
        self._want_room(lane, True)
        return run.remaining

    def _want_room(self, lane: Lane, wanted: bool) -> None:
        if wanted != lane.wants_room and self._epoll is not None:
            lane.wants_room = wanted
            self._epoll.modify(lane.fd, _IN | _OUT if wanted else _IN)

    def _ready(self) -> None:
        try:
            until = time.monotonic() + _TURN_SECONDS
            while self._round() and time.monotonic() < until:
                pass
        except Exception as error:
            self._failed(error)

    def _round(self) -> bool:
        """Returns whether bytes have moved."""
        if self._epoll is None or not (events := self._epoll.poll(0, len(self.open) or 1)):
            return False
        ready = [(self.open[fd], mask) for fd, mask in events]
        for lane, mask in ready:
            self._prepare(lane, mask)
        runs: list[Run] = []  # only now, since preparing one lane may end the work of another
        for lane, mask in ready:
            if lane.incoming is not None and mask != _OUT:
                runs.append(lane.incoming)
            if lane.outgoing is not None and mask != _IN:
                runs.append(lane.outgoing)
        moved = self._last_round_bytes = advance(runs, self._last_round_bytes)
        for lane, _ in ready:
            self._conclude(lane)
        self.receiving.confirm()
        self.sending.feed()
        for lane, _ in ready:
            if lane.wants_room and lane.outgoing is None and lane.fd in self.open:
                self._want_room(lane, False)
        return moved > 0

    def _prepare(self, lane: Lane, mask: int) -> None:
        lane.idle_ticks = 0
        if lane.outgoing is not None and not lane.outgoing.is_intact():
            self.sending.source_has_gone(lane)
        if mask == _OUT or lane.fd not in self.open:
            return
        if lane.incoming is None:
            try:
                head = lane.read_head()
            except OSError as error:
                raise_if_from_signal(error)
                return self.close(lane)
            if head is not None:
                self.receiving.begin(lane, *head)
        elif not lane.incoming.is_intact():
            self.receiving.refuse(lane)

    def _conclude(self, lane: Lane) -> None:
        if (run := lane.incoming) is not None:
            if run.error == errno.EFAULT:
                self.receiving.refuse(lane)
            elif run.error:
                self.close(lane)
            elif not run.remaining:
                self.receiving.finish(lane)
            if lane.fd in self.open:
                lane.wake_at(min(run.remaining, _WORTH_WAKING) or 1)
        if (run := lane.outgoing) is not None:
            if run.error == errno.EFAULT:
                self.sending.source_has_gone(lane)
            elif run.error:
                self.close(lane)
            elif not run.remaining:
                lane.outgoing = None

    def _tick(self) -> None:
        self._stop_timer = self._driver.call_later(TICK_SECONDS, self._tick)
        for lane in list(self.open.values()):
            lane.wake_at(1)  # or a slow one would look idle
            lane.idle_ticks = 0 if self.sending.awaits(lane) else lane.idle_ticks + 1
            if lane.idle_ticks > _IDLE_TICKS:
                self.close(lane)
        self.sending.tick()
        self._rest_if_none()

    def close(self, lane: Lane) -> None:
        if self.open.get(lane.fd) is lane:
            assert self._epoll is not None
            self._epoll.unregister(lane.fd)
            self._shut(lane)
            self.receiving.lane_closed(lane)
            self.sending.lane_closed(lane)

    def close_ended(self) -> None:
        """The peer closes idle lanes, and a loop that was blocked has not yet seen that."""
        if self._epoll is not None:
            for fd, mask in self._epoll.poll(0, len(self.open) or 1):
                if mask & select.EPOLLHUP and fd in self.open:
                    self.close(self.open[fd])

    def _shut(self, lane: Lane) -> None:
        lane.outgoing = lane.incoming = None
        lane.socket.close()
        del self.open[lane.fd]

    def _rest_if_none(self) -> None:
        if not self.open:
            self._epoll = None
            self._stop_timer()
            self._rest.close()

    def abort(self) -> None:
        for lane in list(self.open.values()):
            self._shut(lane)
        self._rest_if_none()
