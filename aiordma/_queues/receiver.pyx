"""The receiving side of one queue, beyond the work for each small message."""

from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic

cimport cython
from libc.stdint cimport int64_t

from aiordma._base.errors import BrokenError, ProtocolError
from aiordma._base.raw import blank_bytes
from aiordma._protocol.flow import Inflow
from aiordma._protocol.frames import NUMBER, Kind, pack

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
    cdef object block, payload  # it has one or the other
    cdef object view  # of either, and perhaps longer than the message
    cdef bint is_direct  # the sender writes some ranges itself, so pieces leave gaps
    cdef bint has_ended


@cython.final
cdef class Receiver:
    """Joins a queue's large messages, lets `recv` wait, and knows how the queue ended.

    The `Router` calls it with the peer's frames, and `Queue` to wait. Small messages pass it by,
    straight to the inbox in `flow`. What arrived whole is read before `error` is raised.
    """

    cdef object session, blocks
    cdef object direct  # if the peer may write messages directly
    cdef object id  # this side's number for the queue, once it is open here
    cdef object assemblies  # PIECE, COMMIT and ABANDON mean the oldest
    cdef double spin_slice_ends
    cdef readonly object waiters, flow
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

    def begin(self, frame):
        """Find memory for a large message, and offer it if the sender asks to write directly."""
        cdef Assembly assembly = Assembly.__new__(Assembly)
        size = frame.value
        self.flow.begin_large_message(size, frame.flag)
        assembly.size, assembly.encoding, assembly.is_direct = size, frame.flag, len(frame.payload)
        if assembly.is_direct and (self.direct is None or assembly.size < BLOCK_FROM):
            raise ProtocolError("it asked to write a message directly where it cannot")
        if not (assembly.is_direct or self.flow.needs_writable(assembly.encoding)):
            assembly.payload, assembly.view = blank_bytes(size)
        elif assembly.size < BLOCK_FROM:
            assembly.payload = bytearray(size)
            assembly.view = memoryview(assembly.payload)
        else:
            assembly.block = self.blocks.take(size)
            assembly.view = assembly.block.view
        self.assemblies.append(assembly)
        if assembly.is_direct:
            (request,) = NUMBER.unpack(frame.payload)
            key = assembly.block.key
            if key and assembly.block.key_edition == self.direct.key_edition:
                self.session.outbox.post(pack(REPLY, request, 0, key))
            else:
                self.session.driver.spawn(partial(self.send_new_key, assembly, request))

    async def send_new_key(self, Assembly assembly, request):
        block, key = assembly.block, b""
        with suppress(BrokenError):  # the connection has ended
            if not assembly.has_ended:
                await self.direct.pin(block.loan)
        if not assembly.has_ended:
            key = self.direct.export(block.loan, 0)
            block.key = key if self.direct.is_pinned(block.loan) else b""
            block.key_edition = self.direct.key_edition
        self.session.outbox.post(pack(REPLY, request, 0, key))

    def locate_piece(self, offset, length):
        cdef Assembly assembly = self.assemblies[0] if self.assemblies else None
        if assembly is None or not (assembly.is_direct or offset == assembly.filled):
            raise ProtocolError("it sent a piece of a message out of order")
        if offset + length > assembly.size:
            raise ProtocolError("it sent data past the end of its destination")
        assembly.filled = offset + length
        return assembly.view[offset : assembly.filled]

    def commit(self):
        cdef Assembly assembly = self.end_oldest()
        if not assembly.is_direct and assembly.filled != assembly.size:
            raise ProtocolError("it committed a message with bytes missing")
        if assembly.block is None:
            self.flow.deliver(assembly.encoding, assembly.payload)
        else:
            self.flow.deliver(assembly.encoding, self.blocks.lend(assembly.block, assembly.size))

    def abandon(self):
        if (block := self.end_oldest().block) is not None:
            self.blocks.give_back(block)

    cdef Assembly end_oldest(self):
        if not self.assemblies:
            raise ProtocolError("it ended a message that it had not begun")
        cdef Assembly assembly = self.assemblies.popleft()
        assembly.has_ended = True
        self.flow.end_large_message(assembly.size)
        return assembly

    def free(self):
        while self.assemblies:
            self.end_oldest()
