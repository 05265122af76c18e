cimport cython

from aiordma.sync._gate cimport Errand, Gate

cdef double _FOREVER, _FIRST_WAIT


@cython.final
cdef class Submission:
    cdef object future, timeout


cdef class Call(Errand):
    cdef Gate gate
    cdef object function, then, context, future, task, timer, value, error
    cdef list leftovers
    cdef double timeout
    cdef int mode
    cdef bint uses_memory, has_started, has_ended, is_cancelled, timed_out

    @cython.locals(submission=Submission)
    cdef set_up(self, Gate gate, function, timeout, int mode)

    @cython.locals(gets_signals=bint)
    cdef run(self)

    cdef try_here(self, bint gets_signals)
    cdef give_back(self, value)
    cdef hand_over(self)

    @cython.locals(deadline=double, seconds=double, is_first=bint, can_be_undone=bint)
    cdef wait(self, bint gets_signals)

    cpdef bint cancel(self) except -1
    cpdef expire(self)
    cpdef arrived(self)
    cpdef start(self)
    cdef stop(self)
    cdef succeed(self, outcome)
    cdef end(self, value, error)
