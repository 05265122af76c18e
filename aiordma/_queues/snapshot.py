"""Taking a value that the program has returned or yielded, and may change as soon as it runs."""

from typing import Any

from .._base.raw import is_unshared
from .._memory.gpu import GpuMemory
from .._protocol.frames import Encoded, Snapshot

_COPY_BELOW = 32 << 10  # quicker than finding out whether it is needed


def snapshot(message: Encoded) -> Snapshot:
    return Snapshot(message, _unshare)


def _unshare(parts: list[Any]) -> None:
    for index, part in enumerate(parts):
        parts[index] = unshared(part)


def unshared(part: Any) -> Any:
    """A part of a message, or a copy of it if the program could still change it."""
    if isinstance(part, GpuMemory):
        return part.clone()
    if isinstance(part, memoryview) and (len(part) < _COPY_BELOW or not is_unshared(part)):
        return bytes(part)
    return part
