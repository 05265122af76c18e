cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiordma._base.raw.anchor cimport Anchor


@cython.final
cdef class Found:
    cdef public uint64_t address
    cdef public int64_t nbytes
    cdef public bint readonly
    cdef public object gpu  # its `GpuMemory`, if it is on one
    cdef public Anchor anchor  # which keeps it alive
    cdef public object buffer, pins
    cdef public object tensor  # that autograd must be told of a write to

    cpdef view(self, int64_t nbytes)


@cython.final
cdef class Run:
    cdef public Found lowest
    cdef public list others
    cdef public uint64_t end
