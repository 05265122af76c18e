"""The memory of a waiting `recv`, laid out so that a large message can arrive straight in it."""

from collections.abc import Iterable, Iterator
from itertools import chain

from .._memory import borrow, copying
from .._memory.views import Flat
from .._protocol.announcement import Range
from .._session.filling import Filling
from .encoder import ALIGNMENT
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


class Placement(Filling):
    """Where the bytes of one such message go. An offset in `loan` is one in the message."""

    def __init__(self, views: list[Flat]) -> None:
        super().__init__(borrow(views, True))

    def finish_writing(self) -> None:
        """Once nothing more writes to `loan`, have all that was written be there."""
        self.is_lost = self.is_lost or not self.loan.is_intact()
        self.finish_write(whole=True)

    def contents(self, ranges: Iterable[Range]) -> Iterator[memoryview]:
        """A step at a time. Use each view before other tasks run."""
        return chain.from_iterable(
            copying.contents(self.loan, start, end - start) for start, end in ranges
        )

    def close(self) -> None:
        try:
            if self._gpu_writes is not None:
                self.finish_writing()
        finally:
            self.loan.close()
