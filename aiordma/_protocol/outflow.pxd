cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiordma._base cimport survey
from aiordma._base.guard cimport Guard
from aiordma._base.rules cimport Rule
from aiordma._base.time_slice cimport TimeSlice
from aiordma._protocol cimport framing
from aiordma._protocol.credit cimport Account, Traffic

cdef Py_ssize_t _BOOKKEEPING, _HEADER_SIZE, _OVERHEAD, _MAX_PARTS, _WORTH_TRYING, _JOIN_UP_TO
cdef int _RAW, _REFUSED, _SENT, _PARTLY


@cython.final
cdef class FastPath:
    cdef readonly bint is_open
    cdef Guard guard
    cdef object could_take, _try_send, _retract
    cdef bytearray spare_frame
    cdef Py_ssize_t largest_joined, largest_tried
    cdef bint _deferred, _all_or_nothing

    @cython.locals(outcome=int)
    cdef inline bint send(self, tuple parts) except -1

    @cython.locals(outcome=int, has_raised=bint)
    cdef inline int _attempt(self, tuple parts, bint retracts) except -1


@cython.final
cdef class Outflow:
    cdef readonly Account account
    cdef readonly Traffic traffic
    cdef readonly uint64_t id
    cdef readonly bint is_open_at_peer
    cdef readonly int64_t unacknowledged
    cdef public int64_t waits_from
    cdef FastPath _path
    cdef TimeSlice _time_slice
    cdef int64_t _window, _max_message, _capacity, _unacknowledged_cost
    cdef int _encoding
    cdef object _encode, _plain_class, _encode_into
    cdef Rule _rule
    cdef bint _takes_any_class, _is_flat, _is_blocked

    cpdef bint has_place(self) noexcept
    cpdef bint has_credit(self, int64_t size) noexcept
    cpdef bint has_room(self, int64_t size) noexcept

    @cython.locals(cost=int64_t)
    cpdef void charge(self, int64_t count, int64_t size) noexcept

    @cython.locals(is_small=bint)
    cpdef bint may_send(self, Py_ssize_t size, bint can_wait) except -1

    @cython.locals(may_be_plain=bint, frame=bytearray, size=Py_ssize_t)
    cdef inline _offer(self, item, bint can_wait)

    cpdef bint send_at_once(self, message, bint can_wait) except -1
    cdef inline bint _send_bytes(self, bytes message, bint can_wait) except -1
    cdef inline bint _send_sized(self, message, Py_ssize_t size, bint can_wait) except -1

    @cython.locals(frame=bytearray)
    cdef inline bytearray _encode_in_frame(self, item)

    cdef inline _offer_frame(self, bytearray frame, Py_ssize_t size, bint can_wait)

    @cython.locals(is_joined=bint, encoding=int)
    cdef inline tuple _frame(self, message, Py_ssize_t size)

    @cython.locals(end=Py_ssize_t, total=Py_ssize_t, size=Py_ssize_t)
    cpdef frame_and_charge(self, list messages, Py_ssize_t start, Py_ssize_t room)
