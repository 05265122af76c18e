# cython: cdivision=True
"""The byte ranges of one transfer, with a cursor. Compiled, since there may be many thousands."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t
from libc.string cimport memmove

from aiordma._base.errors import UnusableMemoryError

cdef extern from "copy.h" nogil:
    const int64_t LARGER_THAN_CACHE
    void copy_past_cache(char *, const char *, size_t)
    void expect_copy(const char *, const char *, size_t)
    void finish_copying()

cdef struct Span:
    int64_t local
    int64_t remote
    int64_t length


cdef class Spans:
    """A list of (local offset, remote offset, length), and how far a transfer has got through it.

    A link consumes it with `take`, to post or frame the ranges, or with `copy`, which checks them
    against both memories first.
    """

    cdef Span *items
    cdef Py_ssize_t count, allocated, index
    cdef int64_t within, local_end, remote_end
    cdef readonly int64_t total, remaining

    def __dealloc__(self):
        PyMem_Free(self.items)

    cpdef int add(self, int64_t local, int64_t remote, int64_t length) except -1:
        """Append a range, joining it to the last where both sides are adjacent."""
        cdef Span *last
        if local < 0 or remote < 0 or length < 0:
            raise ValueError("a span cannot be negative")
        if length == 0:
            return 0
        last = self.items + self.count - 1 if self.count else NULL
        if last and last.local + last.length == local and last.remote + last.length == remote:
            last.length += length
        else:
            if self.count == self.allocated:
                last = <Span *>PyMem_Realloc(self.items, (2 * self.count + 1) * sizeof(Span))
                if last == NULL:
                    raise MemoryError
                self.items = last
                self.allocated = 2 * self.count + 1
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
        for here, there in pages:
            self.add(
                _page(here, local_bytes // size, "local") * size,
                _page(there, remote_bytes // size, "remote") * size + base,
                size,
            )
            count += 1
        return count

    def rewind(self):
        self.index = self.within = 0
        self.remaining = self.total

    cdef inline Span step(self, int64_t most) noexcept nogil:
        cdef Span span = self.items[self.index]
        cdef int64_t start = self.within
        cdef int64_t length = min(most, span.length - start)
        self.within += length
        self.remaining -= length
        if self.within == span.length:
            self.index += 1
            self.within = 0
        return Span(span.local + start, span.remote + start, length)

    def take(self, int64_t most_bytes, Py_ssize_t most_spans, int64_t longest=1 << 62):
        """Advance, and return the (local offset, remote offset, length) that were passed."""
        cdef Span span
        cdef list taken = []
        while self.remaining and most_bytes and len(taken) < most_spans:
            span = self.step(min(most_bytes, longest))
            most_bytes -= span.length
            taken.append((span.local, span.remote, span.length))
        return taken

    def copy(self, local, remote, bint write, int64_t most_bytes):
        """Advance, copying from `local` to `remote` or back, without the GIL."""
        cdef Py_buffer here, there
        PyObject_GetBuffer(local, &here, PyBUF_SIMPLE if write else PyBUF_WRITABLE)
        try:
            PyObject_GetBuffer(remote, &there, PyBUF_WRITABLE if write else PyBUF_SIMPLE)
            try:
                if self.local_end > here.len or self.remote_end > there.len:
                    raise IndexError("a span lies outside its memory")
                with nogil:
                    self.move(<char *>here.buf, <char *>there.buf, write, most_bytes)
            finally:
                PyBuffer_Release(&there)
        finally:
            PyBuffer_Release(&here)

    cdef void move(self, char *local, char *remote, bint write, int64_t most) noexcept nogil:
        cdef Span span, following
        cdef char *to = remote if write else local
        cdef char *source = local if write else remote
        while self.remaining and most:
            span = oriented(self.step(most), write)
            most -= span.length
            if self.total < LARGER_THAN_CACHE:
                memmove(to + span.remote, source + span.local, span.length)
                continue
            if self.remaining and not self.within:
                following = oriented(self.items[self.index], write)
                expect_copy(to + following.remote, source + following.local, following.length)
            copy_past_cache(to + span.remote, source + span.local, span.length)
        finish_copying()


cdef inline Span oriented(Span span, bint write) noexcept nogil:
    """As for a write: from `local` to `remote`."""
    return span if write else Span(span.remote, span.local, span.length)


cdef int64_t _page(number, int64_t count, str side) except -1:
    cdef int overflow
    cdef int64_t page = PyLong_AsLongLongAndOverflow(number, &overflow)  # -1 on overflow
    if not 0 <= page < count:
        raise UnusableMemoryError(
            f"{side} page {number} is out of range: the {side} memory has {count}"
        )
    return page
