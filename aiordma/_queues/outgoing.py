"""A large message on its way out. `incoming.py` joins it.

A message is large if it goes by reference, is on a GPU, or does not fit one of its link's frames.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import anyio

from .._base.errors import Error, fresh
from .._loop import Flag, within
from .._memory import Loan, borrow
from .._memory.gpu import GpuMemory
from .._memory.spans import Spans
from .._protocol.announcement import Range, encode
from .._protocol.frames import (
    COUNTS,
    HAS_TIES,
    HEADER,
    NUMBER,
    OVERHEAD,
    WITH_ARRAYS,
    Kind,
    Part,
    Scattered,
    pack,
)
from .._protocol.prefaces import MAX_PREFACE, prefaced
from .._session.mover import move
from .._session.outbox import PendingFrames
from .._session.requests import DONE, Outcome
from .._session.session import Session
from .reference import LEAST_LENT, Reference

_MAX_PARTS = 500  # in one frame: sendmsg takes 1,024
_SHORT_BODY = 16 << 10  # a longer one goes ahead only if it is a small share of its message
_IN_BEGIN = 8 << 10  # of an announcement, whose start is otherwise a preface
_BEGIN, _PIECE, _COMMIT = Kind.BEGIN.value, Kind.PIECE.value, Kind.COMMIT.value
_pack_header = HEADER.pack


class State(Enum):
    """It only ever moves down this list, and may skip any. It ends in one of the last two."""

    REFERRED = auto()  # the receiver has yet to say whether it fetched the large parts
    READY = auto()  # the rest can go, once all earlier messages have ended
    SENDING = auto()  # the link had no room for all of that, so the sending task goes on with it
    FAILED = auto()  # that task will cancel it, and first any that it sent behind this one
    CANCELLED = auto()
    COMMITTED = auto()
    ABANDONED = auto()


REFERRED, READY, SENDING, FAILED, CANCELLED, COMMITTED, ABANDONED = State


class Outgoing:
    """Sends one message as a BEGIN frame, then PIECE frames, then a COMMIT frame.

    BEGIN may refer to the large parts. The pieces then wait for the receiver's answer, and leave
    out what it has fetched. It shows nothing before COMMIT, and a send that ends early says
    ABANDON. So the message arrives whole or not at all, even if it was changed while being fetched,
    and other queues can send between its pieces.

    Args:
        ready: Set when it has ended, or needs its task to await `send_rest`.
        on_change: Should lead to `try_to_end`, if this is the oldest of its queue.
    """

    def __init__(
        self,
        session: Session,
        queue_id: int,
        message: Scattered,
        reference: Reference | None,
        ready: Flag,
        on_change: Callable[[], object],
    ) -> None:
        self.size = message.size
        self.state = FAILED if reference is not None and reference.error else READY
        self._session = session
        self._outbox = session.outbox
        self._sent_at_once = session.outbox.sent_at_once
        self._queue_id = queue_id
        self._reference = reference
        self._ready = ready
        self._on_change = on_change
        self._scope: anyio.CancelScope | None = None  # while its task is staging
        self._request = 0
        self._parts: list[Any] = message.parts[::-1]  # an int stands for bytes that were fetched
        self._offset = 0  # of the last of those, which is the next
        self._frames: tuple[Part, ...] = ()  # that have been cut from them, and have not gone
        self._in_outbox: PendingFrames | None = None  # those, once they have to wait there
        self._has_cut_commit = False
        self._begin: list[PendingFrames] = []  # unless the link took it at once
        self._announce(message)

    def _announce(self, message: Scattered) -> None:
        if self._reference is None or not self._reference.key:
            encoded = encode((_shapes_of(message),))
        else:
            self.state, key, ranges = REFERRED, self._reference.key, self._reference.ranges
            self._request = self._session.requests.expect(self._answered)
            encoded = encode((_shapes_of(message), key, ranges, self._request))
        end = encoded[-_IN_BEGIN:]
        frame = (
            _pack_header(_BEGIN, message.encoding, len(end), self._queue_id, self.size)
            + end
            + COUNTS
        )
        runs = prefaced(encoded[:-_IN_BEGIN], frame) if len(encoded) > _IN_BEGIN else [frame]
        if len(runs) > 1 or not self._sent_at_once(runs[0]):
            for run in runs:
                self._begin.append(PendingFrames((run,)))
                self._outbox.add(self._begin[-1])

    def _answered(self, reply: Outcome) -> None:
        assert self._reference is not None
        if isinstance(reply, Error) or self.state is not REFERRED:
            return self._reference.close()
        was_fetched = reply.flag == DONE
        self._reference.answered(was_fetched)
        self.state = READY if self._reference.error is None else FAILED
        if was_fetched:
            self._leave_out(self._reference.ranges)
        self._on_change()

    def _leave_out(self, ranges: list[Range]) -> None:
        ends, offset = dict(ranges), 0
        for index in reversed(range(len(self._parts))):
            length = len(self._parts[index])
            if offset in ends and length:
                self._parts[index] = length
            offset += length

    def try_to_end(self) -> bool:
        """Call it when no earlier message is open. Returns whether this one has ended."""
        if self.state is READY:
            self.state = COMMITTED if self._send_at_once() else SENDING
        elif self.state is CANCELLED and self._scope is None:
            self.abandon(False)
        if self.state is not REFERRED:
            self._ready.set()
        return self.state is COMMITTED or self.state is ABANDONED

    def _send_at_once(self) -> bool:
        """Whether the link has taken all, or else as much as there was room and time for."""
        while self._cut() and self._sent_at_once(*self._frames):
            self._frames = ()
            if self._has_cut_commit:
                return True
            if self._session.time_slice.is_over():
                break
        return False

    def _cut(self) -> bool:
        """Have `_frames` hold the next piece or COMMIT, or both, unless a GPU has the next part."""
        if self._frames:
            return True
        self._in_outbox = None
        parts = self._parts
        payload: list[Part] = []
        while parts and type(parts[-1]) is int:
            self._offset += parts.pop()
        room = most = self._session.link.max_piece
        while parts and room and len(payload) < _MAX_PARTS:
            if type(part := parts[-1]) is int or type(part) is GpuMemory:
                break
            if len(part) > room:
                part = memoryview(part)
                part, parts[-1] = part[:room], part[room:]
            else:
                parts.pop()
            payload.append(part)
            room -= len(part)
        if payload:
            header = _pack_header(_PIECE, 0, most - room, self._queue_id, self._offset)
            payload = [header, *payload, COUNTS]
            self._offset += most - room
        if not parts and room >= OVERHEAD:
            payload.append(_pack_header(_COMMIT, 0, 0, self._queue_id, 0) + COUNTS)
            self._has_cut_commit = True
        self._frames = tuple(payload)
        return bool(payload)

    async def send_rest(self) -> None:
        """It returns early on `cancel`, which must follow if it raises."""
        await self._send_host_parts()
        if self.state is SENDING:
            self._scope = anyio.CancelScope()  # since staging waits for more than the outbox
            try:
                with self._session.guard:
                    await within(self._scope, self._send_staged)
            finally:
                self._scope = None
        self._on_change()

    async def _send_host_parts(self) -> None:
        """Up to the end, or the next part that is on a GPU."""
        time_slice = self._session.time_slice
        while self.state is SENDING and self._cut():
            if time_slice.is_over():
                await time_slice.yield_now()
            elif self._send_at_once():
                self.state = COMMITTED
            elif self._frames:
                gone = Flag(self._session.driver)
                frames = self._in_outbox = PendingFrames(self._frames, gone)
                self._frames = ()
                self._outbox.add(frames)
                self._outbox.flush()
                if not gone.is_set:
                    await gone.wait()
                    time_slice.restart()
                if frames.error is not None:
                    raise fresh(frames.error)
                if self.state is SENDING and self._has_cut_commit:
                    self.state = COMMITTED

    async def _send_staged(self) -> None:
        while self.state is SENDING:
            spans = Spans()
            spans.add(0, 0, len(self._parts[-1]))
            with borrow(self._parts[-1], False) as on_gpu:
                await move(self._session, self, on_gpu, spans, write=True)
            if self._reference is not None and self._reference.gpu_path:  # which most bytes took
                self._session.gpu_path = self._reference.gpu_path
            if self.state is SENDING:
                self._parts.pop()
                await self._send_host_parts()

    # These two make it a `Carrier`, by which `move` stages a GPU's part.

    async def directly(self, local: Loan, spans: Spans) -> bool:
        return False

    async def in_frames(self, local: Loan, spans: Spans) -> None:
        if self.state is SENDING:
            self._parts += local.views(0, spans.total)[::-1]
        await self._send_host_parts()

    def cancel(self) -> None:
        """Unless the link has its COMMIT, it will be abandoned. It lets go of the memory."""
        if self.state is SENDING and (frames := self._in_outbox) is not None:
            self._outbox.withdraw(frames)
            frames.finish(frames.error)
            if self._has_cut_commit and frames.taken:
                self.state = COMMITTED
        if self._scope is not None:
            self._scope.cancel()
        if self.state is COMMITTED or self.state is ABANDONED:
            return
        self.state, self._frames = CANCELLED, ()
        self._parts.clear()
        self._ready.set()
        if self._reference is not None:
            self._reference.take_back()

    def abandon(self, closing: bool) -> None:
        """Have the receiver drop what it has."""
        self.state = ABANDONED
        if not self._begin or self._begin[0].taken:
            self._outbox.post(pack(Kind.ABANDON, self._queue_id), closing=closing)
        else:  # so that a program that keeps giving up on a full link piles up nothing
            self._session.requests.forget(self._request)
            if self._reference is not None:
                self._reference.close()
            for frames in reversed(self._begin):
                self._outbox.withdraw(frames)


def _shapes_of(message: Scattered) -> bytes:
    if message.encoding != WITH_ARRAYS or message.size < LEAST_LENT:
        return b""
    last = message.parts[-1]
    nbytes = (NUMBER.unpack_from(last, len(last) - NUMBER.size)[0] & ~HAS_TIES) + NUMBER.size
    if nbytes > min(max(_SHORT_BODY, message.size // 32), MAX_PREFACE // 4):
        return b""
    return bytes(last[-nbytes:])
