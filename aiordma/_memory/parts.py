"""Memory in several parts: taking a list apart, and finding which parts to pin together."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from .._base.errors import ClosedError, UnusableMemoryError
from .._base.interruptions import raise_if_from_signal
from .._base.raw import Closable
from .gpu import GpuMemory
from .views import Flat, allocation_of, covering, flat_view, start_of

_SMALL_GAP = 64 << 10  # pinning this much between two parts is cheaper than a second region


def is_in_parts(memory: object) -> bool:
    """A `Buffer` that is closed has no parts left, and is refused as any closed one is."""
    if isinstance(memory, Closable):
        return memory._parts is not None and memory._anchor is not None
    return isinstance(memory, list | tuple)


def parts_of(memory: Any) -> list[Any]:
    """The items of a list. A `Buffer` that was made of a list stands for its own parts."""
    if isinstance(memory, Closable):
        memory = [memory]
    elif not any(issubclass(kind, Closable) for kind in set(map(type, memory))):
        return list(memory)
    parts: list[Any] = []
    for item in memory:
        if not (isinstance(item, Closable) and is_in_parts(item)):
            parts.append(item)
            continue
        try:
            for part in item._parts or ():
                parts.append(part.for_caller() if isinstance(part, GpuMemory) else part)
        except UnusableMemoryError as error:
            raise blame_part(error, len(parts)) from None
    return parts


def flat_views(memory: Any, *, in_place: bool = False) -> list[Flat]:
    """`flat_view` of each part."""
    views: list[Flat] = []
    for part in parts_of(memory):
        try:
            views.append(flat_view(part, in_place=in_place))
        except (TypeError, ValueError) as error:
            index = len(views)
            views.clear()  # or the traceback would keep those parts from being closed or resized
            raise blame_part(error, index) from None
    return views


def blame_part(error: Exception, index: int) -> Exception:
    raise_if_from_signal(error)
    kind = next((k for k in (TypeError, ClosedError) if isinstance(error, k)), UnusableMemoryError)
    return kind(f"part {index} of the list: {error}")


def gathered(views: Sequence[Flat]) -> Iterator[tuple[Flat, list[int]]]:
    """For each run of `views` that lie near each other in one allocation: all of it, and indexes.

    A region costs a call to the kernel and an entry in the card's cache, whatever its size.
    """
    by_allocation: dict[Hashable, list[tuple[int, int, int]]] = {}
    for index, view in enumerate(views):
        start, allocation = start_of(view), allocation_of(view)
        key = index if allocation is None else (allocation, view.readonly)
        by_allocation.setdefault(key, []).append((start, start + len(view), index))
    for ranges in by_allocation.values():
        for start, end, members in _runs(sorted(ranges)):
            lowest = views[members[0]]
            yield lowest if len(lowest) == end - start else covering(lowest, end - start), members


def _runs(ranges: list[tuple[int, int, int]]) -> Iterator[tuple[int, int, list[int]]]:
    first, last, _ = ranges[0]
    members: list[int] = []
    for start, end, index in ranges:
        if start - last > max(end - start, _SMALL_GAP):
            yield first, last, members
            first, members = start, []
        last = max(last, end)
        members.append(index)
    yield first, last, members
