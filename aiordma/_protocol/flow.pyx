# cython: cdivision=True
"""The work done for every small message: credit, framing, parsing and the inbox.

It is three files compiled as one module, so that they call each other without Python. Every
decision about waiting is made in `_queues/`. frames.py has the format.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from aiordma._base.guard cimport Guard
from aiordma._base.survey cimport Rule, is_plain
from aiordma._base.time_slice cimport TimeSlice

from aiordma._base.errors import ProtocolError
from aiordma._base.interruptions import raise_if_from_signal

cdef extern from "<endian.h>":
    uint32_t htole32(uint32_t)
    uint32_t le32toh(uint32_t)
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef packed struct Header:
    uint8_t kind
    uint8_t flag
    uint32_t length
    uint64_t id
    uint64_t value

cdef enum:
    MESSAGE = 0
    PIECE = 1
    LAST_DATA_KIND = 3
    RAW = 0
    WITH_ARRAYS = 2
    MAX_OPEN_MESSAGES = 32
    # The credit that a message costs beyond its size: about what the inbox spends on an empty one.
    BOOKKEEPING = 128


@cython.final
cdef class Traffic:
    """Counts messages in one direction. A queue's count adds to its connection's `total` too."""

    cdef readonly int64_t messages, bytes
    cdef Traffic total

    def __init__(self, Traffic total=None):
        self.total = total

    cdef inline void add(self, int64_t count, int64_t size) noexcept:
        self.messages += count
        self.bytes += size
        if self.total is not None:
            self.total.messages += count
            self.total.bytes += size


@cython.final
cdef class Balance:
    """The credit that a connection's queues have in common, in one direction.

    Both sides count it, and `_session/shares.py` has the rules. It starts with no limit.
    """

    cdef public int64_t left
    cdef public bint was_recalled  # by this side, and `left` has not risen since
    cdef public int64_t freed, due  # the cost of what was taken, and at how much to call `on_due`
    cdef public object on_due, on_need

    def __init__(self):
        self.left = self.due = 1 << 62


@cython.final
cdef class Account:
    """What one queue spends: first any credit of its `own`, and then the common `Balance`.

    Own credit that is on its way is counted by the receiver alone. So that never finds less in the
    balance than the sender does.
    """

    cdef Balance common
    cdef int64_t own_spent
    cdef public int64_t own
    cdef public int64_t need  # the cost of a message for which the sender has asked
    cdef readonly int64_t held  # spent, and neither refunded nor taken
    cdef public uint64_t id  # this side's number for the queue, while that is open here
    cdef readonly bint was_read
    cdef readonly object waiters  # the tasks in `recv`

    def __init__(self, Balance common not None, waiters=()):
        self.common, self.waiters = common, waiters

    cpdef bint covers(self, int64_t size) noexcept:
        return size + BOOKKEEPING - self.own <= self.common.left

    cdef inline void spend(self, int64_t cost) noexcept:
        cdef int64_t own
        self.held += cost
        self.need = 0
        if self.own:
            own = min(cost, self.own)
            self.own, self.own_spent, cost = self.own - own, self.own_spent + own, cost - own
        self.common.left -= cost

    cdef inline int64_t unspend(self, int64_t cost) noexcept:
        """Returns how much of it counts as own credit."""
        cdef int64_t own = min(cost, self.own_spent)
        self.own_spent -= own
        self.held -= cost
        return own

    cdef inline void refund(self, int64_t cost) noexcept:
        cdef int64_t own = self.unspend(cost)
        self.own += own
        self.common.left += cost - own
        self.common.was_recalled = False

    cdef inline int release(self, int64_t cost) except -1:
        """Messages of that cost have been taken or dropped."""
        self.common.freed += cost - self.unspend(cost)
        self.was_read = True
        return self.report() if self.need or self.common.freed >= self.common.due else 0

    cdef int report(self) except -1:
        if self.common.freed >= self.common.due:
            self.common.on_due()
        return 0 if self.held else self.review(False)

    cdef inline int review(self, bint is_awaited) except -1:
        if self.need:
            self.common.on_need(self, is_awaited)
        return 0

    def dissolve(self):
        """Make all its own credit common, spent or not. Returns how much that is."""
        moved = self.own + self.own_spent
        self.common.left += self.own
        self.common.was_recalled &= not self.own
        self.own = self.own_spent = self.need = self.id = 0
        return moved


include "sending.pxi"
include "receiving.pxi"
include "parser.pxi"
