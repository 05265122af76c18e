"""Remote reads and writes sent as frames, for when direct access is not possible.

The process that owns the memory handles them on its event loop, in `serving.py`.
"""

from collections import deque

from .._base.errors import ProtocolError, TransferError
from .._base.raw import anchor_of
from .._memory import Loan
from .._memory.spans import Spans
from .._protocol import frames
from .._protocol.flow import Parser
from .._protocol.frames import RANGE, Kind, pack
from .._session.outbox import PendingFrames
from .._session.requests import DONE, Request
from .._session.session import Session
from .._transports.direct import Target, revoked_error
from .write_frames import write_frames

_RANGES_AT_ONCE = 64
_READ_REQUEST_BYTES = 32 << 20  # the most that the owner still sends for a cancelled read


class PeerGrant(Target):
    """What this module needs of the class in `peer_grants.pxi`."""

    rights: int


class FramedTransfers:
    """Moves one connection's transfers in frames, for `Transfers`.

    A write returns once the owner has applied it. After a read is cancelled, the rest of its answer
    is skipped, so it no longer touches local memory.
    """

    parser: Parser

    def __init__(self, session: Session) -> None:
        self._session = session
        self._destinations: dict[int, deque[memoryview]] = {}  # of reads, by request
        self._reads = 0
        self._read_slots = session.driver.waiters()
        self.cancelled_write: Request | None = None  # the WRITE_END of the latest
        session.on_stop.append(lambda error: self._read_slots.wake_all())

    def could_be_overtaken(self) -> bool:
        """Whether a cancelled write's frames are on their way, and could overwrite a direct one."""
        return self.cancelled_write is not None and self.cancelled_write.outcome is None

    async def write(self, grant: PeerGrant, local: Loan, spans: Spans) -> None:
        session, may_scatter = self._session, bool(grant.rights & frames.MAY_SCATTER)
        room = session.link.max_piece - (_RANGES_AT_ONCE + 1) * frames.OVERHEAD
        began = False
        end = None
        try:
            while spans.remaining and not grant.revoked:
                if began:  # another task may have freed a tensor meanwhile
                    local.check_spans(spans, False, room)
                ranges = spans.take(room, _RANGES_AT_ONCE, local.layout)
                parts, last = write_frames(grant.serial, local, ranges, may_scatter), None
                if not spans.remaining:  # along with the bytes, so that the owner wakes only once
                    last = session.requests.new()
                    parts.append(pack(Kind.WRITE_END, grant.serial, last.id))
                pending = PendingFrames(tuple(parts))
                try:
                    await session.outbox.deliver(pending)
                finally:
                    if pending.taken:
                        began, end = True, last
                    elif last is not None:
                        session.requests.forget(last.id)
            end = end or self._end_write(grant)
            if (await end.reply()).flag != DONE or spans.remaining:
                raise revoked_error()
        finally:
            if began and (end is None or end.outcome is None):
                # A new one, so that it is behind the bytes of every write cancelled so far.
                self.cancelled_write = self._end_write(grant)

    def _end_write(self, grant: Target) -> Request:
        end = self._session.requests.new()
        self._session.outbox.post(pack(Kind.WRITE_END, grant.serial, end.id))
        return end

    async def read(self, grant: Target, local: Loan, spans: Spans) -> None:
        session = self._session
        while spans.remaining:
            while self._reads >= frames.MAX_READS:
                await self._read_slots.wait()
            destinations: deque[memoryview] = deque()
            ranges = bytearray()
            enough = max(0, spans.remaining - _READ_REQUEST_BYTES)
            while spans.remaining > enough and len(destinations) < frames.MAX_READ_RANGES:
                ((here, there, length),) = spans.take(session.link.max_piece, 1, local.layout)
                destinations += local.views(here, length)
                ranges += RANGE.pack(there, length)
            self._reads += 1
            request = session.requests.new(self._read_ended)
            self._destinations[request.id] = destinations
            session.outbox.post(pack(Kind.READ, grant.serial, request.id, bytes(ranges)))
            try:
                reply = await request.reply()
            finally:
                del self._destinations[request.id]
                self.parser.skip(Kind.READ_DATA, request.id)
            if reply.flag != DONE:
                raise revoked_error()
            if destinations:
                spans.rewind()
                local.check_spans(spans, False)
                raise TransferError("the peer sent less than was asked for")

    def _read_ended(self) -> None:
        self._reads -= 1
        self._read_slots.wake()

    def locate_read(self, request: int, length: int) -> memoryview | None:
        destinations = self._destinations.get(request)
        if destinations is not None and not destinations:
            raise ProtocolError("it sent more than was asked for")
        if not destinations or anchor_of(destinations[0]).has_moved():
            return None  # `read` finds that it is left over, and why
        return destinations.popleft()
