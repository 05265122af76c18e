cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Reserve:
    cdef list _unused
    cdef dict _awaited
    cdef int64_t _limit
    cdef bint _is_closed
    cdef readonly int64_t nbytes

    @cython.locals(index=Py_ssize_t, best=Py_ssize_t)
    cpdef tuple take(self, int64_t nbytes, int64_t most=*)

    cpdef keep(self, mapping)
