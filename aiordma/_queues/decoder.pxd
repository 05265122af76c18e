cimport cython

cdef object _unpack_number, _LENGTH_BITS
cdef Py_ssize_t _NUMBER_SIZE


@cython.final
cdef class Decoder:
    cdef readonly object schema
    cdef object _decode, _ties, _arrays
    cdef set _libraries

    cdef _decode_body(self, body, arrays)
    cdef _decode_array(self, data)


@cython.locals(shape=tuple, count=object)  # a peer's sizes could overflow a C integer
cpdef put_together(header, memory, offset)

cpdef slice body_of(message)
cpdef writable_view(payload)
