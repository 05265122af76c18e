"""Telling the owner of memory how much of it was read and written, which its card does not."""

from collections.abc import Callable

from ..._loop import Driver, Stop, nothing
from .rail import Moved, MovedSeen, Signal
from .scheduler import Scheduler

_DELAY_SECONDS = 0.02  # so that a stream of transfers costs either side next to nothing


class Tally:
    """Reports this side's direct transfers soon after they start, and keeps the peer's reports.

    Each report waits for the answer to the one before, so none pile up for a peer that is busy.
    """

    def __init__(
        self, driver: Driver, scheduler: Scheduler, signal: Callable[[Signal], None]
    ) -> None:
        self.peers = self._reported = 0, 0  # bytes read, and written
        self._driver = driver
        self._scheduler = scheduler
        self._signal = signal
        self._stop_timer: Stop = nothing
        scheduler.on_moved = self._report_soon

    def unreported(self, *, wants_answer: bool) -> Moved | None:
        """A report that the caller must send, if there is news."""
        if (totals := self._scheduler.moved_for_grants()) == self._reported:
            return None
        self._reported = totals
        return Moved(*totals, wants_answer)

    def _report_soon(self) -> None:
        self._stop_timer()
        self._stop_timer = self._driver.call_later(_DELAY_SECONDS, self._report)

    def _report(self) -> None:
        if (report := self.unreported(wants_answer=True)) is not None:
            self._signal(report)
        else:
            self._scheduler.on_moved = self._report_soon

    def peer_answered(self) -> None:
        if self._scheduler.moved_for_grants() != self._reported:
            self._report_soon()
        else:
            self._scheduler.on_moved = self._report_soon

    def peer_reported(self, report: Moved) -> None:
        self.peers = report.bytes_read, report.bytes_written
        if report.wants_answer:
            self._signal(MovedSeen())

    def close(self) -> None:
        self._scheduler.on_moved = None
        self._stop_timer()
