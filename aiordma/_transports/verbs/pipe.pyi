from collections.abc import Callable

from ..._base.raw import Memory
from ..._protocol.frames import Part
from ..._rdma.binding import QP, Completion

RING_BYTES: int
SPARE_RECEIVES: int

class Pipe:
    posted: int
    closed: bool
    feed: Callable[[memoryview], object]
    writable: Callable[[], object]
    def __init__(
        self, memory: Memory, lkey: int, qp: QP, depth: int, post_failed: Callable[[OSError], None]
    ) -> None: ...
    def open(self, peer_address: int, rkey: int, peer_receives: int, largest_work: int) -> None: ...
    def close(self) -> None: ...
    def try_send(self, *parts: Part) -> int: ...
    def completed(self, completions: list[Completion]) -> None: ...
