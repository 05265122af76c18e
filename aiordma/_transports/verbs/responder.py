"""The passive ends of the peer's lanes, through which it reaches this side's memory."""

from collections.abc import Callable
from contextlib import ExitStack

from ..._base import fork
from ..._base.errors import ProtocolError
from ..._rdma.binding import CQ, QP, Handle
from .completions import destroy, destroy_cq, halt, new_psn
from .rail import Accept, Closed, Open, Rail, Signal


class Responder:
    """Makes and destroys the queue pairs that the peer's `Lanes` ask for, through `VerbsAccess`.

    The card serves the peer's reads and writes on them without this process. Once `fence` or
    `close` returns, none of them can touch this side's memory.
    """

    def __init__(self, rails: list[Rail], signal: Callable[[Signal], None]) -> None:
        self._rails = rails
        self._signal = signal
        self._cqs: dict[Rail, CQ] = {}  # a queue pair needs one, though nothing completes on these
        self._cleanup = ExitStack()
        self.lanes: dict[int, QP] = {}

    def open(self, request: Open) -> None:
        if request.rail >= len(self._rails) or request.lane in self.lanes:
            raise ProtocolError("it asked for a lane that cannot exist")
        rail = self._rails[request.rail]
        psn = new_psn()
        try:
            if len(self.lanes) >= 16 * len(self._rails):
                raise ProtocolError("it opened too many lanes")
            qp = rail.device.context.create_qp(self._cq(rail), 1, 1, 0)
            self.lanes[request.lane] = qp
            qp.connect(rail.route, psn, Handle(request.number, request.psn))
        except OSError:
            self.close_lane(request.lane)
        else:
            self._signal(Accept(request.lane, qp.number, psn))

    def _cq(self, rail: Rail) -> CQ:
        if rail not in self._cqs:
            cq = self._cqs[rail] = rail.device.context.create_cq(1)
            self._cleanup.callback(destroy_cq, cq)
            self._cleanup.callback(fork.WithheldFd(cq.fd, owned=False).close)
        return self._cqs[rail]

    def close_lane(self, lane: int, *, fenced: bool = False) -> None:
        if lane in self.lanes:
            self._destroy(lane)
        self._signal(Closed(lane, fenced))

    def _destroy(self, lane: int) -> None:
        halt(self.lanes[lane])
        destroy(self.lanes.pop(lane))

    def fence(self) -> None:
        """Cut off all of the peer's access, for a revocation that it has not confirmed.

        A new lane needs a signal from this side, which the peer reads only after the revocation.
        """
        for lane in list(self.lanes):
            self.close_lane(lane, fenced=True)

    def close(self) -> None:
        for lane in list(self.lanes):
            self._destroy(lane)
        self._cleanup.close()
