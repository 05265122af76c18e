# cython: cdivision=True
"""A pipe of bytes on one queue pair, which writes them into rings in the peer's memory.

Each direction has a shallow ring and, while `deep_rings.py` gives it one, a deep ring for sends
of BULK bytes or more. Writes complete in order, so the bytes of the two still make one stream. A
large send is several writes, each posted as soon as it is copied. They are short if the ring was
empty, so that the peer can start early, and else long, so that it wakes less often.

A write's immediate says how long it is, which ring it went to, and how many of the peer's writes
we have consumed. That one count returns both ring space and posted receives. The sender copies
bytes into its own twin of the ring, at the offset where they will land, so the count frees that
space too: a card may read it again to resend, but the peer's card drops what it already has.

When nothing flows the other way, an empty write carries the count, each time a quarter of a ring
or of the receives has been used. Empty writes never cause a reply, so at most four are uncounted
for each of those, and data leaves that many receives in reserve.

The twins thus hold all that the peer has not read, so the pipe can outlive its queue pair. Those
bytes then become its backlog, which goes ahead of any new send, as fast as the ring has room. So
does a send that could never fit, such as one that was cut for a deep ring which has since gone.
"""

import os
from collections import deque
from functools import partial

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from aiordma._rdma.abi cimport abi_recv_wr, abi_send_wr, abi_sge, abi_wc
from aiordma._transports.verbs.engine cimport BULK, Member

from aiordma._base.errors import ProtocolError
from aiordma._rdma import binding
from aiordma._transports.verbs.engine import PathFailure

cdef extern from "<endian.h>":
    uint32_t htobe32(uint32_t)
    uint32_t be32toh(uint32_t)

cdef extern from "copy.h":
    void copy_through_cache(char *, const char *, size_t)

cdef enum:
    REFUSED, SENT, PARTLY  # from `Link.try_send`

cdef enum:
    SIZE = 96 << 10  # twice this, and a card's own queues, stay within 256 KiB
    LENGTH_MASK = (1 << 20) - 1
    IS_DEEP = 1 << 20
    COUNT_SHIFT = 21
    SHORT_WRITE = 132 << 10  # a little over a power of two, for the header
    MOST_WORK = 16  # for one write
    RESERVE = 10
    DEEP_RESERVE = RESERVE + 4  # while the peer has a deep ring here
    REPOST_EVERY = 16
    SIGNAL_EVERY = 32
    IS_SEND = 1  # in a work request's id, below the low bits of its number
    NUMBER_MASK = (1 << 30) - 1

cdef int WRITE = binding.WRITE, WRITE_WITH_IMM = binding.WRITE_WITH_IMM
cdef unsigned SIGNALED = binding.SIGNALED, INLINE = binding.INLINE

RING_BYTES = SIZE
SPARE_RECEIVES = REPOST_EVERY  # posted beyond those that the peer is told of
MOST_RECEIVES = (1 << 32 - COUNT_SHIFT) - 1


cdef struct Ring:
    char *start
    int64_t size  # 0 if there is none
    int64_t offset  # of the next write
    int64_t used  # by writes that the receiver has not yet counted
    # Only for sending:
    int64_t largest  # send that is sure to fit, once the peer has caught up
    uint64_t peer_address
    uint32_t lkey, rkey


cdef struct Write:
    Ring *ring
    uint32_t offset, size


cdef Ring ring_in(memory, int64_t offset, int64_t size) except *:
    assert offset + size <= len(memory)
    return Ring(<char *><uintptr_t>memory._address + offset, size, 0, 0, 0, 0, 0, 0)


cdef refusal(int result):
    return PathFailure(f"the card refused a work request: {os.strerror(abs(result))}")


@cython.final
cdef class Pipe(Member):
    """Sends and receives a `FrameChannel`'s bytes. A send is taken whole or refused.

    `memory` is the shallow ring and then the twin of the peer's. `depth` is that of both work
    queues. Between `hold` and `start`, what arrives stays in the ring.

    With `on_path_failure` set, a `PathFailure` only stops the sending. To go on, destroy the queue
    pair, `rewind`, set `lkey` and `depth` for the next one, `open` that, and `resume`.
    """

    cdef object memory, deep_in_memory, deep_out_memory
    cdef Ring shallow_in, shallow_out, deep_in, deep_out
    cdef Ring *bulk_ring
    cdef public uint32_t lkey
    cdef public int64_t depth
    cdef int64_t max_inline, peer_receives, largest_work, short_write
    cdef int64_t work_size  # the least in a work request, but for a send's last and at a ring's end
    cdef int64_t write_size  # for the send that is being copied
    cdef readonly int64_t written, read  # bytes of each stream
    cdef Write *recent  # our last `peer_receives` writes, by their number
    cdef int64_t writes, uncounted, retired, next_signalled, owed, owed_data, consumed
    cdef bint refused, is_broken, is_count_due
    cdef bytes backlog  # None if there is none
    cdef int64_t backlog_sent
    cdef object feed, writable, lost
    cdef object held  # immediates, and perhaps an error
    cdef object on_bulk, on_left
    cdef int64_t on_bulk_at, on_left_at, next_look
    cdef readonly int64_t posted, wakeups, bulk_bytes
    cdef readonly bint closed
    cdef public object on_path_failure

    def __init__(self, driver, memory, uint32_t lkey, int64_t depth):
        self.driver, self.memory, self.lkey, self.depth = driver, memory, lkey, depth
        self.held, self.bulk_ring = deque(), &self.shallow_out

    def __dealloc__(self):
        PyMem_Free(self.recent)

    def open(self, peer_address, rkey, int64_t peer_receives, int64_t largest_work, max_inline):
        """Call it once for each queue pair, when that is connected."""
        if self.closed:
            return
        assert not self.uncounted and largest_work >= 4096
        self.writes = self.owed = self.owed_data = self.consumed = 0
        self.retired, self.next_signalled = self.posted, self.posted + SIGNAL_EVERY
        PyMem_Free(self.recent)
        self.recent = <Write *>PyMem_Malloc(peer_receives * sizeof(Write))
        if self.recent == NULL:
            raise MemoryError
        self.peer_receives, self.max_inline = peer_receives, max_inline
        self.largest_work = min(largest_work, LENGTH_MASK)
        self.work_size = min(largest_work, SHORT_WRITE)
        self.short_write = self.work_size * min(SHORT_WRITE // self.work_size, MOST_WORK)
        self.shallow_in = ring_in(self.memory, 0, SIZE)
        self.shallow_out = ring_in(self.memory, SIZE, SIZE)
        self.aim(&self.shallow_out, self.lkey, peer_address, rkey)
        for first in range(0, self.depth, REPOST_EVERY):
            self.post_receives(min(REPOST_EVERY, self.depth - first))

    cdef void aim(self, Ring *ring, uint32_t lkey, uint64_t peer_address, uint32_t rkey) noexcept:
        """`largest` allows for what may stay uncounted or unsignalled, empty writes too."""
        cdef int64_t writes = self.peer_receives * 3 // 4 - 2 * DEEP_RESERVE
        cdef int64_t work = self.depth - SIGNAL_EVERY - 3
        ring.lkey, ring.peer_address, ring.rkey = lkey, peer_address, rkey
        ring.largest = min(ring.size * 3 // 4, writes * self.short_write, work * self.work_size)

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
        self.memory = self.deep_in_memory = self.deep_out_memory = self.backlog = None
        self.on_path_failure = self.on_bulk = self.on_left = None
        self.hold()

    # Deep rings.

    @property
    def largest_send(self):
        """The most that `try_send` can take at once."""
        return self.bulk_ring.largest

    def after_bulk(self, int64_t nbytes, callback):
        """Call back once, from the loop, when `bulk_bytes` has risen by that much."""
        self.on_bulk, self.on_bulk_at = callback, self.bulk_bytes + nbytes

    def receive_deep(self, memory):
        """With None the ring goes, and the peer is told that all of it was read."""
        self.deep_in_memory, self.deep_in.size = memory, 0
        if memory is None:
            self.is_count_due = True
        else:
            self.deep_in = ring_in(memory, 0, len(memory))

    def send_deep(self, memory, lkey, peer_address, rkey, size):
        assert self.deep_out_memory is None
        self.deep_out_memory, self.deep_out = memory, ring_in(memory, 0, size)
        self.aim(&self.deep_out, lkey, peer_address, rkey)
        self.bulk_ring = &self.deep_out

    def leave_deep(self, on_left):
        """Write no more to the deep ring. Send something next, which makes the peer drop its end.

        `on_left` is called once the twin may be unpinned. The peer's count does not show that,
        since a card that has missed an acknowledgement will read the twin again.
        """
        self.bulk_ring, self.on_left = &self.shallow_out, on_left
        self.on_left_at = self.next_signalled = self.posted + 1

    # Moving to another queue pair.

    def rewind(self, int64_t peer_read):
        """Drop the deep rings. What lies beyond the peer's position is to be sent again."""
        cdef Write write
        cdef int64_t number
        assert self.qp == NULL and not self.closed
        unread = [] if self.backlog is None else [self.backlog[self.backlog_sent:]]
        position = self.written - sum(map(len, unread))
        for number in range(self.writes - 1, self.writes - 1 - self.uncounted, -1):
            if position > peer_read:
                write = self.recent[number % self.peer_receives]
                unread.append(write.ring.start[write.offset:write.offset + write.size])
                position -= write.size
        if position != peer_read:
            raise ProtocolError("it claims to have read up to where no write ended")
        self.backlog, self.backlog_sent = b"".join(reversed(unread)) or None, 0
        self.deep_in_memory = self.deep_out_memory = self.on_left = None
        self.deep_in.size = self.uncounted = 0
        self.bulk_ring, self.is_broken = &self.shallow_out, True

    def resume(self):
        """Call it when the peer has opened its new queue pair too."""
        if not self.closed and self.qp != NULL:
            self.is_broken = False
            self.caught_up(False)

    # Sending.

    def try_send(self, *parts):
        cdef int64_t size = 0, length, unposted = 0
        cdef Ring *ring = &self.shallow_out
        cdef Py_buffer view
        for part in parts:
            size += PyBytes_GET_SIZE(part) if type(part) is bytes else len(part)
        if size >= BULK:
            ring = self.bulk_ring
            if ring == &self.deep_out and self.backlog is None and self.should_yield(size):
                self.refused = True
                return REFUSED
        if self.backlog is not None or not self.has_room(ring, 0 if size > ring.largest else size):
            self.refused = True
            return REFUSED
        self.written += size
        if size >= BULK:
            self.count_bulk(size)
        if size > ring.largest:
            self.backlog, self.backlog_sent, self.refused = b"".join(parts), 0, True
            self.driver.call_from_thread(self.catch_up)  # not yet, since it may be retracted
            return PARTLY
        self.write_size = self.short_write
        if size > self.short_write and ring.used:
            self.write_size = max(self.short_write, min(ring.size // 7, self.largest_work))
        for part in parts:
            if type(part) is bytes:
                length = PyBytes_GET_SIZE(part)
                unposted = self.copy(ring, unposted, PyBytes_AS_STRING(part), length, size)
            else:
                PyObject_GetBuffer(part, &view, PyBUF_SIMPLE)
                length = min(view.len, size)
                try:
                    unposted = self.copy(ring, unposted, <char *>view.buf, length, size)
                finally:
                    PyBuffer_Release(&view)
            size -= length
        return REFUSED if self.is_broken and self.on_path_failure is None else SENT

    def retract(self):
        """Straight after PARTLY."""
        self.written, self.backlog = self.written - len(self.backlog), None

    cdef bint should_yield(self, int64_t size) except -1:
        """Now and then, look at what has completed: whether bytes wait for the loop to read them.

        It takes the counts that come before those, so a stream finds room with no loop turn. While
        our own count waits to be posted it takes nothing, since only `caught_up` would post that.
        """
        cdef abi_wc *next
        if self.bulk_bytes < self.next_look and self.has_room(&self.deep_out, size):
            return False
        for _ in range(self.depth):  # a lying peer could keep it going
            if self.qp == NULL or self.closed or self.is_count_due:
                break
            next = self.engine.peek()
            if next == NULL or next.status or next.wr_id >> 32 != self.tag >> 32:
                break
            if not next.wr_id & IS_SEND and be32toh(next.imm_data) & LENGTH_MASK:
                return True
            self.engine.take_peeked()
            try:
                self.completed(next)
            except (PathFailure, ProtocolError) as error:
                return self.report_later(error)
        self.next_look = self.bulk_bytes + self.deep_out.size // 4
        return False

    cdef int report_later(self, error) except -1:
        """From the loop, rather than from inside whoever is sending."""
        self.is_broken = True
        self.driver.call_from_thread(partial(self.report, error))
        return 0

    cdef int count_bulk(self, int64_t size) except -1:
        self.bulk_bytes += size
        if self.on_bulk is not None and self.bulk_bytes >= self.on_bulk_at:
            on_bulk, self.on_bulk = self.on_bulk, None
            self.driver.call_from_thread(on_bulk)
        return 0

    cdef inline bint has_room(self, Ring *ring, int64_t size) noexcept:
        cdef int64_t writes = 2, work = 2  # if it is cut at the ring's end
        if ring.used + size > ring.size or self.recent == NULL:
            return False
        if size > self.work_size:
            writes, work = writes + size // self.short_write, work + size // self.work_size
        return self.may_post(writes + (DEEP_RESERVE if self.deep_in.size else RESERVE) - 1, work)

    cdef inline bint may_post(self, int64_t receives, int64_t work) noexcept:
        if self.closed or self.is_broken or self.qp == NULL or self.recent == NULL:
            return False
        if self.posted - self.retired + work > self.depth:
            return False
        return self.uncounted + receives <= self.peer_receives

    cdef int64_t copy(
        self, Ring *ring, int64_t unposted, const char *data, int64_t length, int64_t left
    ) except -1:
        """Copy the next `length` of the `left` bytes of a send. Returns how many await posting."""
        cdef int64_t room, step
        while length:
            room = min(ring.size - ring.offset, self.write_size) - unposted
            step = min(length, room)
            copy_through_cache(ring.start + ring.offset + unposted, data, step)
            data, length, left, unposted = data + step, length - step, left - step, unposted + step
            if step == room or not left:
                self.post(ring, unposted)
                unposted = 0
        return unposted

    cdef int send_backlog(self) except -1:
        cdef int64_t size
        while self.backlog is not None:
            size = min(len(self.backlog) - self.backlog_sent, self.bulk_ring.largest // 2)
            if not self.has_room(self.bulk_ring, size):
                break
            self.write_size = self.short_write
            self.copy(self.bulk_ring, 0, <char *>self.backlog + self.backlog_sent, size, size)
            self.backlog_sent += size
            if self.backlog_sent == len(self.backlog):
                self.backlog = None
        return 0

    cdef int post(self, Ring *ring, int64_t size) except -1:
        cdef abi_send_wr chain[MOST_WORK]
        cdef abi_sge ranges[MOST_WORK]
        cdef abi_send_wr *work = chain
        cdef abi_sge *bytes_ = ranges
        cdef int64_t offset = ring.offset
        cdef uint32_t immediate = size | self.owed << COUNT_SHIFT
        if ring == &self.deep_out:
            immediate |= IS_DEEP
        self.recent[self.writes % self.peer_receives] = Write(ring, offset, size)
        self.writes += 1
        self.uncounted += 1
        advance(ring, size)
        ring.used += size
        if self.is_broken:  # in the middle of a send, the rest of which must not follow the gap
            return 0
        while True:
            bytes_.addr, bytes_.lkey = <uintptr_t>ring.start + offset, ring.lkey
            bytes_.length = min(size, self.largest_work)
            self.posted += 1
            work.wr_id = self.tag | (self.posted & NUMBER_MASK) << 1 | IS_SEND
            work.opcode, work.send_flags = WRITE, 0
            work.sg_list, work.num_sge = bytes_, size > 0
            work.remote_addr, work.rkey = ring.peer_address + offset, ring.rkey
            # A card frees the slots of unsignalled sends only when a later completion is read.
            if self.posted == self.next_signalled:
                work.send_flags, self.next_signalled = SIGNALED, self.posted + SIGNAL_EVERY
            if 0 < bytes_.length <= self.max_inline:
                work.send_flags |= INLINE
            offset, size = offset + bytes_.length, size - bytes_.length
            if not size:
                break
            work.next = work + 1
            work, bytes_ = work + 1, bytes_ + 1
        work.opcode, work.imm_data, work.next = WRITE_WITH_IMM, htobe32(immediate), NULL
        self.owed = self.owed_data = self.shallow_in.used = self.deep_in.used = 0
        self.is_count_due = False
        cdef int result = self.qp.context.ops.post_send(self.qp, chain, &work)
        return self.report_later(refusal(result)) if result else 0

    # Completions.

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
            self.retired += ((completion.wr_id >> 1) - self.retired) & NUMBER_MASK
        elif self.feed is None:
            self.held.append(be32toh(completion.imm_data))
        else:
            return self.arrived(be32toh(completion.imm_data))
        return 0

    def catch_up(self):
        try:
            self.caught_up(False)
        except Exception as error:
            self.failed(error)

    cdef int caught_up(self, bint woken) except -1:
        self.wakeups += woken
        self.next_look = self.bulk_bytes + self.deep_out.size // 4
        self.send_backlog()
        if self.refused and self.backlog is None and self.writable is not None:
            self.refused = False
            self.writable()
        if self.is_count_due and self.may_post(1, 1):
            self.post(&self.shallow_out, 0)
        if self.on_left is not None and not self.deep_out.used and self.retired >= self.on_left_at:
            on_left, self.on_left, self.deep_out_memory = self.on_left, None, None
            on_left()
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
        """Returns the size of the write."""
        cdef int64_t counted = immediate >> COUNT_SHIFT, size = immediate & LENGTH_MASK
        cdef Ring *ring = &self.deep_in if immediate & IS_DEEP else &self.shallow_in
        cdef int64_t index
        if counted > self.uncounted:
            raise ProtocolError("it counted writes that were never made")
        if counted:
            index = (self.writes - self.uncounted) % self.peer_receives
            self.uncounted -= counted
            for _ in range(counted):
                self.recent[index].ring.used -= self.recent[index].size
                index = index + 1 if index + 1 < self.peer_receives else 0
        if size:
            if ring.offset + size > ring.size:
                raise ProtocolError("it wrote past the end of the ring")
            # Held, since a callback may close the pipe.
            memory, feed = self.deep_in_memory if immediate & IS_DEEP else self.memory, self.feed
            feed(PyMemoryView_FromMemory(ring.start + ring.offset, size, PyBUF_READ))
            advance(ring, size)
            self.read += size
            ring.used += size
            self.owed_data += 1
            if self.owed_data >= (self.depth - REPOST_EVERY) // 4 or ring.used >= ring.size // 4:
                self.is_count_due = True
        self.owed += 1
        self.consumed += 1
        if self.consumed == REPOST_EVERY and not self.closed:
            self.consumed = 0
            self.post_receives(REPOST_EVERY)
        return size


cdef inline void advance(Ring *ring, int64_t size) noexcept:
    ring.offset = 0 if ring.offset + size == ring.size else ring.offset + size
