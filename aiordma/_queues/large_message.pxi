# Part of sender.pyx: cutting up a message that is too large for one frame. receiver.pyx joins it.
#
# That is one above the link's `max_whole` (about 32 KiB on verbs, and 1 MiB on shm and TCP), and any
# that is on a GPU.

import struct
import sys

import anyio

from aiordma._memory.spans cimport Spans

from aiordma._base.errors import TransferError
from aiordma._base.interruptions import raise_if_from_signal
from aiordma._loop import within
from aiordma._memory import borrow
from aiordma._memory.pins import gpu_route
from aiordma._protocol.frames import COUNTS, HEADER, NUMBER, around
from aiordma._session.mover import move
from aiordma._session.outbox import PendingFrames
from aiordma._transports.direct import Target

cdef enum:
    DIRECT_MESSAGE = 256 << 10  # from this size, a direct write repays the work of setting it up
    DIRECT_PART = 64 << 10  # a smaller part is quicker to copy than to pin
    WITH_COMMIT = 16 << 10  # this much can go along with the COMMIT, such as an array's header
    KEPT_TARGETS = 128

cdef object BEGIN = Kind.BEGIN.value
cdef object pack_with_request = struct.Struct(HEADER.format + "Qc").pack


cdef int64_t direct_from(session) except -1:
    """The size from which this connection's messages are written directly."""
    direct = session.link.direct
    return DIRECT_MESSAGE if direct and direct.suits_messages else sys.maxsize


cdef LargeMessage begin_message(Sender sender, int64_t size, int encoding):
    cdef LargeMessage message = LargeMessage.__new__(LargeMessage)
    message.sender, message.size = sender, size
    if size < sender.direct_from:
        frame = pack(BEGIN, sender.flow.id, size, b"", encoding)
    else:
        message.awaits_key = True
        message.request = sender.session.requests.expect(message.key_arrived)
        frame = pack_with_request(BEGIN, encoding, 8, sender.flow.id, size, message.request, COUNTS)
    if not sender.outbox.sent_at_once(frame):
        message.waiting_begin = PendingFrames((frame,))
        sender.outbox.add(message.waiting_begin)
    return message


async def card_lets_go(list messages):
    cdef LargeMessage message
    for message in messages:
        if message.write is not None:
            await message.write.until_idle()
            message.loan.close()


@cython.final
@cython.freelist(32)
cdef class LargeMessage:
    """Sends one message as a BEGIN frame, then its bytes, then a COMMIT frame.

    On verbs the receiver answers BEGIN with memory, and the card writes the large parts there. That
    needs no task, so it can overlap with earlier messages. When those have ended, `ready` tells the
    sending task to move what is left, mostly as PIECE frames.

    The receiver shows nothing before COMMIT, and a send that ends early says ABANDON. So the
    message arrives whole or not at all, and other queues can send between its pieces.
    """

    cdef Sender sender
    cdef int64_t size
    cdef list parts  # None until it is filled
    cdef object ready, request
    cdef object waiting_begin  # if the link did not take it at once
    cdef object target  # the receiver's memory, if it can be written directly
    cdef object write, loan  # `write` is None unless the card may be reading `loan`
    cdef object scope  # while its task is sending
    cdef bint is_committed, is_cancelled, awaits_key
    cdef bint skips_large_parts  # since the card has written them

    cdef fill(self, list parts, ready):
        self.parts, self.ready = parts, ready
        self.start_writing()

    def key_arrived(self, reply):
        if isinstance(reply, Error):
            return  # the connection is ending, and will cancel this
        cdef dict targets = self.sender.targets
        self.awaits_key = False
        if (key := reply.payload) and not self.is_cancelled:
            if key not in targets:  # blocks are reused, and working out a key takes a while
                if len(targets) == KEPT_TARGETS:
                    targets.clear()
                targets[key] = Target(key)
            self.target = targets[key]
            self.start_writing()
        if self.write is None and self.parts is not None:
            self.sender.advance()

    cdef start_writing(self):
        cdef Spans spans = Spans.__new__(Spans)
        cdef int64_t offset = 0
        cdef list large = []
        if self.target is None or self.parts is None:
            return
        try:
            for part in self.parts:
                if len(part) >= DIRECT_PART:
                    if type(part) is GpuMemory and not (
                        self.sender.session.config.verbs.gpudirect and part.is_settled()
                    ):
                        return
                    large.append(part)
                    spans.add(spans.total, offset, len(part))
                offset += len(part)
            if not large:
                return
            self.loan = borrow(large[0] if len(large) == 1 else large, False)
        except (Error, RuntimeError) as error:  # its task will meet it again, and raise it
            return raise_if_from_signal(error)
        write = self.sender.session.link.direct.start(self.target, self.loan, spans, True)
        if write.is_idle:
            return self.loan.close()
        self.write, write.on_idle = write, self.written

    def written(self):
        self.skips_large_parts = self.write.error is None and not self.write.is_declined
        if self.skips_large_parts and self.loan.gpu is not None:
            self.sender.session.gpu_path = gpu_route(self.loan.pins)
        self.loan.close()
        self.write = None
        self.sender.advance()

    cdef list rest(self):
        """Each part that is still to be sent, with its offset."""
        cdef list rest = []
        cdef int64_t offset = 0
        for part in self.parts:
            if len(part) < DIRECT_PART or not self.skips_large_parts:
                rest.append((offset, part))
            offset += len(part)
        return rest

    cdef bint try_to_end(self) except -1:
        """Call it when no earlier message is open. Returns whether it is committed or abandoned."""
        if self.is_committed:
            return True
        if self.write is not None or self.scope is not None:
            return False
        if self.is_cancelled:
            self.abandon(False)
            return True
        if not self.awaits_key:
            self.is_committed = self.skips_large_parts and self.commit_at_once()
            self.ready.set()
        return self.is_committed

    cdef bint commit_at_once(self) except -1:
        cdef int64_t room = WITH_COMMIT
        cdef list frames = []
        for offset, part in self.rest():
            room -= len(part) + 64
            if room < 0 or type(part) is GpuMemory:
                return False
            frames += around(Kind.PIECE, self.sender.flow.id, offset, part)
        frames.append(self.sender.commit_frame)
        return self.sender.outbox.sent_at_once(*frames)

    cdef cancel(self):
        """Unless it is committed, it never will be. The card may be reading its memory still."""
        self.is_cancelled, self.parts = True, []
        if self.ready is not None:
            self.ready.set()
        if self.scope is not None:
            self.scope.cancel()
        if self.write is not None:
            self.write.stop()

    cdef abandon(self, bint closing):
        """Have the receiver drop what it has, and take back the credit."""
        cdef Sender sender = self.sender
        if self.is_committed:
            return
        sender.flow.charge(-1, -self.size)
        if self.waiting_begin is None or self.waiting_begin.taken:
            sender.outbox.post(pack(Kind.ABANDON, sender.flow.id), closing=closing)
        else:
            sender.session.requests.forget(self.request)
            sender.outbox.withdraw(self.waiting_begin)

    async def send_rest(self):
        """However it ends, it is done with the message's memory. It returns early on `cancel`."""
        commit = PendingFrames((self.sender.commit_frame,))
        self.scope = anyio.CancelScope()
        try:
            with self.sender.guard:
                await within(self.scope, self.send_parts, commit)
        finally:
            self.is_committed, self.scope = commit.taken, None
        self.sender.advance()

    async def send_parts(self, commit):
        for offset, part in self.rest():
            if type(part) is GpuMemory or (self.target is not None and len(part) >= DIRECT_PART):
                spans = Spans()
                spans.add(0, offset, len(part))
                with borrow(part, False) as local:
                    await move(self.sender.session, self, local, spans, write=True)
            else:
                await self.send_pieces(offset, part)
        await self.sender.outbox.deliver(commit)

    # These two make it a `Carrier` for `move`.

    async def directly(self, local, Spans spans):
        if self.target is None or spans.total < DIRECT_PART:
            return False
        try:
            return await self.sender.session.link.direct.transfer(
                self.target, local, spans, write=True
            )
        except TransferError:
            spans.rewind()
            return False

    async def in_frames(self, local, Spans spans):
        for start, offset, length in spans.take(spans.remaining, spans.remaining):
            await self.send_pieces(offset, *local.views(start, length))

    async def send_pieces(self, int64_t offset, part):
        """`part` belongs at `offset` in the message."""
        cdef int64_t step = self.sender.session.link.max_piece, start = 0
        flow = self.sender.flow
        with memoryview(part) as view:
            while (start := flow.send_pieces_at_once(offset, view, start, step)) < len(view):
                with view[start : start + step] as piece:
                    await self.sender.outbox.send(*around(Kind.PIECE, flow.id, offset + start, piece))
                start += step
