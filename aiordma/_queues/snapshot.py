"""Taking a value that the program has returned or yielded, and may change as soon as it runs."""

from typing import Any, Protocol

from .._base.raw import is_unshared
from .._memory.gpu import GpuMemory
from .._protocol.frames import Encoded, Snapshot
from .._session.session import Session
from .codec import Codec

_COPY_BELOW = 32 << 10  # quicker than finding out whether it is needed


def snapshot(message: Encoded) -> Snapshot:
    return Snapshot(message, _unshare)


def _unshare(parts: list[Any]) -> None:
    for index, part in enumerate(parts):
        if isinstance(part, GpuMemory):
            parts[index] = part.clone()
        elif isinstance(part, memoryview) and (len(part) < _COPY_BELOW or not is_unshared(part)):
            parts[index] = bytes(part)


class _Connection(Protocol):
    _session: Session


class Snapshots:
    """Takes values for a connection's queues of one type. Any one thread may use it."""

    def __init__(self, connection: _Connection, queue_name: str, kind: Any) -> None:
        self._codec = Codec(queue_name, kind, connection._session.same_long_double)

    def take(self, item: Any) -> Snapshot:
        """Drop every reference to `item` before freezing the result, and it may need no copy."""
        return snapshot(self._codec.encode(item))

    def copy(self, item: Any) -> Any:
        """`item` as a receiver would get it. It must not be on a GPU."""
        codec, message = self._codec, self._codec.encode(item)
        if isinstance(message, bytes):
            return codec.decoders[codec.encoding](message)
        return codec.decoders[message.encoding](bytearray().join(message.parts))
