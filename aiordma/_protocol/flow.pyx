# cython: cdivision=True
"""The work done for every small message: credit, framing, parsing and the inbox.

It is three files compiled as one module, so that they call each other without Python. Every
decision about waiting is made in `_queues/`. frames.py has the format.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from aiordma._base.guard cimport Guard
from aiordma._base.survey cimport Rule, is_plain
from aiordma._base.time_slice cimport TimeSlice

from aiordma._base.errors import ProtocolError
from aiordma._base.interruptions import raise_if_from_signal

cdef extern from "<endian.h>":
    uint32_t htole32(uint32_t)
    uint32_t le32toh(uint32_t)
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef packed struct Header:
    uint8_t kind
    uint8_t flag
    uint32_t length
    uint64_t id
    uint64_t value

cdef enum:
    MESSAGE = 0
    PIECE = 1
    LAST_DATA_KIND = 3
    RAW = 0
    WITH_ARRAYS = 2
    MAX_OPEN_MESSAGES = 32
    # The credit that a message costs beyond its size: about what the inbox spends on an empty one.
    BOOKKEEPING = 128


@cython.final
cdef class Traffic:
    """Counts messages in one direction. A queue's count adds to its connection's `total` too."""

    cdef readonly int64_t messages, bytes
    cdef Traffic total

    def __init__(self, Traffic total=None):
        self.total = total

    cdef inline void add(self, int64_t count, int64_t size) noexcept:
        self.messages += count
        self.bytes += size
        if self.total is not None:
            self.total.messages += count
            self.total.bytes += size


include "sending.pxi"
include "receiving.pxi"
include "parser.pxi"
