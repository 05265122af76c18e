# cython: cdivision=True
"""Cutting a connection's transfers into work requests, and spreading those over its lanes.

`lanes.py` opens the lanes, and decides what to do when one fails.
"""

from collections import deque
from functools import partial

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from aiordma._memory.spans cimport Cursor, Layout, Piece, Spans, next_piece
from aiordma._rdma.abi cimport abi_send_wr, abi_sge, abi_wc
from aiordma._transports.verbs.engine cimport Member, os_error
from aiordma._transports.verbs.waitable cimport Waitable

from aiordma._rdma import binding
from aiordma._transports.verbs.engine import QueueFailure

cdef enum:
    LANE_SLOTS = 255  # a card adds one, and rounds up to a power of two
    BATCH_PIECES = 62  # so that four fit in a lane, each with a flush
    MOST_LANE_BYTES = 1 << 30
    MOST_LANE_NANOSECONDS = 40_000_000  # of work in flight, at the speed that the lane has shown
    MOST_RAILS = 64
    MOST_PASSED_OVER = 64  # waiting transfers, at one completion

cdef int WRITE = binding.WRITE, READ = binding.READ
cdef unsigned SIGNALED = binding.SIGNALED

LANE_DEPTH = LANE_SLOTS


cdef inline int64_t nanoseconds() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * 1_000_000_000 + time.tv_nsec


@cython.final
cdef class Keys:
    """A card's key for each part of some memory, on each rail.

    `by_part` has a list for each part, with a key or None for each rail.
    """

    cdef uint32_t *table
    cdef Py_ssize_t parts, width
    cdef readonly uint64_t rails  # a bit for each rail on which every part has a key

    def __cinit__(self, list by_part not None, Py_ssize_t width):
        cdef Py_ssize_t part, rail
        assert 0 < width <= 64
        self.parts, self.width, self.rails = len(by_part), width, ~<uint64_t>0 >> (64 - width)
        self.table = <uint32_t *>PyMem_Malloc(self.parts * width * sizeof(uint32_t) + 1)
        if self.table == NULL:
            raise MemoryError
        for part in range(self.parts):
            row = <list?>by_part[part]
            for rail in range(width):
                if rail < len(row) and row[rail] is not None:
                    self.table[part * width + rail] = row[rail]
                else:
                    self.rails &= ~(<uint64_t>1 << rail)

    def __dealloc__(self):
        PyMem_Free(self.table)


@cython.final
@cython.internal
@cython.freelist(64)
cdef class Batch:
    """Part of one transfer, posted as a chain of work requests. Only the last is signalled."""

    cdef Transfer transfer  # while it is on a lane
    cdef Cursor start
    cdef int64_t nbytes
    cdef int slots


@cython.final
cdef class Transfer(Waitable):
    """The progress of one read or write, which `Scheduler.start` makes."""

    cdef Spans spans
    cdef Layout local, remote
    cdef Keys lkeys, rkeys
    cdef list again  # batches from a failed lane
    cdef bint write, is_queued, is_for_grant
    cdef int in_flight
    cdef readonly object target
    cdef readonly uint64_t rails  # those that it can use
    cdef public int faults  # since the last batch that succeeded
    cdef public int detours  # times that it has lost all of its rails

    cdef inline bint has_more(self) noexcept:
        if self.error is not None or self.is_declined:
            return False
        return self.spans.remaining or (self.again is not None and len(self.again))

    cdef bint is_busy(self) noexcept:
        return self.in_flight or self.has_more()


@cython.final
cdef class Lane(Member):
    """One queue pair on one rail, and its batches in flight. It takes work once it `is_ready`.

    If `flush_address` is not 0, each batch of writes ends by reading a byte back to there.

    What it has in flight must be waited out by a cancelled transfer, and by a small one that comes
    behind. So it holds only `usual_bytes`, unless the loop is late to refill it, as when another
    thread keeps the GIL for milliseconds. It then holds enough for a few such delays.
    """

    cdef Scheduler scheduler
    cdef object batches
    cdef int64_t nbytes, usual_bytes
    cdef int64_t refilled_at, done  # the bytes that have completed since
    cdef readonly int64_t allowed_bytes
    cdef int slots, depth
    cdef uint64_t flush_address
    cdef uint32_t flush_key
    cdef readonly int id, rail
    cdef public bint is_ready

    def __init__(
        self, Scheduler scheduler not None, id, rail, depth, usual_bytes, flush_address, flush_key
    ):
        assert 0 <= rail < MOST_RAILS and depth > BATCH_PIECES
        self.scheduler, self.driver, self.batches = scheduler, scheduler.driver, deque()
        self.id, self.rail, self.depth = id, rail, depth
        self.usual_bytes = self.allowed_bytes = usual_bytes
        self.flush_address, self.flush_key = flush_address, flush_key

    def transfers(self):
        """Those that it has in flight, the oldest first."""
        return list(dict.fromkeys([(<Batch>batch).transfer for batch in self.batches]))

    cdef inline bint has_room(self) noexcept:
        if not self.is_ready or self.qp == NULL:
            return False
        return self.nbytes < self.allowed_bytes and self.slots + BATCH_PIECES < self.depth

    cdef void adapt(self, int64_t now) noexcept:
        """Before a refill. If it has run empty, `done` shows only part of how late the loop is."""
        cdef double speed = <double>self.done / max(now - self.refilled_at, 1)
        cdef double most = min(speed * MOST_LANE_NANOSECONDS, <double>MOST_LANE_BYTES)
        cdef int64_t wanted = self.done * (3 if self.nbytes else 8)
        wanted = max(wanted, self.allowed_bytes - self.done // 2)
        self.allowed_bytes = max(min(wanted, <int64_t>most), self.usual_bytes)

    cdef Transfer end_oldest(self, bint succeeded):
        cdef Batch batch = self.batches.popleft()
        cdef Transfer transfer = batch.transfer
        batch.transfer = None
        self.nbytes -= batch.nbytes
        self.slots -= batch.slots
        transfer.in_flight -= 1
        if succeeded:
            transfer.faults = 0
            self.done += batch.nbytes
            self.scheduler.transferred[self.rail] += batch.nbytes
        elif transfer.again is None:
            transfer.again = [batch]
        else:
            transfer.again.append(batch)
        return transfer

    cdef int completed(self, abi_wc *completion) except -1:
        if completion.status:
            self.scheduler.policy.work_failed(self, completion.status)
        else:
            self.end_oldest(True).settle()
        return 0

    cdef int caught_up(self, bint woken) except -1:
        cdef int64_t now = nanoseconds()
        cdef Lane lane
        self.scheduler.wakeups += woken
        for lane in self.scheduler.lanes:  # all of them, since `pump` refills all
            if lane.done:
                if self.scheduler.waiting:
                    lane.adapt(now)
                lane.refilled_at, lane.done = now, 0
        return self.scheduler.pump()

    cdef int failed(self, error) except -1:
        if not isinstance(error, QueueFailure):
            raise error
        self.scheduler.policy.fault(self, str(error))
        return 0


@cython.final
cdef class Scheduler:
    """Posts one connection's transfers on its lanes.

    Waiting transfers get one batch each in rotation, so a large one cannot hold up a small one. A
    batch goes to the lane with the fewest bytes in flight. `policy` is the connection's `Lanes`.
    """

    cdef object driver, policy
    cdef list lanes
    cdef int64_t largest_work
    cdef int64_t transferred[MOST_RAILS]
    cdef int64_t for_grants[2]  # bytes posted: of reads, and of writes
    cdef dict waiting_by_target
    cdef bint is_pumping
    cdef readonly object waiting
    cdef readonly int64_t posted, wakeups
    cdef public bint is_paused, is_closed
    cdef public object find_keys
    cdef public object on_moved  # called once, when `moved_for_grants` next rises
    cdef public uint64_t settled_rails  # which `policy` need not be asked about

    def __init__(self, driver, policy, int64_t largest_work):
        self.driver, self.policy, self.largest_work = driver, policy, largest_work
        self.lanes, self.waiting, self.waiting_by_target = [], deque(), {}

    def moved_for_grants(self):
        return self.for_grants[0], self.for_grants[1]

    def waiting_for(self, target):
        return list(self.waiting_by_target.get(target, ()))

    def transferred_bytes(self, int rail):
        assert 0 <= rail < MOST_RAILS
        return self.transferred[rail]

    def add(self, Lane lane not None):
        """Among idle lanes the first is taken, so each rail's first comes before any's second."""
        rails, ranks = [], {}
        for lane in [*self.lanes, lane]:  # all of them, since it may replace a rail's first
            ranks[lane] = rails.count(lane.rail), lane.rail
            rails.append(lane.rail)
        self.lanes = sorted(ranks, key=ranks.get)

    def remove(self, Lane lane not None):
        """Its queue pair has been destroyed, so its batches are to be posted again."""
        cdef Transfer transfer
        self.lanes = [other for other in self.lanes if other is not lane]
        while lane.batches:
            transfer = lane.end_oldest(False)
            self.enqueue(transfer)
            transfer.settle()

    def start(self, target, local, Spans spans not None, bint write):
        """`DirectAccess.start`. Only memory whose keys are not yet known needs Python.

        A target's `resolved` is a `choice.Resolved`. Its chooser is what `local` keeps keys under.
        """
        cdef Transfer transfer = Transfer.__new__(Transfer)
        transfer.begin(self.driver, local)
        transfer.local, transfer.spans, transfer.write = <Layout?>local.layout, spans, write
        transfer.target, transfer.is_for_grant = target, target.serial
        cdef tuple resolved = target.resolved
        lkeys = None if resolved is None else (<dict?>local.keys).get(resolved[2])
        if lkeys is None or self.is_closed:
            self.find_keys(transfer)
        else:
            self.submit(transfer, lkeys, resolved[0], resolved[1])
        return transfer

    cpdef submit(self, Transfer transfer, Keys lkeys, Layout remote, Keys rkeys):
        """Start it or, if no rail has both memories, have it decline.

        One that has started may be given other keys to the same memory. If it then declines, its
        spans are rewound, so that frames carry all of it.
        """
        assert lkeys.parts == transfer.local.count and rkeys.parts == remote.count
        transfer.lkeys, transfer.remote, transfer.rkeys = lkeys, remote, rkeys
        transfer.rails = lkeys.rails & rkeys.rails
        transfer.is_declined = not transfer.rails or transfer.spans.remote_end > remote.nbytes
        if transfer.is_declined:
            transfer.spans.rewind()
        if not transfer.has_more():
            transfer.settle()
            return
        transfer.spans.require_inside(transfer.local, remote)
        if self.waiting or self.is_pumping or not self.post_next(transfer) or transfer.has_more():
            self.enqueue(transfer)
            self.pump()

    cdef int enqueue(self, Transfer transfer) except -1:
        if not transfer.is_queued:
            transfer.is_queued = True
            self.waiting.append(transfer)
            if (others := self.waiting_by_target.get(transfer.target)) is None:
                others = self.waiting_by_target[transfer.target] = {}
            (<dict>others)[transfer] = None
        return 0

    cdef int dequeue_first(self) except -1:
        cdef Transfer transfer = self.waiting.popleft()
        cdef dict others = self.waiting_by_target[transfer.target]
        transfer.is_queued = False
        del others[transfer]
        if not others:
            del self.waiting_by_target[transfer.target]
        return 0

    cpdef int pump(self) except -1:
        """Give each waiting transfer a batch in turn, until no lane has room."""
        cdef Py_ssize_t stuck = 0
        cdef Transfer transfer
        if self.is_pumping:
            return 0
        self.is_pumping = True
        try:
            while stuck < len(self.waiting):
                transfer = self.waiting[0]
                if not transfer.has_more():
                    self.dequeue_first()
                    continue
                if self.post_next(transfer):
                    stuck = 0
                elif self.is_paused or self.emptiest(~<uint64_t>0) is None:
                    if transfer.has_more():
                        break
                elif stuck == MOST_PASSED_OVER and self.expects_completions():
                    break  # their rails are full and another is not. The next call goes on from here
                else:
                    stuck += 1
                if len(self.waiting) > 1:
                    self.waiting.append(self.waiting.popleft())
        finally:
            self.is_pumping = False
        return 0

    cdef bint expects_completions(self) noexcept:
        cdef Lane lane
        for lane in self.lanes:
            if lane.slots:
                return True
        return False

    cdef Lane emptiest(self, uint64_t rails):
        cdef Lane lane, best = None
        for lane in self.lanes:
            if rails >> lane.rail & 1 and lane.has_room():
                if best is None or lane.nbytes < best.nbytes:
                    best = lane
        return best

    cdef bint post_next(self, Transfer transfer) except -1:
        cdef uint64_t rails = transfer.rails
        if self.is_paused:
            return False
        if rails & ~self.settled_rails:
            rails &= <uint64_t>self.policy.prepare(transfer)
        cdef Lane lane = self.emptiest(rails)
        if lane is None or not transfer.has_more():
            return False
        cdef Batch batch
        cdef Cursor cursor
        if transfer.again:
            batch = transfer.again.pop()
            cursor = batch.start
            self.post(lane, transfer, batch, &cursor, batch.nbytes)
        else:
            batch = Batch.__new__(Batch)
            batch.start = transfer.spans.cursor
            most = max(lane.usual_bytes // 4, lane.allowed_bytes // 8) & ~0xFFFF  # whole pages
            most = min(most, transfer.spans.remaining)
            self.post(lane, transfer, batch, &transfer.spans.cursor, most)
            if transfer.is_for_grant:
                self.for_grants[transfer.write] += batch.nbytes
                if (on_moved := self.on_moved) is not None:
                    self.on_moved = None
                    on_moved()
        return True

    cdef int post(
        self, Lane lane, Transfer transfer, Batch batch, Cursor *cursor, int64_t most
    ) except -1:
        """From the same cursor it makes the same pieces, so a batch that is posted again fits."""
        cdef abi_send_wr chain[BATCH_PIECES + 1]
        cdef abi_sge ranges[BATCH_PIECES + 1]
        cdef abi_send_wr *work
        cdef uint32_t *lkeys = transfer.lkeys.table + lane.rail
        cdef uint32_t *rkeys = transfer.rkeys.table + lane.rail
        cdef int count = 0, opcode = WRITE if transfer.write else READ
        cdef int64_t left = most
        cdef Piece piece
        while left and count < BATCH_PIECES:
            piece = next_piece(
                transfer.spans, cursor, min(left, self.largest_work), transfer.local,
                transfer.remote,
            )
            left -= piece.length
            ranges[count].addr, ranges[count].length = piece.local_address, piece.length
            ranges[count].lkey = lkeys[piece.local_part * transfer.lkeys.width]
            work = link(chain + count, ranges + count, lane.tag, opcode)
            work.remote_addr = piece.remote_address
            work.rkey = rkeys[piece.remote_part * transfer.rkeys.width]
            count += 1
        if transfer.write and lane.flush_address:
            # An acknowledgement does not prove that bytes were placed, and what follows the write
            # travels through another device. Reading one back does prove it.
            ranges[count] = abi_sge(lane.flush_address, 1, lane.flush_key)
            work = link(chain + count, ranges + count, lane.tag, READ)
            work.remote_addr, work.rkey = work[-1].remote_addr, work[-1].rkey
            count += 1
        work.next, work.send_flags = NULL, SIGNALED
        batch.transfer, batch.nbytes, batch.slots = transfer, most - left, count
        if cursor == &transfer.spans.cursor:
            transfer.spans.remaining -= batch.nbytes
        if not lane.slots:
            lane.refilled_at = nanoseconds()
        lane.batches.append(batch)
        lane.nbytes += batch.nbytes
        lane.slots += count
        transfer.in_flight += 1
        self.posted += count
        cdef int result = lane.qp.context.ops.post_send(lane.qp, chain, &work)
        if result:
            lane.is_ready = False
            self.driver.call_from_thread(partial(self.policy.fault, lane, str(os_error(result))))
        return 0


cdef inline abi_send_wr *link(abi_send_wr *work, abi_sge *bytes_, uint64_t id, int opcode) noexcept:
    work.wr_id, work.next, work.opcode, work.send_flags = id, work + 1, opcode, 0
    work.sg_list, work.num_sge, work.imm_data = bytes_, 1, 0
    return work
