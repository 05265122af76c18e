"""The receiving side of one queue, beyond the work for each small message."""

import time
from collections import deque
from contextlib import suppress
from typing import Any

from .._base.errors import BrokenError, Error, ProtocolError
from .._base.raw import blank_bytes
from .._memory.blocks import Block, BlockCache
from .._protocol.flow import Inflow
from .._protocol.frames import NUMBER, Frame, Kind, pack
from .._session.session import Session
from .._transports.direct import DirectAccess
from .codec import Codec

_BLOCK_FROM = 128 << 10  # a smaller message gets fresh memory, and not a reused block
_SPIN_SLICE = 200e-6  # the longest that spinning keeps other tasks waiting, in seconds


class Assembly:
    """A large message on its way in. Nothing of it is seen until the sender commits it."""

    __slots__ = ("direct", "encoding", "filled", "has_ended", "payload", "view")

    def __init__(self, encoding: int, payload: Any, view: memoryview, direct: bool) -> None:
        self.encoding = encoding
        self.payload = payload
        self.view = view
        self.direct = direct  # the sender writes some ranges itself, so pieces leave gaps
        self.filled = 0
        self.has_ended = False


class Receiver:
    """Joins a queue's large messages, lets `recv` wait, and knows how the queue ended.

    The `Router` calls it with the peer's frames, and `Queue` to wait. Small messages pass it by,
    straight to the inbox in `flow`. What arrived whole is read before `error` is raised.
    """

    def __init__(self, session: Session, blocks: BlockCache) -> None:
        self.waiters = session.driver.waiters()
        self.flow = Inflow(
            session.guard,
            session.time_slice,
            session.received,
            session.limits.queue_bytes,
            session.limits.max_message,
            self.waiters,
            self._send_credit,
        )
        self.error: Error | None = None  # raised once the inbox is empty
        self._session = session
        self._blocks = blocks
        self._id = 0  # this side's number for the queue, once it is open here
        self._assemblies: deque[Assembly] = deque()  # PIECE, COMMIT and ABANDON mean the oldest
        self._spin_slice_ends = 0.0

    def open(self, id: int, codec: Codec) -> None:
        self._id = id
        self.flow.open(codec)

    def check(self) -> None:
        if self.error is not None and not self.flow.unread:
            raise self._session.reported(self.error)

    async def wait(self) -> None:
        """Wait for a reason to look at the inbox again, spinning first if the settings say so."""
        self.check()
        session, flow = self._session, self.flow
        if flow.unread:  # so it is only the time slice that is over
            try:
                await session.time_slice.yield_now()
            except BaseException:
                self.waiters.wake()  # this task may have been woken for that message
                raise
            return
        deadline = time.monotonic() + session.config.spin
        while (now := time.monotonic()) < deadline:
            if now > self._spin_slice_ends:
                await session.driver.pause()
                self._spin_slice_ends = time.monotonic() + _SPIN_SLICE
            if self.error is None:
                session.link.poll()
            if flow.unread or self.error is not None:
                return
        await self.waiters.wait()

    def end(self, error: Error) -> None:
        """No more will come. The first cause stands, unless this side closes."""
        self.error = self.error or error
        self.waiters.wake_all()

    def close(self, error: Error) -> None:
        """Drop what is unread too."""
        self.error = error
        self.flow.discard()
        self.waiters.wake_all()

    def interrupted(self, error: BaseException) -> None:
        """A message may have been taken and then lost, so none that is behind it may be read."""
        driver = self._session.driver
        driver.interrupted(error)
        if driver.failure is not None and not self.flow.is_discarding:
            self.close(driver.failure)

    def forked(self, error: Error) -> None:
        self.error = error
        self.flow.discard()

    def _send_credit(self, count: int, cost: int) -> None:
        self._session.outbox.post(pack(Kind.CREDIT, self._id, cost, NUMBER.pack(count)))

    def begin(self, frame: Frame) -> None:
        """Find memory for a large message, and offer it if the sender asks to write directly."""
        size, encoding, asks_for_key = frame.value, frame.flag, bool(frame.payload)
        self.flow.begin_large_message(size, encoding)
        direct = self._session.link.direct
        if asks_for_key and not (direct and direct.suits_messages and size >= _BLOCK_FROM):
            raise ProtocolError("it asked to write a message directly where it cannot")
        payload: Any
        if not (asks_for_key or self.flow.needs_writable(encoding)):
            payload, view = blank_bytes(size)
        elif size < _BLOCK_FROM:
            view = memoryview(payload := bytearray(size))
        else:
            payload = self._blocks.take(size)
            view = payload.view[:size]
        self._assemblies.append(assembly := Assembly(encoding, payload, view, asks_for_key))
        if direct and asks_for_key:
            (request,) = NUMBER.unpack(frame.payload)
            if payload.key:
                self._session.outbox.post(pack(Kind.REPLY, request, 0, payload.key))
            else:
                self._session.driver.spawn(lambda: self._send_new_key(direct, assembly, request))

    async def _send_new_key(self, direct: DirectAccess, assembly: Assembly, request: int) -> None:
        block, key = assembly.payload, b""
        with suppress(BrokenError):  # the connection has ended
            if not assembly.has_ended:
                await direct.pin(block.loan)
        if not assembly.has_ended:
            key = direct.export(block.loan, 0)
            block.key = key if direct.is_pinned(block.loan) else b""
        self._session.outbox.post(pack(Kind.REPLY, request, 0, key))

    def locate_piece(self, offset: int, length: int) -> memoryview:
        assembly = self._assemblies[0] if self._assemblies else None
        if assembly is None or not (assembly.direct or offset == assembly.filled):
            raise ProtocolError("it sent a piece of a message out of order")
        assembly.filled = offset + length
        return assembly.view[offset : offset + length]

    def commit(self) -> None:
        assembly = self._end_oldest()
        payload = assembly.payload
        if not assembly.direct and assembly.filled != len(assembly.view):
            raise ProtocolError("it committed a message with bytes missing")
        if isinstance(payload, Block):
            payload = self._blocks.lend(payload, len(assembly.view))
        self.flow.deliver(assembly.encoding, payload)

    def abandon(self) -> None:
        payload = self._end_oldest().payload
        if isinstance(payload, Block):
            self._blocks.give_back(payload)

    def _end_oldest(self) -> Assembly:
        if not self._assemblies:
            raise ProtocolError("it ended a message that it had not begun")
        assembly = self._assemblies.popleft()
        assembly.has_ended = True
        self.flow.end_large_message(len(assembly.view))
        return assembly

    def free(self) -> None:
        while self._assemblies:
            self._end_oldest()
