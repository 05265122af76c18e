"""The card's resources for one connection's frames: a queue pair, its completions and a ring."""

from contextlib import ExitStack
from typing import Annotated

import msgspec

from ..._base.raw import map_memory
from ..._loop import Driver
from ..._protocol.frames import OVERHEAD
from ..._protocol.handshake import Record
from ..._rdma import binding
from ..._rdma.binding import Handle, Route
from ..._rdma.device import OpenDevice
from ..._rdma.regions import Pinned
from .completions import CompletionQueue, destroy, halt, new_psn
from .pipe import RING_BYTES, SPARE_RECEIVES, Pipe

MAX_PIECE = RING_BYTES // 3 - OVERHEAD

# mlx5 then has send entries of 320 bytes, and the default depth of them fits in 32 KiB.
_INLINE = 124

Bits24 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]


class ChannelEnd(Record, tag="wireend", frozen=True):
    """A handshake record: how to connect to one side's channel, and write into its ring.

    Its tag is part of the wire format.
    """

    number: Bits24
    psn: Bits24
    address: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    rkey: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
    receives: Annotated[int, msgspec.Meta(ge=32, le=8192)]


class FrameChannel:
    """Makes and owns what a `Pipe` sends frames through.

    `setup.py` makes one to test each path, and `VerbsLink` keeps the first that works. Closing it
    destroys the queue pair before it unpins the ring, so the card never touches freed memory.
    """

    def __init__(self, driver: Driver, device: OpenDevice, cq_depth: int) -> None:
        limits = device.context.limits
        depth = min((min(cq_depth, limits.max_cq_depth) - 1) // 2, limits.max_queue_depth)
        memory = map_memory(2 * RING_BYTES)
        with ExitStack() as undo:
            access = binding.LOCAL_WRITE | binding.REMOTE_WRITE
            region = Pinned(device, memory._address, len(memory), access, memory)
            undo.callback(region.close)
            self.completions = CompletionQueue(driver, device, 2 * depth)
            undo.callback(self.completions.close)
            try:
                self.qp = device.context.create_qp(self.completions.cq, depth, depth, _INLINE)
            except OSError:  # no call tells how much a card can send inline
                self.qp = device.context.create_qp(self.completions.cq, depth, depth, 0)
            undo.callback(destroy, self.qp)
            undo.callback(halt, self.qp)
            self._teardown = undo.pop_all()
        self.pipe = Pipe(memory, region.lkey, self.qp, depth, self.completions.fail_soon)
        self.completions.completed = self.pipe.completed
        receives = depth - SPARE_RECEIVES
        self.end = ChannelEnd(self.qp.number, new_psn(), memory._address, region.rkey, receives)

    def connect(self, route: Route, peer: ChannelEnd) -> None:
        self.qp.connect(route, self.end.psn, Handle(peer.number, peer.psn))
        self.pipe.open(peer.address, peer.rkey, peer.receives, route.largest_work)

    def close(self) -> None:
        self.pipe.close()
        self.completions.unwatch()
        self._teardown.close()
