"""Memory that is kept for later messages, but that the kernel may take back whenever it needs to.

Faulting in fresh pages takes ten times as long as copying into them, so a message that comes after
a pause should find the pages of the last one. `MADV_FREE` keeps them at no risk to the machine: the
kernel drops them under memory pressure, with no timer or thread of ours, unless they were written
to again first.

It is compiled because memory comes back in a weak reference's callback, where an exception from a
signal handler would be swallowed. No handler runs in compiled code.
"""

import mmap
import weakref

cimport cython
from libc.stdint cimport int64_t, uintptr_t
from posix.mman cimport MADV_DONTNEED, MADV_HUGEPAGE, MADV_NOHUGEPAGE, madvise

from aiordma._base.raw import Memory, map_memory

cdef extern from *:
    """
    #define touch(p) __atomic_fetch_or((volatile char *)(p), 0, __ATOMIC_RELAXED)
    """
    void touch(uintptr_t) nogil

cdef enum:
    MADV_FREE = 8  # old headers lack it
    SMALLEST_PAGE = 4096
    HUGE_PAGE = 2 << 20


cdef fresh_mapping(int64_t nbytes):
    """On as many huge pages as it fills, since those are far quicker to fault in and to pin."""
    if nbytes < HUGE_PAGE:
        return map_memory(nbytes)
    wider = map_memory(nbytes + HUGE_PAGE)
    cdef uintptr_t base = wider._address, start = base + -base % HUGE_PAGE
    madvise(<void *>base, len(wider), MADV_NOHUGEPAGE)
    madvise(<void *>start, nbytes - nbytes % HUGE_PAGE, MADV_HUGEPAGE)
    return Memory(start, nbytes, wider)


@cython.final
cdef class Reserve:
    """One connection's unused mappings. Beyond a limit, the oldest are unmapped.

    The limit is `at_least`, or three times the largest that was asked for, as for `BlockCache`.
    """

    cdef list unused  # oldest first
    cdef dict awaited  # mappings that the program still uses, by a weak reference to its message
    cdef int64_t limit
    cdef bint is_closed
    cdef readonly int64_t nbytes

    def __init__(self, int64_t at_least):
        self.unused, self.awaited, self.limit = [], {}, at_least

    def take(self, int64_t nbytes, int64_t most=0):
        """A mapping of that size, or up to `most`, and whether it was in the reserve."""
        cdef Py_ssize_t index, best = -1
        self.limit, most = max(self.limit, 3 * nbytes), max(most, nbytes)
        for index in range(len(self.unused)):
            if nbytes <= len(self.unused[index]) <= most:
                best, most = index, len(self.unused[index])
        if best < 0:
            return fresh_mapping(nbytes), False
        self.nbytes -= most
        return self.unused.pop(best), True

    cpdef keep(self, mapping):
        """Nothing may use or pin it any more."""
        if self.is_closed or madvise(<void *><uintptr_t>mapping._address, len(mapping), MADV_FREE):
            return
        self.unused.append(mapping)
        self.nbytes += len(mapping)
        while self.nbytes > self.limit:
            oldest = self.unused.pop(0)
            self.nbytes -= len(oldest)
            del oldest  # last, since unmapping lets other threads run

    def keep_after(self, user, mapping):
        """Keep it once `user`, which is its start, has been dropped. That may be in any thread."""
        cdef int64_t used = len(user) + -len(user) % mmap.PAGESIZE
        if used + used // 4 < len(mapping):  # the program may keep a small message for good
            madvise(<void *><uintptr_t>(mapping._address + used), len(mapping) - used, MADV_DONTNEED)
        if not self.is_closed:
            self.awaited[weakref.ref(user, self.user_dropped)] = mapping

    def user_dropped(self, reference):
        if (mapping := self.awaited.pop(reference, None)) is not None:
            self.keep(mapping)

    def close(self):
        self.is_closed, self.nbytes = True, 0
        self.unused, self.awaited = [], {}


def reclaim(mapping):
    """Write to each page, changing nothing, so that the kernel can no longer drop it.

    A card's writes do not tell the kernel that a page is in use again. It blocks.
    """
    cdef uintptr_t page = mapping._address, end = page + len(mapping)
    with nogil:
        while page < end:
            touch(page)
            page += SMALLEST_PAGE
