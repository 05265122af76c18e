"""A large message on its way in, as `outgoing.py` sends it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from .._base.errors import ProtocolError
from .._base.raw import blank_bytes
from .._memory import Loan, borrow
from .._memory.blocks import Block, BlockCache
from .._protocol.announcement import Announcement, Range
from .._protocol.frames import LOST, Destination, Kind, pack
from .._protocol.inflow import Inflow
from .._session.requests import DECLINED, DONE
from .._session.session import Session
from .._transports.direct import Started
from .fetch import fetch
from .placement import Placement

BLOCK_FROM = 128 << 10  # a smaller message gets fresh memory, and not a reused block
_REPLY = Kind.REPLY.value
_NOWHERE = memoryview(b"")


class Incoming:
    """Gets one message's bytes into place. Nothing of it is seen until its sender commits it.

    Its memory is either its own, from `find_memory`, or the `placement` that a waiting call gave.
    Once it has some, it fetches what the sender has referred to, and answers. Pieces then bring
    all that is missing, in order.

    Attributes:
        fetching: Until that is idle, the memory is being written to.
        on_dropped: Called if it is abandoned, once it is done with its placement.
    """

    def __init__(
        self,
        session: Session,
        flow: Inflow,
        blocks: BlockCache,
        size: int,
        encoding: int,
        said: Announcement,
    ) -> None:
        self.size = size
        self.encoding = encoding
        self.said = said
        self.is_committed = self.is_abandoned = False
        self.placement: Placement | None = None
        self.fetching: Started | None = None
        self.on_dropped: Callable[[], object] | None = None
        self._session = session
        self._flow = flow
        self._blocks = blocks
        self._is_answer_due = bool(said.ranges)
        self._missing = _all_but((), size)  # the last is the next
        self._block: Block | None = None
        self._payload: Any = None  # what is delivered, if not a block
        self._view = _NOWHERE  # of either, and perhaps longer than the message

    def find_memory(self) -> None:
        size, direct = self.size, self._session.references
        # A card needs pinned memory, which a block stays from one message to the next.
        by_card = self._is_answer_due and direct is not None and direct.uses_a_card
        if not (by_card or self._flow.needs_writable(self.encoding)):
            self._payload, self._view = self._blocks.making_room(partial(blank_bytes, size))
        elif size < BLOCK_FROM:
            self._payload = bytearray(size)
            self._view = memoryview(self._payload)
        else:
            self._block = self._blocks.take(size)
            self._view = self._block.view
        if self._is_answer_due:
            self._fetch(borrow(self._view, True) if self._block is None else self._block.loan)

    def use(self, placement: Placement) -> None:
        self.placement = placement
        if placement.loan.gpu is not None:
            self._session.gpu_path = "staged"  # unless a card fetches it
        if self._is_answer_due:
            placement.has_written = True
            self._fetch(placement.loan)

    def _fetch(self, local: Loan) -> None:
        self.fetching = started = fetch(self._session, self.said, local)
        if started.is_idle:
            self._fetched()
        else:
            started.on_idle = self._fetched

    def _fetched(self) -> None:
        started, self.fetching = self.fetching, None
        assert started is not None
        if self.is_abandoned:
            return self._drop()
        is_whole = started.error is None and not started.is_declined
        if is_whole:
            self._missing = _all_but(self.said.ranges, self.size)
        self._answer(DONE if is_whole else DECLINED)

    def _answer(self, flag: int) -> None:
        self._is_answer_due = False
        self._session.outbox.post(pack(_REPLY, self.said.request, 0, b"", flag))

    def locate(self, offset: int, length: int) -> Destination:
        """For a piece, which must be the next."""
        if offset + length > self.size:
            raise ProtocolError("it sent data past the end of its destination")
        start, end = self._missing[-1] if self._missing else (-1, -1)
        if self._is_answer_due or offset != start or offset + length > end:
            raise ProtocolError("it sent a piece of a message out of order")
        if offset + length == end:
            self._missing.pop()
        else:
            self._missing[-1] = offset + length, end
        if self.placement is not None:
            return self.placement.locate(offset, length)
        return self._own(offset, length)

    def _own(self, offset: int, length: int) -> Destination:
        return None if self._view is _NOWHERE else self._view[offset : offset + length]

    def commit(self) -> None:
        if self._is_answer_due or self._missing:
            raise ProtocolError("it committed a message with bytes missing")
        self.is_committed = True
        if self._block is not None:
            self._payload = self._blocks.lend(self._block, self.size)
        if self._payload is None:  # the call that has it takes this, or else puts it right
            self._flow.deliver(LOST, range(self.size))
        else:
            self._flow.deliver(self.encoding, self._payload)

    def abandon(self) -> None:
        self.is_abandoned = True
        if self.fetching is None:
            self._drop()
        else:
            self.fetching.stop()

    def _drop(self) -> None:
        if self._is_answer_due:  # the sender keeps its memory pinned until it hears
            self._answer(DECLINED)
        if self._block is not None and not self._session.freed.is_set:
            self._blocks.give_back(self._block)
        self._block, self._payload, self._view = None, None, _NOWHERE
        if self.on_dropped is not None:
            self.on_dropped()

    def stop_fetching(self) -> Started | None:
        """For a call that is ending. Wait until what this returns is idle, and then `move_out`."""
        if (started := self.fetching) is not None:
            started.on_idle = None
            started.stop()
        return started

    def move_out(self, placement: Placement, queue_id: int) -> Iterator[None]:
        """Steps that give it memory of its own in place of its placement, and copy what has come.

        Unless they all succeed, the message is lost. The caller holds the queue meanwhile.
        """
        self.placement = self.fetching = None
        session = self._session
        is_cut_off = session.driver.failure or (session.error and not self.is_committed)
        if is_cut_off or self._flow.is_discarding or self.is_abandoned:
            if not (self.is_committed or self.is_abandoned):
                session.parser.skip(Kind.PIECE, queue_id)
            return self._drop()
        if self._is_answer_due:  # so the sender still has it all
            try:
                return self.find_memory()
            except OSError:
                self._answer(DECLINED)  # or its sender would wait for good
                raise
        missing = self._missing[::-1]
        try:
            placement.finish_writing()
            memory = self._blocks.for_good(self.size)
            self._view = view = memoryview(memory)
        finally:
            if not self.is_committed:
                session.parser.relocate(Kind.PIECE, queue_id, partial(self._rest_of_piece, missing))
        for start, end in _all_but(missing, self.size):
            for step in placement.contents([(start, end)]):
                view[start : start + len(step)] = step
                start += len(step)
                yield
        if not (placement.is_lost or self.is_abandoned):
            self._payload = memory
            if self.is_committed and not self._flow.is_discarding:
                self._flow.replace_oldest(self.encoding, memory)

    def _rest_of_piece(self, missing: list[Range], offset: int, length: int) -> Destination:
        """Not a closure: compiled, that would be a cycle, which kept the placement's memory."""
        missing.insert(0, (offset, offset + length))
        return self._own(offset, length)


def _all_but(ranges: Iterable[Range], size: int) -> list[Range]:
    """What they leave out of a message, from its end to its start."""
    rest, reached = [], 0
    for start, end in (*ranges, (size, size)):
        if reached < start:
            rest.append((reached, start))
        reached = end
    return rest[::-1]
