"""Finding the buffer that a view, array or tensor lies in."""

import bisect
import operator
import threading
import weakref
from typing import Generic, TypeVar

from .._base.raw import Closable

B = TypeVar("B", bound=Closable)

_START_AND_LENGTH = operator.itemgetter(0, 1)


class Directory(Generic[B]):
    """Buffers by address, so that `borrow` and `register` can reuse one that is already pinned.

    It holds them weakly. A buffer whose memory has gone never matches what now has its address.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, weakref.ref[B]]] = []
        self._sweep_at = 16
        self._dead_ends = 0  # dead entries that searches have stepped over since the last sweep
        self._lock = threading.Lock()

    def add(self, buffer: B) -> B:
        with self._lock:
            if len(self._entries) >= self._sweep_at:
                self._sweep()
            entry = buffer._address, len(buffer), weakref.ref(buffer)
            bisect.insort(self._entries, entry, key=_START_AND_LENGTH)
        return buffer

    def containing(self, address: int, nbytes: int) -> B | None:
        if self._dead_ends > len(self._entries) // 2:  # they have cost about as much as a sweep
            with self._lock:
                self._sweep()
        entries = self._entries
        index = bisect.bisect(entries, (address + 1,))
        tries = 8  # only registered buffers can overlap, and missing one costs just a second pin
        while index and tries:
            index -= 1
            start, length, reference = entries[index]
            buffer = reference()
            if buffer is None or (anchor := buffer._anchor) is None:
                self._dead_ends += 1
            elif not start <= address <= start + length - nbytes:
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


def _is_live(buffer: Closable | None) -> bool:
    anchor = None if buffer is None else buffer._anchor
    return anchor is not None and not anchor.has_moved()
