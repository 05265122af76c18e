"""Getting lanes. Only the initiator can dial, so the listener's side asks it to.

A program may well close its listener once it has the connection. That side then opens a *side door*
whenever lanes are wanted: another port of the same address, which takes nothing else.
"""

import itertools
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import anyio

from ..._base.address import is_loopback
from ..._base.errors import Error
from ..._base.interruptions import raise_if_from_signal
from ..._base.log import address_text, log, printable
from ..._loop import Driver, Flag, Stop, nothing, run_all
from ..._protocol.handshake import ASTRAY
from .. import sockets
from .chunks import Dialled, Knock, SideDoor, Signal, Want
from .door import DIAL_ERRORS, WATCH, Door
from .lanes import Lanes

_PATIENCE_SECONDS = 0.25  # for a first lane, after which bulk starts on the frames' socket
_SHORTEST_REST, _LONGEST_REST = 1.0, 60.0  # after a failure
_TRIES_ASTRAY = 4  # for each lane, since a balancer may well choose the right server next
_FEW_DESCRIPTORS = "half of the file descriptors are in use; raise `ulimit -n`"


class Opener:
    """Opens lanes when they are wanted, and tries ever more rarely while that fails.

    Args:
        changed: Called when a lane has opened, or waiting for one is no longer worthwhile.

    Attributes:
        failure: Why the last attempt got fewer lanes than were wanted.
    """

    def __init__(
        self,
        driver: Driver,
        door: Door,
        lanes: Lanes,
        most: int,
        timeout: float,
        signal: Callable[[Signal], object],
        changed: Callable[[], object],
    ) -> None:
        self.is_opening = self.is_worth_waiting_for = False
        self.failure: str | None = None
        self._driver, self._door, self._lanes = driver, door, lanes
        self._most, self._timeout = most, timeout
        self._signal, self._changed = signal, changed
        self._numbers = itertools.count(WATCH + 1)
        self._rest, self._resting_until = _SHORTEST_REST, 0.0
        self._left_by_failure = 0  # the lanes that were open after the last
        self._is_answer_due = self._has_warned = self._is_closed = False
        self._stop_dialling: Stop = nothing
        self._stop_timer: Stop = nothing
        self._knocked: Flag | None = None
        self._needs_side_door, self._side_port = False, 0
        self._close_side_door: Stop = nothing
        door.takes, door.taken = self._takes, self._taken

    def want(self, count: int) -> None:
        """Start on opening as many as are missing. Soon after a failure, only as many as served."""
        if time.monotonic() < self._resting_until:
            count = min(count, self._left_by_failure)
        if len(self._lanes.open) >= count or self.is_opening or self._is_closed:
            return
        self.is_opening = True
        self.is_worth_waiting_for = self.failure is None or self._left_by_failure > 0
        self._stop_timer = self._driver.call_later(_PATIENCE_SECONDS, self._lose_patience)
        if self._door.dials:
            missing = count - len(self._lanes.open)
            self._stop_dialling = self._driver.spawn(lambda: self._dial(missing))
        else:
            self._signal(Want(count))

    def signalled(self, signal: Signal) -> None:
        match signal:
            case Want() if self._door.dials:
                self.want(min(signal.count, self._most))
                self._is_answer_due = True
                if not self.is_opening:
                    self._answer()
            case Dialled() if not self._door.dials:
                self._close_side_door()
                self._finish(signal.failure)
            case Knock() if not self._is_closed:
                self._signal(SideDoor(self._open_side_door(), self._door.own_address))
            case SideDoor() if self._knocked is not None:
                # Behind a proxy or NAT, that port of the dialled address is not the peer's.
                self._side_port = signal.port if signal.beside == self._door.peer_address else 0
                self._is_answer_due |= bool(signal.port)
                self._knocked.set()

    def _open_side_door(self) -> int:
        self._close_side_door()
        try:
            port, self._close_side_door = self._door.open_side_door()
        except OSError as error:
            raise_if_from_signal(error)
            return 0
        return port

    def _answer(self) -> None:
        if self._is_answer_due:
            self._is_answer_due = False
            self._signal(Dialled(self.failure or ""))

    def _lose_patience(self) -> None:
        self.is_worth_waiting_for = False
        self._changed()

    async def _dial(self, count: int) -> None:
        with suppress(Error):  # the connection has been interrupted
            failures = [] if self._needs_side_door else await self._dial_at(0, count)
            if self._needs_side_door or len(failures) == count:
                port = await self._knock()
                self._needs_side_door = bool(port)
                if port or not failures:
                    failures = await self._dial_at(port, count)
            self._finish(failures[0] if failures else "")

    async def _knock(self) -> int:
        self._knocked, self._side_port = Flag(self._driver), 0
        self._signal(Knock())
        await self._knocked.wait()
        return self._side_port

    async def _dial_at(self, port: int, count: int) -> list[str]:
        """Returns the reason for each that has failed."""
        failures: list[str] = []

        async def dial_one(tries: int = _TRIES_ASTRAY) -> None:
            try:
                with sockets.placeholder() as probe:
                    if not _leaves_enough(probe):
                        return failures.append(_FEW_DESCRIPTORS)
                with anyio.move_on_after(self._timeout):
                    sock = await self._door.dial(number := next(self._numbers), port)
                    return self._taken(number, sock)
                failures.append("nothing answered within connect_timeout")
            except DIAL_ERRORS as error:
                raise_if_from_signal(error)
                if tries > 1 and str(error).endswith(ASTRAY):
                    return await dial_one(tries - 1)
                failures.append(getattr(error, "strerror", None) or str(error))

        await run_all(*[dial_one] * count)
        return failures

    def _finish(self, failure: str) -> None:
        if not self.is_opening or self._is_closed:
            return
        self._stop_timer()
        self.is_opening = self.is_worth_waiting_for = False
        self.failure = None
        if failure:
            self.failed(printable(failure, 300))
        self._answer()
        self._changed()

    def failed(self, reason: str) -> None:
        """Try for more only after a rest, which grows while that gains nothing."""
        self.failure, now = reason, time.monotonic()
        if len(self._lanes.open) > self._left_by_failure:  # as behind a balancer
            self._rest = _SHORTEST_REST
        self._left_by_failure = len(self._lanes.open)
        if now >= self._resting_until:
            self._resting_until, self._rest = now + self._rest, min(2 * self._rest, _LONGEST_REST)
        if not (self._lanes.open or self._has_warned or is_loopback(self._door.peer_address[0])):
            self._has_warned = True
            peer = address_text(self._door.peer_address)
            log("warning", "bulk data goes over one TCP socket", peer=peer, reason=reason)

    def lane_has_served(self) -> None:
        if self.failure is None:
            self._rest = _SHORTEST_REST

    def _takes(self, number: int, sock: socket.socket) -> bool:
        # Twice the most, since the peer may have closed some that still look open here.
        has_room = len(self._lanes.open) < 2 * self._most and _leaves_enough(sock)
        return number != WATCH and has_room and not self._is_closed

    def _taken(self, number: int, sock: socket.socket) -> None:
        if self._is_closed:
            return sock.close()
        self._lanes.add(sock)
        self._changed()

    def close(self) -> None:
        self._is_closed, self.is_worth_waiting_for = True, False
        self._stop_timer()
        self._stop_dialling()
        self._close_side_door()


def _leaves_enough(sock: socket.socket) -> bool:
    """A new descriptor gets the lowest free number, so lanes can never take more than half."""
    return sock.fileno() < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
