"""What the parts of one connection share, and its life from open to freed."""

from collections.abc import Callable
from typing import NamedTuple

from .._base import fork
from .._base.config import Config
from .._base.errors import (
    BrokenError,
    ClosedError,
    EndOfQueue,
    Error,
    LoopEnded,
    ProtocolError,
    fresh,
)
from .._base.interruptions import raise_if_from_signal
from .._base.log import log
from .._base.time_slice import TimeSlice
from .._loop import Driver, Flag, Semaphore, Stop, nothing
from .._protocol.credit import Balance, Traffic
from .._protocol.frames import Kind, pack
from .._protocol.framing import Parser
from .._protocol.prefaces import Prefaces
from .._protocol.states import TRANSITIONS, Event, State
from .._transports.direct import References
from .._transports.link import Link
from .outbox import Outbox
from .progress import Progress
from .requests import Requests
from .shares import Allowance, Share


class Limits(NamedTuple):
    """The smaller of the two sides' settings."""

    queue_bytes: int
    max_message: int
    max_queues: int


class Session:
    """The state of one connection, which its queues, grants and transfers all hold.

    It decides how the connection ends, by the table in `_protocol/states.py`, and that happens in
    two steps. First it *stops*: `error` is set, and `on_stop` makes every waiting call raise. Then
    it is *freed*: the link is gone, and `when_freed` callbacks let go of memory. Between the two,
    a clean close waits for the peer's answer, until no byte has moved for `close_timeout`.
    """

    parser: Parser

    def __init__(
        self, driver: Driver, link: Link, config: Config, limits: Limits, id: str, peer: str
    ) -> None:
        self.driver = driver
        # Not a lock: `with guard` breaks the connection if a signal handler raises inside it.
        self.guard = driver.guard
        self.link = link
        self.references: References | None = link.direct
        self.config = config
        self.limits = limits
        self.id = id
        self.peer = peer
        self.time_slice = TimeSlice(driver.pause)
        self.outbox = Outbox(driver, link, self.time_slice, self.lost)
        self.sent, self.received = Traffic(), Traffic()
        self.allowance = Allowance(self.outbox.post)
        self.share: Share | None = None  # if this side is a listener's
        self.peers_balance = Balance()
        self.requests = Requests(driver)
        self.progress = Progress(driver, link, self.outbox, lambda: self.parser.payload_bytes)
        self.prefaces = Prefaces()
        self.state = State.OPEN
        self.error: Error | None = None  # what sending raises
        self.receive_error: Error | None = None  # what receiving raises, once all is read
        self.stagings = Semaphore(2)  # bounds page-locked memory
        # The peer's reads have their own, since this side's transfers may be waiting for the peer.
        self.served_stagings = Semaphore(4)
        self.gpu_path: str | None = None  # the way that GPU memory last took
        self.same_long_double = True  # or else the peer would misread numpy's longdouble
        self.closed_here = False
        self.inherited = False
        self.outlived_its_loop = False
        self.on_stop: list[Callable[[Error], object]] = []  # called again if this side closes
        self.on_fork: list[Callable[[], object]] = []
        self._on_freed: list[Callable[[], object]] = []
        self.freed = Flag(driver)
        self.loss_reported = False
        self._loss: BrokenError | None = None
        self._stop_timer: Stop = nothing
        driver.on_interrupt.append(self._interrupted)
        fork.notify(self)

    def when_freed(self, callback: Callable[[], object]) -> None:
        if self.freed.is_set:
            callback()
        else:
            self._on_freed.append(callback)

    def check(self) -> None:
        if self.error is not None:
            raise self.reported(self.error)

    def skip(self, kind: int, id: int) -> None:
        """If such data is half way in, on any socket, leave its destination alone from now on."""
        self.parser.skip(kind, id)
        if self.link.spreader is not None:
            self.link.spreader.skip(kind, id)

    def reported(self, error: Error) -> Error:
        """`error`, ready to raise. A loss that the program has seen, `aclose` need not report."""
        self.loss_reported |= error is self._loss
        return fresh(error)

    async def aclose(self, *, unconfirmed: bool) -> None:
        """`unconfirmed`: the peer is not known to have taken all that was sent."""
        first = not self.closed_here
        was_open = self.state is State.OPEN
        with self.guard:
            self._close_here()
            self._advance(Event.CLOSE)
        try:
            if not self.inherited:
                await self.freed.wait()
                await self.link.released()
                await self.driver.pause()  # asyncio closes a stream's socket on its next turn
        except BaseException:
            self.abort()
            raise
        if first and self._loss and unconfirmed and (was_open or not self.loss_reported):
            raise BrokenError(f"what was sent may not all have been delivered: {self._loss}")

    def abort(self) -> None:
        with self.guard:
            self._close_here()
            self._advance(Event.LOSS, "this side aborted it")

    def _interrupted(self, cause: BaseException) -> None:
        """Break the connection from any state, even from half way through its ending."""
        if self.inherited or self.driver.failure is not None:
            return
        reason = f"{cause!r} was raised in the middle of aiordma's work on it"
        broken = BrokenError(f"the connection to {self.peer} is broken: {reason}")
        self.driver.fail(broken)
        if not self.freed.is_set:
            self.link.abort()  # first, so that no frame in doubt is sent again
            self.state, self._loss = State.BROKEN, broken
            self.error = None
            error = _closed_here() if self.closed_here else broken
            self._stop(error, error)
            self._free()

    def lost(self, cause: Exception) -> None:
        """The link has failed, or handling a frame has raised."""
        with self.guard:
            raise_if_from_signal(cause)
        if isinstance(cause, EOFError | ConnectionResetError | BrokenPipeError):
            reason = "the peer aborted it, or its process ended, or a proxy closed it"
        elif isinstance(cause, TimeoutError):
            reason = f"its host was silent for peer_timeout ({self.config.peer_timeout:g} s)"
        elif isinstance(cause, ProtocolError):
            reason = f"the peer broke the protocol: {cause}"
            log("warning", "dropped a peer that broke the protocol", peer=self.peer, how=str(cause))
        elif isinstance(cause, MemoryError):
            reason = "this side ran out of memory for a message; max_message can bound them"
            log("warning", "dropped a peer for lack of memory", peer=self.peer)
        elif isinstance(cause, LoopEnded):
            reason, self.outlived_its_loop = "the event loop is ending", True
        elif isinstance(cause, OSError):
            reason = str(cause)
        else:
            log("error", "a connection failed unexpectedly", peer=self.peer, exc_info=cause)
            return self.driver.interrupted(cause)  # it too may have left any state half changed
        self._advance(Event.LOSS, reason)

    def goodbye_arrived(self) -> None:
        self._advance(Event.GOODBYE)

    def farewell_arrived(self) -> None:
        if not self.closed_here:
            raise ProtocolError("it answered a goodbye that was never said")
        self._advance(Event.FAREWELL)

    def _advance(self, event: Event, reason: str = "") -> None:
        with self.guard:  # here, since a link that has been closed passes on no exception
            self._change_state(event, reason)

    def _change_state(self, event: Event, reason: str) -> None:
        before = self.state
        self.state = TRANSITIONS.get((before, event), before)
        if self.state is before:
            return
        if self.state is State.CLOSING:
            self.outbox.post(pack(Kind.GOODBYE), closing=True)
        elif self.state is State.PEER_CLOSING:
            ended = f"{self.peer} closed the connection"
            self._stop(BrokenError(ended), EndOfQueue(ended))
            self.outbox.post(pack(Kind.FAREWELL), closing=True)
        else:
            if self.state is State.BROKEN:
                self._loss = BrokenError(f"the connection to {self.peer} is broken: {reason}")
                self._stop(self._loss, self._loss)
            self._free()
            return
        if before is State.OPEN:
            timeout = self.config.close_timeout
            late = f"the peer did not answer within close_timeout ({timeout:g} s)"
            self._stop_timer = self.progress.when_stalled(
                timeout, lambda: self._advance(Event.LOSS, late)
            )

    def _close_here(self) -> None:
        if not self.closed_here:
            self.closed_here = True
            self.error = None
            self._stop(_closed_here(), _closed_here())

    def _stop(self, error: Error, receive_error: Error) -> None:
        if self.error is None:
            self.error, self.receive_error = error, receive_error
            self.outbox.stop(error)
            self.requests.stop(error)
            if self.link.spreader is not None:
                self.link.spreader.abort(error)
            for callback in self.on_stop:
                callback(error)

    def _free(self) -> None:
        self._stop_timer()
        self.outbox.clear()
        self.link.abort()
        while self._on_freed:
            self._on_freed[0]()
            del self._on_freed[0]
        self.freed.set()
        log("debug", "connection ended", id=self.id, peer=self.peer, state=self.state.name)

    def _forked(self) -> None:
        self.state = State.CLOSED
        self.driver.inherited = self.inherited = self.closed_here = self.freed.is_set = True
        self.error = self.receive_error = ClosedError(
            "the connection belongs to the parent process; a forked child must open its own"
        )
        self.link.forked()
        for callback in self.on_fork:
            callback()


def _closed_here() -> ClosedError:
    return ClosedError("this side closed the connection")
