cimport cython

from aiordma._base.guard cimport Guard
from aiordma._base.time_slice cimport TimeSlice
from aiordma._queues.outgoing cimport Outgoing
from aiordma._queues.reference cimport Reference

cdef Py_ssize_t _LEAST_LENT, _MOST_OPEN, _JOIN_BELOW, _BOOKKEEPING, _VIEWS_FROM, _VIEW_COST

cdef Py_ssize_t _size_of(message) except -1


@cython.final
cdef class PendingSend:
    cdef Sender sender
    cdef list messages
    cdef Py_ssize_t start, size, count, nbytes
    cdef Reference reference
    cdef readonly Outgoing large
    cdef bint is_posted
    cdef public object parts, done, error
    cdef public bint taken

    cpdef finish(self, error=*)


@cython.final
cdef class Sender:
    cdef readonly object flow, driver
    cdef readonly set pending
    cdef public object error
    cdef object _session, _link, _outbox, _fast_path, _waiting, _begun, _emptied, _encoding, _window
    cdef Guard _guard
    cdef TimeSlice _time_slice
    cdef list _closing_frames
    cdef Py_ssize_t _max_message, _large_bytes
    cdef bint _is_blocked, _told_blocked, _some_have_waited

    @cython.locals(start=Py_ssize_t)
    cdef _line_up(self, list under_way, list messages, Py_ssize_t sent)
    cdef PendingSend _enqueue(self, list messages, Py_ssize_t start)
    cdef _set_blocked(self, bint is_blocked)
    cdef _count_large(self, Py_ssize_t size, int sign)
    cdef bint _needs_waiting(self, PendingSend pending) except -1
    cdef _conclude(self, PendingSend pending)
    cdef _check(self, Py_ssize_t size)

    @cython.locals(pending=PendingSend)
    cdef _give_up(self, list under_way)

    cdef forget(self, PendingSend pending)
    cdef _take_back(self, PendingSend pending)
    cpdef advance(self)

    @cython.locals(oldest=Outgoing)
    cdef _end_oldest(self)

    @cython.locals(size=Py_ssize_t, reference=Reference, is_lent=bint, has_gone=bint)
    cdef bint _admit(self, PendingSend pending) except -1

    cdef _most_open(self, size)
    cdef bint _has_credit(self, size, bint is_lent) except -1

    @cython.locals(pending=PendingSend)
    cpdef fail_waiting(self, error)


@cython.locals(largest=Py_ssize_t)
cdef Py_ssize_t _largest_of(list messages) except -1

@cython.locals(cost=Py_ssize_t, size=Py_ssize_t, some=list)
cpdef take_some(messages, Py_ssize_t count, Py_ssize_t room, Py_ssize_t max_message, bint are_stored)
