"""The messages of one queue that could not be sent at once."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from .._base.errors import Error, MessageError, QueueFull
from .._base.log import size_text
from .._loop import Flag
from .._memory.gpu import GpuMemory
from .._protocol.flow import Outflow
from .._protocol.frames import Encoded, Kind, Scattered, pack
from .._session.outbox import PendingFrames
from .._session.session import Session
from .codec import Codec
from .large_message import LargeMessage

_JOIN_BELOW = 8192  # copying these into one run of frames is cheaper than passing them separately


class PendingSend(PendingFrames):
    """A run of small messages, or one larger one, from `messages[start]`.

    It is done when its frames have gone or, for a large message, as soon as that has credit.
    """

    __slots__ = ("count", "large", "messages", "nbytes", "on_done", "start")
    done: Flag

    def __init__(self, messages: list[Encoded], start: int, done: Flag) -> None:
        super().__init__((), done)
        self.messages = messages
        self.start = start
        self.count = self.nbytes = 0  # messages and bytes for which credit has been spent
        self.large: LargeMessage | None = None  # once it has credit; a task then sends it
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
        # An ordered set. A large message stays first in it while it is being sent.
        self._wait_queue: OrderedDict[PendingSend, None] = OrderedDict()
        self._closing_frames: list[bytes] = []  # EOF or CLOSE, to follow the wait queue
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
        time_slice, sent, pending = self._session.time_slice, 0, None
        try:
            self._check()
            with self._session.guard:
                if len(messages) <= 1 and time_slice.is_over():
                    await time_slice.yield_now()
                    if messages and self.flow.send_at_once(messages[0], True):
                        return
                self._check(max(messages, key=_size, default=b""))
                while sent < len(messages):
                    await time_slice.yield_if_over()
                    self._check()
                    pending = PendingSend(messages, sent, Flag(self._session.driver))
                    await self._wait_for(pending)
                    sent += pending.count
        except BaseException:
            if if_unsent is not None and not (sent or (pending and pending.taken)):
                if_unsent()
            raise

    def send_nowait(self, message: Encoded) -> None:
        """Try once more, after reading any credit or room that has arrived."""
        self._check(message)
        with self._session.guard:
            if not self._wait_queue:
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
        try:
            if pending not in self.pending:
                self._enqueue(pending)
            await pending.done.wait()
            if pending.large is not None and pending.error is None:
                await pending.large.send()
        except Error:
            self._check()  # the connection has ended, and this says how
            raise
        finally:
            self._remove(pending)
        if pending.error is not None:
            raise self._session.reported(pending.error)

    def _posted_is_done(self, pending: PendingSend) -> None:
        async def send_large() -> None:
            with suppress(Error):  # the queue has ended, as the next call on it will say
                await self._wait_for(pending)

        if pending.large is None:
            self._remove(pending)
        else:
            self._session.driver.spawn(send_large)

    def _remove(self, pending: PendingSend) -> None:
        self.pending.discard(pending)
        if pending.large is not None:
            pending.taken = pending.large.is_committed
        if pending.large is not None or not pending.done.is_set:
            self._take_back(pending)
            self._advance()
        if not self.pending:
            self._emptied.wake_all()

    def _take_back(self, pending: PendingSend) -> None:
        if pending in self._wait_queue:
            del self._wait_queue[pending]
        else:
            self._outbox.withdraw(pending)
        if not pending.taken:
            self.flow.charge(-pending.count, -pending.nbytes)
            pending.count = pending.nbytes = 0

    def _advance(self) -> None:
        """Move all that has credit into the outbox together, so that it can go as one batch."""
        waiting = self._wait_queue
        with self._session.guard:
            while waiting and (first := next(iter(waiting))).large is None and self._admit(first):
                if first.large is None:
                    del waiting[first]
                    self._outbox.add(first)
            self.flow.set_blocked(bool(waiting) or self.error is not None)
            self._outbox.flush()
            while self._closing_frames and not waiting:
                self._outbox.post(self._closing_frames.pop(0))

    def _admit(self, pending: PendingSend) -> bool:
        """If there is credit, spend it, and frame the messages or begin a large one."""
        flow, link, first = self.flow, self._session.link, pending.messages[pending.start]
        size = _size(first)
        if not flow.has_credit(size):
            self._ask_for_credit(size)
            return False
        if isinstance(first, bytes) and size < _JOIN_BELOW:
            framed = flow.frame_and_charge(pending.messages, pending.start, link.max_piece)
            run, pending.count, pending.nbytes = framed
            pending.parts = (run,)
            return True
        flow.charge(1, size)
        pending.count, pending.nbytes = 1, size
        message = Scattered(self._encoding, size, [first]) if isinstance(first, bytes) else first
        if size <= link.max_whole and not message.on_gpu:
            pending.parts = flow.frame(message)
        else:
            pending.large = LargeMessage(self._session, flow, message)
            pending.finish()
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
        if self._closing_frames and (large := next(iter(self._wait_queue)).large) is not None:
            large.abandon(closing=True)
        while self._closing_frames:
            self._outbox.post(self._closing_frames.pop(0), closing=True)

    def fail(self, error: Error) -> None:
        """Refuse new messages, and fail those that wait."""
        self.error = error
        self.fail_waiting(error)

    def fail_waiting(self, error: Error) -> None:
        for pending in list(self.pending):
            if pending.large is not None:
                pending.error = error
                pending.large.cancel()
            elif not pending.done.is_set:
                self._take_back(pending)
                pending.finish(error)
        self._advance()

    def forked(self, error: Error) -> None:
        self.error = error
        self.flow.set_blocked(True)


def _size(message: Encoded) -> int:
    return len(message) if isinstance(message, bytes) else message.size
