"""Cutting a transfer into frames, and finding their places. Compiled, since pages are many."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from aiordma._memory.loan cimport Loan
from aiordma._memory.spans cimport Spans

from aiordma._base.errors import ProtocolError
from aiordma._protocol import frames
from aiordma._protocol.frames import Kind, around, pack

cdef extern from "<endian.h>":
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef packed struct Range:  # as `frames.RANGE`
    uint64_t offset
    uint64_t length

cdef object WRITE_DATA = Kind.WRITE_DATA.value, READ_DATA = Kind.READ_DATA.value
cdef object pack_header = frames.HEADER.pack, COUNTS = frames.COUNTS, SCATTERED = frames.SCATTERED
cdef Py_ssize_t MOST_RANGES = frames.MAX_SCATTERED_RANGES
cdef int64_t SHORT_WRITE = 16 << 10


def short_write(serial, Loan local not None, Spans spans not None):
    """The parts of a frame with a copy of host memory. None unless that is one short range."""
    if spans.count != 1 or local.layout.count != 1 or spans.total > SHORT_WRITE:
        return None
    cdef char *source = <char *>local.layout.parts[0].address + spans.items[0].local
    head = pack_header(WRITE_DATA, 0, spans.total, serial, spans.items[0].remote)
    return head, source[: spans.total], COUNTS


def remote_range(Spans spans not None):
    """The least start and the greatest end of the spans at the peer."""
    cdef int64_t start = INT64_MAX
    cdef Py_ssize_t index
    for index in range(spans.count):
        start = min(start, spans.items[index].remote)
    return start, spans.remote_end


def write_frames(serial, local, list ranges not None, bint may_scatter):
    """The parts of the frames for each (local offset, remote offset, length). No payload is copied.

    If it `may_scatter`, all go in one frame, which the owner reads with one system call.
    """
    cdef list parts = []
    cdef Py_ssize_t index
    views = local.views
    if len(ranges) == 1 or not may_scatter:
        for here, there, length in ranges:
            parts += around(WRITE_DATA, serial, there, *views(here, length))
        return parts
    table = PyBytes_FromStringAndSize(NULL, len(ranges) * sizeof(Range))
    for index, (here, there, length) in enumerate(ranges):
        (<Range *>PyBytes_AS_STRING(table))[index] = Range(htole64(there), htole64(length))
        parts += views(here, length)
    return [pack(Kind.PREFACE, payload=table), *around(WRITE_DATA, serial, SCATTERED, *parts)]


def read_frames(request, local, list ranges not None):
    """The same for the answer to a READ. Ranges that follow each other at the reader share one."""
    cdef list parts = [], payload = []
    cdef uint64_t start = 0, end = 0
    views = local.views
    for here, there, length in ranges:
        if there != end or not payload:
            parts += around(READ_DATA, request, start, *payload) if payload else ()
            start, payload = there, []
        payload += views(here, length)
        end = there + length
    return *parts, *around(READ_DATA, request, start, *payload)


def scattered_views(loan, bytes table not None, uint64_t nbytes):
    """Where such a frame's `nbytes` go in `loan`. None if some of that memory has been freed."""
    cdef Range *ranges = <Range *>PyBytes_AS_STRING(table)
    cdef Py_ssize_t index, count = len(table) // sizeof(Range)
    cdef uint64_t offset, length, size = loan.nbytes
    cdef list views = []
    if count > MOST_RANGES:
        raise ProtocolError("it scattered a write over more ranges than it may")
    is_intact, views_of = loan.is_intact, loan.views
    for index in range(count):
        offset, length = le64toh(ranges[index].offset), le64toh(ranges[index].length)
        if offset > size or length > size - offset or length > nbytes:
            raise ProtocolError("it reached beyond its grant")
        if not is_intact(offset, length):
            return None
        views += views_of(offset, length)
        nbytes -= length
    if nbytes:
        raise ProtocolError("it sent data past the end of its destination")
    return views
