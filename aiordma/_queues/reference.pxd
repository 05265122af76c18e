cimport cython

cdef Py_ssize_t _LEAST_PART


@cython.final
cdef class Reference:
    cdef readonly object key, error, gpu_path
    cdef readonly list ranges
    cdef readonly bint is_pending
    cdef object _session, _direct, _overlapping, _on_ready, _loan, _stop
    cdef list _parts

    @cython.locals(offset=Py_ssize_t, end=Py_ssize_t, is_busy=bint)
    cdef bint _choose(self, list parts) except -1
    cdef bint _lend(self) except -1
    cdef _offer(self, loan)
    cpdef check(self, list parts)
    cpdef answered(self, bint was_fetched)
    cpdef take_back(self)
    cpdef close(self)
