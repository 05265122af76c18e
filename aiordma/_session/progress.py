"""Counting the bytes that have moved between a connection's two ends, by any means."""

from collections.abc import Callable

from .._protocol.frames import Frame, Kind, pack
from .outbox import Outbox

_ASKS = 1  # the flag of a PROGRESS frame that wants one in return


class Progress:
    """Each side counts what it has received or moved directly, and tells the other.

    Neither can count for both. The owner of memory does not see a one-sided transfer, and what a
    sender has handed over may lie in buffers for many seconds, or with a frozen peer for ever.
    """

    def __init__(self, outbox: Outbox, own_count: Callable[[], int]) -> None:
        self._outbox = outbox
        self._own_count = own_count
        self._peers_count = 0
        self._is_asking = False

    def total(self) -> int:
        return self._own_count() + self._peers_count

    def ask(self) -> None:
        """Have the peer bring its share of the `total` up to date."""
        if not self._is_asking:
            self._is_asking = True
            self._outbox.post(pack(Kind.PROGRESS, value=self._own_count(), flag=_ASKS))

    def report(self) -> None:
        """Also called unasked while bytes trickle in, since a question would be behind them."""
        self._outbox.post(pack(Kind.PROGRESS, value=self._own_count()))

    def reported(self, frame: Frame) -> None:
        self._peers_count = frame.value
        if frame.flag == _ASKS:
            self.report()
        else:
            self._is_asking = False
