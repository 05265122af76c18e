# Part of loan.pyx: finding the buffer that a view, array or tensor lies in.

import bisect
import operator
import os
import threading
import weakref

_START_AND_LENGTH = operator.itemgetter(0, 1)


@cython.final
cdef class Directory:
    """Buffers by address, so that `borrow` and `register` can reuse one that is already pinned.

    It holds them weakly. A buffer whose memory has gone never matches what now has its address.
    """

    cdef list entries  # (address, length, weak reference), in order
    cdef Py_ssize_t sweep_at
    cdef Py_ssize_t dead_ends  # dead entries that searches have stepped over since the last sweep
    cdef object lock

    def __init__(self):
        self.entries, self.sweep_at, self.lock = [], 16, threading.Lock()

    def forked(self):
        self.lock = threading.Lock()  # another thread may have held it

    def add(self, buffer):
        with self.lock:
            if len(self.entries) >= self.sweep_at:
                self.sweep()
            entry = buffer._address, len(buffer), weakref.ref(buffer)
            bisect.insort(self.entries, entry, key=_START_AND_LENGTH)
        return buffer

    cpdef containing(self, uint64_t address, int64_t nbytes):
        if self.dead_ends > len(self.entries) // 2:  # they have cost about as much as a sweep
            with self.lock:
                self.sweep()
        cdef list entries = self.entries
        cdef Py_ssize_t index = _starting_by(entries, address)
        # Only registered buffers can overlap, and missing one costs just a second pin.
        cdef int tries = 8
        cdef uint64_t start, length
        while index and tries:
            index -= 1
            start, length, reference = <tuple>entries[index]
            buffer = reference()
            if buffer is None or (anchor := buffer._anchor) is None:
                self.dead_ends += 1
            elif address < start or address + nbytes > start + length:
                tries -= 1
            elif anchor.has_moved():
                self.dead_ends += 1
            else:
                return buffer
        return None

    cdef sweep(self):
        self.entries = [entry for entry in self.entries if _is_live(entry[2]())]
        self.sweep_at = 2 * len(self.entries) + 16
        self.dead_ends = 0


cdef Py_ssize_t _starting_by(list entries, uint64_t address) except -1:
    """How many entries start at or before `address`. `bisect` would take five times as long."""
    cdef Py_ssize_t low = 0, high = len(entries), middle
    while low < high:
        middle = (low + high) >> 1
        if <uint64_t>(<tuple>entries[middle])[0] <= address:
            low = middle + 1
        else:
            high = middle
    return low


cdef bint _is_live(buffer) except -1:
    anchor = None if buffer is None else buffer._anchor
    return anchor is not None and not anchor.has_moved()


cdef Directory _directory = Directory()
directory = _directory
os.register_at_fork(after_in_child=_directory.forked)
