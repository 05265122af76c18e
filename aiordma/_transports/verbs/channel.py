"""The card's resources for one connection's frames: a queue pair and a ring."""

from functools import partial
from typing import Annotated

import msgspec

from ..._base.raw import Memory, map_shared
from ..._loop import Driver, Flag, off_loop
from ..._protocol.handshake import Record
from ..._rdma import binding
from ..._rdma.binding import Handle, Route
from ..._rdma.device import OpenDevice
from ..._rdma.regions import Pinned
from .pipe import MOST_RECEIVES, RING_BYTES, SPARE_RECEIVES, Pipe
from .queue_pair import QueuePair

# mlx5 then has send entries of 320 bytes, and the default depth of them fits in 32 KiB.
_INLINE = 124
RING_ACCESS = binding.LOCAL_WRITE | binding.REMOTE_WRITE

Bits24 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]


class ChannelEnd(Record, frozen=True):
    """A handshake record: how to connect to one side's channel, and write into its ring."""

    number: Bits24
    psn: Bits24
    address: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    rkey: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
    receives: Annotated[int, msgspec.Meta(ge=40, le=MOST_RECEIVES)]


class FrameChannel:
    """Makes and owns what a `Pipe` sends frames through.

    `setup.py` makes one to test each path, and `VerbsLink` keeps the first that works. Closing it
    destroys the queue pair before it unpins the ring, so the card never touches freed memory.
    `failover.py` can move it to another device, with the same pipe and ring.
    """

    def __init__(
        self, driver: Driver, device: OpenDevice, cq_depth: int, memory: Memory, region: Pinned
    ) -> None:
        self._driver = driver
        self._cq_depth = cq_depth
        self._memory: Memory | None = memory
        self._regions: list[Pinned] = []
        self.pipe = Pipe(driver, memory, 0, 0)
        self._attach(device, memory, region)

    def _attach(self, device: OpenDevice, memory: Memory, region: Pinned) -> None:
        limits = device.context.limits
        depth = min((min(self._cq_depth, limits.max_cq_depth) - 1) // 2, limits.max_queue_depth)
        depth = min(depth, MOST_RECEIVES + SPARE_RECEIVES)
        self._regions.append(region)
        self.pipe.lkey, self.pipe.depth = region.lkey, depth
        self.queue_pair = QueuePair(self._driver, device, self.pipe, depth, depth, _INLINE)
        receives = depth - SPARE_RECEIVES
        self.end = ChannelEnd(*self.queue_pair.handle, memory._address, region.rkey, receives)

    @classmethod
    async def open(cls, driver: Driver, device: OpenDevice, cq_depth: int) -> "FrameChannel":
        memory = map_shared(2 * RING_BYTES)
        region = await pin_in_order(driver, device, memory, RING_ACCESS)
        try:
            return cls(driver, device, cq_depth, memory, region)
        except OSError:
            region.close()
            raise

    async def connect(self, route: Route, peer: ChannelEnd) -> None:
        failures: list[OSError | None] = []
        connected = Flag(self._driver)

        def done(failure: OSError | None) -> None:
            failures.append(failure)
            connected.set()

        self.queue_pair.connect(route, Handle(peer.number, peer.psn), done)
        await connected.wait()
        if (failure := failures.pop()) is not None:
            raise failure
        inline = self.queue_pair.qp.max_inline
        self.pipe.open(peer.address, peer.rkey, peer.receives, route.largest_work, inline)

    async def move_to(self, device: OpenDevice) -> None:
        """Get a new queue pair and `end` there, which `connect` needs next."""
        self.detach()  # first, so that moving needs no more locked memory
        if (memory := self._memory) is not None:
            region = await pin_in_order(self._driver, device, memory, RING_ACCESS)
            if not self.pipe.closed:
                return self._attach(device, memory, region)
            region.close()
        raise OSError("the channel is closed")

    def close(self) -> None:
        self.pipe.close()
        self.detach()
        self._memory = None

    def detach(self) -> None:
        """Give up the queue pair and the pin. From then on nothing more arrives in the ring."""
        self.queue_pair.close()
        while self._regions:
            self._regions.pop().close()


async def pin_in_order(driver: Driver, device: OpenDevice, memory: Memory, access: int) -> Pinned:
    """Pin memory that tells of payload having arrived, and so never has relaxed ordering.

    It is from `map_shared`, which any kernel leaves with the card in a fork.
    """
    pin = partial(pin_now, device, memory, access)
    return await off_loop(pin, Pinned.close, driver=driver)


def pin_now(device: OpenDevice, memory: Memory, access: int) -> Pinned:
    """The same, for a thread."""
    with device.kept_open():
        return Pinned(device, memory._address, len(memory), access, memory)
