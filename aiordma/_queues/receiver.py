"""One queue's incoming side: joining large messages, waiting, and giving credit back."""

import time
from typing import Any

from .._base.errors import Error, ProtocolError
from .._base.raw import blank_bytes
from .._memory.blocks import Block, BlockCache
from .._protocol.flow import Flow
from .._protocol.frames import MSGPACK, NUMBER, RAW, Frame, Kind, pack
from .._session.session import Session

_POOL_FROM = 128 << 10
_SPIN_TURN = 200e-6  # the longest that spinning keeps other tasks waiting


class Assembly:
    """A large message on its way in. Nothing of it is seen until the sender commits it."""

    def __init__(self, encoding: int, payload: Any, view: memoryview, direct: bool) -> None:
        self.encoding = encoding
        self.payload = payload
        self.view = view
        self.direct = direct  # the sender writes some ranges itself, so pieces leave gaps
        self.filled = 0


class Receiver:
    def __init__(self, session: Session, flow: Flow, blocks: BlockCache) -> None:
        self._session = session
        self._flow = flow
        self._blocks = blocks
        self._assembly: Assembly | None = None
        self._spin_turn_ends = 0.0
        self.waiters = session.driver.waiters()
        self.error: Error | None = None  # raised once the inbox is empty
        flow.parked, flow.wake = self.waiters.parked, self.waiters.wake
        flow.report = self._give_credit

    def check(self) -> None:
        if self.error is not None and not self._flow.unread:
            raise self._session.reported(self.error)

    def interrupted(self, error: BaseException) -> None:
        """A message may have been taken and then lost, so none that is behind it may be read."""
        driver = self._session.driver
        driver.interrupted(error)
        if driver.failure is not None and not self._flow.discarding:
            self.close(driver.failure)

    async def wait(self) -> None:
        """Wait for a reason to look at the inbox again."""
        self.check()
        session, flow = self._session, self._flow
        if flow.unread:  # so it is only the turn that is over
            try:
                await session.outbox.end_turn()
            except BaseException:
                self.waiters.wake()  # this task may have been woken for that message
                raise
            return
        deadline = time.monotonic() + session.config.spin
        while (now := time.monotonic()) < deadline:
            if now > self._spin_turn_ends:
                await session.driver.pause()
                self._spin_turn_ends = time.monotonic() + _SPIN_TURN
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
        self.error = error
        self._flow.discard()
        self.waiters.wake_all()

    def _give_credit(self) -> None:
        count, cost = self._flow.collect_credit()
        self._session.outbox.post(pack(Kind.CREDIT, self._flow.id, cost, NUMBER.pack(count)))

    def peer_blocked(self) -> None:
        self._flow.peer_blocked = True
        if self._flow.taken and not self._flow.discarding:
            self._give_credit()

    def begin(self, frame: Frame) -> None:
        size, encoding, direct = frame.value, frame.flag, bool(frame.payload)
        self._flow.admit(size, encoding)
        if direct and not (self._session.link.direct_messages and size >= _POOL_FROM):
            raise ProtocolError("it asked to write a message directly where it cannot")
        as_bytes = encoding == MSGPACK or (encoding == RAW and not self._flow.wants_views)
        payload: Any
        if as_bytes and not direct:
            payload, view = blank_bytes(size)
        elif size < _POOL_FROM:
            view = memoryview(payload := bytearray(size))
        else:
            payload = self._blocks.take(size)
            view = payload.loan.view[:size]
        self._assembly = assembly = Assembly(encoding, payload, view, direct)
        self._flow.assembling = True
        if direct:
            (request,) = NUMBER.unpack(frame.payload)
            self._session.driver.spawn(lambda: self._offer_landing(assembly, request))

    async def _offer_landing(self, assembly: Assembly, request: int) -> None:
        link, loan = self._session.link, assembly.payload.loan
        await link.pin(loan)
        key = link.export(loan, 0) if self._assembly is assembly else b""
        self._session.outbox.post(pack(Kind.REPLY, request, payload=key))

    def locate_piece(self, offset: int, length: int) -> memoryview:
        assembly = self._assembly
        if assembly is None or not (assembly.direct or offset == assembly.filled):
            raise ProtocolError("it sent a piece of a message out of order")
        assembly.filled = offset + length
        return assembly.view[offset : offset + length]

    def commit(self) -> None:
        assembly = self._end_assembly()
        payload = assembly.payload
        if not assembly.direct and assembly.filled != len(assembly.view):
            raise ProtocolError("it committed a message with bytes missing")
        if isinstance(payload, Block):
            payload = self._blocks.lend(payload, len(assembly.view))
        self._flow.deliver(assembly.encoding, payload)

    def abandon(self) -> None:
        payload = self._end_assembly().payload
        if isinstance(payload, Block):
            self._blocks.give_back(payload)

    def _end_assembly(self) -> Assembly:
        assembly = self._assembly
        if assembly is None:
            raise ProtocolError("it ended a message that it had not begun")
        self.free()
        return assembly

    def free(self) -> None:
        self._assembly = None
        self._flow.assembling = False
