cimport cython

from aiordma._base cimport clock as time

cdef int _MAX_CALLS
cdef double _MAX_SECONDS


@cython.final
cdef class TimeSlice:
    cdef object _pause
    cdef int _calls
    cdef double _began

    cpdef bint is_over(self) noexcept
    cpdef void restart(self) noexcept
