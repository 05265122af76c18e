from libc.stdint cimport uint64_t


cdef class Guard:
    cdef object driver, loop, running_loop
    cdef uint64_t checked_thread, checked_step

    cpdef int check_thread(self) except -1
    cpdef int notice(self, error) except -1
