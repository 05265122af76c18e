cimport cython


@cython.final
cdef class AsyncioSignal:
    cdef object _future


@cython.final
cdef class _AsyncioWaiters:
    cdef set _in_use
    cdef object _owner, _new_future
    cdef readonly object parked

    cpdef wake(self)


@cython.final
cdef class Flag:
    cdef object _driver
    cdef dict _parked
    cdef public bint is_set

    cpdef wake_all(self)
