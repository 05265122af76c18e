"""The interface by which a receiver copies a large message out of its sender's memory. shm has it.

Only the receiver copies, so neither side ever waits for the other to stop. A sender that is
cancelled takes its offer back, and what was copied is dropped. A receiver that is cancelled just
stops writing to its own memory.
"""

from typing import Protocol

from .._memory import Loan
from .._memory.spans import Layout, Spans


class Offer(Protocol):
    """Memory of the peer's, which it may take back and reuse at any moment before `claim`."""

    nbytes: int
    slice_bytes: int  # the most that one `copy` moves

    def copy(self, local: Layout, spans: Spans) -> bool:
        """Advance `spans` by one slice, into `local`. False if the offer cannot be read."""

    def claim(self) -> bool:
        """Whether it is still on offer, so that all copies were sound. The peer then knows too."""


class Offers(Protocol):
    def offer(self, memory: Loan) -> tuple[int, bytes] | None:
        """A serial and a key, or None if the peer could not reach the memory."""

    def take_back(self, serial: int) -> bool:
        """End an offer, without waiting. Returns whether the peer had claimed it."""

    def find_offer(self, key: bytes) -> Offer | None:
        """None if it cannot be read."""
