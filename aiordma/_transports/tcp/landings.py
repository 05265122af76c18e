"""The receiving end of the lanes: each chunk's bytes go straight to their place, or nowhere."""

from collections.abc import Callable
from typing import NamedTuple

from ..link import Landing, Sink
from .chunks import Fence, Fenced, Landed, Signal
from .lanes import Lane
from .runs import Run


class _Arriving(NamedTuple):
    number: int
    kind: int
    id: int
    length: int
    landing: Landing | None


class Landings:
    """Confirms a chunk once all of it is in place. One that is refused touches memory no more."""

    sink: Sink

    def __init__(self, signal: Callable[[Signal], object]) -> None:
        self.received_bytes = 0
        self._signal = signal
        self._arriving: dict[Lane, _Arriving] = {}
        self._floor, self._spared = 0, frozenset[int]()
        self._landed = Landed([], [])

    def _may_land(self, number: int) -> bool:
        return number >= self._floor or number in self._spared

    def begin(self, lane: Lane, number: int, id: int, kind: int, length: int, table: bytes) -> None:
        landing = self.sink.landing(kind, id, table, length) if self._may_land(number) else None
        self._arriving[lane] = _Arriving(number, kind, id, length, landing)
        lane.incoming = Run(lane.fd, [] if landing is None else landing.views, False)
        if landing is None or not lane.incoming.is_intact():
            self._arriving[lane] = self._arriving[lane]._replace(landing=None)
            lane.incoming.discard(length)

    def refuse(self, lane: Lane) -> None:
        assert lane.incoming is not None
        lane.incoming.discard(lane.incoming.remaining)
        self._arriving[lane] = self._arriving[lane]._replace(landing=None)

    def finish(self, lane: Lane) -> None:
        chunk, lane.incoming = self._arriving.pop(lane), None
        self.received_bytes += chunk.length
        is_placed = chunk.landing is not None and chunk.landing.filled()
        (self._landed.placed if is_placed else self._landed.refused).append(chunk.number)

    def confirm(self) -> None:
        if self._landed.placed or self._landed.refused:
            landed, self._landed = self._landed, Landed([], [])
            self._signal(landed)

    def skip(self, kind: int, id: int) -> None:
        """Leave the destination of every such chunk alone, even if that is half way in."""
        for lane, chunk in list(self._arriving.items()):
            if chunk.id == id and chunk.kind == kind:
                self.refuse(lane)

    def fence(self, fence: Fence) -> None:
        self._floor, self._spared = fence.floor, frozenset(fence.spared)
        for lane, chunk in list(self._arriving.items()):
            if not self._may_land(chunk.number):
                self.refuse(lane)
        self._signal(Fenced())

    def lane_closed(self, lane: Lane) -> None:
        self._arriving.pop(lane, None)

    def abort(self) -> None:
        self._arriving.clear()
