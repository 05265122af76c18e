"""The messages of one queue that could not be sent at once.

It is compiled because at 400 Gb/s a message of 1 MiB is on the wire for only 21 µs.
"""

from collections import OrderedDict, deque
from contextlib import suppress
from functools import partial

cimport cython
from libc.stdint cimport int64_t

from aiordma._base.guard cimport Guard
from aiordma._base.time_slice cimport TimeSlice

from aiordma._base.errors import Error, MessageError, QueueFull
from aiordma._base.raw import is_unshared
from aiordma._loop import Flag, despite_cancellation
from aiordma._memory.gpu import GpuMemory
from aiordma._protocol.flow import Outflow
from aiordma._protocol.frames import MAX_OPEN_MESSAGES, Kind, Scattered, pack
from aiordma._queues.codec import too_large

cdef enum:
    JOIN_BELOW = 8192  # copying these into one run of frames is cheaper than passing them separately
    BOOKKEEPING = 128  # as in flow.pyx
    VIEWS_FROM = 32768  # a smaller part is counted as a copy, without finding out
    VIEW_COST = 4096

cdef Py_ssize_t MOST_OPEN = MAX_OPEN_MESSAGES

include "large_message.pxi"
include "spares.pxi"


cdef inline int64_t size_of(message) except -1:
    return len(<bytes>message) if type(message) is bytes else (<tuple>message)[1]


@cython.final
@cython.freelist(32)
cdef class PendingSend:
    """A run of small messages, or one larger one, from `messages[start]`.

    It is `done` when its frames have gone or, for a large message, when that needs its task. To the
    outbox it is a `PendingFrames`.
    """

    cdef Sender sender
    cdef list messages
    cdef Py_ssize_t start
    cdef int64_t count, nbytes  # messages and bytes for which credit has been spent
    cdef LargeMessage large  # once it has credit
    cdef bint is_posted  # no task waits for it
    cdef public object parts, done, error
    cdef public bint taken

    def __cinit__(self, Sender sender, list messages, Py_ssize_t start):
        self.sender, self.messages, self.start = sender, messages, start
        self.parts, self.done = (), Flag(sender.driver)

    cpdef finish(self, error=None):
        self.parts, self.error = (), error
        self.done.set()
        if self.is_posted:
            self.sender.forget(self)


@cython.final
cdef class Sender:
    """Sends a queue's messages in order, within its credit, and each whole or not at all.

    A message goes in one of two ways. `Queue` first offers it to `flow`, which sends it at once if
    nothing stands in the way. If not, it comes here, waits for credit behind the earlier ones, and
    then goes to the connection's outbox. A cancelled send gets its credit back.

    Large messages that the card writes directly overlap: several are open at once, and end in
    order. Any other message waits until none is open.
    """

    cdef object session, driver, outbox
    cdef Guard guard
    cdef TimeSlice time_slice
    cdef object waiting  # for credit; an ordered set
    cdef object begun  # large messages that are neither committed nor abandoned
    cdef Spares spares
    cdef dict targets  # the receiver's blocks, by their keys
    cdef list closing_frames  # EOF or CLOSE, to follow all messages
    cdef bytes commit_frame
    cdef object emptied
    cdef int64_t max_message, direct_from
    cdef int encoding
    cdef bint told_blocked
    cdef readonly object flow
    cdef readonly set pending  # waiting for credit or in the outbox
    cdef public object error  # what a new message is refused with

    def __init__(self, session):
        limits = session.limits
        self.flow = Outflow(
            session.outbox.fast_path,
            session.time_slice,
            session.sent,
            limits.queue_bytes,
            limits.max_message,
        )
        self.session, self.driver, self.outbox = session, session.driver, session.outbox
        self.guard, self.time_slice = session.guard, session.time_slice
        self.pending, self.waiting, self.begun = set(), OrderedDict(), deque()
        self.targets, self.closing_frames, self.emptied = {}, [], session.driver.waiters()
        self.max_message, self.direct_from = limits.max_message, direct_from(session)
        self.spares = Spares(self)

    def open(self, id, bytes encoded_name, codec, capacity):
        self.encoding, self.commit_frame = codec.encoding, pack(Kind.COMMIT, id)
        self.flow.open(id, codec, capacity)
        self.outbox.post(pack(Kind.OPEN, id, capacity or 0, encoded_name))
        self.advance()

    def peer_opened(self):
        self.flow.peer_opened()
        self.advance()

    def credited(self, count, cost):
        self.flow.credit(count, cost)
        self.told_blocked = False
        self.advance()

    async def send(self, list messages, if_unsent=None):
        """Wait until all have gone. If it raises, `if_unsent` is told unless some will arrive."""
        cdef Py_ssize_t sent = 0
        cdef list under_way = []
        cdef PendingSend first
        try:
            self.check(largest_of(messages))
            if len(messages) <= 1 and self.time_slice.is_over():
                await self.time_slice.yield_now()
                if messages and self.flow.send_at_once(messages[0], True):
                    return
            while sent < len(messages):
                if len(messages) > 1 and self.time_slice.is_over():
                    await self.time_slice.yield_now()
                self.start_more(under_way, messages, sent)
                first = under_way[0]
                if not first.done.is_set:
                    try:
                        await first.done.wait()
                    except Error:
                        self.check(0)  # the connection has ended, and this says how
                        raise
                    self.time_slice.restart()
                if self.needs_task(first):
                    await self.send_rest(first)
                self.conclude(first)
                sent += first.count
                del under_way[0]
        except BaseException as error:
            self.guard.notice(error)
            try:
                await self.give_up(under_way)
            finally:
                if if_unsent is not None and not (sent or (under_way and under_way[0].taken)):
                    if_unsent()
            raise

    cdef start_more(self, list under_way, list messages, Py_ssize_t sent):
        """The next run of messages and, if that is one to write directly, more of those."""
        cdef Py_ssize_t start, before = len(under_way)
        if not under_way:
            self.check(0)
        for start in range(sent + before, min(sent + MOST_OPEN, len(messages))):
            if under_way:
                smaller = min(size_of(messages[start - 1]), size_of(messages[start]))
                if smaller < self.direct_from or self.error is not None:
                    break
            under_way.append(pending := PendingSend.__new__(PendingSend, self, messages, start))
            self.pending.add(pending)
            self.waiting[pending] = None
        if len(under_way) > before:
            self.advance()

    def send_nowait(self, message):
        """Try once more, after reading any credit or room that has arrived."""
        cdef int64_t size = size_of(message)
        self.check(size)
        with self.guard:
            self.spares.drop()
            self.advance()
            if not (self.waiting or self.begun):
                self.ask_for_credit(size)
            self.session.link.poll()
            self.check(0)
            if type(message) is not bytes and message.on_gpu and self.flow.may_send(size, False):
                message = self.copied_to_host(message)
            if not self.flow.send_at_once(message, False):
                raise QueueFull("the whole message does not fit now; `await send` would wait")

    def post(self, message):
        """Send it in its order with nobody waiting. The program must not be able to change it."""
        cdef PendingSend pending
        self.check(size_of(message))
        with self.guard:
            pending = PendingSend.__new__(PendingSend, self, [message], 0)
            pending.is_posted = True
            self.pending.add(pending)
            self.waiting[pending] = None
            self.advance()

    async def flushed(self):
        """Wait until every pending message has gone or failed."""
        while self.pending:
            await self.emptied.wait()

    cdef check(self, int64_t size):
        if self.error is not None:
            raise self.session.reported(self.error)
        if size > self.max_message:
            raise MessageError(too_large(size, self.max_message))

    cdef copied_to_host(self, message):
        self.session.gpu_path = "staged"
        parts = [part.copy_now() if isinstance(part, GpuMemory) else part for part in message.parts]
        return Scattered(message.encoding, message.size, parts)

    cdef bint needs_task(self, PendingSend pending) noexcept:
        return pending.large is not None and not pending.large.is_committed and pending.error is None

    async def send_rest(self, PendingSend pending):
        try:
            await pending.large.send_rest()
        except Error:
            self.check(0)
            raise

    cdef conclude(self, PendingSend pending):
        if pending.error is not None:
            raise self.session.reported(pending.error)
        self.forget(pending)

    async def finish_posted(self, PendingSend pending):
        """The task of a large message that nobody waits for."""
        try:
            with suppress(Error):  # the queue has ended, as the next call on it will say
                await pending.done.wait()
                if self.needs_task(pending):
                    await self.send_rest(pending)
        finally:
            await self.give_up([pending])

    async def give_up(self, list under_way):
        """When it returns or raises, it is done with their memory."""
        cdef PendingSend pending
        cdef list being_written = []
        if not under_way:
            return
        with self.guard:
            for pending in reversed(under_way):  # or a later one could go without an earlier one
                if pending.large is not None or not pending.done.is_set:
                    self.take_back(pending)
                if pending.large is not None and pending.large.write is not None:
                    being_written.append(pending.large)
                self.forget(pending)
            self.advance()
            if being_written:
                await despite_cancellation(partial(card_lets_go, being_written))

    cdef forget(self, PendingSend pending):
        self.pending.discard(pending)
        if not self.pending and self.emptied.parked:
            self.emptied.wake_all()

    cdef take_back(self, PendingSend pending):
        if pending.large is not None:
            pending.large.cancel()  # its credit comes back when it is abandoned
            pending.taken = pending.large.is_committed
            return
        if pending in self.waiting:
            del self.waiting[pending]
        else:
            self.outbox.withdraw(pending)
        if not pending.taken:
            self.flow.charge(-pending.count, -pending.nbytes)
            pending.count = pending.nbytes = 0

    cdef advance(self):
        """Move all that has credit into the outbox together, so that it can go as one batch."""
        cdef bint is_busy
        try:
            self.end_oldest()
            while self.waiting and self.admit(first := next(iter(self.waiting))):
                del self.waiting[first]
                self.end_oldest()
            if not self.waiting and self.error is None:
                self.spares.top_up()
            is_busy = self.waiting or self.begun or self.spares.begun
            self.flow.set_blocked(is_busy or self.error is not None)
            if not self.outbox.fast_path.is_open:
                self.outbox.flush()
            while self.closing_frames and not is_busy:
                self.outbox.post(self.closing_frames.pop(0))
        except BaseException as error:
            self.guard.notice(error)
            raise

    cdef end_oldest(self):
        while self.begun and (<LargeMessage>self.begun[0]).try_to_end():
            self.begun.popleft()

    cdef bint admit(self, PendingSend pending) except -1:
        """If there is credit, spend it, and frame the messages or begin a large one."""
        flow, message = self.flow, pending.messages[pending.start]
        cdef int64_t size = size_of(message)
        cdef int encoding = self.encoding if type(message) is bytes else (<tuple>message)[0]
        if not self.spares.suit(size, encoding):
            self.spares.drop()
            self.end_oldest()
        if self.begun and (size < self.direct_from or len(self.begun) >= MOST_OPEN):
            return False
        if not flow.has_credit(size):
            if not self.begun:
                self.ask_for_credit(size)
            return False
        if type(message) is bytes and size < JOIN_BELOW:
            room = self.session.link.max_piece
            run, pending.count, pending.nbytes = flow.frame_and_charge(
                pending.messages, pending.start, room
            )
            pending.parts = (run,)
            self.outbox.add(pending)
            return True
        flow.charge(1, size)
        pending.count, pending.nbytes = 1, size
        if type(message) is bytes:
            message = Scattered(encoding, size, [message])
        if size <= self.session.link.max_whole and not (<tuple>message)[3]:
            pending.parts = flow.frame(message)
            self.outbox.add(pending)
            return True
        pending.large = self.spares.take(size, encoding, (<tuple>message)[2])
        self.begun.append(pending.large)
        pending.large.fill((<tuple>message)[2], pending.done)
        if pending.is_posted:
            self.driver.spawn(partial(self.finish_posted, pending))
        return True

    cdef ask_for_credit(self, int64_t size):
        """The peer returns credit in batches, unless it knows that this side is waiting."""
        if not (self.told_blocked or self.flow.has_credit(size)):
            self.told_blocked = True
            self.outbox.post(pack(Kind.BLOCKED, self.flow.id))

    def send_eof(self, error):
        """Refuse new messages with `error`, and tell the peer behind those that wait."""
        self.error = error
        self.closing_frames.append(pack(Kind.EOF, self.flow.id))
        self.spares.drop()
        self.advance()

    def close(self, error, *, bint aborted):
        """Fail the messages that wait, and tell the peer."""
        if aborted:
            self.closing_frames.clear()  # an unsent EOF would make the stream look whole
        self.closing_frames.append(pack(Kind.CLOSE, self.flow.id, flag=aborted))
        self.fail(error)

    def connection_closing(self):
        """How the queue ended must reach the peer before the goodbye, which ends all cleanly."""
        while self.closing_frames and self.begun:
            (<LargeMessage>self.begun.popleft()).abandon(True)
        while self.closing_frames:
            self.outbox.post(self.closing_frames.pop(0), closing=True)

    def fail(self, error):
        """Refuse new messages, and fail those that wait."""
        self.error = error
        self.fail_waiting(error)

    def fail_waiting(self, error):
        cdef PendingSend pending
        cdef LargeMessage large
        for pending in list(self.pending):
            if pending.large is None and not pending.done.is_set:
                self.take_back(pending)
                pending.finish(error)
            elif pending.large is not None:
                pending.large.end_offer()
                if not pending.large.is_committed:
                    pending.error = error
        self.spares.drop()
        for large in reversed(list(self.begun)):
            large.cancel()
        self.advance()

    def forked(self, error):
        self.error = error
        self.flow.set_blocked(True)


cdef int64_t largest_of(list messages) except -1:
    cdef int64_t largest = 0
    for message in messages:
        largest = max(largest, size_of(message))
    return largest


def take_some(messages, Py_ssize_t count, int64_t room, int64_t max_message, bint are_stored):
    """The next `count` of an iterator, or fewer once their cost in credit has filled `room`.

    Returns them, that cost, and whether the iterator has ended. Where the program has stored the
    items, their own memory costs next to nothing.
    """
    cdef list some = []
    cdef int64_t cost = 0, size
    for message in messages:
        if (size := size_of(message)) > max_message:
            raise MessageError(too_large(size, max_message))
        some.append(message)
        cost += size + BOOKKEEPING
        if are_stored and size > VIEWS_FROM and type(message) is not bytes:
            cost -= uncopied_bytes(message.parts)
        if len(some) == count or cost >= room:
            return some, cost, False
    return some, cost, True


cdef int64_t uncopied_bytes(parts) except -1:
    cdef int64_t total = 0
    for part in parts:
        if type(part) is memoryview and len(part) > VIEWS_FROM and not is_unshared(part):
            total += len(part) - VIEW_COST
    return total
