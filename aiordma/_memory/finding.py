# cython: infer_types=True, nonecheck=True
"""Finding which `Buffer` a view, array or tensor lies in, and which parts to pin together.

It is compiled since it runs for each write, and for each of a thousand tensors in a list.
"""

import bisect
import os
import threading
import weakref
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

from .._base.errors import UnusableMemoryError
from .._base.raw import plain_range
from .._base.raw.anchor import Closable
from .found import Found, Run
from .gpu import GpuMemory
from .steps import PARTS_PER_LIGHT_STEP, Steps
from .views import flat_view

if TYPE_CHECKING:
    from .buffer import Buffer

_Entry = tuple[int, int, "weakref.ref[Buffer]"]  # with its address and length

SMALL_GAP = 64 << 10  # pinning this much between two parts is cheaper than a region
_SMALL_GAP, _LIGHT_STEP = SMALL_GAP, PARTS_PER_LIGHT_STEP  # as C integers
_START_AND_LENGTH = itemgetter(0, 1)


class Directory:
    """Buffers by address, so that `borrow` and `register` can reuse one that is already pinned.

    It holds them weakly. A buffer whose memory has gone never matches what now has its address.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []  # in order
        self._sweep_at = 16
        self._dead_ends = 0  # dead entries that searches have stepped over since the last sweep
        self._lock = threading.Lock()

    def forked(self) -> None:
        self._lock = threading.Lock()  # another thread may have held it

    def add(self, buffer: "Buffer") -> "Buffer":
        with self._lock:
            if len(self._entries) >= self._sweep_at:
                self._sweep()
            entry = buffer._address, len(buffer), weakref.ref(buffer)
            bisect.insort(self._entries, entry, key=_START_AND_LENGTH)
        return buffer

    def containing(self, address: int, nbytes: int) -> "Buffer | None":
        if self._dead_ends > len(self._entries) // 2:  # they have cost about as much as a sweep
            with self._lock:
                self._sweep()
        entries = self._entries
        index = _starting_by(entries, address)
        tries = 8  # only registered buffers can overlap, and missing one costs just a second pin
        while index and tries:
            index -= 1
            start, length, reference = entries[index]
            buffer = reference()
            if buffer is None or (anchor := buffer._anchor) is None:
                self._dead_ends += 1
            elif address < start or address + nbytes > start + length:
                tries -= 1
            elif anchor.has_moved():
                self._dead_ends += 1
            else:
                return buffer
        return None

    def _sweep(self) -> None:
        self._entries = [entry for entry in self._entries if _is_live(entry[2]())]
        self._sweep_at = 2 * len(self._entries) + 16
        self._dead_ends = 0

    def find(self, memory: Any, write: bool, keeps_tensor: bool) -> Found:
        """Check one buffer, array or tensor. The anchor of a closed `Buffer` is None."""
        found = Found.__new__(Found)
        if isinstance(memory, Closable):
            _describe_buffer(found, memory, write)
        else:
            _describe_view(found, flat_view(memory, write))
            buffer = self.containing(found.address, found.nbytes)
            if buffer is not None and not (write and buffer._readonly):
                found.buffer = buffer
        if write and found.readonly:
            raise read_only_error()
        if keeps_tensor and found.anchor is not None:
            found.tensor = found.anchor.tensor
        return found

    def find_in_allocated(self, memory: object, write: bool) -> Found | None:
        """A tensor in host memory from `allocate`, or None.

        Only its buffer can free that memory, so the questions about its storage are skipped, which
        take most of the time for a list of layers.
        """
        if (where := plain_range(memory)) is None:
            return None
        found = Found.__new__(Found)
        found.address, found.nbytes = where
        found.tensor = memory if write else None
        found.buffer = buffer = self.containing(found.address, found.nbytes)
        return found if buffer is not None and buffer._pins.fd >= 0 else None


def _starting_by(entries: list[_Entry], address: int) -> int:
    """How many entries start at or before `address`. `bisect` would take five times as long."""
    low, high = 0, len(entries)
    while low < high:
        middle = (low + high) >> 1
        entry = entries[middle]
        start = entry[0]
        if start <= address:
            low = middle + 1
        else:
            high = middle
    return low


def _is_live(buffer: "Buffer | None") -> bool:
    anchor = None if buffer is None else buffer._anchor
    return anchor is not None and not anchor.has_moved()


directory: Directory = Directory()
os.register_at_fork(after_in_child=directory.forked)


def _describe_buffer(found: Found, buffer: Any, write: bool) -> None:
    found.address, found.nbytes = buffer._address, buffer._nbytes
    found.readonly, found.buffer, found.anchor = buffer._readonly, buffer, buffer._anchor
    if buffer._gpu is not None:
        found.gpu = flat_view(buffer)  # type: ignore[assignment]
    elif found.anchor is not None:
        found.anchor.check(found.address, found.nbytes, write and not found.readonly)


def _describe_view(found: Found, view: Any) -> None:
    """`view` is straight from `flat_view`, so on the host it is all of one `Memory`."""
    if type(view) is GpuMemory:
        found.address, found.nbytes, found.readonly = view.address, len(view), view.readonly
        found.gpu, found.anchor = view, view.anchor
    else:
        memory = view.obj
        found.address, found.nbytes = memory._address, memory._nbytes
        found.readonly, found.anchor = memory._readonly, memory._owner


def read_only_error() -> UnusableMemoryError:
    return UnusableMemoryError("the memory is read-only, and it would have to be written to")


def gathering(parts: list[Found]) -> Steps[list[Run]]:
    """Steps that return the `Run`s of `parts`."""
    by_allocation: dict[int, Found | list[Found]] = {}
    runs: list[Run] = []
    done = 0
    for part in parts:
        _file_under_allocation(part, by_allocation)
        if (done := done + 1) % _LIGHT_STEP == 0:
            yield
    done = 0
    for group in by_allocation.values():
        _add_runs(group, runs)
        if (done := done + 1) % _LIGHT_STEP == 0:
            yield
    return runs


def _file_under_allocation(found: Found, by_allocation: dict[int, Found | list[Found]]) -> None:
    allocation = found.anchor.allocation or id(found)
    others = by_allocation.setdefault(key := 2 * allocation + found.readonly, found)
    if isinstance(others, list):
        others.append(found)
    elif others is not found:
        by_allocation[key] = [others, found]


def _add_runs(group: Found | list[Found], runs: list[Run]) -> None:
    run = None
    for found in sorted(group, key=attrgetter("address")) if isinstance(group, list) else (group,):
        if run is None or found.address > run.end + max(found.nbytes, _SMALL_GAP):
            run = Run.__new__(Run)
            run.lowest = found
            runs.append(run)
        elif run.others is None:
            run.others = [found]
        else:
            run.others.append(found)
        run.end = max(run.end, found.address + found.nbytes)
