cimport cython

from aiordma._queues.incoming cimport Incoming


@cython.final
cdef class Assembler:
    cdef readonly object calls, peers_id, _open
    cdef object _session, _flow, _blocks, _without_memory, _stop_timer
    cdef bint _expects_a_call

    @cython.locals(message=Incoming)
    cpdef advance(self)

    cdef bint _is_next_for_a_call(self, Incoming message) except -1
    cdef _give_memory(self, Incoming message)
    cpdef commit(self)

    @cython.locals(message=Incoming)
    cdef Incoming _end_oldest(self)
