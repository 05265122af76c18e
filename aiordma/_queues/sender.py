"""One queue's outgoing messages: in order, within credit, and whole or not at all."""

from collections import OrderedDict

import anyio

from .._base.errors import Error, MessageError, QueueFull, TransferError
from .._base.log import size_text
from .._loop import Flag, within
from .._memory import borrow, staging
from .._memory.gpu import GpuMemory
from .._memory.spans import Spans
from .._protocol.flow import Flow
from .._protocol.frames import NUMBER, Encoded, Kind, Part, Scattered, around, pack
from .._session.outbox import Parcel
from .._session.session import Session
from .._transports.link import Target

_JOIN_BELOW = 8192  # copying these into one run of frames is cheaper than passing them apart
_DIRECT_MESSAGE = 256 << 10  # from here, a direct write repays the round trip that sets it up
_DIRECT_PART = 64 << 10
_MAX_PARTS = 500


class Ticket(Parcel):
    """A place in the queue's line, for a run of small messages or for one large one."""

    __slots__ = ("count", "large", "messages", "nbytes", "scope", "start")

    def __init__(self, messages: list[Encoded], start: int, done: Flag) -> None:
        super().__init__((), done)
        self.messages = messages
        self.start = start
        self.count = self.nbytes = 0  # that have been charged
        self.large = False  # and admitted, so its own task sends it
        self.scope: anyio.CancelScope | None = None


class Sender:
    def __init__(self, session: Session, flow: Flow) -> None:
        self._session = session
        self._outbox = session.outbox
        self._flow = flow
        # Those that wait for credit, as an ordered set. A large one stays first while it is sent.
        self._line: OrderedDict[Ticket, None] = OrderedDict()
        self._tickets: set[Ticket] = set()  # those too, and the ones in the outbox
        self._last_frames: list[bytes] = []  # to follow the line
        self._told_blocked = False
        self._large_frames: tuple[Parcel, Parcel] | None = None  # its BEGIN and COMMIT
        self.error: Error | None = None

    @property
    def waiting(self) -> int:
        return len(self._tickets)

    def _check(self) -> None:
        if self.error is not None:
            raise self._session.reported(self.error)

    def _check_size(self, message: Encoded) -> None:
        size, limit = _size(message), self._session.limits.max_message
        if size > limit:
            raise MessageError(
                f"the message is {size} bytes, and max_message allows {limit} "
                f"({size_text(limit)}); raise it on both sides, or send the data in parts"
            )

    def _scattered(self, message: Encoded) -> Scattered:
        if isinstance(message, bytes):
            return Scattered(self._flow.encoding, len(message), [message])
        return message

    def _frame(self, message: Scattered) -> tuple[Part, ...]:
        parts = message.parts if len(message.parts) <= _MAX_PARTS else [b"".join(message.parts)]
        return around(Kind.MESSAGE, self._flow.id, 0, *parts, flag=message.encoding)

    def send_nowait(self, message: Encoded) -> None:
        self._check()
        self._check_size(message)
        with self._session.guard:
            if not self._try_now(message):
                self._session.link.poll()  # room or credit may be there, unread
                self._check()
                if not self._try_now(message):
                    raise QueueFull("the whole message does not fit now; `await send` would wait")

    def _try_now(self, message: Encoded) -> bool:
        size = _size(message)
        if self._line or size >= 1 << 31 or not self._has_credit(size):
            return False
        message = self._scattered(message)
        if message.on_gpu:
            if not self._session.link.could_take(size):
                return False
            self._session.gpu_path = "staged"
            parts = [p.copy_now() if isinstance(p, GpuMemory) else p for p in message.parts]
            message = message._replace(parts=parts)
        sent = self._outbox.send_now(*self._frame(message))
        if sent:
            self._flow.charge(1, size)
        return sent

    def _has_credit(self, size: int) -> bool:
        if self._flow.has_credit(size):
            return True
        if not self._told_blocked:
            self._told_blocked = True
            self._outbox.post(pack(Kind.BLOCKED, self._flow.id))
        return False

    async def send(self, messages: list[Encoded]) -> None:
        self._check()
        with self._session.guard:
            if len(messages) <= 1 and self._outbox.gate.turn_is_over():
                await self._outbox.end_turn()
                if messages and self._flow.send_if_easy(messages[0]):
                    return
            self._check_size(max(messages, key=_size, default=b""))
            sent = 0
            while sent < len(messages):
                await self._outbox.share_the_loop()
                self._check()
                sent += await self._send_run(messages, sent)

    async def _send_run(self, messages: list[Encoded], start: int) -> int:
        done = Flag(self._session.driver)
        ticket = Ticket(messages, start, done)
        self._tickets.add(ticket)
        self._line[ticket] = None
        try:
            self.advance()
            await done.wait()
            if ticket.large and ticket.error is None:
                ticket.scope = anyio.CancelScope()
                await within(
                    ticket.scope, self._send_large, ticket, self._scattered(messages[start])
                )
        except Error:
            self._check()  # the connection has ended, and this says how
            raise
        finally:
            self._tickets.remove(ticket)
            if ticket.large or not done.is_set:
                self._take_back(ticket)
                self.advance()
        if ticket.error is not None:
            raise self._session.reported(ticket.error)
        return ticket.count

    def _take_back(self, ticket: Ticket) -> None:
        if ticket in self._line:
            del self._line[ticket]
        else:
            self._outbox.withdraw(ticket)
        if not ticket.taken:
            self._flow.charge(-ticket.count, -ticket.nbytes)
            ticket.count = ticket.nbytes = 0

    def credited(self, count: int, cost: int) -> None:
        self._flow.credit(count, cost)
        self._told_blocked = False
        self.advance()

    def advance(self) -> None:
        """Move all that has credit into the outbox at once, so that it can go as one batch."""
        line = self._line
        with self._session.guard:
            while line and not (first := next(iter(line))).large and self._admit(first):
                if not first.large:
                    del line[first]
                    self._outbox.add(first)
            self._flow.unobstructed = not line and self.error is None
            self._outbox.flush()
            while self._last_frames and not line:
                self._outbox.post(self._last_frames.pop(0))

    def _admit(self, ticket: Ticket) -> bool:
        first = ticket.messages[ticket.start]
        size = _size(first)
        if not self._has_credit(size):
            return False
        link = self._session.link
        if isinstance(first, bytes) and size < _JOIN_BELOW:
            packed = self._flow.pack(ticket.messages, ticket.start, link.max_piece)
            run, ticket.count, ticket.nbytes = packed
            ticket.parts = (run,)
            return True
        self._flow.charge(1, size)
        ticket.count, ticket.nbytes = 1, size
        if size <= link.max_whole and not self._scattered(first).on_gpu:
            ticket.parts = self._frame(self._scattered(first))
        else:
            ticket.large = True
            ticket.finish()
        return True

    async def _send_large(self, ticket: Ticket, message: Scattered) -> None:
        session, id = self._session, self._flow.id
        direct = session.link.direct_messages and message.size >= _DIRECT_MESSAGE
        landing = session.requests.new() if direct else None
        asking = NUMBER.pack(landing.id) if landing else b""
        frame = pack(Kind.BEGIN, id, message.size, asking, flag=message.encoding)
        begin = Parcel((frame,))
        commit = Parcel((pack(Kind.COMMIT, id),))
        self._large_frames = begin, commit
        try:
            await self._outbox.deliver(begin)
            key = (await landing.reply()).payload if landing else b""
            offset = 0
            for part in message.parts:
                send = self._send_gpu_part if isinstance(part, GpuMemory) else self._send_part
                await send(key, offset, part)
                offset += len(part)
            await self._outbox.deliver(commit)
        finally:
            ticket.taken = commit.taken
            self._abandon_unfinished()
            if landing and not begin.taken:
                session.requests.forget(landing)

    def _abandon_unfinished(self, *, last_words: bool = False) -> None:
        if self._large_frames is not None:
            (begin, commit), self._large_frames = self._large_frames, None
            if begin.taken and not commit.taken:
                self._outbox.post(pack(Kind.ABANDON, self._flow.id), last_words=last_words)

    async def _send_part(self, key: bytes, offset: int, part: Part) -> None:
        if not await self._write(key, offset, part):
            await self._send_pieces(offset, part)

    async def _send_gpu_part(self, key: bytes, offset: int, gpu: GpuMemory) -> None:
        await gpu.settled()
        if await self._write(key, offset, gpu):
            return
        self._session.gpu_path = "staged"
        async with self._session.stagings:
            await self._send_staged(key, offset, gpu)

    async def _send_staged(self, key: bytes, offset: int, gpu: GpuMemory) -> None:
        with staging.Staging(gpu, staging.PIECE) as stages:
            starts = range(0, len(gpu), stages.piece)
            pieces = [(start, min(stages.piece, len(gpu) - start)) for start in starts]
            bounces = stages.download([piece] for piece in pieces)
            for bounce, (start, length) in zip(bounces, pieces, strict=True):
                await self._send_part(key, offset + start, bounce.view[:length])

    async def _write(self, key: bytes, offset: int, part: Part | GpuMemory) -> bool:
        if not key or len(part) < _DIRECT_PART:
            return False
        spans = Spans()
        spans.add(0, offset, len(part))
        with borrow(part, write=False) as loan:
            try:
                written = await self._session.link.transfer(Target(key), loan, spans, write=True)
            except TransferError:
                return False
            if written and loan.gpu:
                self._session.gpu_path = loan.pins.route
            return written

    async def _send_pieces(self, offset: int, part: Part) -> None:
        step, start = self._session.link.max_piece, 0
        with memoryview(part) as view:
            while (start := self._flow.send_easy_pieces(offset, view, start, step)) < len(view):
                with view[start : start + step] as piece:
                    frame = around(Kind.PIECE, self._flow.id, offset + start, piece)
                    await self._outbox.send(*frame)
                start += step

    def finish(self, error: Error, last_frame: bytes) -> None:
        """Refuse new messages, and send `last_frame` behind those that are waiting."""
        self.error = error
        self._last_frames.append(last_frame)
        self.advance()

    def close(self, error: Error, *, aborted: bool) -> None:
        """Fail the messages that wait, and tell the peer."""
        if aborted:
            self._last_frames.clear()  # an EOF that has not left would make the stream look whole
        self.fail(error)
        self.finish(error, pack(Kind.CLOSE, self._flow.id, flag=aborted))

    def connection_closing(self) -> None:
        """How the queue ended must reach the peer before the goodbye, which ends all cleanly."""
        if self._last_frames:
            self._abandon_unfinished(last_words=True)
        while self._last_frames:
            self._outbox.post(self._last_frames.pop(0), last_words=True)

    def fail(self, error: Error) -> None:
        """Refuse new messages, and fail those that are waiting."""
        self.error = error
        self.fail_waiting(error)

    def fail_waiting(self, error: Error) -> None:
        for ticket in self._tickets:
            assert ticket.done is not None
            if ticket.large:
                ticket.error = error
                if ticket.scope is not None:
                    ticket.scope.cancel()
            elif not ticket.done.is_set:
                self._take_back(ticket)
                ticket.finish(error)
        self.advance()


def _size(message: Encoded) -> int:
    return len(message) if isinstance(message, bytes) else message.size
