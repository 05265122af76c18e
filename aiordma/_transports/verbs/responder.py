"""The passive ends of the peer's lanes, through which it reaches this side's memory."""

from collections.abc import Callable
from functools import partial

from ..._base.errors import ProtocolError
from ..._loop import Driver
from ..._rdma.binding import Handle
from .engine import PassiveEnd
from .queue_pair import QueuePair
from .rail import Accept, Closed, Open, Rail, Signal


class Responder:
    """Makes and destroys the queue pairs that the peer's `Lanes` ask for, through `VerbsAccess`.

    The card serves the peer's reads and writes on them without this process. Once `fence` or
    `close` returns, none of them can touch this side's memory.
    """

    def __init__(self, driver: Driver, rails: list[Rail], signal: Callable[[Signal], None]) -> None:
        self._driver = driver
        self._rails = rails
        self._signal = signal
        self.lanes: dict[int, QueuePair] = {}

    def open(self, request: Open) -> None:
        if request.rail >= len(self._rails) or request.lane in self.lanes:
            raise ProtocolError("it asked for a lane that cannot exist")
        if len(self.lanes) >= 16 * len(self._rails):
            raise ProtocolError("it opened too many lanes")
        rail, peer = self._rails[request.rail], Handle(request.number, request.psn)
        member = PassiveEnd(self._driver, partial(self.close_lane, request.lane))
        try:
            queue_pair = QueuePair(self._driver, rail.device, member, 0, 0)
        except OSError:
            return self.close_lane(request.lane)
        self.lanes[request.lane] = queue_pair
        queue_pair.connect(rail.route, peer, partial(self._connected, request.lane))

    def _connected(self, lane: int, failure: OSError | None) -> None:
        if failure is None:
            self._signal(Accept(lane, *self.lanes[lane].handle))
        else:
            self.close_lane(lane)

    def close_lane(self, lane: int, *, fenced: bool = False) -> None:
        if lane in self.lanes:
            self._destroy(lane)
        self._signal(Closed(lane, fenced))

    def _destroy(self, lane: int) -> None:
        self.lanes[lane].close()
        del self.lanes[lane]

    def fence(self) -> None:
        """Cut off all of the peer's access, for a revocation that it has not confirmed.

        A new lane needs a signal from this side, which the peer reads only after the revocation.
        """
        for lane in list(self.lanes):
            self.close_lane(lane, fenced=True)

    def close(self) -> None:
        for lane in list(self.lanes):
            self._destroy(lane)
