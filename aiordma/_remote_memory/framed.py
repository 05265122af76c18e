"""Remote reads and writes sent as frames or over lanes, for when direct access is not possible.

The process that owns the memory handles them on its event loop, in `serving.py`.
"""

from .._memory import Loan
from .._memory.spans import Spans
from .._protocol import frames
from .._protocol.frames import Kind, pack
from .._session.outbox import PendingFrames
from .._session.requests import DONE, Request
from .._session.session import Session
from .._transports.direct import Target, revoked_error
from .peer_grants import PeerGrant
from .reads import Reads
from .write_frames import write_frames

_RANGES_AT_ONCE = 64


class FramedTransfers:
    """Moves one connection's transfers, for `Transfers`. A write returns once the owner has it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._spreader = session.link.spreader
        self.reads = Reads(session)
        self.read = self.reads.read
        self.cancelled_write: Request | None = None  # the WRITE_END of the latest

    def could_be_overtaken(self) -> bool:
        """Whether a cancelled write's frames are on their way, and could overwrite a direct one."""
        return self.cancelled_write is not None and self.cancelled_write.outcome is None

    def _should_spread(self, spans: Spans) -> bool:
        spreader, nbytes = self._spreader, spans.remaining + spans.beyond
        return bool(spreader and spreader.suits(nbytes) and not self.could_be_overtaken())

    async def write(self, grant: PeerGrant, local: Loan, spans: Spans) -> None:
        while spans.remaining:
            if self._spreader is None or not self._should_spread(spans):
                await self._write_frames(grant, local, spans, self._spreader is not None)
                continue
            job = self._spreader.send(Kind.WRITE_DATA, grant.serial, local, spans)
            if (undelivered := await job.wait()).total:
                await self._write_frames(grant, local, undelivered, False)

    async def _write_frames(
        self, grant: PeerGrant, local: Loan, spans: Spans, may_spread: bool
    ) -> None:
        """If it `may_spread`, it returns early once lanes should take the rest."""
        session, may_scatter = self._session, bool(grant.rights & frames.MAY_SCATTER)
        began = False
        end = None
        try:
            while spans.remaining and not grant.revoked:
                if began and may_spread and self._should_spread(spans):
                    break
                room = session.link.max_piece - (_RANGES_AT_ONCE + 1) * frames.OVERHEAD
                local.check_spans(spans, False, room)  # another task may have freed a tensor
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
            if (await end.reply()).flag != DONE or (spans.remaining and grant.revoked):
                raise revoked_error()
        finally:
            if began and (end is None or end.outcome is None):
                self.write_was_cancelled(grant)

    def write_was_cancelled(self, grant: Target) -> None:
        """A new WRITE_END, so that it is behind the bytes of every write cancelled so far."""
        self.cancelled_write = self._end_write(grant)

    def _end_write(self, grant: Target) -> Request:
        end = self._session.requests.new()
        self._session.outbox.post(pack(Kind.WRITE_END, grant.serial, end.id))
        return end
