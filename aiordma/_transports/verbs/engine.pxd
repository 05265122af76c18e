cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiordma._rdma.abi cimport abi_cq, abi_qp, abi_wc

cdef enum:
    BULK = 8 << 10  # bytes in a send or write, from which copying them is most of its cost


cdef class Member:
    cdef abi_qp *qp  # NULL when nothing may be posted
    cdef Engine engine
    cdef uint64_t tag  # the upper half of each of its work requests' ids
    cdef int64_t entries  # the most completions that it can have waiting
    cdef int64_t last_sleep
    cdef bint has_news
    cdef object driver

    cdef int completed(self, abi_wc *completion) except -1
    cdef int caught_up(self, bint woken) except -1
    cdef int failed(self, error) except -1


@cython.final
cdef class Engine:
    cdef abi_cq *cq  # NULL once closed
    cdef object clear_event
    cdef list members  # by slot
    cdef list free_slots
    cdef list leaving  # (slot, entries) of destroyed queue pairs, whose completions may remain
    cdef list with_news
    cdef int64_t sleeps
    cdef int64_t copied  # bytes, by all members
    cdef abi_wc peeked
    cdef bint polling, in_bulk, has_peeked
    cdef object unexpected
    cdef readonly int64_t reserved

    cpdef fall_asleep(self)
    cpdef poll(self)
    cdef abi_wc *peek(self) noexcept
    cdef void take_peeked(self) noexcept
    cdef int64_t drain(self, int64_t most, bint will_go_on) except -1
    cdef int hand_out(self, abi_wc *completions, int count) except -1
    cdef int forget(self, Py_ssize_t count) except -1
    cdef int tell(self, Member member, error) except -1
    cdef int raise_unexpected(self) except -1
    cdef fail_all(self, cause)


cdef os_error(int result)
