"""Telling autograd what the peer has written to a grant's tensors, and as little else as possible.

The owner does not see a direct write. So each tag says what was written since the one before, and
how many bytes the peer had written on the connection by then. If that is still the total when the
grant ends, a `forward` that ran after the last tag stays valid.
"""

import struct

from .._memory import Loan
from .._memory.autograd import count_changes
from .._memory.spans import Spans

HAS_TENSORS = 8  # in the flag of GRANT, beside the rights. Its NOTIFY frames then carry:
WRITTEN = struct.Struct("<QQQ")  # the start and end of the range, and the total


class TensorWrites:
    """For one writable grant. Each `total` counts the peer's writes to all grants."""

    def __init__(self, loan: Loan, tensors: list[object], total: int) -> None:
        self._loan = loan
        self._accounted_for = total
        count_changes(tensors)

    def tag_arrived(self, payload: bytes) -> None:
        start, end, self._accounted_for = WRITTEN.unpack(payload)
        if start < end <= self._loan.nbytes:
            written = Spans()
            written.add(start, 0, end - start)
            count_changes(self._loan.tensors(written) or [])

    def ended(self, total: int | None) -> None:
        """`total` is None if it cannot be known."""
        if total is None or total != self._accounted_for:
            count_changes(self._loan.tensors() or [])
