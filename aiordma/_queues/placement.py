"""A large message that arrives straight in the memory of a waiting `recv`.

That call may be cancelled at any point, and must then leave both its memory alone and the message
whole. So a placement can *move out*: later bytes go to new memory, and those that have arrived are
copied there, a step at a time. A step that new bytes are about to land on is copied first.
"""

from collections.abc import Iterator
from itertools import chain

from .._base.errors import UnusableMemoryError
from .._base.raw import Memory
from .._memory import borrow, copying, staging
from .._memory.copying import STEP
from .._memory.pins import gpu_route
from .._memory.spans import Layout
from .._memory.views import Flat
from .._protocol.frames import Destination
from .._session.session import Session
from .codec import ALIGNMENT
from .into import Place


def lay_out(places: list[Place], size: int, tail: bytes) -> tuple[list[Flat], list[Place]] | None:
    """Views that make up the whole message, end to end, and the places that repeat one of them.

    Padding and the `tail`, which has the body, get memory of ours. None if the message's arrays
    overlap or leave gaps, as those from aiordma never do.
    """
    ours = memoryview(bytearray(ALIGNMENT) + tail)
    views: list[Flat] = []
    repeats, end = [], 0
    in_order = sorted(places, key=lambda place: place.offset)
    for place in (*in_order, Place(size - len(tail), ours[ALIGNMENT:])):
        if views and place.offset + len(place.view) == end and len(place.view) == len(views[-1]):
            repeats.append(place)
        elif 0 <= place.offset - end < ALIGNMENT:
            views += ours[: place.offset - end], place.view
            end = place.offset + len(place.view)
        else:
            return None
    return [view for view in views if len(view)], repeats


class Placement:
    """Where the bytes of one such message go. An offset in `loan` is one in the message.

    Attributes:
        is_lost: The program freed the memory under it, or the message is no longer wanted. The
            rest of its bytes are dropped.
        was_written: Some of its bytes may be in the program's memory.
        moved_to: The message's new memory, once it has moved out.
    """

    def __init__(self, session: Session, views: list[Flat]) -> None:
        self.loan = borrow(views, True, remote=True)
        self.size = self.loan.nbytes
        self.is_lost = self.was_written = False
        self.moved_to: Memory | None = None
        self._session = session
        self._gpu_writes: staging.IncomingWrites | None = None
        self._has_card_writes = False
        self._written: set[int] = set()  # the steps that have bytes in `loan` and nowhere else

    @property
    def is_staged(self) -> bool:
        return self.moved_to is None and self.loan.gpu is not None

    def locate(self, offset: int, length: int) -> Destination:
        """Where that range goes. It must be filled before the next call."""
        steps = range(offset // STEP, -(-(offset + length) // STEP))
        if self.moved_to is not None:
            for step in self._written.intersection(steps):
                self._carry_over(step)
            return None if self.is_lost else memoryview(self.moved_to)[offset : offset + length]
        # A chunk for a GPU is copied later, along with ranges that came before.
        self._check(*(() if self.loan.gpu else (offset, length)))
        if self.is_lost:
            return None
        self._written.update(steps)
        self.was_written = True
        if (gpu := self.loan.gpu) is None:
            return self.loan.views(offset, length)
        if self._gpu_writes is None:
            self._gpu_writes = staging.IncomingWrites(gpu, self._session.link.max_piece)
        return self._gpu_writes.place(offset, length)

    def layout(self, offset: int, length: int) -> Layout | None:
        """The message's host memory, of which that range is about to be written. None if lost.

        Such writes are not noted: whoever makes them starts again if the message moves out.
        """
        if self.moved_to is None:
            self._check(offset, length)
            self.was_written = True
            return None if self.is_lost else self.loan.layout
        layout = Layout()
        layout.append(self.moved_to._address, self.size)
        return None if self.is_lost else layout

    def _check(self, *where: int) -> None:
        self.is_lost = self.is_lost or not self.loan.is_intact(*where)

    def all_may_be_written(self, *, by_card: bool) -> None:
        if self.moved_to is None:
            self._written.update(range(-(-self.size // STEP)))
            self.was_written = True
            self._has_card_writes |= by_card

    def finish_writing(self) -> None:
        """Once nothing more writes to `loan`, have all that was written be there."""
        self._check()
        writes, self._gpu_writes = self._gpu_writes, None
        if writes is not None:
            writes.finish(whole=not self.is_lost)
        if self.loan.gpu and not self.is_lost:
            self._session.gpu_path = (
                gpu_route(self.loan.pins) if self._has_card_writes else "staged"
            )
            if self._has_card_writes:
                self.loan.gpu.show_card_writes()

    def contents(self, places: list[Place]) -> Iterator[memoryview]:
        ranges = ((place.offset, len(place.view)) for place in places)
        return chain.from_iterable(copying.contents(self.loan, *each) for each in ranges)

    @property
    def is_moving(self) -> bool:
        return self.moved_to is not None and bool(self._written) and not self.is_lost

    def move_some(self) -> None:
        for _ in range(4):
            if self.is_moving:
                self._carry_over(next(iter(self._written)))

    def _carry_over(self, step: int) -> None:
        assert self.moved_to is not None
        offset, whole = step * STEP, memoryview(self.moved_to)
        try:
            for view in copying.contents(self.loan, offset, min(STEP, self.size - offset)):
                whole[offset : offset + len(view)] = view
                offset += len(view)
        except UnusableMemoryError:
            self.is_lost = True
        self._written.discard(step)

    def close(self) -> None:
        """Let go of the program's memory. Unless all has moved out, the message is lost."""
        self.is_lost |= self.moved_to is None or bool(self._written)
        self._written.clear()
        try:
            if self._gpu_writes is not None:
                self.finish_writing()
        finally:
            self.loan.close()
