"""Whether the peer had better read a message's large parts than be sent their bytes.

A core copies a MiB into the ring in about 60 µs. A card reads it in 20, but that takes three
wake-ups, unless other messages hide them. Pinning it takes 80 µs, or a tenth of that on huge pages.
"""

from functools import cache
from time import monotonic

from ..._base.raw import anchor_of, start_of
from ..._memory import Buffer
from ..._memory.finding import directory
from ..._memory.loan import Loan, loan_to_peer
from ..._memory.reuse import Kept, Reuse
from ..._memory.steps import PARTS_PER_STEP
from ..._memory.views import Flat, flat_view
from ..._rdma import sysfs
from ..._rdma.binding import REMOTE_READ

LEAST_OVERLAPPED = 384 << 10
LEAST_ALONE = 3 << 20
LEAST_ON_HUGE_PAGES = 16 << 20  # an array's two ends are on small pages
_LEAST_MEAN_PART = 128 << 10
_REFUSAL_SECONDS = 10.0


@cache
def _has_huge_pages() -> bool:
    """Whether numpy gets those that it asks for."""
    setting = sysfs.read_all("/sys/kernel/mm/transparent_hugepage/enabled")
    return "[always]" in setting or "[madvise]" in setting


class References:
    """Makes one connection's loans for `DirectAccess.lend`. Their keys can only read."""

    def __init__(self, reuse: Reuse, gpudirect: bool) -> None:
        self._reuse = reuse
        self._gpudirect = gpudirect
        self._refused_until = [0.0, 0.0]  # of host memory, and of a GPU's

    def refused(self, memory: Loan) -> None:
        """Memory could not be pinned. Trying takes long, so for a while only pinned memory goes."""
        self._refused_until[memory.gpu is not None] = monotonic() + _REFUSAL_SECONDS

    def lend(self, parts: list[Flat], overlapping: int) -> Loan | None:
        total, on_gpu = 0, False
        for part in parts:
            total += len(part)
            on_gpu = on_gpu or type(part) is not memoryview
        if on_gpu:
            if not self._gpudirect:
                return None
        elif total < (LEAST_OVERLAPPED if overlapping else LEAST_ALONE):
            return None
        if len(parts) > PARTS_PER_STEP or (total < len(parts) * _LEAST_MEAN_PART and not on_gpu):
            return None
        found = [self._find(part) for part in parts]
        costly, is_pinned = 0, True  # bytes that are slower to pin than to copy
        for part, _, kept in found:
            costly += len(part) if kept is None and type(part) is memoryview else 0
            is_pinned = is_pinned and kept is not None and bool(kept.pins.regions)
        if costly * 4 > total or (not is_pinned and monotonic() < self._refused_until[on_gpu]):
            return None
        return loan_to_peer(found)

    def _find(self, part: Flat) -> tuple[Flat, Buffer | None, Kept | None]:
        part = flat_view(part)  # which raises if its memory has gone
        start, nbytes = start_of(part), len(part)
        if (buffer := directory.containing(start, nbytes)) is not None:
            return part, buffer, self._reuse.of_buffer(buffer._pins, nbytes)
        if type(part) is not memoryview:
            return part, None, None
        anchor = anchor_of(part)
        is_due = nbytes >= LEAST_ON_HUGE_PAGES and anchor.array is not None and _has_huge_pages()
        kept = self._reuse.of_range(anchor, REMOTE_READ, start, start + nbytes, nbytes, is_due)
        return part, None, kept
