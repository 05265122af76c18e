cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class Guard:
    cdef object driver, loop, running_loop
    cdef object checked_run
    cdef uint64_t checked_thread, checked_step

    cpdef int check_thread(self) except -1
    cpdef int notice(self, error) except -1
