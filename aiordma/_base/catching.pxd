cimport cython


@cython.final
cdef class _Exit:
    cdef object _if_dropped, _start, _coroutine

    cdef _started(self)
