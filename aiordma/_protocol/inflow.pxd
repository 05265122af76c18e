cimport cython
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE, PyList_SET_ITEM
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint64_t

from aiordma._base.guard cimport Guard
from aiordma._base.time_slice cimport TimeSlice
from aiordma._protocol.credit cimport Account, Traffic

cdef extern from *:
    void prefetch "__builtin_prefetch"(const char *)

cdef int64_t _BOOKKEEPING
cdef int _RAW, _WITH_ARRAYS


cdef inline _take_out(list items, Py_ssize_t index):
    """Replace an item with None. A long list has left the cache, so fetch a later one meanwhile."""
    item = <object>PyList_GET_ITEM(items, index)
    Py_INCREF(None)
    PyList_SET_ITEM(items, index, None)
    Py_DECREF(item)
    if index + 4 < PyList_GET_SIZE(items):
        prefetch(<char *>PyList_GET_ITEM(items, index + 4))
        prefetch(<char *>PyList_GET_ITEM(items, index + 4) + 63)
    return item


@cython.final
cdef class Inflow:
    cdef readonly Account account
    cdef readonly Traffic traffic
    cdef readonly int64_t unread, unread_bytes
    cdef public bint is_held
    cdef readonly bint is_discarding
    cdef Guard _guard
    cdef TimeSlice _time_slice
    cdef object _parked, _wake, _send_credit, _explain
    cdef tuple _decoders
    cdef list _inbox
    cdef int _encoding
    cdef uint64_t _max_message  # unsigned, like the peer's sizes, which are checked against it
    cdef int64_t _window, _credit_every, _admitted_cost, _taken, _taken_cost
    cdef int64_t _open_messages, _open_cost
    cdef bint _is_open, _wants_views, _peer_is_blocked, _peer_has_finished

    cdef inline int _check_turn(self, uint64_t size, int encoding, int may_be_open) except -1

    @cython.locals(spent=int64_t)
    cdef inline bint _fits(self, int64_t size, int64_t beside) noexcept

    cdef int admit(self, uint64_t size, int encoding) except -1
    cpdef bint needs_writable(self, int encoding) noexcept
    cpdef begin_large_message(self, uint64_t size, int encoding, bint by_reference)
    cpdef bint take_room(self, int64_t size) noexcept
    cpdef end_large_message(self, int64_t size, bint had_room)
    cdef int deliver_small(self, int encoding, payload, int64_t size) except -1

    @cython.locals(is_usual=bint)
    cdef inline _put(self, int encoding, payload, int64_t size)

    @cython.locals(encoding=int)
    cpdef take(self, bint can_wait)

    @cython.locals(number=int64_t)
    cpdef take_quietly(self)

    @cython.locals(cost=int64_t)
    cdef bint _is_next_quiet(self) except -1

    @cython.locals(oldest=Py_ssize_t)
    cdef inline _pop_oldest(self)

    cdef inline int _count_taken(self, int64_t size) except -1
    cdef inline bint _owes_credit(self, int64_t more, int64_t cost) noexcept
    cdef int _give_credit(self) except -1


cdef int _refuse(str what) except -1
cdef int _refuse_size(uint64_t size, uint64_t max_message) except -1
