cimport cython

from aiordma.sync._call cimport Call
from aiordma.sync._gate cimport Gate


@cython.final
cdef class QueueEnds:
    cdef Gate gate
    cdef object parts, inflow, receiver, parked, offer, restart_time_slice
    cdef bint sends_compiled
    cdef readonly list leftovers
    cdef public Py_ssize_t waiting_sends


cdef class Send(Call):
    cdef QueueEnds ends
    cdef object item
    cdef bint is_encoded

    cdef try_here(self, bint gets_signals)
    cpdef start(self)


cdef class Receive(Call):
    cdef QueueEnds ends
    cdef object encoded
    cdef bint may_wait, was_woken

    cdef try_here(self, bint gets_signals)
    cdef bint must_wait(self) except -1
    cpdef start(self)
    cdef stop(self)

    @cython.locals(wake=Call)
    cdef give_back(self, value)
