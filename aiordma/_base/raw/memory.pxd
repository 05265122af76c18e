cimport cython
from libc.stdint cimport uintptr_t


cdef class Memory:
    cdef readonly uintptr_t _address
    cdef readonly Py_ssize_t _nbytes
    cdef readonly bint _readonly
    cdef public object _owner
    cdef public object _gpu  # if set, the address is not the CPU's to touch
    cdef object __weakref__


@cython.final
cdef class Received(Memory):
    pass


@cython.final
cdef class Mapping:
    cdef void *start
    cdef size_t nbytes
    cdef int kept_fd
    cdef object __weakref__

    cdef void make_private(self) noexcept


cdef Memory new_memory(uintptr_t address, Py_ssize_t nbytes, owner, bint readonly)
cpdef address_of(contiguous)
