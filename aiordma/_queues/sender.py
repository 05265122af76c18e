"""The messages of one queue that could not be sent at once."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from .._base.errors import Error, MessageError, QueueFull
from .._base.log import size_text
from .._loop import Flag, despite_cancellation
from .._memory.gpu import GpuMemory
from .._protocol.flow import Outflow
from .._protocol.frames import MAX_OPEN_MESSAGES, Encoded, Kind, Scattered, pack
from .._protocol.handshake import OPEN_MESSAGES
from .._session.outbox import PendingFrames
from .._session.session import Session
from .codec import Codec
from .large_message import LargeMessage, direct_from

_JOIN_BELOW = 8192  # copying these into one run of frames is cheaper than passing them separately


class PendingSend(PendingFrames):
    """A run of small messages, or one larger one, from `messages[start]`.

    It is done when its frames have gone or, for a large message, when that needs its task.
    """

    __slots__ = ("count", "large", "messages", "nbytes", "on_done", "start")
    done: Flag

    def __init__(self, messages: list[Encoded], start: int, done: Flag) -> None:
        super().__init__((), done)
        self.messages = messages
        self.start = start
        self.count = self.nbytes = 0  # messages and bytes for which credit has been spent
        self.large: LargeMessage | None = None  # once it has credit
        self.on_done: Callable[[PendingSend], object] | None = None  # if no task waits for it

    def finish(self, error: Error | None = None) -> None:
        super().finish(error)
        if self.on_done is not None:
            self.on_done(self)


class Sender:
    """Sends a queue's messages in order, within its credit, and each whole or not at all.

    A message goes in one of two ways. `Queue` first offers it to `flow`, which sends it at once if
    nothing stands in the way. If not, it comes here, waits for credit behind the earlier ones, and
    then goes to the connection's outbox. A cancelled send gets its credit back.

    Large messages that the card writes directly overlap: several are open at once, and end in
    order. Any other message waits until none is open.
    """

    def __init__(self, session: Session) -> None:
        limits = session.limits
        self.flow = Outflow(
            session.outbox.fast_path,
            session.time_slice,
            session.sent,
            limits.queue_bytes,
            limits.max_message,
        )
        self.pending: set[PendingSend] = set()  # waiting for credit or in the outbox
        self.error: Error | None = None  # what a new message is refused with
        self._session = session
        self._outbox = session.outbox
        self._wait_queue: OrderedDict[PendingSend, None] = OrderedDict()  # an ordered set
        self._open: deque[LargeMessage] = deque()  # begun, and neither committed nor abandoned
        self._direct_from = direct_from(session)
        self._most_open = MAX_OPEN_MESSAGES if OPEN_MESSAGES in session.peer_features else 1
        self._closing_frames: list[bytes] = []  # EOF or CLOSE, to follow all messages
        self._emptied = session.driver.waiters()
        self._told_blocked = False

    def open(self, id: int, encoded_name: bytes, codec: Codec, capacity: int | None) -> None:
        self._encoding = codec.encoding
        self.flow.open(id, codec, capacity)
        self._outbox.post(pack(Kind.OPEN, id, capacity or 0, encoded_name))
        self._advance()

    def peer_opened(self) -> None:
        self.flow.peer_opened()
        self._advance()

    def credited(self, count: int, cost: int) -> None:
        self.flow.credit(count, cost)
        self._told_blocked = False
        self._advance()

    async def send(
        self, messages: list[Encoded], if_unsent: Callable[[], object] | None = None
    ) -> None:
        """Wait until all have gone. If it raises, `if_unsent` is told unless some will arrive."""
        time_slice, sent = self._session.time_slice, 0
        under_way: deque[PendingSend] = deque()
        try:
            self._check(
                messages[0] if len(messages) == 1 else max(messages, key=_size, default=b"")
            )
            with self._session.guard:
                if len(messages) <= 1 and time_slice.is_over():
                    await time_slice.yield_now()
                    if messages and self.flow.send_at_once(messages[0], True):
                        return
                while sent < len(messages):
                    if len(messages) > 1:
                        await time_slice.yield_if_over()
                    self._start_more(under_way, messages, sent)
                    await self._wait_for(under_way[0])
                    sent += under_way.popleft().count
        except BaseException:
            try:
                await self._give_up(under_way)
            finally:
                if if_unsent is not None and not (sent or (under_way and under_way[0].taken)):
                    if_unsent()
            raise

    def _start_more(
        self, under_way: deque[PendingSend], messages: list[Encoded], sent: int
    ) -> None:
        """The next run of messages and, if that is one to write directly, more of those."""
        if not under_way:
            self._check()
        for start in range(sent + len(under_way), min(sent + self._most_open, len(messages))):
            if under_way:
                smaller = min(_size(messages[start - 1]), _size(messages[start]))
                if smaller < self._direct_from or self.error is not None:
                    break
            under_way.append(PendingSend(messages, start, Flag(self._session.driver)))
            self._enqueue(under_way[-1])

    def send_nowait(self, message: Encoded) -> None:
        """Try once more, after reading any credit or room that has arrived."""
        self._check(message)
        with self._session.guard:
            if not (self._wait_queue or self._open):
                self._ask_for_credit(_size(message))
            self._session.link.poll()
            self._check()
            on_gpu = not isinstance(message, bytes) and message.on_gpu
            if on_gpu and self.flow.may_send(_size(message), False):
                message = self._copied_to_host(message)
            if not self.flow.send_at_once(message, False):
                raise QueueFull("the whole message does not fit now; `await send` would wait")

    def post(self, message: Encoded) -> None:
        """Send it in its order with nobody waiting. The program must not be able to change it."""
        self._check(message)
        with self._session.guard:
            pending = PendingSend([message], 0, Flag(self._session.driver))
            pending.on_done = self._posted_is_done
            self._enqueue(pending)

    async def flushed(self) -> None:
        """Wait until every pending message has gone or failed."""
        while self.pending:
            await self._emptied.wait()

    def _check(self, message: Encoded = b"") -> None:
        if self.error is not None:
            raise self._session.reported(self.error)
        size, limit = _size(message), self._session.limits.max_message
        if size > limit:
            raise MessageError(
                f"the message is {size} bytes, and max_message allows {limit} "
                f"({size_text(limit)}); raise it on both sides, or send the data in parts"
            )

    def _copied_to_host(self, message: Encoded) -> Scattered:
        assert isinstance(message, Scattered)
        self._session.gpu_path = "staged"
        parts = [p.copy_now() if isinstance(p, GpuMemory) else p for p in message.parts]
        return Scattered(message.encoding, message.size, parts)

    def _enqueue(self, pending: PendingSend) -> None:
        self.pending.add(pending)
        self._wait_queue[pending] = None
        self._advance()

    async def _wait_for(self, pending: PendingSend) -> None:
        """If it raises, the caller must `_give_up`."""
        try:
            await pending.done.wait()
            large = pending.large
            if large is not None and not large.is_committed and pending.error is None:
                await large.send_rest()
        except Error:
            self._check()  # the connection has ended, and this says how
            raise
        if pending.error is not None:
            raise self._session.reported(pending.error)
        self._forget(pending)

    async def _give_up(self, under_way: Sequence[PendingSend]) -> None:
        """When it returns or raises, it is done with their memory."""
        large = [pending.large for pending in under_way if pending.large is not None]

        async def card_lets_go() -> None:
            for message in large:
                await message.card_lets_go()

        if not under_way:
            return
        with self._session.guard:
            for pending in reversed(under_way):  # or a later one could go without an earlier one
                if pending.large is not None or not pending.done.is_set:
                    self._take_back(pending)
                self._forget(pending)
            self._advance()
            if any(message.is_being_written for message in large):
                await despite_cancellation(card_lets_go)

    def _posted_is_done(self, pending: PendingSend) -> None:
        async def send_large() -> None:
            try:
                with suppress(Error):  # the queue has ended, as the next call on it will say
                    await self._wait_for(pending)
            finally:
                await self._give_up([pending])

        if pending.large is None:
            self._forget(pending)
        else:
            self._session.driver.spawn(send_large)

    def _forget(self, pending: PendingSend) -> None:
        self.pending.discard(pending)
        if not self.pending and self._emptied.parked:
            self._emptied.wake_all()

    def _take_back(self, pending: PendingSend) -> None:
        if pending.large is not None:
            pending.large.cancel()  # its credit comes back when it is abandoned
            pending.taken = pending.large.is_committed
            return
        if pending in self._wait_queue:
            del self._wait_queue[pending]
        else:
            self._outbox.withdraw(pending)
        if not pending.taken:
            self.flow.charge(-pending.count, -pending.nbytes)
            pending.count = pending.nbytes = 0

    def _advance(self) -> None:
        """Move all that has credit into the outbox together, so that it can go as one batch."""
        waiting, begun = self._wait_queue, self._open
        with self._session.guard:
            while begun and begun[0].try_to_end():
                begun.popleft()
            while waiting and self._admit(first := next(iter(waiting))):
                del waiting[first]
            self.flow.set_blocked(bool(waiting or begun) or self.error is not None)
            if not self._outbox.fast_path.is_open:
                self._outbox.flush()
            while self._closing_frames and not (waiting or begun):
                self._outbox.post(self._closing_frames.pop(0))

    def _admit(self, pending: PendingSend) -> bool:
        """If there is credit, spend it, and frame the messages or begin a large one."""
        flow, link, first = self.flow, self._session.link, pending.messages[pending.start]
        size, begun = _size(first), self._open
        if begun and (size < self._direct_from or len(begun) == self._most_open):
            return False
        if not flow.has_credit(size):
            if not begun:
                self._ask_for_credit(size)
            return False
        if isinstance(first, bytes) and size < _JOIN_BELOW:
            framed = flow.frame_and_charge(pending.messages, pending.start, link.max_piece)
            run, pending.count, pending.nbytes = framed
            pending.parts = (run,)
            self._outbox.add(pending)
            return True
        flow.charge(1, size)
        pending.count, pending.nbytes = 1, size
        message = Scattered(self._encoding, size, [first]) if isinstance(first, bytes) else first
        if size <= link.max_whole and not message.on_gpu:
            pending.parts = flow.frame(message)
            self._outbox.add(pending)
            return True
        is_direct = size >= self._direct_from
        pending.large = LargeMessage(self._session, flow, message, pending.done, self._advance)
        begun.append(pending.large)
        pending.large.begin(is_direct)
        if not is_direct:
            pending.done.set()
        if pending.on_done is not None:
            pending.on_done(pending)
        return True

    def _ask_for_credit(self, size: int) -> None:
        """The peer returns credit in batches, unless it knows that this side is waiting."""
        if not (self._told_blocked or self.flow.has_credit(size)):
            self._told_blocked = True
            self._outbox.post(pack(Kind.BLOCKED, self.flow.id))

    def send_eof(self, error: Error) -> None:
        """Refuse new messages with `error`, and tell the peer behind those that wait."""
        self.error = error
        self._closing_frames.append(pack(Kind.EOF, self.flow.id))
        self._advance()

    def close(self, error: Error, *, aborted: bool) -> None:
        """Fail the messages that wait, and tell the peer."""
        if aborted:
            self._closing_frames.clear()  # an unsent EOF would make the stream look whole
        self._closing_frames.append(pack(Kind.CLOSE, self.flow.id, flag=aborted))
        self.fail(error)

    def connection_closing(self) -> None:
        """How the queue ended must reach the peer before the goodbye, which ends all cleanly."""
        while self._closing_frames and self._open:
            self._open.popleft().abandon(closing=True)
        while self._closing_frames:
            self._outbox.post(self._closing_frames.pop(0), closing=True)

    def fail(self, error: Error) -> None:
        """Refuse new messages, and fail those that wait."""
        self.error = error
        self.fail_waiting(error)

    def fail_waiting(self, error: Error) -> None:
        for pending in list(self.pending):
            if pending.large is None and not pending.done.is_set:
                self._take_back(pending)
                pending.finish(error)
            elif pending.large is not None and not pending.large.is_committed:
                pending.error = error
        for large in reversed(list(self._open)):
            large.cancel()
        self._advance()

    def forked(self, error: Error) -> None:
        self.error = error
        self.flow.set_blocked(True)


def _size(message: Encoded) -> int:
    return len(message) if isinstance(message, bytes) else message.size
