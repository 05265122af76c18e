"""The receiving side of one queue, beyond the work for each small message."""

from collections import OrderedDict, deque
from contextlib import suppress
from functools import partial
from time import monotonic

cimport cython
from libc.stdint cimport int64_t

from aiordma._base.errors import BrokenError, ProtocolError
from aiordma._base.raw import blank_bytes
from aiordma._loop import off_loop
from aiordma._memory.reserve import reclaim
from aiordma._protocol.flow import Inflow
from aiordma._protocol.frames import LEAST_GAP, LOST, NUMBER, Kind, pack
from aiordma._queues.own_key import OwnKey
from aiordma._session.requests import DONE, NO_SPARES, REVOKED

cdef enum:
    BLOCK_FROM = 128 << 10  # a smaller message gets fresh memory, and not a reused block

cdef double SPIN_SLICE = 200e-6  # the longest that spinning keeps other tasks waiting, in seconds
cdef object CREDIT = Kind.CREDIT.value, REPLY = Kind.REPLY.value


@cython.final
@cython.freelist(32)
cdef class Assembly:
    """A large message on its way in. Nothing of it is seen until the sender commits it."""

    cdef int encoding
    cdef int64_t size, filled
    cdef object block, payload, placement  # it has one of these
    cdef object view  # of the first two, and perhaps longer than the message
    cdef object call, key  # the placement's `IntoCall` while that lasts, and its `OwnKey`
    cdef object request  # of its BEGIN, if it is direct
    cdef object gaps  # the [start, end] that pieces have left for an offer to fill
    cdef bint is_direct  # the sender writes some ranges itself, so pieces come in any order
    cdef bint was_offered, is_being_pulled, has_ended

    cdef bint admits(self, int64_t offset, int64_t length, bint may_skip) except -1:
        """Count a piece, if it is in order. Those after an offer that failed must fill its gaps."""
        if self.is_direct:
            return True
        if self.was_offered:
            gap = self.gaps[0] if self.gaps and not self.is_being_pulled else None
            if gap is None or offset != gap[0] or offset + length > gap[1]:
                return False
            gap[0] += length
            if gap[0] == gap[1]:
                self.gaps.popleft()
            return True
        if offset != self.filled and not (may_skip and offset - self.filled >= LEAST_GAP):
            return False
        self.leave_gap(offset)
        self.filled += length
        return True

    cdef leave_gap(self, int64_t end):
        if end > self.filled:
            if self.gaps is None:
                self.gaps = deque()
            self.gaps.append([self.filled, end])
            self.filled = end


include "pull.pxi"


@cython.final
cdef class Receiver:
    """Joins a queue's large messages, lets `recv` wait, and knows how the queue ended.

    The `Router` calls it with the peer's frames, and `Queue` to wait. Small messages pass it by,
    straight to the inbox in `flow`. What arrived whole is read before `error` is raised.
    """

    cdef object session, prefaces, offers
    cdef object direct  # if the peer may write messages directly
    cdef object id  # this side's number for the queue, once it is open here
    cdef object peers_id
    cdef object assemblies  # PIECE, OFFER, COMMIT and ABANDON mean the oldest
    cdef object calls  # an ordered set of those that have given their own memory
    cdef int64_t turned_away  # tasks that have found the next message held, and parked
    cdef int64_t wakes_to_pass  # at most, until one reaches the call whose message is complete
    cdef bint has_had_calls
    cdef double spin_slice_ends
    cdef readonly object waiters, flow, blocks
    cdef readonly object error  # raised once the inbox is empty

    def __init__(self, session, blocks):
        self.waiters = session.driver.waiters()
        self.flow = Inflow(
            session.guard,
            session.time_slice,
            session.received,
            session.limits.queue_bytes,
            session.limits.max_message,
            self.waiters,
            self.send_credit,
        )
        self.session, self.blocks, self.id, self.assemblies = session, blocks, 0, deque()
        direct = session.link.direct
        self.direct = direct if direct and direct.suits_messages else None
        self.prefaces, self.offers, self.calls = session.prefaces, session.link.offers, OrderedDict()

    def open(self, id, codec):
        self.id = id
        self.flow.open(codec)

    cpdef check(self):
        if self.error is not None and not self.flow.unread:
            raise self.session.reported(self.error)

    async def wait(self):
        """Wait for a reason to look at the inbox again, spinning first if the settings say so."""
        cdef double deadline, now
        self.check()
        session, flow = self.session, self.flow
        if flow.unread and flow.is_held:
            self.turn_away(True)
            return await self.waiters.wait()
        if flow.unread:  # so it is only the time slice that is over
            try:
                await session.time_slice.yield_now()
            except BaseException:
                self.waiters.wake()  # this task may have been woken for that message
                raise
            return
        deadline = monotonic() + session.config.spin
        while (now := monotonic()) < deadline:
            if now > self.spin_slice_ends:
                await session.driver.pause()
                self.spin_slice_ends = monotonic() + SPIN_SLICE
            if self.error is None:
                session.link.poll()
            if flow.unread or self.error is not None:
                return
        await self.waiters.wait()

    def end(self, error):
        """No more will come. The first cause stands, unless this side closes."""
        self.error = self.error or error
        self.waiters.wake_all()

    def close(self, error):
        """Drop what is unread too."""
        self.error = error
        self.flow.discard()
        self.waiters.wake_all()

    def interrupted(self, error):
        """A message may have been taken and then lost, so none that is behind it may be read."""
        driver = self.session.driver
        driver.interrupted(error)
        if driver.failure is not None and not self.flow.is_discarding:
            self.close(driver.failure)

    def forked(self, error):
        self.error = error
        self.flow.discard()

    def send_credit(self, count, cost):
        self.session.outbox.post(pack(CREDIT, self.id, cost, NUMBER.pack(count)))

    def add_call(self, call):
        self.calls[call], self.has_had_calls = None, True

    def put_last(self, call):
        """It is about to park. So the call that gets a placement is also the first to be woken."""
        if call in self.calls:
            self.calls.move_to_end(call)

    def hold(self):
        self.flow.is_held, self.wakes_to_pass = True, 0

    cpdef turn_away(self, bint may_pass_on):
        """A task is about to park, since another holds the queue."""
        self.turned_away += 1
        if may_pass_on and self.wakes_to_pass:
            self.wakes_to_pass -= 1
            self.waiters.wake()

    def release(self):
        """Wake only as many as have a message to take, or each message would wake every task."""
        self.flow.is_held = False
        if self.error is not None:
            self.waiters.wake_all()
        for _ in range(min(self.turned_away, self.flow.unread)):
            self.waiters.wake()
        self.turned_away = self.wakes_to_pass = 0

    def remove_call(self, call):
        self.calls.pop(call, None)
        if self.flow.unread:
            self.waiters.wake()  # it may have been woken for a message that it has left

    def begin(self, frame):
        """Find memory for a large message, and offer it if the sender asks to write directly."""
        cdef Assembly assembly = Assembly.__new__(Assembly)
        size = frame.value
        tail = self.prefaces.take() if self.prefaces.collected else b""
        self.flow.begin_large_message(size, frame.flag)
        assembly.size, assembly.encoding, assembly.is_direct = size, frame.flag, len(frame.payload)
        if assembly.is_direct:
            if self.direct is None or assembly.size < BLOCK_FROM:
                raise ProtocolError("it asked to write a message directly where it cannot")
            (assembly.request,) = NUMBER.unpack(frame.payload)
        is_next = self.calls and not (self.assemblies or self.flow.unread or self.flow.is_held)
        self.assemblies.append(assembly)
        self.peers_id = frame.id
        if not (is_next and self.place(assembly, tail)):
            self.find_memory(assembly)

    cdef bint place(self, Assembly assembly, tail) except -1:
        """Have it arrive in the memory of the call that has waited longest, if that can be."""
        if assembly.size < BLOCK_FROM:
            return False
        call = next(iter(self.calls))
        placement = call.place(assembly.encoding, assembly.size, tail, assembly.is_direct)
        if placement is None:
            return False
        assembly.call, assembly.placement = call, placement
        if assembly.is_direct:
            otherwise = partial(self.use_a_block, assembly)
            assembly.key = OwnKey(self.session, self.direct, placement, assembly.request, otherwise)
        return True

    cdef find_memory(self, Assembly assembly):
        size = assembly.size
        if not (assembly.is_direct or self.flow.needs_writable(assembly.encoding)):
            assembly.payload, assembly.view = self.blocks.making_room(partial(blank_bytes, size))
        elif assembly.size < BLOCK_FROM:
            assembly.payload = bytearray(size)
            assembly.view = memoryview(assembly.payload)
        else:
            assembly.block = self.blocks.take(size)
            assembly.view = assembly.block.view
        if not assembly.is_direct:
            return
        key = assembly.block.key
        if key and assembly.block.key_edition == self.direct.key_edition:
            self.send_key(assembly, key)
        else:
            self.session.driver.spawn(partial(self.send_new_key, assembly))

    async def send_new_key(self, Assembly assembly):
        block, key = assembly.block, b""
        with suppress(BrokenError):  # the connection has ended
            if not assembly.has_ended and block.was_in_reserve:
                await off_loop(self.session.driver, partial(reclaim, block.mapping))
            if not assembly.has_ended:
                await self.direct.pin(block.loan)
        if not assembly.has_ended:
            key = self.direct.export(block.loan, 0)
            block.key = key if self.direct.is_pinned(block.loan) else b""
            block.key_edition = self.direct.key_edition
        self.send_key(assembly, key)

    cdef send_key(self, Assembly assembly, key):
        flag = NO_SPARES if self.has_had_calls else 0
        self.session.outbox.post(pack(REPLY, assembly.request, 0, key, flag))

    def use_a_block(self, Assembly assembly):
        """In place of its placement, whose key the sender has not been given."""
        if assembly.key is None:  # an interruption came before it was kept, and broke the link
            return
        assembly.key.stop_pinning()
        self.session.parser.skip(Kind.PIECE, self.peers_id)
        assembly.call.placement_abandoned()
        assembly.call = assembly.placement = assembly.key = None
        self.find_memory(assembly)

    def stop_placing(self, placement):
        """Its call is ending, and `relocate` must follow if this says that the message lives on."""
        cdef Assembly assembly = self.placed_by(placement)
        if assembly is None:  # it has been committed, or the connection has ended
            return self.flow.unread > 0
        if assembly.key is not None and assembly.key.is_pinning:
            self.use_a_block(assembly)
            return False
        if assembly.key is not None:
            assembly.key.take_back(by_force=True)
        if self.flow.is_discarding or self.session.error is not None:
            self.session.parser.skip(Kind.PIECE, self.peers_id)
            return False
        return True

    def relocate(self, placement):
        if self.placed_by(placement) is not None:
            self.session.parser.relocate(Kind.PIECE, self.peers_id, placement.locate)

    def forget_call(self, placement):
        cdef Assembly assembly = self.placed_by(placement)
        if assembly is not None:
            assembly.call = None

    cdef Assembly placed_by(self, placement):
        cdef Assembly oldest = self.assemblies[0] if self.assemblies else None
        return oldest if oldest is not None and oldest.placement is placement else None

    def locate_piece(self, offset, length):
        cdef Assembly assembly = self.assemblies[0] if self.assemblies else None
        if assembly is not None and offset + length > assembly.size:
            raise ProtocolError("it sent data past the end of its destination")
        if assembly is None or not assembly.admits(offset, length, self.offers is not None):
            raise ProtocolError("it sent a piece of a message out of order")
        if assembly.placement is not None:
            return assembly.placement.locate(offset, length)
        return assembly.view[offset : offset + length]

    def offered(self, frame):
        """The sender has left the large parts in its own memory, and waits for an answer."""
        cdef Assembly assembly = self.assemblies[0] if self.assemblies else None
        if assembly is None or self.offers is None or assembly.was_offered:
            raise ProtocolError("it offered a message out of turn")
        assembly.leave_gap(assembly.size)
        if not assembly.gaps:
            raise ProtocolError("it offered a message that lacks nothing")
        assembly.was_offered = assembly.is_being_pulled = True
        cdef Pull pull = Pull(assembly, self.offers.find_offer(self.prefaces.take()), frame.value)
        if self.go_on(pull):  # most are done in one slice, and need no task
            self.session.driver.spawn(partial(self.finish_pull, pull))

    async def finish_pull(self, Pull pull):
        while self.go_on(pull):
            await self.session.driver.pause()

    cdef bint go_on(self, Pull pull) except -1:
        """Copy a slice, and return whether there is more. If not, the sender has its answer."""
        cdef bint is_sound = self.session.error is None and pull.copy_some()
        if is_sound and pull.spans.remaining:
            return True
        is_sound = is_sound and pull.offer.claim()
        pull.assembly.is_being_pulled = False
        self.session.outbox.post(pack(REPLY, pull.request, flag=DONE if is_sound else REVOKED))
        if is_sound:
            pull.assembly.gaps = None
            self.commit()
        return False

    cpdef commit(self):
        cdef Assembly assembly = self.oldest()
        if not assembly.is_direct and (assembly.filled != assembly.size or assembly.gaps):
            raise ProtocolError("it committed a message with bytes missing")
        self.end_oldest()
        if assembly.placement is not None:
            self.commit_placed(assembly)
        elif assembly.block is None:
            self.flow.deliver(assembly.encoding, assembly.payload)
        else:
            self.flow.deliver(assembly.encoding, self.blocks.lend(assembly.block, assembly.size))

    cdef commit_placed(self, Assembly assembly):
        placement = assembly.placement
        if assembly.key is not None:
            assembly.key.take_back(by_force=False)
        if assembly.call is None and not placement.is_lost:
            self.flow.deliver(assembly.encoding, placement.moved_to)
        else:  # a call that ends without it puts the bytes back
            placement.all_may_be_written(by_card=False)
            self.wakes_to_pass = len(self.waiters.parked) if assembly.call is not None else 0
            self.flow.deliver(LOST, range(assembly.size))
        assembly.key = None  # which refers back to it

    def abandon(self):
        cdef Assembly assembly = self.end_oldest()
        if assembly.block is not None:
            self.blocks.give_back(assembly.block)
        self.drop_placement(assembly)

    cdef drop_placement(self, Assembly assembly):
        if assembly.key is not None:
            assembly.key.take_back(by_force=True)
        if assembly.call is not None:
            assembly.call.placement_abandoned()
        assembly.key = None

    cdef Assembly oldest(self):
        if not self.assemblies:
            raise ProtocolError("it ended a message that it had not begun")
        return self.assemblies[0]

    cdef Assembly end_oldest(self):
        cdef Assembly assembly = self.oldest()
        self.assemblies.popleft()
        assembly.has_ended = True
        self.flow.end_large_message(assembly.size)
        return assembly

    def free(self):
        while self.assemblies:
            self.drop_placement(self.end_oldest())
