"""The large messages that have begun on one queue, and choosing the memory for each."""

from collections import OrderedDict, deque
from typing import Protocol

from .._base.errors import ProtocolError
from .._loop import Stop, nothing
from .._memory.blocks import BlockCache
from .._protocol import announcement
from .._protocol.frames import Destination, Frame
from .._protocol.inflow import Inflow
from .._session.session import Session
from .incoming import BLOCK_FROM, Incoming

_NEXT_CALL_SECONDS = 0.001


class Call(Protocol):
    """A `recv` that waits with memory of its own."""

    def place(self, message: Incoming) -> bool:
        """Have the message, which is the next, arrive in that memory if it can."""


class Assembler:
    """The `Router` calls it with the peer's frames. PIECE, COMMIT and ABANDON mean the oldest.

    A message that comes as bytes has credit, and gets memory as it begins. One that comes by
    reference waits until the window has room. It also waits a moment for the next call if the
    program receives into its own memory, since that saves a copy.

    Attributes:
        calls: An ordered set of those that wait.
    """

    def __init__(self, session: Session, flow: Inflow, blocks: BlockCache) -> None:
        self.calls: OrderedDict[Call, None] = OrderedDict()
        self.peers_id = 0
        self._session = session
        self._flow = flow
        self._blocks = blocks
        self._open: deque[Incoming] = deque()
        self._without_memory: deque[Incoming] = deque()  # the last of those
        self._expects_a_call = False
        self._stop_timer: Stop = nothing

    def begin(self, frame: Frame) -> None:
        session, size, encoded = self._session, frame.value, frame.payload
        if session.prefaces.collected:
            encoded = session.prefaces.take() + encoded
        said = announcement.decode(encoded, size) if encoded else announcement.Announcement()
        if said.ranges and session.references is None:
            raise ProtocolError("it sent a reference, which this transport cannot follow")
        self._flow.begin_large_message(size, frame.flag, bool(said.ranges))
        message = Incoming(session, self._flow, self._blocks, size, frame.flag, said)
        self.peers_id = frame.id
        self._open.append(message)
        if said.ranges:
            self._without_memory.append(message)
            self.advance()
        else:
            self._give_memory(message)

    def advance(self) -> None:
        """Call it whenever there may be room, or a call, for a reference that waits."""
        while self._without_memory and self._session.error is None:
            message = self._without_memory[0]
            if self._expects_a_call and not self._is_next_for_a_call(message):
                if self._stop_timer is nothing and not self._flow.is_held:
                    call_later = self._session.driver.call_later
                    self._stop_timer = call_later(_NEXT_CALL_SECONDS, self._no_call_came)
                return
            if not self._flow.take_room(message.size):
                return
            self._give_memory(self._without_memory.popleft())

    def _is_next_for_a_call(self, message: Incoming) -> bool:
        flow = self._flow
        return bool(self.calls) and message is self._open[0] and not (flow.unread or flow.is_held)

    def _give_memory(self, message: Incoming) -> None:
        is_placeable = message.size >= BLOCK_FROM and self._is_next_for_a_call(message)
        if not (is_placeable and next(iter(self.calls)).place(message)):
            message.find_memory()

    def add_call(self, call: Call) -> None:
        self.calls[call], self._expects_a_call = None, True
        self._stop_timer()
        self._stop_timer = nothing
        self.advance()

    def _no_call_came(self) -> None:
        self._expects_a_call, self._stop_timer = False, nothing
        self.advance()

    def locate(self, offset: int, length: int) -> Destination:
        if not self._open:
            raise ProtocolError("it sent a piece of a message out of order")
        return self._open[0].locate(offset, length)

    def commit(self) -> None:
        self._end_oldest().commit()
        self.advance()

    def abandon(self) -> None:
        (message := self._end_oldest()).abandon()
        self._flow.refund(message.size)
        self.advance()

    def _end_oldest(self) -> Incoming:
        if not self._open:
            raise ProtocolError("it ended a message that it had not begun")
        message = self._open.popleft()
        has_room = len(self._without_memory) <= len(self._open)
        if not has_room:
            self._without_memory.popleft()
        self._flow.end_large_message(message.size, has_room)
        return message

    def free(self) -> None:
        self._stop_timer()
        while self._open:
            (message := self._end_oldest()).abandon()
            self._flow.refund(message.size)
