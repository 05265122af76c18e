"""Keeping memory pinned between calls, where it is certain to be the same memory.

A registration is kept in the notes on its allocation, which `frees.pyx` drops when that is freed.
None of them lets a peer write, and none is given out for a grant, whose key must end with it.
"""

import os
import sys
from time import monotonic
from typing import cast
from weakref import ref

from .._base.raw import Anchor
from .._loop import Driver, Stop, nothing
from .._rdma import memlock, regions
from .._rdma.device import pinned_bytes
from .frees import notes_on
from .loan import Loan
from .pins import NO_OWNER, Pins
from .steps import PARTS_PER_STEP

IDLE_SECONDS = 2.0
_MOST_KEPT = 4096  # by one connection
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
_BUFFER_SHARE = 16  # a buffer is pinned for messages once they add up to this fraction of it


class Kept:
    """Pins that end with the last reference to this, so any thread may drop one that is in use."""

    total = 0  # bytes, of which some may not be pinned yet

    def __init__(self, pins: Pins) -> None:
        self.pins = pins
        self.loans = 0
        Kept.total += pins.nbytes

    def __del__(self) -> None:
        if not sys.is_finalizing():
            Kept.total -= self.pins.nbytes
            self.pins.close()


class _Usage:
    """The stretch of one allocation that calls have used lately, with one kind of access."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.moved = 0  # bytes that `kept` did not serve
        self.used_at = 0.0
        self.kept: Kept | None = None
        self.user: Reuse | None = None  # the last

    def drop(self) -> None:
        self.kept, self.user, self.moved = None, None, 0


_of_buffers: dict[Pins, _Usage] = {}
_keeping: set["Reuse"] = set()


def _give_way(*others: _Usage) -> None:
    """Unpin the arrays, and those `others`, that no call is using."""
    usages = [each() for reuse in list(_keeping) for each in list(reuse.usages)]
    for usage in (*usages, *others):
        if usage is not None and (kept := usage.kept) is not None and not kept.loans:
            usage.drop()
    regions.finish_unpinning()


regions.when_short.append(lambda: _give_way(*list(_of_buffers.values())))
os.register_at_fork(before=_give_way)  # or the kernel would copy every page for each child


def _buffer_closed(pins: Pins) -> None:
    if (usage := _of_buffers.pop(pins, None)) is not None and (kept := usage.kept) is not None:
        kept.pins.let_go()  # the peer may still be reading a message that was cancelled


class Reuse:
    """One connection's use of the kept registrations, which the whole process shares.

    It ends those that it was the last to use, when they are idle and when it closes. A new one
    never displaces another, or a cycle of arrays that does not fit would be pinned on every turn.
    """

    def __init__(self, driver: Driver) -> None:
        self.usages: set[ref[_Usage]] = set()
        self._driver = driver
        self._stop_timer: Stop = nothing
        self._spare = 0

    def has_room(self, nbytes: int) -> bool:
        """Half of the limit on locked memory is left for memory that must be pinned."""
        self._spare = self._spare or (memlock.limit() or sys.maxsize) // 2
        return max(pinned_bytes(), Kept.total) + nbytes <= self._spare

    def of_buffer(self, pins: Pins, nbytes: int) -> Kept | None:
        """For a message of `nbytes`: a buffer's second registration, whose key can only read."""
        if (usage := _of_buffers.get(pins)) is None:
            usage = _of_buffers[pins] = _Usage(0, 0)
            pins.on_close[_buffer_closed] = None
        if (kept := usage.kept) is None:
            usage.moved += nbytes
            is_repaid = usage.moved * _BUFFER_SHARE >= pins.nbytes
            if pins.is_on_gpu or (is_repaid and self.has_room(pins.nbytes)):
                usage.kept = kept = Kept(pins.read_only_twin())
        return kept

    def of_range(
        self, anchor: Anchor, access: int, start: int, end: int, nbytes: int, is_due: bool
    ) -> Kept | None:
        """For a call that moves `nbytes` between those addresses, and pins them anyway if `is_due`.

        The whole stretch that calls use is pinned once they have moved as much as it holds. So an
        array is pinned when it comes again, and a few pages never pin a large one.
        """
        if (notes := notes_on(anchor)) is None:
            return None
        usage: _Usage | None = notes.get(access)
        now = monotonic()
        if usage is None or (usage.kept is None and now - usage.used_at > IDLE_SECONDS):
            usage = notes[access] = _Usage(start, end)
        usage.used_at, kept = now, usage.kept
        if kept is None or not kept.pins.covers(start, end):
            kept, moved = None, usage.moved + (nbytes if is_due else 0)
            usage.moved += nbytes
            low, high = usage.start, usage.end  # which another thread may change
            if start < low or end > high:
                usage.start, usage.end = min(start, low), max(end, high)
            elif moved >= high - low and self._may_keep(high - low):
                usage.kept = kept = Kept(Pins(low, high - low, NO_OWNER, access))
                usage.moved = 0
        if kept is not None and usage.user is not self:
            usage.user = self
            self.usages.add(ref(usage, self.usages.discard))
            if self._stop_timer is nothing:
                _keeping.add(self)
                self._stop_timer = self._driver.call_later(IDLE_SECONDS, self._drop_idle)
        return kept

    def _may_keep(self, nbytes: int) -> bool:
        fits_host = max(pinned_bytes(), Kept.total) + nbytes <= _HOST_BYTES // 2
        return len(self.usages) < _MOST_KEPT and fits_host and self.has_room(nbytes)

    def apply_to(self, loan: Loan) -> None:
        """Before the local side of a transfer is pinned: have it use kept pins for its own."""
        by_allocation: dict[int, list[Pins]] = {}
        for pins in loan.own_pins or ():
            if type(pins.owner) is Anchor:
                by_allocation.setdefault(pins.owner.allocation, []).append(pins)
            if len(by_allocation) > PARTS_PER_STEP:  # which would hold up the loop
                return loan.share({})
        found: dict[Pins, Kept] = {}
        for group in by_allocation.values():
            first = group[0]
            start, end, nbytes = first.address, 0, 0
            for pins in group:
                start, end = min(start, pins.address), max(end, pins.address + pins.nbytes)
                nbytes += pins.nbytes
            anchor = cast(Anchor, first.owner)
            if (kept := self.of_range(anchor, first.access, start, end, nbytes, True)) is not None:
                found.update(dict.fromkeys(group, kept))
        return loan.share(found)

    def _drop_idle(self) -> None:
        now = oldest = monotonic()
        for reference in list(self.usages):
            if (usage := reference()) is not None and usage.user is self:
                if (kept := usage.kept) is not None and kept.loans:
                    usage.used_at = now
                if now - usage.used_at < IDLE_SECONDS:
                    oldest = min(oldest, usage.used_at)
                    continue
                usage.drop()
            self.usages.discard(reference)
        self._stop_timer = nothing
        if self.usages:
            delay = max(oldest + IDLE_SECONDS - now, IDLE_SECONDS / 8)
            self._stop_timer = self._driver.call_later(delay, self._drop_idle)
        else:
            _keeping.discard(self)

    def close(self) -> None:
        self._stop_timer()
        _keeping.discard(self)
        for reference in list(self.usages):
            if (usage := reference()) is not None and usage.user is self:
                usage.drop()
        self.usages.clear()
