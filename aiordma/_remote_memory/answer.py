"""Sending the bytes that one READ frame has asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .._base.errors import Error
from .._memory import Loan
from .._memory.spans import Spans
from .._protocol.frames import OVERHEAD, Kind
from .._session.mover import move_staged
from .._session.outbox import PendingFrames
from .._session.session import Session
from .._transports.direct import revoked_error
from .write_frames import read_frames

if TYPE_CHECKING:
    from .._transports.tcp.jobs import Job

_RANGES_AT_ONCE = 128  # with a frame each, that is still within what one system call takes


class Answer:
    """A task that sends them in frames, or over lanes. It is also the `Carrier` of a GPU's bytes.

    The remote offsets of `spans` count through the reader's ranges, laid end to end.
    """

    def __init__(
        self,
        session: Session,
        request: int,
        loan: Loan,
        spans: Spans,
        ended: Callable[["Answer", bool], object],
    ) -> None:
        async def run() -> None:
            whole = False
            try:
                await self._send(loan, spans)
                whole = True
            except Error:
                pass  # it was stopped, or the memory or the connection has gone
            except RuntimeError as error:  # from CUDA. As when a write cannot land, it is fatal
                session.lost(error)
            finally:
                self.sent = spans.total - spans.remaining
                ended(self, whole)

        self.sent = 0
        self._session, self._request = session, request
        self._is_stopped = False
        self._job: Job | None = None
        self._frames: PendingFrames | None = None
        self._cancel = session.driver.spawn(run)

    def stop(self) -> None:
        """From now on it reads no host memory. A copy from a GPU ends with the task."""
        self._is_stopped = True
        if self._job is not None:
            self._job.stop(revoked_error())
        if self._frames is not None:
            self._session.outbox.withdraw(self._frames)
        self._cancel()

    def _check(self) -> None:
        if self._is_stopped or self._session.driver.failure is not None:
            raise revoked_error()

    async def _send(self, loan: Loan, spans: Spans) -> None:
        self._check()
        if (gpu := loan.gpu) is None:
            return await self.in_frames(loan, spans)
        await gpu.settled()
        async with self._session.served_stagings:
            self._check()
            await move_staged(self._session, self, loan, spans, True)

    async def directly(self, local: Loan, spans: Spans) -> bool:
        return False

    async def in_frames(self, local: Loan, spans: Spans, may_spread: bool = True) -> None:
        link, spreader = self._session.link, self._session.link.spreader
        while spans.remaining:
            await self._session.time_slice.yield_if_over()
            self._check()
            if may_spread and spreader and spreader.suits(spans.remaining + spans.beyond):
                self._job = spreader.send(Kind.READ_DATA, self._request, local, spans)
                await self.in_frames(local, await self._job.wait(), may_spread=False)
            else:
                room = link.max_piece - _RANGES_AT_ONCE * OVERHEAD
                local.check_spans(spans, False, room)
                ranges = spans.take(room, _RANGES_AT_ONCE, local.layout)
                self._frames = PendingFrames(read_frames(self._request, local, ranges))
                await self._session.outbox.deliver(self._frames)
        self._check()
