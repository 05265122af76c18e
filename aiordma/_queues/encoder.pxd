cimport cython

cdef Py_ssize_t _ALIGNMENT, _COPY_BELOW, _MANY_PARTS
cdef tuple _PADDINGS
cdef object _encode_plain, _pack_number, _new_tuple


@cython.final
cdef class _Draft:
    cdef object item, survey, item_memory
    cdef list parts
    cdef dict offsets
    cdef Py_ssize_t nbytes, tied_bytes, unshared_parts

    @cython.locals(offset=Py_ssize_t, size=Py_ssize_t, padding=Py_ssize_t)
    cdef place(self, data)
    cdef unshare(self)


@cython.final
cdef class Encoder:
    cdef object _schema, _accepted, _rule, _encode
    cdef Py_ssize_t _limit
    cdef bint _has_hook, _takes_lone_arrays, _same_long_double
    cdef tuple _last_header
    cdef bytes _last_tail
    cdef _Draft _draft

    @cython.locals(is_view=bint)
    cpdef encode_raw(self, item)

    @cython.locals(draft=_Draft, body=bytes, tail=bytes)
    cpdef encode_msgpack(self, item)

    @cython.locals(draft=_Draft)
    cpdef _encode_other(self, thing)

    cdef _encode_array(self, array, _Draft draft)

    @cython.locals(size=Py_ssize_t, padding=bytes)
    cdef _encode_lone_array(self, array)

    cdef tuple _kind_of(self, array)


@cython.locals(draft=_Draft)
cdef _Draft _new_draft(item, limit)

@cython.locals(on_gpu=bint)
cdef _scattered(encoding, size, list parts)

cdef bint _is_small(part) except -1

@cython.locals(start=Py_ssize_t, end=Py_ssize_t)
cdef list _with_small_ones_joined(list parts)
