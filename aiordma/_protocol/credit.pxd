cimport cython
from libc.stdint cimport int64_t, uint64_t

cdef int64_t _BOOKKEEPING


@cython.final
cdef class Traffic:
    cdef readonly int64_t messages, bytes
    cdef Traffic _total

    cdef void add(self, int64_t count, int64_t size) noexcept


@cython.final
cdef class Balance:
    cdef public int64_t left, freed, due
    cdef public bint was_recalled
    cdef public object on_due, on_need


@cython.final
cdef class Account:
    cdef readonly object waiters
    cdef public uint64_t id
    cdef public int64_t own, need
    cdef readonly int64_t held
    cdef readonly bint was_read
    cdef Balance _common
    cdef int64_t _own_spent

    cpdef bint covers(self, int64_t size) noexcept

    @cython.locals(own=int64_t)
    cdef void spend(self, int64_t cost) noexcept

    @cython.locals(own=int64_t)
    cdef inline int64_t _unspend(self, int64_t cost) noexcept

    @cython.locals(own=int64_t)
    cdef void refund(self, int64_t cost) noexcept

    cdef refund_peer(self, int64_t cost)
    cdef int release(self, int64_t cost) except -1
    cdef bint can_release_quietly(self, int64_t cost) noexcept
    cdef int review(self, bint is_awaited) except -1
