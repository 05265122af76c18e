"""Cutting up a message that is too large for one frame. `receiver.py` joins it again.

That is one above the link's `max_whole` (about 32 KiB on verbs, and 1 MiB on shm and TCP), and any
that is on a GPU.
"""

import sys
from collections.abc import Callable
from typing import Any

import anyio

from .._base.errors import Error, TransferError
from .._base.interruptions import raise_if_from_signal
from .._loop import Flag, within
from .._memory import Loan, borrow
from .._memory.gpu import GpuMemory
from .._memory.pins import gpu_route
from .._memory.spans import Spans
from .._protocol.flow import Outflow
from .._protocol.frames import NUMBER, Frame, Kind, Part, Scattered, around, pack
from .._session.mover import move
from .._session.outbox import PendingFrames
from .._session.session import Session
from .._transports.direct import Started, Target

_DIRECT_MESSAGE = 256 << 10  # from this size, a direct write repays the round trip that sets it up
_DIRECT_PART = 64 << 10  # a smaller part is quicker to copy than to pin
_WITH_COMMIT = 16 << 10  # this much can go along with the COMMIT, such as an array's header


def direct_from(session: Session) -> int:
    """The size from which this connection's messages are written directly."""
    direct = session.link.direct
    return _DIRECT_MESSAGE if direct and direct.suits_messages else sys.maxsize


class LargeMessage:
    """Sends one message as a BEGIN frame, then its bytes, then a COMMIT frame.

    `Sender` makes one once the message has credit. On verbs the receiver answers BEGIN with memory,
    and the card writes the large parts there. That needs no task, so it can overlap with earlier
    messages. When those have ended, the sending task moves what is left, mostly as PIECE frames.

    The receiver shows nothing before COMMIT, and a send that ends early says ABANDON. So the
    message arrives whole or not at all, and other queues can send between its pieces.

    It sets `ready` when its task should go on, and calls `changed` when `try_to_end` is worth
    another try.
    """

    is_committed = is_being_written = False
    _is_cancelled = _awaits_key = False
    _request = 0
    _waiting_begin: PendingFrames | None = None  # if the link did not take it at once
    _target: Target | None = None  # the receiver's memory, if it can be written directly
    _scope: anyio.CancelScope | None = None  # while its task is sending
    _write: Started
    _loan: Loan

    def __init__(
        self,
        session: Session,
        flow: Outflow,
        message: Scattered,
        ready: Flag,
        changed: Callable[[], object],
    ) -> None:
        self._session = session
        self._flow = flow
        self._ready = ready
        self._changed = changed
        self._encoding, self._size, self._parts, _ = message
        self._skips_large_parts = False  # since the card has written them

    def begin(self, is_direct: bool) -> None:
        outbox, number = self._session.outbox, b""
        if is_direct:
            self._awaits_key = True
            self._request = self._session.requests.expect(self._key_arrived)
            number = NUMBER.pack(self._request)
        frame = pack(Kind.BEGIN, self._flow.id, self._size, number, self._encoding)
        if not outbox.sent_at_once(frame):
            self._waiting_begin = PendingFrames((frame,))
            outbox.add(self._waiting_begin)

    def _key_arrived(self, reply: Frame | Error) -> None:
        if isinstance(reply, Error):
            return  # the connection is ending, and will cancel this
        self._awaits_key = False
        if reply.payload and not self._is_cancelled:
            self._target = Target(reply.payload)
            try:
                self._start_writing(self._target)
            except (Error, RuntimeError) as error:  # its task will meet it again, and raise it
                raise_if_from_signal(error)
        if not self.is_being_written:
            self._changed()

    def _start_writing(self, target: Target) -> None:
        spans, large, offset = Spans(), [], 0
        for part in self._parts:
            if len(part) >= _DIRECT_PART:
                if isinstance(part, GpuMemory) and not part.is_settled():
                    return
                large.append(part)
                spans.add(spans.total, offset, len(part))
            offset += len(part)
        direct = self._session.link.direct
        if not large or direct is None:
            return
        self._loan = borrow(large[0] if len(large) == 1 else large, False)
        if (write := direct.start(target, self._loan, spans, True)).is_idle:
            return self._loan.close()
        self._write, self.is_being_written = write, True
        write.on_idle = self._written

    def _written(self) -> None:
        self._skips_large_parts = self._write.error is None and not self._write.is_declined
        if self._skips_large_parts and self._loan.gpu is not None:
            self._session.gpu_path = gpu_route(self._loan.pins)
        self._loan.close()
        self.is_being_written = False
        self._changed()

    def _rest(self) -> list[tuple[int, Any]]:
        """Each part that is still to be sent, with its offset."""
        rest, offset = [], 0
        for part in self._parts:
            if len(part) < _DIRECT_PART or not self._skips_large_parts:
                rest.append((offset, part))
            offset += len(part)
        return rest

    def try_to_end(self) -> bool:
        """Call it when no earlier message is open. Returns whether it is committed or abandoned."""
        if self.is_committed:
            return True
        if self.is_being_written or self._scope is not None:
            return False
        if self._is_cancelled:
            self.abandon()
            return True
        if not self._awaits_key:
            self.is_committed = self._skips_large_parts and self._commit_at_once()
            self._ready.set()
        return self.is_committed

    def _commit_at_once(self) -> bool:
        id, room = self._flow.id, _WITH_COMMIT
        frames: list[Part] = []
        for offset, part in self._rest() if len(self._parts) > 1 else ():
            room -= len(part) + 64
            if room < 0 or isinstance(part, GpuMemory):
                return False
            frames += around(Kind.PIECE, id, offset, part)
        return self._session.outbox.sent_at_once(*frames, pack(Kind.COMMIT, id))

    def cancel(self) -> None:
        """Unless it is committed, it never will be. The card may be reading its memory still."""
        self._is_cancelled, self._parts = True, []
        self._ready.set()
        if self._scope is not None:
            self._scope.cancel()
        if self.is_being_written:
            self._write.stop()

    async def card_lets_go(self) -> None:
        if self.is_being_written:
            await self._write.until_idle()
            self._loan.close()

    def abandon(self, *, closing: bool = False) -> None:
        """Have the receiver drop what it has, and take back the credit."""
        session, begin = self._session, self._waiting_begin
        if self.is_committed:
            return
        self._flow.charge(-1, -self._size)
        if begin is None or begin.taken:
            session.outbox.post(pack(Kind.ABANDON, self._flow.id), closing=closing)
        else:
            session.requests.forget(self._request)
            session.outbox.withdraw(begin)

    async def send_rest(self) -> None:
        """However it ends, it is done with the message's memory. It returns early on `cancel`."""
        commit = PendingFrames((pack(Kind.COMMIT, self._flow.id),))
        self._scope = anyio.CancelScope()
        try:
            with self._session.guard:
                await within(self._scope, self._send_rest, commit)
        finally:
            self.is_committed, self._scope = commit.taken, None
        self._changed()

    async def _send_rest(self, commit: PendingFrames) -> None:
        for offset, part in self._rest():
            if isinstance(part, GpuMemory) or (self._target and len(part) >= _DIRECT_PART):
                spans = Spans()
                spans.add(0, offset, len(part))
                with borrow(part, False) as local:
                    await move(self._session, self, local, spans, write=True)
            else:
                await self._send_pieces(offset, part)
        await self._session.outbox.deliver(commit)

    # These two make it a `Carrier` for `move`.

    async def directly(self, local: Loan, spans: Spans) -> bool:
        direct = self._session.link.direct
        if direct is None or self._target is None or spans.total < _DIRECT_PART:
            return False
        try:
            return await direct.transfer(self._target, local, spans, write=True)
        except TransferError:
            spans.rewind()
            return False

    async def in_frames(self, local: Loan, spans: Spans) -> None:
        for start, offset, length in spans.take(spans.remaining, spans.remaining):
            await self._send_pieces(offset, *local.views(start, length))

    async def _send_pieces(self, offset: int, part: Part) -> None:
        """`part` belongs at `offset` in the message."""
        step, start = self._session.link.max_piece, 0
        with memoryview(part) as view:
            while (start := self._flow.send_pieces_at_once(offset, view, start, step)) < len(view):
                with view[start : start + step] as piece:
                    frame = around(Kind.PIECE, self._flow.id, offset + start, piece)
                    await self._session.outbox.send(*frame)
                start += step
