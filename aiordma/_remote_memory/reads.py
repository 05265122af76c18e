"""Remote reads that the owner's loop answers, in frames or over lanes. See `answer.py`."""

import heapq
from bisect import bisect_right
from collections import deque
from functools import partial

from .._base.errors import Error, ProtocolError, TransferError, fresh
from .._base.raw import has_moved
from .._loop import Flag
from .._memory import Loan
from .._memory.spans import Spans
from .._protocol.frames import MAX_READ_RANGES, MAX_READS, RANGE, Frame, Kind, pack
from .._session.requests import DONE, Outcome
from .._session.session import Session
from .._transports.direct import Target, revoked_error
from .._transports.link import Landing

# A read has two requests open, so the owner always has one to answer. That is also the most that
# it still sends for a cancelled read.
_REQUEST_BYTES = 16 << 20
_MOST_GAPS = 1 << 14


class _Request:
    """One READ. Its bytes are numbered through its ranges, and may come in any order, or twice."""

    def __init__(self, local: Loan, ranges: list[tuple[int, int, int]], ended: Flag) -> None:
        self.id = 0
        self.ended = ended
        self.reply: Outcome | None = None
        self.has_used_frames = self.is_torn = False
        self.ranges = ranges
        self._local = local
        self._starts = starts = [0]
        for _, _, length in ranges:
            starts.append(starts[-1] + length)
        self.nbytes = starts[-1]
        self._reached = 0
        self._beyond_a_gap: list[tuple[int, int]] = []  # a heap

    @property
    def is_whole(self) -> bool:
        return self._reached == self.nbytes and not self.is_torn

    def views(self, offset: int, length: int) -> list[memoryview] | None:
        """None if some of that memory has been freed."""
        starts, end = self._starts, offset + length
        if end > self.nbytes:
            raise ProtocolError("it sent more than was asked for")
        index, views, views_of = bisect_right(starts, offset) - 1, [], self._local.views
        while offset < end:
            step = min(end, starts[index + 1]) - offset
            views += views_of(self.ranges[index][0] + offset - starts[index], step)
            offset, index = offset + step, index + 1
        return None if has_moved(views) else views

    def add(self, offset: int, length: int) -> None:
        heapq.heappush(ahead := self._beyond_a_gap, (offset, offset + length))
        while ahead and ahead[0][0] <= self._reached:
            self._reached = max(self._reached, heapq.heappop(ahead)[1])
        if len(ahead) > _MOST_GAPS:
            raise ProtocolError("it answered a read in too many scraps")

    def chunk_filled(self, offset: int, length: int) -> bool:
        """It saves waiting for the REPLY, unless a frame came, which counts as it begins."""
        self.add(offset, length)
        if self.is_whole and not self.has_used_frames:
            self.ended.set()
        return True


class Reads:
    """One connection's. Once a read has ended in any way, the rest of its answer is skipped."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._open: dict[int, _Request] = {}
        self._unanswered = 0
        self._slots = session.driver.waiters()
        session.on_stop.append(lambda error: self._slots.wake_all())

    async def read(self, target: Target, local: Loan, spans: Spans) -> None:
        mine: deque[_Request] = deque()
        try:
            while spans.remaining or mine:
                if spans.remaining and len(mine) < 2 and self._unanswered < MAX_READS:
                    # The first is shorter, or the two would end together.
                    is_first = spans.remaining == spans.total > _REQUEST_BYTES
                    ranges = spans.take(_REQUEST_BYTES >> is_first, MAX_READ_RANGES, local.layout)
                    mine.append(_Request(local, ranges, Flag(self._session.driver)))
                    self._ask(target, mine[-1], spans.total + spans.beyond)
                elif mine:
                    await mine[0].ended.wait()
                    self._close(mine[0])
                    _check(mine.popleft(), local, spans)
                else:
                    await self._slots.wait()
        finally:
            for request in mine:
                self._close(request)

    def _ask(self, target: Target, request: _Request, whole: int) -> None:
        """The owner is told the size of the `whole` read, to choose between frames and lanes."""
        self._unanswered += 1
        request.id = self._session.requests.expect(partial(self._answered, request))
        self._open[request.id] = request
        table = b"".join([RANGE.pack(there, length) for _, there, length in request.ranges])
        mib_beyond = min(-((request.nbytes - whole) >> 20), 255)
        self._session.outbox.post(pack(Kind.READ, target.serial, request.id, table, mib_beyond))

    def _answered(self, request: _Request, reply: Outcome) -> None:
        self._unanswered -= 1
        self._slots.wake()
        if not request.ended.is_set:
            request.reply = reply
            request.ended.set()

    def _close(self, request: _Request) -> None:
        self._open.pop(request.id, None)
        self._session.skip(Kind.READ_DATA, request.id)

    def locate(self, id: int, offset: int, length: int) -> list[memoryview] | None:
        """Where the payload of a READ_DATA frame goes."""
        request = self._open.get(id)
        if request is None or (views := request.views(offset, length)) is None:
            return None
        request.has_used_frames = True
        request.add(offset, length)
        return views

    def frame_lost(self, frame: Frame) -> None:
        self._open[frame.id].is_torn = True

    def landing(self, id: int, table: bytes, length: int) -> Landing | None:
        """The same for a chunk from a lane, whose ranges follow each other."""
        request, offset = self._open.get(id), RANGE.unpack_from(table)[0]
        if request is None or (views := request.views(offset, length)) is None:
            return None
        return Landing(views, partial(request.chunk_filled, offset, length))


def _check(request: _Request, local: Loan, spans: Spans) -> None:
    if isinstance(reply := request.reply, Error):
        raise fresh(reply)
    if not request.is_whole:
        spans.rewind()
        local.check_spans(spans, False)
    if reply is not None and reply.flag != DONE:
        raise revoked_error()
    if not request.is_whole:
        raise TransferError("the peer sent less than was asked for")
