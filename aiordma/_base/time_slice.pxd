cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class TimeSlice:
    cdef object pause
    cdef int calls
    cdef int64_t began

    cpdef bint is_over(self) noexcept
    cpdef void restart(self) noexcept
