"""Memory in several parts: taking a list apart, and naming the part at fault."""

from typing import Any

from .._base.errors import ClosedError, UnusableMemoryError
from .._base.interruptions import raise_if_from_signal
from .._base.raw import Closable
from .gpu import GpuMemory
from .views import Flat, flat_view


def is_in_parts(memory: object) -> bool:
    """A `Buffer` that is closed has no parts left, and is refused as any closed one is."""
    if isinstance(memory, Closable):
        return memory._parts is not None and memory._anchor is not None
    return isinstance(memory, (list, tuple))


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
