# cython: cdivision=True
"""A pipe of bytes on one queue pair: each send is one write into a ring in the peer's memory.

A write's immediate says how long it is, whether it skipped to the ring's start, and how many of the
peer's writes we have consumed. That one count returns both ring space and posted receives. The
sender copies bytes into its send buffer at the offset where they will land, so the count frees that
space too: a card may read it again to resend, but the peer's card drops what it already has.

When nothing flows the other way, an empty write carries the count, each time a quarter of the ring
or of the receives has been used. Empty writes never cause a reply, so at most eight are ever
uncounted, and data leaves that many receives in reserve. A piece is at most a third of the ring, so
it fits once the peer has caught up, even with as much skipped before it and a quarter uncounted.
"""

from collections import deque

from cpython.buffer cimport PyBUF_READ, PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint32_t, uintptr_t
from libc.string cimport memcpy

from aiordma._base.errors import ProtocolError
from aiordma._rdma.binding import INLINE, SIGNALED, WRITE, WRITE_WITH_IMM, status_text

cdef enum:
    SIZE = 96 << 10  # twice this, and a card's own queues, stay within 256 KiB
    LENGTH_MASK = (1 << 17) - 1
    SKIPPED = 1 << 17
    COUNT_SHIFT = 18
    RESERVE = 10
    REPOST_EVERY = 16
    SIGNAL_EVERY = 32
    RECEIVE_ID = 0  # a send's id is its position in the send queue, from 1

RING_BYTES = SIZE
SPARE_RECEIVES = REPOST_EVERY  # posted beyond those that the peer is told of

cdef int inline_flag = INLINE, signaled_flag = SIGNALED


cdef class Pipe:
    """Sends and receives a `FrameChannel`'s bytes. A send is taken whole or refused.

    `memory` is the ring and then the send buffer. `depth` is that of both work queues.
    """

    cdef object memory, qp, post_work, post_failed, lkey, rkey
    cdef char *ring
    cdef char *send_buffer
    cdef int64_t depth, max_inline, peer_address, peer_receives, largest_work
    cdef int64_t written, freed, read  # positions in an endless ring
    cdef object ends  # of our writes that the peer has not counted
    cdef int64_t uncounted, retired, owed, owed_data, owed_bytes, consumed
    cdef bint refused
    cdef readonly int64_t posted
    cdef readonly bint closed
    cdef public object feed, writable

    def __init__(self, memory, lkey, qp, depth, post_failed):
        self.memory = memory
        self.ring = <char *><uintptr_t>memory._address
        self.send_buffer = self.ring + SIZE
        self.lkey = lkey
        self.qp = qp
        self.post_work = qp.post
        self.max_inline = qp.max_inline
        self.depth = depth
        self.post_failed = post_failed
        self.ends = deque()

    def open(self, peer_address, rkey, peer_receives, largest_work):
        self.largest_work = min(largest_work, SIZE)
        self.peer_address = peer_address
        self.rkey = rkey
        self.peer_receives = peer_receives
        self.qp.post_recvs(RECEIVE_ID, self.depth)

    def close(self):
        self.closed = True
        self.memory = None

    def try_send(self, *parts):
        cdef int64_t size = 0, offset = self.written % SIZE, skip = 0, filled = 0, length
        cdef Py_buffer view
        for part in parts:
            size += len(part)
        if offset + size > SIZE:
            skip, offset = SIZE - offset, 0
        if self.written + skip + size - self.freed > SIZE or not self.may_post(RESERVE, size):
            self.refused = True
            return 0
        for part in parts:
            PyObject_GetBuffer(part, &view, PyBUF_SIMPLE)
            length = min(view.len, size - filled)
            memcpy(self.send_buffer + offset + filled, view.buf, length)
            PyBuffer_Release(&view)
            filled += length
        self.written += skip + size
        return self.post(offset, size, SKIPPED if skip else 0)

    cdef bint may_post(self, int reserve, int64_t size) noexcept:
        if self.closed or self.posted - self.retired + size // self.largest_work >= self.depth:
            return False
        return self.uncounted < self.peer_receives - reserve

    cdef tuple work(self, opcode, int64_t offset, int64_t size, int64_t immediate):
        self.posted += 1
        # A card frees the slots of unsignalled sends only when a later, signalled one is polled.
        cdef int flags = 0 if self.posted % SIGNAL_EVERY else signaled_flag
        if 0 < size <= self.max_inline:
            flags |= inline_flag
        return (
            self.posted, opcode, flags, <uintptr_t>self.send_buffer + offset, size, self.lkey,
            self.peer_address + offset, self.rkey, immediate,
        )

    cdef int post(self, int64_t offset, int64_t size, int skipped) except -1:
        cdef int64_t immediate = size | skipped | self.owed << COUNT_SHIFT
        cdef list chain = []
        while size > self.largest_work:
            chain.append(self.work(WRITE, offset, self.largest_work, 0))
            offset += self.largest_work
            size -= self.largest_work
        chain.append(self.work(WRITE_WITH_IMM, offset, size, immediate))
        self.owed = self.owed_data = self.owed_bytes = 0
        self.ends.append(self.written)
        self.uncounted += 1
        try:
            self.post_work(chain)
        except OSError as error:
            self.peer_receives = 0  # so that nothing follows the gap
            self.post_failed(error)
            return 0
        return 1

    def completed(self, list completions):
        memory = self.memory  # held, since a callback may close the pipe
        for id, status, immediate in completions:
            if self.closed:
                return
            if status:
                raise OSError(f"the RDMA path failed: {status_text(status)}")
            if <int64_t>id == RECEIVE_ID:
                self.arrived(immediate)
            else:
                self.retired = id
        if self.refused and not self.closed:
            self.refused = False
            self.writable()
        if self.owed_data >= (self.depth - REPOST_EVERY) // 4 or self.owed_bytes >= SIZE // 4:
            if self.may_post(0, 0):
                self.post(0, 0, 0)

    cdef int arrived(self, uint32_t immediate) except -1:
        cdef int64_t counted = immediate >> COUNT_SHIFT, size = immediate & LENGTH_MASK
        cdef int64_t offset = self.read % SIZE, skip = 0
        if counted > self.uncounted:
            raise ProtocolError("it counted writes that were never made")
        self.uncounted -= counted
        for _ in range(counted):
            self.freed = self.ends.popleft()
        if size:
            if immediate & SKIPPED:
                skip, offset = SIZE - offset, 0
            if offset + size > SIZE:
                raise ProtocolError("it wrote past the end of the ring")
            self.feed(PyMemoryView_FromMemory(self.ring + offset, size, PyBUF_READ))
            self.read += skip + size
            self.owed_bytes += skip + size
            self.owed_data += 1
        self.owed += 1
        self.consumed += 1
        if self.consumed == REPOST_EVERY and not self.closed:
            self.consumed = 0
            self.qp.post_recvs(RECEIVE_ID, REPOST_EVERY)
        return 0
