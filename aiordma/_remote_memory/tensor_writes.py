"""Telling autograd what the peer has written to a grant's tensors, and as little else as possible.

The owner does not see a direct write. So each tag says what was written since the one before, and
how many bytes the peer had written on the connection by then. If that is still the total when the
grant ends, a `forward` that ran after the last tag stays valid.

The program may learn of a write that has no tag from any later message, so the first is announced
with its range. To bound the cost, the first outside that range is announced for the whole grant.
"""

import struct

from .._memory import Loan
from .._memory.autograd import change_counter

HAS_TENSORS = 8  # in the flag of GRANT, beside the rights. Its NOTIFY frames then carry:
WRITTEN = struct.Struct("<QQQ")  # the start and end of the range, and the total
UNTAGGED_WRITE = 1  # the flag of a NOTIFY that is no tag, but an announcement


class TensorWrites:
    """For one writable grant. Each `total` counts the peer's writes to all grants."""

    def __init__(self, loan: Loan, total: int) -> None:
        self._loan = loan
        self._count_changes = change_counter()
        self._accounted_for = total
        self._tagged: set[int] = set()  # the ids of the tensors that tags have told of

    def write_announced(self, payload: bytes) -> None:
        start, end, _ = WRITTEN.unpack(payload)
        tensors = self._loan.tensors_in(start, end)
        self._count_changes([each for each in tensors if id(each) not in self._tagged])

    def tag_arrived(self, payload: bytes) -> None:
        start, end, self._accounted_for = WRITTEN.unpack(payload)
        if tensors := self._loan.tensors_in(start, end):
            self._count_changes(tensors)
            self._tagged.update(map(id, tensors))

    def ended(self, total: int | None) -> None:
        """`total` is None if it cannot be known."""
        if total is None or total != self._accounted_for:
            self._count_changes(self._loan.tensors_in(0, self._loan.nbytes))
