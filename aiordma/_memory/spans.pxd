cimport cython
from libc.stdint cimport int64_t, uint64_t


cdef struct Part:
    int64_t start  # its offset in the whole
    uint64_t address


@cython.final
cdef class Layout:
    cdef Part *parts  # and one more, whose start is the end of the last
    cdef Part few[2]
    cdef Py_ssize_t allocated
    cdef readonly Py_ssize_t count
    cdef readonly int64_t nbytes

    cpdef int append(self, uint64_t address, int64_t nbytes) except -1
    cpdef bint join(self, uint64_t address, int64_t nbytes) noexcept
    cdef void extend_last(self, int64_t nbytes) noexcept
    cpdef Py_ssize_t part_at(self, int64_t offset) noexcept
    cpdef int64_t start_of(self, Py_ssize_t part) except -1
    cpdef uint64_t address_at(self, Py_ssize_t part, int64_t offset) except? 0
    cpdef list parts_touched(self, Spans spans, int64_t most_bytes)


cdef struct Span:
    int64_t local
    int64_t remote
    int64_t length


cdef struct Cursor:
    Py_ssize_t index
    int64_t within


cdef struct Piece:  # of a span: what lies in one part on each side
    uint64_t local_address, remote_address
    Py_ssize_t local_part, remote_part
    int64_t length


@cython.final
cdef class Spans:
    cdef Span *items
    cdef Span few[1]
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t allocated
    cdef Cursor cursor
    cdef int64_t remote_end
    cdef readonly int64_t local_end, total, remaining
    cdef public int64_t beyond  # the rest of the transfer's bytes, if these are only a step of it

    cpdef int add(self, int64_t local, int64_t remote, int64_t length) except -1
    cdef int require_inside(self, Layout local, Layout remote) except -1


cdef inline Py_ssize_t part_at(Layout layout, int64_t offset) noexcept nogil:
    cdef Py_ssize_t low = 0, count = layout.count, half
    while count > 1:
        half = count >> 1
        low += half if layout.parts[low + half].start <= offset else 0
        count -= half
    return low


cdef inline Piece next_piece(
    Spans spans, Cursor *cursor, int64_t most, Layout local, Layout remote
) noexcept nogil:
    """Advance `cursor`, which must not be at the end, by at most `most` bytes."""
    cdef Span *span = spans.items + cursor.index
    cdef int64_t here = span.local + cursor.within, there = span.remote + cursor.within
    cdef Piece piece
    piece.local_part, piece.remote_part = part_at(local, here), part_at(remote, there)
    cdef Part *near = local.parts + piece.local_part
    cdef Part *far = remote.parts + piece.remote_part
    piece.local_address = near.address + (here - near.start)
    piece.remote_address = far.address + (there - far.start)
    piece.length = min(most, span.length - cursor.within, near[1].start - here, far[1].start - there)
    cursor.within += piece.length
    if cursor.within == span.length:
        cursor.index += 1
        cursor.within = 0
    return piece
