"""Serving the peer's reads and writes of one grant, when they come from `framed.py`."""

from collections.abc import Callable
from contextlib import suppress

from .._base.errors import BrokenError, ProtocolError
from .._memory import Loan
from .._memory.gpu import Bounce, Range
from .._memory.spans import PageMask, Spans
from .._protocol.frames import MAX_RANGE, MAY_READ, MAY_SCATTER, MAY_WRITE, RANGE, Destination
from .._session.filling import Filling
from .._session.session import Session
from .._transports.link import Landing
from .answer import Answer
from .write_frames import scattered_views


class ServedBytes:
    """What the peer has read and written of all of a connection's grants, but not directly."""

    read = written = 0


class FrameServer(Filling):
    """Copies between one grant's memory and the link, for the `GrantTable`.

    It checks each range against the grant's size and rights. After `stop`, and once `reads_ended`
    has returned, it no longer touches the memory.
    """

    def __init__(
        self, session: Session, loan: Loan, rights: int, mask: PageMask | None, served: ServedBytes
    ) -> None:
        super().__init__(loan)
        self.reads: set[Answer] = set()
        self._session = session
        self._rights = rights
        self._served = served
        self.mask = mask
        self._read_ended = session.driver.waiters()

    def _check(self, right: int, offset: int, length: int) -> None:
        if not self._rights & right or offset + length > self.loan.nbytes:
            raise ProtocolError("it reached beyond its grant")
        if self.mask is not None and not self.mask.allows(offset, length):
            raise ProtocolError("it reached beyond its grant")

    def destination(self, offset: int, length: int) -> Destination:
        """Where the payload of a WRITE_DATA frame goes."""
        self._check(MAY_WRITE, offset, length)
        if length > MAX_RANGE:
            raise ProtocolError("it moved more in one frame than it may")
        if (views := self.locate(offset, length)) is not None:
            self._served.written += length
        return views

    def scattered_destination(self, ranges: bytes, length: int) -> Destination:
        """The same, for a frame that is scattered over `ranges`."""
        self._check(MAY_WRITE, 0, 0)
        self._check(MAY_SCATTER, 0, 0)
        views = None if self.is_lost else scattered_views(self.loan, ranges, length)
        self.is_lost = views is None
        self._served.written += 0 if views is None else length
        self.has_written = True
        return views

    def landing(self, table: bytes, length: int) -> Landing | None:
        """Where a chunk from a lane goes. Several may be half way in, so each is staged alone."""
        self._check(MAY_WRITE, 0, 0)
        loan, gpu = self.loan, self.loan.gpu
        ranges = list(RANGE.iter_unpack(table)) if gpu or self.mask else []
        for each in ranges:
            self._check(MAY_WRITE, *each)
        if ranges and sum(nbytes for _, nbytes in ranges) != length:
            raise ProtocolError("it sent data past the end of its destination")
        bounce = Bounce(gpu, length) if gpu else None
        views = [bounce.view] if bounce else scattered_views(loan, table, length)

        def filled() -> bool:
            if bounce:
                if not all(loan.is_intact(*each) for each in ranges):
                    return False
                bounce.start(ranges, to_gpu=True)
                bounce.wait()
            self._served.written += length
            return True

        self.has_written = True
        return None if views is None else Landing(views, filled)

    def start_read(
        self, request: int, ranges: list[Range], beyond: int, ended: Callable[[bool], object]
    ) -> None:
        """Send the ranges from a task of their own. `ended` is told whether all were sent."""
        spans = Spans()
        spans.beyond = beyond
        for offset, length in ranges:
            self._check(MAY_READ, offset, length)
            spans.add(offset, spans.total, length)

        def answered(answer: Answer, whole: bool) -> None:
            self.reads.discard(answer)
            self._served.read += answer.sent
            self._read_ended.wake_all()
            ended(whole)

        self.reads.add(Answer(self._session, request, self.loan, spans, answered))

    def stop(self) -> None:
        with suppress(RuntimeError):  # CUDA has failed, which the program's next call will say
            self.finish_write(whole=False)
        for answer in self.reads:
            answer.stop()

    async def reads_ended(self) -> None:
        with suppress(BrokenError):  # the link has gone, so they can send no more
            while self.reads:
                await self._read_ended.wait()
