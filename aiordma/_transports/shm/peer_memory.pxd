cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from aiordma._memory.spans cimport Layout

cdef enum:
    WITNESS_BYTES = 64  # at most, in each of its two ranges

cdef struct Witness:
    uint64_t address[2]
    uint32_t nbytes[2]
    uint64_t digest

cdef struct KeyPart:
    uint64_t mapping  # its number, or 0 to attach
    uint64_t address  # in a mapping, the offset
    int64_t nbytes
    Witness witness


@cython.final
cdef class PeerMemory:
    cdef KeyPart *parts
    cdef list mappings  # held, so that they stay mapped
    cdef readonly Layout layout
    cdef readonly bint attaches


cdef uint64_t digest_of(const unsigned char *data, size_t size, uint64_t digest) noexcept nogil
