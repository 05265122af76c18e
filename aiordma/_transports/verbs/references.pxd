cimport cython


@cython.final
cdef class References:
    cdef object _reuse
    cdef list _refused_until
    cdef bint _gpudirect

    @cython.locals(total=Py_ssize_t, costly=Py_ssize_t, on_gpu=bint, is_pinned=bint, found=list)
    cpdef lend(self, list parts, overlapping)

    cdef tuple _find(self, part)
