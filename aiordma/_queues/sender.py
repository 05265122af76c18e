"""The messages of one queue that could not be sent at once."""

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from .._base.errors import Error, MessageError, QueueFull
from .._base.raw import is_unshared
from .._loop import Flag
from .._memory.gpu import GpuMemory
from .._protocol.frames import BOOKKEEPING, MAX_OPEN_MESSAGES, Encoded, Kind, Part, Scattered, pack
from .._protocol.outflow import Outflow
from .._session.session import Session
from .codec import Codec
from .encoder import too_large
from .outgoing import COMMITTED, SENDING, Outgoing
from .reference import LEAST_LENT, Reference

_LEAST_LENT, _MOST_OPEN = LEAST_LENT, MAX_OPEN_MESSAGES  # as C integers, once compiled
_JOIN_BELOW = 8192  # copying these into one run of frames is cheaper than passing them separately
_BOOKKEEPING = BOOKKEEPING  # as a C number
_VIEWS_FROM = 32768  # a smaller part is counted as a copy, without finding out
_VIEW_COST = 4096


def _size_of(message: Any) -> int:
    return len(message) if type(message) is bytes else message.size


def _largest_of(messages: list[Encoded]) -> int:
    largest = 0
    for message in messages:
        largest = max(largest, _size_of(message))
    return largest


class PendingSend:
    """A run of small messages, or one larger one, from `messages[start]`.

    It is `done` when its frames have gone or, for a large message, when that needs its task.
    """

    def __init__(self, sender: "Sender", messages: list[Encoded], start: int) -> None:
        self.sender = sender
        self.messages = messages
        self.start = start
        self.size = _size_of(messages[start])
        self.count = self.nbytes = 0  # messages and bytes for which credit has been spent
        self.reference: Reference | None = None  # once it is first in line, if it might have one
        self.large: Outgoing | None = None  # once it has credit
        self.is_posted = False  # no task waits for it
        self.parts: tuple[Part, ...] = ()
        self.done = Flag(sender.driver)
        self.error: Error | None = None
        self.taken = False

    def finish(self, error: Error | None = None) -> None:
        self.parts, self.error = (), error
        self.done.set()
        if self.is_posted:
            self.sender.forget(self)


class Sender:
    """Sends a queue's messages in order, within its credit, and each whole or not at all.

    A message goes in one of two ways. `Queue` first offers it to `flow`, which sends it at once if
    nothing stands in the way. If not, it comes here, waits for credit behind the earlier ones, and
    then goes to the connection's outbox. A cancelled send gets its credit back.

    Messages that go by reference overlap: several are open at once, and end in order. Any other
    waits until none is open.

    Attributes:
        pending: The sends that wait for credit, for the outbox or for the peer.
        error: What a new message is refused with.
    """

    def __init__(self, session: Session) -> None:
        limits = session.limits
        self.flow = Outflow(
            session.outbox.fast_path,
            session.time_slice,
            session.sent,
            limits.queue_bytes,
            limits.max_message,
            session.allowance.balance,
        )
        self.driver = session.driver
        self.pending: set[PendingSend] = set()
        self.error: Error | None = None
        self._session = session
        self._link = session.link
        self._outbox = session.outbox
        self._fast_path = session.outbox.fast_path
        self._guard = session.guard
        self._time_slice = session.time_slice
        self._max_message, self._window = limits.max_message, limits.queue_bytes
        self._waiting: OrderedDict[PendingSend, None] = OrderedDict()  # for credit
        self._begun: deque[Outgoing] = deque()  # neither committed nor abandoned
        self._large_bytes = 0  # of the pending messages that might go by reference
        self._closing_frames: list[bytes] = []  # EOF or CLOSE, to follow all messages
        self._emptied = session.driver.waiters()
        self._encoding = 0
        self._is_blocked = True  # as `flow` has it
        self._told_blocked = self._some_have_waited = False

    def open(self, id: int, encoded_name: bytes, codec: Codec, capacity: int | None) -> None:
        self._encoding = codec.encoding
        self.flow.open(id, codec, capacity)
        self._outbox.post(pack(Kind.OPEN, id, capacity or 0, encoded_name))
        self.advance()

    def peer_opened(self) -> None:
        self.flow.peer_opened()
        self.advance()

    def credited(self, count: int, cost: int) -> None:
        self.flow.credit(count, cost)
        self._told_blocked = False
        self.advance()

    async def send(
        self, messages: list[Encoded], if_unsent: Callable[[], object] | None = None
    ) -> None:
        """Wait until all have gone. If it raises, `if_unsent` is told unless some will arrive."""
        sent = 0
        under_way: list[PendingSend] = []
        try:
            largest = _largest_of(messages)
            self._check(largest)
            if len(messages) <= 1 and largest < _LEAST_LENT and self._time_slice.is_over():
                await self._time_slice.yield_now()
                if messages and self.flow.send_at_once(messages[0], True):
                    return
            while sent < len(messages):
                self._line_up(under_way, messages, sent)
                if self._time_slice.is_over():  # once in line, so that large messages overlap
                    await self._time_slice.yield_now()
                self.advance()
                if self._needs_waiting(under_way[0]):
                    await self._see_through(under_way[0])
                sent += self._conclude(under_way[0])
                del under_way[0]
        except BaseException as error:
            self._guard.notice(error)
            try:
                self._give_up(under_way)
            finally:
                if if_unsent is not None and not (sent or (under_way and under_way[0].taken)):
                    if_unsent()
            raise

    def _line_up(self, under_way: list[PendingSend], messages: list[Encoded], sent: int) -> None:
        """The next run of messages and, if that is one that might go by reference, more such."""
        if not under_way:
            self._check(0)
            under_way.append(self._enqueue(messages, sent))
        for start in range(sent + len(under_way), min(sent + _MOST_OPEN, len(messages))):
            smaller = min(_size_of(messages[start - 1]), _size_of(messages[start]))
            if smaller < _LEAST_LENT or self.error is not None:
                break
            under_way.append(self._enqueue(messages, start))

    def _enqueue(self, messages: list[Encoded], start: int) -> PendingSend:
        pending = PendingSend(self, messages, start)
        self.pending.add(pending)
        self._waiting[pending] = None
        self._count_large(pending.size, 1)
        self._set_blocked(True)
        return pending

    def _set_blocked(self, is_blocked: bool) -> None:
        if is_blocked != self._is_blocked:
            self._is_blocked = is_blocked
            self.flow.set_blocked(is_blocked)

    def _count_large(self, size: int, sign: int) -> None:
        """While there are any, the next comes here too, since it might overlap with them."""
        if size >= _LEAST_LENT:
            self._large_bytes += sign * size
            if self._large_bytes in (0, size):
                self.flow.waits_from = _LEAST_LENT if self._large_bytes else sys.maxsize

    def _needs_waiting(self, pending: PendingSend) -> bool:
        large = pending.large
        return not pending.done.is_set or (large is not None and large.state is SENDING)

    async def _see_through(self, pending: PendingSend) -> None:
        try:
            if not pending.done.is_set:
                await pending.done.wait()
                self._time_slice.restart()
            if self._needs_waiting(pending):
                assert pending.large is not None
                await pending.large.send_rest()
        except Error:
            self._check(0)  # if the connection has ended, this says how
            raise

    def _conclude(self, pending: PendingSend) -> int:
        """Returns how many messages have gone."""
        if pending.large is None or pending.large.state is not COMMITTED:
            error = pending.error or (pending.reference.error if pending.reference else None)
            if error is not None:
                raise self._session.reported(error)
        self.forget(pending)
        return pending.count

    def send_nowait(self, message: Encoded) -> None:
        """Try once more, after reading any credit or room that has arrived."""
        size = _size_of(message)
        self._check(size)
        with self._guard:
            self.advance()
            if not (self._waiting or self._begun):
                self._has_credit(size, False)
            self._link.poll()
            self._check(0)
            if not isinstance(message, bytes) and message.on_gpu:
                message = self._on_host(message) if self.flow.may_send(size, False) else message
            if not self.flow.send_at_once(message, False):
                raise QueueFull("the whole message does not fit now; `await send` would wait")

    def _on_host(self, message: Scattered) -> Scattered:
        self._session.gpu_path = "staged"
        parts = [part.copy_now() if isinstance(part, GpuMemory) else part for part in message.parts]
        return Scattered(message.encoding, message.size, parts)

    def post(self, message: Encoded) -> None:
        """Send it in its order with nobody waiting. The program must not be able to change it."""
        self._check(_size_of(message))
        with self._guard:
            self._enqueue([message], 0).is_posted = True
            self.advance()

    async def _finish_posted(self, pending: PendingSend) -> None:
        """The task of a large message that nobody waits for."""
        try:
            with suppress(Error):  # the queue has ended, as the next call on it will say
                await self._see_through(pending)
        finally:
            self._give_up([pending])

    async def flushed(self) -> None:
        """Wait until every pending message has gone or failed."""
        while self.pending:
            await self._emptied.wait()

    def _check(self, size: int) -> None:
        if self.error is not None:
            raise self._session.reported(self.error)
        if size > self._max_message:
            raise MessageError(too_large(size, self._max_message))

    def _give_up(self, under_way: list[PendingSend]) -> None:
        """When it returns, it is done with their memory."""
        if under_way:
            with self._guard:
                for pending in reversed(under_way):  # or a later one could go without an earlier
                    self._take_back(pending)
                    self.forget(pending)
                self.advance()
                self._session.allowance.return_spare()

    def forget(self, pending: PendingSend) -> None:
        if pending in self.pending:
            self.pending.remove(pending)
            pending.messages = []  # which may be views of the program's memory
            self._count_large(pending.size, -1)
        if not self.pending and self._emptied.parked:
            self._emptied.wake_all()

    def _take_back(self, pending: PendingSend) -> None:
        if pending.large is not None:
            pending.large.cancel()  # its credit comes back when it is abandoned
            pending.taken = pending.large.state is COMMITTED
        elif not pending.done.is_set:
            if pending.reference is not None:
                pending.reference.close()
            if pending in self._waiting:
                del self._waiting[pending]
            else:
                self._outbox.withdraw(pending)
            if not pending.taken:
                self.flow.charge(-pending.count, -pending.nbytes)
                pending.count = pending.nbytes = 0

    def advance(self) -> None:
        """Move all that has credit into the outbox together, so that it can go as one batch."""
        try:
            if self.driver.failure is not None:  # after an interruption, any state may be amiss
                return self._set_blocked(True)
            self._end_oldest()
            while self._waiting and self._admit(first := next(iter(self._waiting))):
                del self._waiting[first]
                self._end_oldest()
            self._some_have_waited = bool(self._waiting)
            is_busy = self._some_have_waited or bool(self._begun)
            self._set_blocked(is_busy or self.error is not None)
            if not self._fast_path.is_open:
                self._outbox.flush()
            while self._closing_frames and not is_busy:
                self._outbox.post(self._closing_frames.pop(0))
        except BaseException as error:
            self._guard.notice(error)
            raise

    def _end_oldest(self) -> None:
        while self._begun:
            oldest = self._begun[0]
            if not oldest.try_to_end():
                break
            self._begun.popleft()
            if oldest.state is not COMMITTED:
                self.flow.charge(-1, -oldest.size)
                self._session.allowance.return_spare()

    def _admit(self, pending: PendingSend) -> bool:
        """If there is credit, spend it, and frame the messages or begin a large one."""
        flow, link, size = self.flow, self._link, pending.size
        message: Any = pending.messages[pending.start]
        if type(message) is bytes and size >= _JOIN_BELOW:
            message = Scattered(self._encoding, size, [message])
        reference = pending.reference
        if reference is None and size >= _LEAST_LENT and self._session.references is not None:
            overlapping = self._large_bytes - size
            reference = pending.reference = Reference(
                self._session, self._session.references, message.parts, overlapping, self.advance
            )
        if reference is not None and reference.is_pending:
            return False
        is_lent = reference is not None and bool(reference.key)
        if len(self._begun) >= (self._most_open(size) if is_lent else 1):
            return False
        if not self._has_credit(size, is_lent):
            return False
        if type(message) is bytes:
            run, pending.count, pending.nbytes = flow.frame_and_charge(
                pending.messages, pending.start, link.max_piece
            )
            pending.parts = (run,)
            self._outbox.add(pending)
            return True
        flow.charge(1, size)
        pending.count, pending.nbytes = 1, size
        if reference is not None and self._some_have_waited and not is_lent:
            reference.check(message.parts)
        has_gone = reference is not None and reference.error is not None
        if size <= link.max_whole and not (is_lent or message.on_gpu or has_gone):
            pending.parts = flow.frame(message)
            self._outbox.add(pending)
            return True
        pending.large = Outgoing(
            self._session, flow.id, message, reference, pending.done, self.advance
        )
        self._begun.append(pending.large)
        if pending.is_posted:
            self.driver.spawn(partial(self._finish_posted, pending))
        return True

    def _most_open(self, size: int) -> int:
        """About two windows' worth. More would only wait, pinned, and use up a listener's share."""
        return min(2 * self._window // size + 2, _MOST_OPEN)

    def _has_credit(self, size: int, is_lent: bool) -> bool:
        """If not, it asks, since the peer otherwise returns credit only in batches."""
        flow = self.flow
        if flow.has_credit(size):
            return True
        # A reference takes none of the receiver's memory until the window has room.
        if flow.has_place() if is_lent else flow.has_room(size):
            if flow.account.covers(size):
                return True
            self._session.allowance.ask(flow.account, size, self.advance)
        elif not self._told_blocked:
            self._told_blocked = True
            self._outbox.post(pack(Kind.BLOCKED, self.flow.id))
        return False

    def send_eof(self, error: Error) -> None:
        """Refuse new messages with `error`, and tell the peer behind those that wait."""
        self.error = error
        self._closing_frames.append(pack(Kind.EOF, self.flow.id))
        self.advance()

    def close(self, error: Error, *, aborted: bool) -> None:
        """Fail the messages that wait, and tell the peer."""
        if aborted:
            self._closing_frames.clear()  # an unsent EOF would make the stream look whole
        self._closing_frames.append(pack(Kind.CLOSE, self.flow.id, flag=aborted))
        self.fail(error)

    def connection_closing(self) -> None:
        """How the queue ended must reach the peer before the goodbye, which ends all cleanly."""
        while self._closing_frames and self._begun:
            if (large := self._begun.popleft()).state is not COMMITTED:
                large.abandon(True)
        while self._closing_frames:
            self._outbox.post(self._closing_frames.pop(0), closing=True)

    def fail(self, error: Error) -> None:
        """Refuse new messages, and fail those that wait."""
        self.error = error
        self.fail_waiting(error)

    def fail_waiting(self, error: Error) -> None:
        for pending in list(self.pending):
            if pending.large is not None:
                pending.large.cancel()
                pending.error = error  # unless it turns out to be committed
            elif not pending.done.is_set:
                self._take_back(pending)
                pending.finish(error)
        self.advance()
        self._session.allowance.return_spare()

    def forked(self, error: Error) -> None:
        self.error = error
        self._set_blocked(True)


def take_some(
    messages: Iterator[Encoded], count: int, room: int, max_message: int, are_stored: bool
) -> tuple[list[Encoded], int, bool]:
    """The next `count` of an iterator, or fewer once their cost in credit has filled `room`.

    Returns them, that cost, and whether the iterator has ended. Where the program has stored the
    items, their own memory costs next to nothing.
    """
    some: list[Encoded] = []
    cost = 0
    for message in messages:
        if (size := _size_of(message)) > max_message:
            raise MessageError(too_large(size, max_message))
        some.append(message)
        cost += size + _BOOKKEEPING
        if are_stored and size > _VIEWS_FROM and not isinstance(message, bytes):
            cost -= _uncopied_bytes(message.parts)
        if len(some) == count or cost >= room:
            return some, cost, False
    return some, cost, True


def _uncopied_bytes(parts: list[Any]) -> int:
    total = 0
    for part in parts:
        if type(part) is memoryview and len(part) > _VIEWS_FROM and not is_unshared(part):
            total += len(part) - _VIEW_COST
    return total
