"""The verbs link: one channel for frames, and lanes for remote reads and writes."""

from contextlib import ExitStack

import msgspec

from ..._loop import off_loop
from ..._protocol.frames import OVERHEAD, Part
from ..handshake import Handshake
from ..link import Link, LinkStatistics, Sink
from .channel import FrameChannel
from .deep_rings import DeepRings
from .direct import VerbsAccess
from .engine import PathFailure
from .events import watch_events
from .failover import Failover
from .pipe import RING_BYTES
from .rail import Rail, RingSignal

_LARGEST_PIECE = 512 << 10
_LARGEST_WHOLE = (1 << 20) + 4096  # an array of 1 MiB, with its header


class VerbsLink(Link):
    """The `Link` that `setup.py` returns, over the paths that it has tested.

    A failed lane costs only that lane, and a failed frame channel moves to another rail. The link
    is lost when it cannot, or when the handshake socket ends. Frames that had arrived are delivered
    first.
    """

    max_piece = max_whole = RING_BYTES // 3 - OVERHEAD
    all_or_nothing = True
    direct: VerbsAccess

    def __init__(
        self,
        handshake: Handshake,
        channel: FrameChannel,
        rails: list[Rail],
        declined: dict[str, str],
        cleanup: ExitStack,
    ) -> None:
        self._driver = handshake.driver
        self._stream = handshake.stream
        self._channel = channel
        self._rails = rails
        self._declined = declined
        per_rail = handshake.config.verbs.lanes
        self.direct = VerbsAccess(self._driver, rails, per_rail, lambda m: self._sink.signal(m))
        self._lanes = self.direct.lanes
        self._failover: Failover | None = None
        if len(rails) > 1:
            self._failover = Failover(
                handshake,
                channel,
                rails,
                self._lanes.rail_failed,
                self._left,
                self._arriving,
                self._lost,
            )
        self._rings = self._new_rings(rails[0], 0)
        self._cleanup = cleanup
        for rail in rails:
            self._cleanup.callback(rail.device.share().release)
        self.try_send = channel.pipe.try_send  # type: ignore[method-assign]
        self.retract = channel.pipe.retract  # type: ignore[method-assign]
        self.poll = channel.queue_pair.poll  # type: ignore[method-assign]

    def forked(self) -> None:
        self._channel.pipe.close()
        self.direct.forked()

    def start(self, sink: Sink) -> None:
        self._sink = sink
        for rail in self._rails:
            self._cleanup.callback(watch_events(self._driver, rail.device, self._check))
        if self._failover is None:
            self._stream.watch_for_end(self._lost)
        else:
            self._failover.start()
        self._channel.pipe.start(sink.parser.feed, sink.writable, sink.link_lost)

    def try_send(self, *parts: Part) -> int:
        """`__init__` replaces this with the pipe's own method, to save a Python call."""
        return self._channel.pipe.try_send(*parts)

    def could_take(self, nbytes: int) -> bool:
        return nbytes + OVERHEAD <= self._channel.pipe.largest_send

    def _new_rings(self, rail: Rail, moves: int) -> DeepRings:
        pipe = self._channel.pipe
        rings = DeepRings(self._driver, pipe, rail, moves, self._signal, self._resized)
        self.direct.on_ring_signal = rings.signalled
        return rings

    def _signal(self, signal: RingSignal) -> None:
        self._sink.signal(msgspec.msgpack.encode(signal))

    def _resized(self) -> None:
        """Two of the largest frames fit at once, so that both sides copy at the same time."""
        half = self._channel.pipe.largest_send * 4 // 9 - OVERHEAD
        self.max_whole = max(min(half, _LARGEST_WHOLE), VerbsLink.max_piece)
        self.max_piece = min(self.max_whole, _LARGEST_PIECE)
        self._sink.resized()

    @property
    def _frame_rail(self) -> int:
        return self._failover.rail if self._failover else 0

    def _left(self) -> None:
        self._rings.close()  # before the channel is pinned again, which must not lack the room

    def _arriving(self, rail: Rail, moves: int) -> None:
        self._rings = self._new_rings(rail, moves)
        self._resized()
        self.poll = self._channel.queue_pair.poll  # type: ignore[method-assign]

    def _lost(self, cause: Exception) -> None:
        self._channel.queue_pair.poll()
        if not self._channel.pipe.closed:
            self._sink.link_lost(cause)

    def _check(self) -> None:
        """After a device event, find out whether it broke the channel or any lane."""
        if not self._channel.pipe.closed and self._channel.queue_pair.has_failed():
            self._channel.queue_pair.poll()
            near = self._rails[self._frame_rail].near
            self._channel.pipe.report(PathFailure(f"{near} reported a fault"))
        if not self._channel.pipe.closed:
            self._lanes.check()

    def direct_bytes(self) -> int:
        return sum(map(self._lanes.scheduler.transferred_bytes, range(len(self._rails))))

    def statistics(self) -> LinkStatistics:
        scheduler = self._lanes.scheduler
        moved = map(scheduler.transferred_bytes, range(len(self._rails)))
        paths = list(map(Rail.statistics, self._rails, moved))
        paths.insert(0, paths.pop(self._frame_rail))
        pinned = 2 * RING_BYTES + self._rings.pinned_bytes
        return LinkStatistics(
            wakeups=self._channel.pipe.wakeups + scheduler.wakeups,
            work_requests=self._channel.pipe.posted + scheduler.posted,
            pinned_bytes=0 if self._channel.pipe.closed else pinned,
            lanes=len(self._lanes.lanes),
            lane_resets=self._lanes.resets,
            failovers=self._failover.count if self._failover else 0,
            binding=self._rails[0].device.binding,
            paths=tuple(paths),
            paths_declined=dict(self._declined),
        )

    def abort(self) -> None:
        self._channel.pipe.close()  # first, so that the transfers which now end can send nothing
        if self._failover is not None:
            self._failover.stop()
        self.direct.close()
        self._channel.close()
        self._rings.close()
        self._cleanup.close()
        self._stream.abort()

    async def released(self) -> None:
        if self._driver.is_current() and self._driver.failure is None:
            await off_loop(self._rings.finish_unpinning, driver=self._driver)
