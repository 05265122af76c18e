# Part of sender.pyx: cutting up a message that is too large for one frame. receiver.pyx joins it.
#
# That is one above the link's `max_whole` (about 32 KiB on verbs, and 1 MiB on shm and TCP), and any
# that is on a GPU.

import struct
import sys

import anyio

from aiordma._memory.spans cimport Spans

from aiordma._base.errors import AccessError, TransferError, UnusableMemoryError
from aiordma._base.interruptions import raise_if_from_signal
from aiordma._loop import within
from aiordma._memory import borrow
from aiordma._memory.pins import gpu_route
from aiordma._protocol.frames import COUNTS, HAS_TIES, HEADER, NUMBER, WITH_ARRAYS, around
from aiordma._protocol.prefaces import MAX_PREFACE, prefaced
from aiordma._session.mover import move
from aiordma._session.outbox import PendingFrames
from aiordma._session.requests import DONE, OWN_MEMORY
from aiordma._transports.direct import Target

cdef enum:
    DIRECT_MESSAGE = 256 << 10  # from this size, a direct write repays the work of setting it up
    DIRECT_PART = 64 << 10  # a smaller part is quicker to copy than to pin; not under LEAST_GAP
    OFFERED_MESSAGE = 3 << 20  # below this, the ring's two copies beat waiting for an answer
    WITH_COMMIT = 16 << 10  # this much can go along with the COMMIT, such as an array's header
    KEPT_TARGETS = 128
    SHORT_BODY = 16 << 10  # a longer one goes ahead only if it is a small share of its message

cdef object BEGIN = Kind.BEGIN.value
cdef object pack_with_request = struct.Struct(HEADER.format + "Qc").pack


cdef int64_t direct_from(session) except -1:
    """The size from which this connection's messages are written directly."""
    direct = session.link.direct
    return DIRECT_MESSAGE if direct and direct.suits_messages else sys.maxsize


cdef bytes shapes_of(list parts, int64_t size):
    """The end of a message with arrays, by which a receiver can tell where each one belongs."""
    last = parts[-1]
    (length,) = NUMBER.unpack_from(last, len(last) - NUMBER.size)
    cdef int64_t nbytes = (length & ~HAS_TIES) + NUMBER.size
    if size < DIRECT_MESSAGE or nbytes > min(max(SHORT_BODY, size // 32), MAX_PREFACE):
        return b""
    return bytes(last[-nbytes:])


cdef LargeMessage begin_message(Sender sender, int64_t size, int encoding, list parts):
    """`parts` is None for a spare."""
    cdef LargeMessage message = LargeMessage.__new__(LargeMessage)
    message.sender, message.size = sender, size
    if size < sender.direct_from:
        frame = pack(BEGIN, sender.flow.id, size, b"", encoding)
    else:
        message.awaits_key = True
        message.request = sender.session.requests.expect(message.key_arrived)
        frame = pack_with_request(BEGIN, encoding, 8, sender.flow.id, size, message.request, COUNTS)
    if encoding == WITH_ARRAYS and parts is not None:
        runs = prefaced(shapes_of(parts, size), frame)
        if len(runs) == 1:
            frame = runs[0]
        elif sender.outbox.fast_path.is_open:  # they cannot be withdrawn, so must not pile up
            for run in runs:
                sender.outbox.post(run)
            return message
    if not sender.outbox.sent_at_once(frame):
        message.waiting_begin = PendingFrames((frame,))
        sender.outbox.add(message.waiting_begin)
    return message


cdef memory_has_gone():
    return MessageError(
        "the storage of a tensor or array in the message was freed, resized or moved while it was "
        "being sent. None of the message is delivered"
    )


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

    On shm the task sends only the small parts, and then an OFFER of the rest. The receiver copies
    that and commits the message itself. If it cannot, the rest follows as pieces.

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
    cdef object offer  # its serial, while the receiver may claim it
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
        if reply.flag:  # a spare would be given a block, before the receiver's own memory is known
            self.sender.spares.repeats = 0
        if reply.flag == OWN_MEMORY:
            self.sender.session.requests.expect_again(reply.id, self.key_taken_back)
            key = self.sender.session.prefaces.take()
            if not self.is_cancelled:
                self.target = Target(key)
                self.start_writing()
        elif (key := reply.payload) and not self.is_cancelled:
            if key not in targets:  # blocks are reused, and working out a key takes a while
                if len(targets) == KEPT_TARGETS:
                    targets.clear()
                targets[key] = Target(key)
            self.target = targets[key]
            self.start_writing()
        if self.write is None and self.parts is not None:
            self.sender.advance()

    def key_taken_back(self, reply):
        """The receiver keeps all that was written so far. What was not goes as pieces."""
        target, self.target = self.target, None
        if target is not None and not (self.is_committed or isinstance(reply, Error)):
            target.revoked = True
            self.sender.session.link.direct.target_revoked(target)
            if self.write is not None:
                self.write.stop()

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
        self.end_offer()
        self.is_cancelled, self.parts = True, []
        if self.ready is not None:
            self.ready.set()
        if self.scope is not None:
            self.scope.cancel()
        if self.write is not None:
            self.write.stop()

    cdef end_offer(self):
        """Afterwards it is known whether the receiver has committed the message."""
        if self.offer is not None:
            self.is_committed |= self.sender.session.link.offers.take_back(self.offer)
            self.offer = None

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
            self.is_committed, self.scope = self.is_committed or commit.taken, None
        self.sender.advance()

    async def send_parts(self, commit):
        rest = self.rest()
        if self.size >= OFFERED_MESSAGE and self.sender.session.link.offers is not None:
            rest = await self.offer_large_parts(rest)
        if not self.is_committed:
            await self.send_each(rest)
            await self.sender.outbox.deliver(commit)

    async def offer_large_parts(self, list rest):
        """Returns the parts that must still be sent, unless the message is then committed."""
        cdef list large = [], others = []
        cdef int64_t nbytes = 0
        session = self.sender.session
        for each in rest:
            is_large = type(each[1]) is not GpuMemory and len(each[1]) >= DIRECT_PART
            (large if is_large else others).append(each)
            nbytes += len(each[1]) if is_large else 0
        if nbytes < OFFERED_MESSAGE:
            return rest
        # An OFFER cannot be withdrawn, so its BEGIN must be past that too.
        await self.sender.outbox.drained()
        try:
            loan = borrow(large[0][1] if len(large) == 1 else [part for _, part in large], False)
        except UnusableMemoryError:
            raise memory_has_gone() from None
        try:
            self.offer, key = session.link.offers.offer(loan) or (None, b"")
            if not 0 < len(key) <= MAX_PREFACE:
                return rest
            await self.send_each(others)
            request = session.requests.new()
            for run in prefaced(key, pack(Kind.OFFER, self.sender.flow.id, request.id)):
                self.sender.outbox.post(run)
            await request.settled.wait()
            self.end_offer()
            if not self.is_committed:
                self.is_committed = (await request.reply()).flag == DONE
            if not (self.is_committed or loan.is_intact()):
                raise memory_has_gone()
            return large
        finally:
            self.end_offer()
            loan.close()

    async def send_each(self, list parts):
        for offset, part in parts:
            if type(part) is GpuMemory or (self.target is not None and len(part) >= DIRECT_PART):
                spans = Spans()
                spans.add(0, offset, len(part))
                with borrow(part, False) as local:
                    await move(self.sender.session, self, local, spans, write=True)
            else:
                await self.send_pieces(offset, part)

    # These two make it a `Carrier` for `move`.

    async def directly(self, local, Spans spans):
        if self.target is None or spans.total < DIRECT_PART:
            return False
        try:
            return await self.sender.session.link.direct.transfer(
                self.target, local, spans, write=True
            )
        except (TransferError, AccessError):  # the second, if the key was taken back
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
