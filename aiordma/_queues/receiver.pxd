cimport cython

from aiordma._queues.assembler cimport Assembler


@cython.final
cdef class Receiver:
    cdef readonly object waiters, flow, error
    cdef readonly Assembler assembler
    cdef object _session, _id
    cdef Py_ssize_t _turned_away, _wakes_to_pass
    cdef double _spin_slice_ends

    cpdef check(self)
    cpdef turn_away(self, bint may_pass_on)
