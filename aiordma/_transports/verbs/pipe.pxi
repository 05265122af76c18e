# Part of engine.pyx: a pipe of bytes on one queue pair. Each send is one write into a ring in the
# peer's memory.
#
# A write's immediate says how long it is, whether it skipped to the ring's start, and how many of
# the peer's writes we have consumed. That one count returns both ring space and posted receives.
# The sender copies bytes into its send buffer at the offset where they will land, so the count
# frees that space too: a card may read it again to resend, but the peer's card drops what it
# already has.
#
# When nothing flows the other way, an empty write carries the count, each time a quarter of the
# ring or of the receives has been used. Empty writes never cause a reply, so at most eight are ever
# uncounted, and data leaves that many receives in reserve. A piece is at most a third of the ring,
# so it fits once the peer has caught up, even with as much skipped before it and a quarter
# uncounted.
#
# The send buffer thus holds all that the peer has not read, so the pipe can outlive its queue pair.
# Given another, it writes those bytes again, to the same offsets.

from functools import partial

from cpython.buffer cimport PyBUF_READ, PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.string cimport memcpy

from aiordma._base.errors import ProtocolError

cdef extern from "<endian.h>":
    uint32_t htobe32(uint32_t)
    uint32_t be32toh(uint32_t)

cdef enum:
    SIZE = 96 << 10  # twice this, and a card's own queues, stay within 256 KiB
    LENGTH_MASK = (1 << 17) - 1
    SKIPPED = 1 << 17
    COUNT_SHIFT = 18
    RESERVE = 10
    REPOST_EVERY = 16
    SIGNAL_EVERY = 32
    MOST_WORK = SIZE // 4096  # for one send: no path takes less than 4 KiB in a request
    IS_SEND = 1  # in a work request's id

RING_BYTES = SIZE
SPARE_RECEIVES = REPOST_EVERY  # posted beyond those that the peer is told of


cdef refusal(int result):
    return PathFailure(f"the card refused a work request: {os.strerror(abs(result))}")


@cython.final
cdef class Pipe(Member):
    """Sends and receives a `FrameChannel`'s bytes. A send is taken whole or refused.

    `memory` is the ring and then the send buffer. `depth` is that of both work queues. Between
    `hold` and `start`, what arrives stays in the ring.

    With `on_path_failure` set, a `PathFailure` only stops the sending. To go on, destroy the queue
    pair, `rewind`, set `lkey` and `depth` for the next one, `open` that, and `resume`.
    """

    cdef object memory
    cdef char *ring
    cdef char *send_buffer
    cdef public uint32_t lkey
    cdef uint32_t rkey
    cdef public int64_t depth
    cdef int64_t max_inline, peer_address, peer_receives, largest_work
    cdef readonly int64_t written, freed, read  # positions in an endless ring
    cdef int64_t *ends  # of our last `peer_receives` writes, by their number
    cdef int64_t writes, uncounted, retired, owed, owed_data, owed_bytes, consumed
    cdef bint refused, is_broken
    cdef object feed, writable, lost
    cdef object held  # immediates, and perhaps an error
    cdef readonly int64_t posted, wakeups
    cdef readonly bint closed
    cdef list resends  # between `rewind` and `resume`, where each write to be made will end
    cdef public object on_path_failure

    def __init__(self, driver, memory, uint32_t lkey, int64_t depth):
        self.driver, self.memory, self.lkey, self.depth = driver, memory, lkey, depth
        self.ring = <char *><uintptr_t>memory._address
        self.send_buffer = self.ring + SIZE
        self.held, self.resends = deque(), []

    def __dealloc__(self):
        PyMem_Free(self.ends)

    def open(self, peer_address, rkey, int64_t peer_receives, largest_work, max_inline):
        """Call it once for each queue pair, when that is connected."""
        assert not self.uncounted and largest_work >= 4096
        self.writes = self.owed = self.owed_data = self.owed_bytes = self.consumed = 0
        self.retired = self.posted - self.posted % SIGNAL_EVERY
        PyMem_Free(self.ends)
        self.ends = <int64_t *>PyMem_Malloc(peer_receives * sizeof(int64_t))
        if self.ends == NULL:
            raise MemoryError
        self.peer_address, self.rkey, self.peer_receives = peer_address, rkey, peer_receives
        self.largest_work, self.max_inline = min(largest_work, SIZE), max_inline
        for first in range(0, self.depth, REPOST_EVERY):
            self.post_receives(min(REPOST_EVERY, self.depth - first))

    def start(self, feed, writable, lost):
        """`lost` is given the error that ends the pipe, which may be one that `feed` raised."""
        self.feed, self.writable, self.lost = feed, writable, lost
        failure = None
        try:
            while self.held and not self.closed:
                if isinstance(event := self.held.popleft(), Exception):
                    failure = failure or event
                else:
                    self.arrived(event)
            if failure is not None:
                raise failure
            self.caught_up(False)
        except Exception as error:
            self.failed(error)

    def hold(self):
        self.feed = self.writable = self.lost = None

    def close(self):
        self.closed = True
        self.memory = self.on_path_failure = None
        self.hold()

    def rewind(self, int64_t peer_read):
        """Plan to send again all that lies beyond the position that the peer has read up to.

        Neighbouring writes are joined, so that at most two remain, which any queue pair can take.
        """
        cdef int64_t number, end, boundary = peer_read - peer_read % SIZE + SIZE
        assert self.qp == NULL
        ends = [self.freed, *self.resends]
        for number in range(self.writes - self.uncounted, self.writes):
            ends.append(self.ends[number % self.peer_receives])
        if peer_read not in ends:
            raise ProtocolError("it claims to have read up to where no write ended")
        before_wrap = max([end for end in ends if end <= boundary])
        self.resends = sorted({before_wrap, self.written} - {peer_read})
        self.freed, self.uncounted, self.is_broken = peer_read, 0, True

    def resume(self):
        """Call it when the peer has opened its new queue pair too."""
        cdef int64_t start = self.freed, offset, end
        if self.closed or self.qp == NULL:
            return
        self.is_broken = False
        while self.resends and not self.is_broken:
            offset, end = start % SIZE, self.resends.pop(0)
            # `post` notes `written` as the end of the write.
            written, self.written = self.written, end
            try:
                if offset + end - start > SIZE:
                    self.post(0, offset + end - start - SIZE, SKIPPED)
                else:
                    self.post(offset, end - start, 0)
            finally:
                self.written = written
            start = end
        self.caught_up(False)

    def try_send(self, *parts):
        cdef int64_t size = 0, offset = self.written % SIZE, skip = 0, filled = 0, length
        cdef Py_buffer view
        for part in parts:
            size += PyBytes_GET_SIZE(part) if type(part) is bytes else len(part)
        if offset + size > SIZE:
            skip, offset = SIZE - offset, 0
        if self.written + skip + size - self.freed > SIZE or not self.may_post(RESERVE, size):
            self.refused = True
            return 0
        for part in parts:
            if type(part) is bytes:
                length = PyBytes_GET_SIZE(part)
                memcpy(self.send_buffer + offset + filled, PyBytes_AS_STRING(part), length)
            else:
                PyObject_GetBuffer(part, &view, PyBUF_SIMPLE)
                length = min(view.len, size - filled)
                memcpy(self.send_buffer + offset + filled, view.buf, length)
                PyBuffer_Release(&view)
            filled += length
        self.written += skip + size
        return self.post(offset, size, SKIPPED if skip else 0)

    cdef bint may_post(self, int reserve, int64_t size) noexcept:
        if self.closed or self.is_broken or self.qp == NULL or self.ends == NULL:
            return False
        if self.posted - self.retired + size // self.largest_work >= self.depth:
            return False
        return self.uncounted < self.peer_receives - reserve

    cdef int post(self, int64_t offset, int64_t size, int skipped) except -1:
        cdef abi_send_wr chain[MOST_WORK]
        cdef abi_sge ranges[MOST_WORK]
        cdef abi_send_wr *work = chain
        cdef abi_sge *bytes_ = ranges
        cdef uint32_t immediate = size | skipped | self.owed << COUNT_SHIFT
        while True:
            bytes_.addr, bytes_.lkey = <uintptr_t>self.send_buffer + offset, self.lkey
            bytes_.length = min(size, self.largest_work)
            self.posted += 1
            work.wr_id, work.opcode = self.tag | IS_SEND, WRITE
            work.sg_list, work.num_sge = bytes_, size > 0
            work.remote_addr, work.rkey = self.peer_address + offset, self.rkey
            # A card frees the slots of unsignalled sends only when a later one's completion is read.
            work.send_flags = 0 if self.posted % SIGNAL_EVERY else SIGNALED
            if 0 < bytes_.length <= self.max_inline:
                work.send_flags |= INLINE
            offset, size = offset + bytes_.length, size - bytes_.length
            if not size:
                break
            work.next = work + 1
            work, bytes_ = work + 1, bytes_ + 1
        work.opcode, work.imm_data, work.next = WRITE_WITH_IMM, htobe32(immediate), NULL
        self.owed = self.owed_data = self.owed_bytes = 0
        self.ends[self.writes % self.peer_receives] = self.written
        self.writes += 1
        self.uncounted += 1
        cdef int result = self.qp.context.ops.post_send(self.qp, chain, &work)
        if result:
            self.is_broken = True  # so that nothing follows the gap
            # From the loop, rather than from inside whoever is sending.
            self.driver.call_from_thread(partial(self.report, refusal(result)))
        return not result

    cdef int post_receives(self, int count) except -1:
        cdef abi_recv_wr chain[REPOST_EVERY]
        cdef abi_recv_wr *refused
        cdef int index
        for index in range(count):
            chain[index].wr_id, chain[index].next = self.tag, &chain[index + 1]
            chain[index].sg_list, chain[index].num_sge = NULL, 0
        chain[count - 1].next = NULL
        cdef int result = self.qp.context.ops.post_recv(self.qp, chain, &refused) if self.qp else 0
        if result:
            raise refusal(result)
        return 0

    cdef int completed(self, abi_wc *completion) except -1:
        if self.closed:
            return 0
        if completion.status:
            raise PathFailure(f"the RDMA path failed: {binding.status_text(completion.status)}")
        if completion.wr_id & IS_SEND:
            self.retired += SIGNAL_EVERY
        elif self.feed is None:
            self.held.append(be32toh(completion.imm_data))
        else:
            self.arrived(be32toh(completion.imm_data))
        return 0

    cdef int caught_up(self, bint woken) except -1:
        self.wakeups += woken
        if self.refused and self.writable is not None:
            self.refused = False
            self.writable()
        if self.owed_data >= (self.depth - REPOST_EVERY) // 4 or self.owed_bytes >= SIZE // 4:
            if self.may_post(0, 0):
                self.post(0, 0, 0)
        return 0

    cdef int failed(self, error) except -1:
        if not isinstance(error, Exception):
            raise error
        self.report(error)
        return 0

    cpdef report(self, error):
        """End the pipe, behind what has arrived, unless `on_path_failure` takes the error."""
        lost = self.lost
        self.is_broken = True
        if self.on_path_failure is not None and isinstance(error, PathFailure):
            return self.on_path_failure(error)
        self.hold()
        if lost is not None:
            lost(error)
        elif not self.closed:
            self.held.append(error)

    cdef int arrived(self, uint32_t immediate) except -1:
        cdef int64_t counted = immediate >> COUNT_SHIFT, size = immediate & LENGTH_MASK
        cdef int64_t offset = self.read % SIZE, skip = 0
        if counted > self.uncounted:
            raise ProtocolError("it counted writes that were never made")
        if counted:
            self.uncounted -= counted
            self.freed = self.ends[(self.writes - self.uncounted - 1) % self.peer_receives]
        if size:
            if immediate & SKIPPED:
                skip, offset = SIZE - offset, 0
            if offset + size > SIZE:
                raise ProtocolError("it wrote past the end of the ring")
            memory, feed = self.memory, self.feed  # held, since a callback may close the pipe
            feed(PyMemoryView_FromMemory(self.ring + offset, size, PyBUF_READ))
            self.read += skip + size
            self.owed_bytes += skip + size
            self.owed_data += 1
        self.owed += 1
        self.consumed += 1
        if self.consumed == REPOST_EVERY and not self.closed:
            self.consumed = 0
            self.post_receives(REPOST_EVERY)
        return 0
