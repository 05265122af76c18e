# cython: cdivision=True
"""The byte ranges of one transfer, and where they lie. Compiled, since there may be thousands.

`Spans` has the ranges, as offsets. A `Layout` for each side turns an offset into an address.
spans.pxd has the step that cuts spans into pieces, which the verbs engine shares.
"""

from array import array

cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memmove

from aiordma._base.errors import UnusableMemoryError

cdef extern from "copy.h" nogil:
    const int64_t LARGER_THAN_CACHE
    void copy_past_cache(char *, const char *, size_t)
    void expect_copy(const char *, const char *, size_t)
    void finish_copying()

cdef int64_t MOST_BYTES = 1 << 62
cdef int64_t STRETCH = 256 << 10  # between pages, which are too many for a region each


cdef void *grown(void *items, void *few, size_t used, size_t wanted) except NULL:
    """Move an array to more room. It starts in `few`, since most have one item."""
    cdef void *larger = PyMem_Malloc(wanted)
    if larger == NULL:
        raise MemoryError
    memcpy(larger, items, used)
    if items != few:
        PyMem_Free(items)
    return larger


@cython.final
cdef class Layout:
    """Ranges of addresses, laid end to end. It does not keep their memory alive."""

    def __cinit__(self):
        self.parts, self.allocated = self.few, 2

    def __dealloc__(self):
        if self.parts != self.few:
            PyMem_Free(self.parts)

    cpdef int append(self, uint64_t address, int64_t nbytes) except -1:
        if not 0 < nbytes <= MOST_BYTES - self.nbytes:
            raise ValueError(f"a part cannot have {nbytes} bytes")
        cdef size_t size = self.allocated * sizeof(Part)
        if self.count + 1 == self.allocated:
            self.parts = <Part *>grown(self.parts, self.few, size, 4 * size)
            self.allocated *= 4
        self.parts[self.count].address = address
        self.count += 1
        self.extend_last(nbytes)
        return 0

    cpdef bint join(self, uint64_t address, int64_t nbytes) noexcept:
        """Make that range a part of the last, if it starts where that ends."""
        cdef Part *last = self.parts + self.count - 1
        if not self.count or address != last.address + (self.nbytes - last.start):
            return False
        self.extend_last(nbytes)
        return True

    cdef void extend_last(self, int64_t nbytes) noexcept:
        self.nbytes += nbytes
        self.parts[self.count].start = self.nbytes

    def ranges(self):
        """The (address, length) of each part."""
        return [
            (self.parts[index].address, self.parts[index + 1].start - self.parts[index].start)
            for index in range(self.count)
        ]

    cpdef Py_ssize_t part_at(self, int64_t offset) noexcept:
        return part_at(self, offset)

    cpdef int64_t start_of(self, Py_ssize_t part) except -1:
        """Its offset in the whole. The part after the last starts at the end."""
        if not 0 <= part <= self.count:
            raise IndexError("there is no such part")
        return self.parts[part].start

    cpdef uint64_t address_at(self, Py_ssize_t part, int64_t offset) except? 0:
        """Of an offset in the whole that lies in `part`."""
        if not 0 <= part < self.count:
            raise IndexError("there is no such part")
        return self.parts[part].address + (offset - self.parts[part].start)

    cpdef list parts_touched(self, Spans spans, int64_t most_bytes):
        """The index of each that the local side of the next `most_bytes` of `spans` touches."""
        cdef Py_ssize_t number = spans.cursor.index, index
        cdef int64_t start, end, within = spans.cursor.within
        cdef list touched = []
        cdef char *is_touched = <char *>calloc(self.count + 1, 1)
        if is_touched == NULL:
            raise MemoryError
        try:
            while number < spans.count and most_bytes and len(touched) < self.count:
                start = spans.items[number].local + within
                end = start + min(spans.items[number].length - within, most_bytes)
                index = part_at(self, start) if start < self.nbytes else self.count
                while index < self.count and self.parts[index].start < end:
                    if not is_touched[index]:
                        is_touched[index] = True
                        touched.append(index)
                    index += 1
                number, within, most_bytes = number + 1, 0, most_bytes - (end - start)
        finally:
            free(is_touched)
        return touched

    def finding_pieces(self, Spans spans not None, int64_t most_gap, Py_ssize_t step):
        """Steps that return what `spans` touch on this side, in order, as (part, start, end).

        Spans that start in one `STRETCH` are joined, which sorts any number of them in one pass.
        So are those in one part with at most `most_gap` between them.
        """
        if spans.local_end > self.nbytes:
            raise IndexError("a span lies outside its memory")
        cdef Py_ssize_t count = self.nbytes // STRETCH + 1, index, part
        cdef int64_t start, end, reached = 0
        cdef list pieces = []
        cdef int64_t *bounds = <int64_t *>calloc(2 * count, sizeof(int64_t))
        cdef int64_t *pair
        if bounds == NULL:
            raise MemoryError
        try:
            for index in range(spans.count):
                start = spans.items[index].local
                pair = bounds + 2 * (start // STRETCH)
                pair[0] = min(pair[0], start) if pair[1] else start
                pair[1] = max(pair[1], start + spans.items[index].length)
            for index in range(count):
                start, end = max(bounds[2 * index], reached), bounds[2 * index + 1]
                while start < end:
                    part = part_at(self, start)
                    if pieces and pieces[-1][0] == part and start - reached <= most_gap:
                        start = pieces.pop()[1]
                    reached = min(end, self.parts[part + 1].start)
                    pieces.append((part, start, reached))
                    start = reached
                if index % step == step - 1:
                    yield
        finally:
            free(bounds)
        return pieces


@cython.final
cdef class Spans:
    """A list of (local offset, remote offset, length), and how far a transfer has got through it.

    A link consumes it with `take` to frame the ranges, with `copy`, or with `next_piece`.
    """

    def __cinit__(self):
        self.items, self.allocated = self.few, 1

    def __dealloc__(self):
        if self.items != self.few:
            PyMem_Free(self.items)

    cpdef int add(self, int64_t local, int64_t remote, int64_t length) except -1:
        """Append a range, joining it to the last if that is just before or after on both sides."""
        if local < 0 or remote < 0 or length < 0:
            raise ValueError("a span cannot be negative")
        if length == 0:
            return 0
        cdef Span *last = self.items + self.count - 1
        cdef bint in_step = self.count and last.remote - last.local == remote - local
        cdef size_t size = self.count * sizeof(Span)
        if in_step and last.local + last.length == local:
            last.length += length
        elif in_step and local + length == last.local:
            last[0] = Span(local, remote, last.length + length)
        else:
            if self.count == self.allocated:
                self.items = <Span *>grown(self.items, self.few, size, 4 * size)
                self.allocated *= 4
            self.items[self.count] = Span(local, remote, length)
            self.count += 1
        self.local_end = max(self.local_end, local + length)
        self.remote_end = max(self.remote_end, remote + length)
        self.total += length
        self.remaining += length
        return 0

    def add_pages(
        self, pages, int64_t size, int64_t local_bytes, int64_t base, int64_t remote_bytes
    ):
        """Append (local page, remote page) pairs, each checked. Returns how many there were."""
        cdef Py_ssize_t count = 0
        cdef int64_t local_pages = local_bytes // size, remote_pages = remote_bytes // size
        for here, there in pages:
            self.add(
                _page(here, local_pages, "local") * size,
                _page(there, remote_pages, "remote") * size + base,
                size,
            )
            count += 1
        return count

    def add_page_array(
        self, array, int64_t size, int64_t local_bytes, int64_t base, int64_t remote_bytes
    ):
        """As `add_pages`, for an array of two columns of native 32-bit or 64-bit integers."""
        cdef int64_t local_pages = local_bytes // size, remote_pages = remote_bytes // size
        cdef int64_t here, there
        cdef Py_ssize_t index
        cdef char *row
        cdef Py_buffer view
        PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
        try:
            assert view.ndim == 2 and view.shape[1] == 2 and view.itemsize in (4, 8)
            for index in range(view.shape[0]):
                row = <char *>view.buf + index * view.strides[0]
                here = _integer(row, view.itemsize)
                there = _integer(row + view.strides[1], view.itemsize)
                if not (0 <= here < local_pages and 0 <= there < remote_pages):
                    _page(here, local_pages, "local")
                    _page(there, remote_pages, "remote")
                self.add(here * size, there * size + base, size)
            return view.shape[0]
        finally:
            PyBuffer_Release(&view)

    def add_runs(self, list runs not None, int64_t base, int64_t remote_bytes):
        """Append remote (offset, length, count, step), which lie end to end on this side."""
        cdef int64_t offset, length, count, step, index
        for run in runs:
            if min(run) < 0 or run[0] + (run[2] - 1) * run[3] + run[1] > remote_bytes:
                raise UnusableMemoryError("a range lies outside the remote memory")
            offset, length, count, step = run
            for index in range(count):
                self.add(self.total, base + offset + index * step, length)

    def rewind(self):
        self.cursor = Cursor(0, 0)
        self.remaining = self.total

    cdef int require_inside(self, Layout local, Layout remote) except -1:
        if self.local_end > local.nbytes or self.remote_end > remote.nbytes:
            raise IndexError("a span lies outside its memory")
        return 0

    def take(self, int64_t most_bytes, Py_ssize_t most_spans, Layout local=None):
        """Advance, and return the (local offset, remote offset, length) that were passed.

        If `local` is given, each lies in one of its parts.
        """
        cdef Piece piece
        cdef list taken = []
        if local is None:
            local = _OFFSETS
        self.require_inside(local, _OFFSETS)
        while self.remaining and most_bytes and len(taken) < most_spans:
            here = self.items[self.cursor.index].local + self.cursor.within
            piece = next_piece(self, &self.cursor, most_bytes, local, _OFFSETS)
            self.remaining -= piece.length
            most_bytes -= piece.length
            taken.append((here, piece.remote_address, piece.length))
        return taken

    def deal(self, Layout remote not None, list takers not None):
        """Add each span to the `Spans` that `takers` has for its part of `remote`.

        A remote offset becomes the address that `remote` gives it.
        """
        cdef Piece piece
        cdef Spans taker
        self.require_inside(_OFFSETS, remote)
        while self.remaining:
            piece = next_piece(self, &self.cursor, MOST_BYTES, _OFFSETS, remote)
            self.remaining -= piece.length
            taker = <Spans?>takers[piece.remote_part]
            taker.add(piece.local_address, piece.remote_address, piece.length)

    def copy(self, Layout local not None, Layout remote not None, bint write, int64_t most_bytes):
        """Advance, copying from `local` to `remote` or back, without the GIL.

        The caller keeps both memories alive.
        """
        self.require_inside(local, remote)
        with nogil:
            _copy(self, local, remote, write, min(most_bytes, self.remaining))


@cython.final
cdef class PageMask:
    """Narrows a grant to some pages: those whose number, modulo `period`, is among `pages`.

    That is a few blocks in each layer of a KV cache. As a list of parts, each would cost far more
    than a card takes to move it.
    """

    cdef readonly bytes encoded  # the page size, the period and then the pages, as 64-bit numbers
    cdef Py_ssize_t count

    def __init__(self, bytes encoded not None):
        self.encoded, self.count = encoded, len(encoded) // 8 - 2
        if len(encoded) % 8 or self.count < 0 or self.number(0) < 1 or self.number(1) < 1:
            raise ValueError("a mask needs a page size and a period")

    @staticmethod
    def of(page_size, period, pages):
        return PageMask(array("q", [page_size, period, *sorted(pages)]).tobytes())

    cdef inline int64_t number(self, Py_ssize_t index) noexcept:
        return _integer(PyBytes_AS_STRING(self.encoded) + 8 * index, 8)

    cdef bint has(self, int64_t page) noexcept:
        cdef Py_ssize_t low = 2, count = self.count, half
        while count > 1:
            half = count >> 1
            low += half if self.number(low + half) <= page else 0
            count -= half
        return count and self.number(low) == page

    cpdef bint allows(self, int64_t offset, int64_t length) noexcept:
        cdef int64_t size = self.number(0), period = self.number(1), page
        for page in range(offset // size, (offset + length - 1) // size + 1 if length else 0):
            if not self.has(page % period):
                return False
        return True

    def allows_all(self, Spans spans not None):
        cdef Py_ssize_t index
        for index in range(spans.count):
            if not self.allows(spans.items[index].remote, spans.items[index].length):
                return False
        return True


cdef Layout _OFFSETS = Layout()  # in which each offset is its own address
_OFFSETS.append(0, MOST_BYTES)


cdef struct Copy:
    char *to
    char *source
    int64_t length


cdef inline Copy _next_copy(
    Spans spans, Layout local, Layout remote, bint write, int64_t most
) noexcept nogil:
    if not most:
        return Copy(NULL, NULL, 0)
    cdef Piece piece = next_piece(spans, &spans.cursor, most, local, remote)
    cdef char *here = <char *>piece.local_address
    cdef char *there = <char *>piece.remote_address
    spans.remaining -= piece.length
    return Copy(there, here, piece.length) if write else Copy(here, there, piece.length)


cdef void _copy(Spans spans, Layout local, Layout remote, bint write, int64_t left) noexcept nogil:
    cdef Copy current, following = _next_copy(spans, local, remote, write, left)
    while following.length:
        current = following
        left -= current.length
        following = _next_copy(spans, local, remote, write, left)
        if spans.total < LARGER_THAN_CACHE:
            memmove(current.to, current.source, current.length)
            continue
        if following.length:
            expect_copy(following.to, following.source, following.length)
        copy_past_cache(current.to, current.source, current.length)
    finish_copying()


cdef inline int64_t _integer(char *where, Py_ssize_t size) noexcept:
    cdef int64_t wide
    cdef int32_t narrow
    if size == 8:
        memcpy(&wide, where, 8)
        return wide
    memcpy(&narrow, where, 4)
    return narrow


cdef inline int64_t _page(number, int64_t count, str side) except -1:
    cdef int overflow
    cdef int64_t page = PyLong_AsLongLongAndOverflow(number, &overflow)  # -1 on overflow
    if not 0 <= page < count:
        raise UnusableMemoryError(
            f"{side} page {number} is out of range: the {side} memory has {count}"
        )
    return page
