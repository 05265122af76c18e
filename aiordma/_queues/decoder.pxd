cimport cython

cdef object _unpack_number, _LENGTH_BITS, _TOO_FAR
cdef Py_ssize_t _NUMBER_SIZE, _MOST_KEPT, _LONGEST_KEPT
cdef dict _recipes


@cython.final
cdef class Recipe:
    cdef object header, _shape, _make, _dtype, _make_empty
    cdef Py_ssize_t offset, _nbytes

    cpdef make(self, memory, Py_ssize_t offset)


@cython.final
cdef class Decoder:
    cdef readonly object schema
    cdef object _decode, _ties, _arrays
    cdef set _libraries

    cdef _decode_body(self, body, arrays)

    @cython.locals(recipe=Recipe)
    cdef _decode_array(self, data)


cpdef slice body_of(message)
cpdef writable_view(payload)
