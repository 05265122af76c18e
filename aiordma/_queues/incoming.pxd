cimport cython

cdef object _REPLY, _NOWHERE


@cython.final
cdef class Incoming:
    cdef readonly object size, encoding, said, placement, fetching
    cdef readonly bint is_committed, is_abandoned
    cdef public object on_dropped
    cdef object _session, _flow, _blocks, _block, _payload, _view
    cdef list _missing
    cdef bint _is_answer_due

    cpdef find_memory(self)
    cdef _fetch(self, local)
    cdef _answer(self, flag)

    @cython.locals(start=Py_ssize_t, end=Py_ssize_t)
    cpdef locate(self, offset, length)

    cdef _own(self, offset, length)
    cpdef commit(self)
    cdef _drop(self)


@cython.locals(rest=list)
cdef list _all_but(ranges, size)
