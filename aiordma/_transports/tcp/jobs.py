"""One transfer's bytes on their way out over the lanes, and what each lane holds of them."""

import socket
import time
from collections.abc import Callable

from ..._base.errors import Error, fresh
from ..._loop import Flag
from ..._memory import Loan
from ..._memory.spans import Spans
from ..._protocol.frames import MAX_SCATTERED_RANGES, RANGE, Part
from .. import sockets
from .chunks import HEADER
from .lanes import IDLE_SECONDS, TICK_SECONDS, Lane
from .pace import Pace

Ranges = list[tuple[int, int, int]]  # each a local offset, a remote one and a length

_LEAST_SHARE = 64 << 10  # of a short job, for each lane
_CHUNK_PIECES, _UNSENT_PIECES = 4, 16
_SILENT_TICKS, _OVERDUE_TICKS = 6, 3
_TIMES_SLOWER = 8


class Job:
    """Get one from `Spreader.send`. Once it has ended, no lane reads its memory, and no chunk of
    it can land after anything that is sent later.
    """

    def __init__(
        self,
        kind: int,
        id: int,
        local: Loan,
        spans: Spans,
        ended: Flag,
        end: Callable[["Job"], object],
    ) -> None:
        self.error: Error | None = None
        self.ended = ended
        self.chunks: set[Chunk] = set()  # that are unconfirmed
        self.again: list[Ranges] = []  # that were on a lane which has closed
        self._kind, self._id, self._local, self._spans = kind, id, local, spans
        self._size = spans.remaining
        self._end = end

    @property
    def has_more(self) -> bool:
        return bool(self.again or self._spans.remaining)

    def cut(self, most: int, width: int) -> Ranges:
        if self.again:
            return self.again.pop()
        most = min(most, max(-(-self._size // width), _LEAST_SHARE))
        self._local.check_spans(self._spans, False, most)  # a tensor may have been freed
        return self._spans.take(most, MAX_SCATTERED_RANGES, self._local.layout)

    def parts(self, number: int, ranges: Ranges, nbytes: int) -> list[Part]:
        views_of = self._local.views
        table = b"".join([RANGE.pack(there, length) for _, there, length in ranges])
        head = HEADER.pack(number, self._id, self._kind, len(ranges), nbytes) + table
        return [head, *[view for here, _, length in ranges for view in views_of(here, length)]]

    def stop(self, error: Error | None = None) -> None:
        if not self.ended.is_set:
            self.error = error
            self._end(self)

    async def wait(self) -> Spans:
        """Returns what lanes took and could not deliver, if they have run out.

        The job's spans then have what they never took.
        """
        try:
            await self.ended.wait()
        finally:
            self.stop()
        if self.error is not None:
            raise fresh(self.error)
        undelivered = Spans()
        for ranges in self.again:
            for each in ranges:
                undelivered.add(*each)
        return undelivered


class Chunk:
    __slots__ = ("given_at", "job", "load", "nbytes", "number", "ranges")

    def __init__(self, number: int, job: Job, load: "Load", ranges: Ranges) -> None:
        self.number, self.job, self.load, self.ranges = number, job, load, ranges
        self.nbytes = sum([length for _, _, length in ranges])
        self.given_at = time.monotonic()


class Load:
    """The chunks that one lane has been given, and how it is getting on with them."""

    def __init__(self, lane: Lane, piece: int) -> None:
        self.lane = lane
        self.pace = Pace(piece)
        self.chunks: dict[int, Chunk] = {}  # unconfirmed, the oldest first
        self.nbytes = 0
        self.sending: Chunk | None = None  # the latest, which is the lane's `outgoing` if any is
        self.unbegun = 0  # the length of that run, with its head
        self.latency: float | None = None  # of the last chunk that was confirmed
        # The peer may then have closed it as idle, so its loss says nothing of the network.
        self.began_late = time.monotonic() - lane.opened_at > IDLE_SECONDS
        self._confirmed_at = 0.0
        self._drain = sockets.Drain(lane.socket)
        self._progress = 0, 0.0
        self._overdue_ticks = self._silent_ticks = 0
        self._limit_unsent()

    @property
    def chunk_bytes(self) -> int:
        return _CHUNK_PIECES * self.pace.piece

    def _limit_unsent(self) -> None:
        """Or a slow lane would take megabytes, which the others could have sent sooner."""
        most = _UNSENT_PIECES * self.pace.piece
        self.lane.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, most)

    def add(self, chunk: Chunk) -> None:
        self.chunks[chunk.number] = self.sending = chunk
        self.nbytes += chunk.nbytes

    def remove(self, chunk: Chunk) -> None:
        del self.chunks[chunk.number]
        self.nbytes -= chunk.nbytes
        if chunk is self.sending:
            self.sending = None

    def confirmed(self, chunk: Chunk, now: float) -> bool:
        """Returns whether its `pace` has a new sample."""
        busy = now - max(self._confirmed_at, chunk.given_at)
        self._confirmed_at, self.latency = now, now - chunk.given_at
        if has_sample := self.pace.add(chunk.nbytes, waited=busy, elapsed=busy):
            self.pace.conclude()
            self._limit_unsent()
        return has_sample

    def age(self) -> float:
        """Of the oldest chunk."""
        return time.monotonic() - next(iter(self.chunks.values())).given_at if self.chunks else 0

    def is_failing(self, others: list["Load"]) -> bool:
        """Whether it is silent or far too slow. Ask at each tick at which the peer has answered."""
        before, self._progress = self._progress, (self._drain.count(), self._confirmed_at)
        is_overdue = (age := self.age()) > TICK_SECONDS
        self._overdue_ticks = self._overdue_ticks + 1 if is_overdue else 0
        self._silent_ticks = (
            self._silent_ticks + 1 if is_overdue and before == self._progress else 0
        )
        latencies = [each.latency for each in others if each is not self and each.latency]
        is_slow = age > _TIMES_SLOWER * min(latencies, default=age)
        return self._silent_ticks >= _SILENT_TICKS or (
            is_slow and self._overdue_ticks >= _OVERDUE_TICKS
        )
