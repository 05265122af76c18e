"""Cutting up a message that is too large for one frame. `receiver.py` joins it again.

That is one above the link's `max_whole` (about 32 KiB on verbs, and 1 MiB on shm and TCP), and any
that is on a GPU.
"""

import anyio

from .._base.errors import TransferError
from .._loop import within
from .._memory import Loan, borrow
from .._memory.gpu import GpuMemory
from .._memory.spans import Spans
from .._protocol.flow import Outflow
from .._protocol.frames import NUMBER, Kind, Part, Scattered, around, pack
from .._session.mover import move
from .._session.outbox import PendingFrames
from .._session.session import Session
from .._transports.direct import Target

_DIRECT_MESSAGE = 256 << 10  # from this size, a direct write repays the round trip that sets it up
_DIRECT_PART = 64 << 10  # a smaller part is quicker to copy than to pin


class LargeMessage:
    """Sends one message as a BEGIN frame, then its bytes, then a COMMIT frame.

    `Sender` makes one once the message has credit. The bytes go as PIECE frames or, on verbs, by a
    direct write into memory that the receiver offers in answer to BEGIN. The receiver shows nothing
    before COMMIT, and a send that ends early says ABANDON. So the message arrives whole or not at
    all, and other queues can send between its pieces.
    """

    def __init__(self, session: Session, flow: Outflow, message: Scattered) -> None:
        self._session = session
        self._flow = flow
        self._message = message
        self._begin = PendingFrames(())
        self._commit = PendingFrames((pack(Kind.COMMIT, flow.id),))
        self._key = b""  # of the receiver's memory, if it can be written directly
        self._scope: anyio.CancelScope | None = None
        self._abandoned = False

    @property
    def is_committed(self) -> bool:
        return self._commit.taken

    async def send(self) -> None:
        """However it ends, it is done with the message's memory. It returns early on `cancel`."""
        self._scope = anyio.CancelScope()
        try:
            await within(self._scope, self._send)
        finally:
            self.abandon()

    def cancel(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    def abandon(self, *, closing: bool = False) -> None:
        """Tell the receiver, once, to drop what it has of a message that will not be committed."""
        if self._begin.taken and not (self.is_committed or self._abandoned):
            self._abandoned = True
            self._session.outbox.post(pack(Kind.ABANDON, self._flow.id), closing=closing)

    async def _send(self) -> None:
        await self._announce()
        offset = 0
        for part in self._message.parts:
            if isinstance(part, GpuMemory) or (self._key and len(part) >= _DIRECT_PART):
                spans = Spans()
                spans.add(0, offset, len(part))
                with borrow(part, write=False) as local:
                    await move(self._session, self, local, spans, write=True)
            else:
                await self._send_pieces(offset, part)
            offset += len(part)
        await self._session.outbox.deliver(self._commit)

    async def _announce(self) -> None:
        session, message, direct = self._session, self._message, self._session.link.direct
        asks_for_key = direct and direct.suits_messages and message.size >= _DIRECT_MESSAGE
        request = session.requests.new() if asks_for_key else None
        number = NUMBER.pack(request.id) if request else b""
        self._begin.parts = (
            pack(Kind.BEGIN, self._flow.id, message.size, number, message.encoding),
        )
        try:
            await session.outbox.deliver(self._begin)
        finally:
            if request and not self._begin.taken:
                session.requests.forget(request)
        if request:
            self._key = (await request.reply()).payload

    # These two make it a `Carrier` for `move`.

    async def directly(self, local: Loan, spans: Spans) -> bool:
        direct = self._session.link.direct
        if direct is None or not self._key or spans.total < _DIRECT_PART:
            return False
        try:
            return await direct.transfer(Target(self._key), local, spans, write=True)
        except TransferError:
            spans.rewind()
            return False

    async def in_frames(self, local: Loan, spans: Spans) -> None:
        for start, offset, length in spans.take(spans.remaining, spans.remaining):
            await self._send_pieces(offset, local.view[start : start + length])

    async def _send_pieces(self, offset: int, part: Part) -> None:
        """`part` belongs at `offset` in the message."""
        step, start = self._session.link.max_piece, 0
        with memoryview(part) as view:
            while (start := self._flow.send_pieces_at_once(offset, view, start, step)) < len(view):
                with view[start : start + step] as piece:
                    frame = around(Kind.PIECE, self._flow.id, offset + start, piece)
                    await self._session.outbox.send(*frame)
                start += step
