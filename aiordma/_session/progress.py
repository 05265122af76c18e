"""The one rule for giving up on a peer that is alive: no byte has moved for a while.

A fixed time for a step would take a slow link for a dead one.
"""

from collections.abc import Callable

from .._loop import Driver, Stop
from .._protocol.frames import Frame, Kind, pack
from .._transports.link import Link
from .outbox import Outbox

_ASKS = 1  # the flag of a PROGRESS frame that wants one in return
# Quiet checks are counted, and not seconds, so that a pause of this side's loop blames nobody.
_QUIET_CHECKS = 4


class Progress:
    """Each side counts what it has received or moved directly, and tells the other when asked.

    Neither can count for both. The owner of memory does not see a one-sided transfer, and what a
    sender has handed over may lie with a frozen peer for ever. On a slow link the question waits
    behind the bytes, so meanwhile the link says how its backlog drains.
    """

    def __init__(
        self, driver: Driver, link: Link, outbox: Outbox, received: Callable[[], int]
    ) -> None:
        self._driver, self._link, self._outbox = driver, link, outbox
        self._received = received
        self._peers_count = 0
        self._is_asking = False

    def total(self) -> int:
        """A number that grows whenever bytes move."""
        return self._own_count() + self._peers_count + self._link.drained()

    def when_stalled(self, seconds: float, callback: Callable[[], object]) -> Stop:
        total, quiet, period = self.total(), 0, seconds / _QUIET_CHECKS
        stop_timer: Stop

        def check() -> None:
            nonlocal total, quiet, stop_timer
            before, total = total, self.total()
            quiet = quiet + 1 if total == before else 0
            if quiet == _QUIET_CHECKS:
                callback()
            else:
                self.ask()
                stop_timer = self._driver.call_later(period, check)

        stop_timer = self._driver.call_later(period, check)
        return lambda: stop_timer()

    def ask(self) -> None:
        """Have the peer bring its share of the `total` up to date."""
        if not self._is_asking:
            self._is_asking = True
            self._report(_ASKS)

    def reported(self, frame: Frame) -> None:
        self._peers_count = frame.value
        if frame.flag == _ASKS:
            self._report(0)
        else:
            self._is_asking = False

    def _own_count(self) -> int:
        return self._received() + self._link.direct_bytes()

    def _report(self, flag: int) -> None:
        self._outbox.post(pack(Kind.PROGRESS, value=self._own_count(), flag=flag), closing=True)
