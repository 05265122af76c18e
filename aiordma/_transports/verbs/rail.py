"""A rail, and the signals by which the two sides manage lanes (queue pairs) and deep rings."""

from contextlib import ExitStack
from typing import Annotated

import msgspec

from ..._base.log import log, printable
from ..._base.raw import map_shared
from ..._loop import Driver
from ..._rdma import inventory
from ..._rdma.binding import LOCAL_WRITE, Route
from ..._rdma.device import OpenDevice
from ..link import PathStatistics
from .channel import Bits24, pin_in_order
from .path import Endpoint, current_form


class Rail:
    """A tested path from a local RDMA port, `near`, to one of the peer's, `far`."""

    def __init__(self, device: OpenDevice, near: Endpoint, far: Endpoint, route: Route) -> None:
        self.device = device
        self.near = near
        self.far = far
        self.route = route
        self.flush_target = 0, 0  # the address and key of a byte to read into, unless it is alone
        self.resting_until = 0.0  # after a fault, while other rails can serve
        self.is_automatic = False  # it is one of several that no setting named
        self.is_home = False  # all host memory uses it, and is not striped
        self.faster_rate = 0.0  # of this host's best card, if this is much slower; until warned of

    @property
    def speed(self) -> float:
        """Bytes a second, of the slower port. A software device has none, and gives 0."""
        return min(self.near.rate, self.far.rate) * 1e9 / 8

    def follow_gid(self, *, may_readdress: bool) -> bool:
        """Take up a change in the port's GID table. Returns whether the address is new."""
        near, config = self.near, self.route.config
        if near.gid_index is None:
            return False
        ports = inventory.current().ports(near.device, every_gid=config.gid_index is not None)
        now = current_form(near, ports, config)
        if may_readdress or now.gid == near.gid:
            self.near, self.route = now, self.route._replace(gid_index=now.gid_index)
        return self.near.gid != near.gid

    def follow_peer(self, gid: bytes) -> None:
        self.far = msgspec.structs.replace(self.far, gid=gid)
        self.route = self.route._replace(peer_gid=gid)

    def statistics(self, transferred_bytes: int) -> PathStatistics:
        return PathStatistics(
            device=self.near.device,
            port=self.near.port,
            gid_index=self.near.gid_index,
            address=self.near.address,
            peer_device=printable(self.far.device),
            peer_address=self.far.address,
            mtu=self.route.mtu,
            transferred_bytes=transferred_bytes,
        )


def warn_of_slow(rails: list[Rail], used: int) -> None:
    """Once for each slow card, when payload is about to take the rails with a bit in `used`."""
    for number, rail in enumerate(rails):
        if used >> number & 1 and rail.faster_rate:
            log(
                "warning",
                "using a slow RDMA card, since no faster one reaches the peer",
                card=f"{rail.near}, {rail.near.rate:g} Gb/s",
                fastest=f"{rail.faster_rate:g} Gb/s",
                remedy="run `aiordma doctor` with the peer's address",
            )
            for each in rails:
                if each.device is rail.device:
                    each.faster_rate = 0


async def pin_flush_target(driver: Driver, device: OpenDevice, undo: ExitStack) -> tuple[int, int]:
    memory = map_shared(1)
    region = await pin_in_order(driver, device, memory, LOCAL_WRITE)
    undo.callback(region.close)
    return memory._address, region.lkey


class _Tagged(msgspec.Struct, tag=str.lower, array_like=True):
    pass


class _Signal(_Tagged):
    lane: int  # numbered by the side that reads and writes through it


class Open(_Signal):
    """Asks the memory's owner for a queue pair on `rail`, connected to this one."""

    rail: Annotated[int, msgspec.Meta(ge=0)]
    number: Bits24
    psn: Bits24


class Accept(_Signal):
    """The owner's answer to `Open`: the queue pair that it made."""

    number: Bits24
    psn: Bits24


class Close(_Signal):
    """The side that opened the lane has destroyed its end."""


class Closed(_Signal):
    """The owner has destroyed its end, or could not make one."""

    fenced: bool = False


class Readdress(_Tagged):
    """The sender's end of `rail` has another address, for lanes from now on."""

    rail: Annotated[int, msgspec.Meta(ge=0)]
    gid: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]


class Avoid(_Tagged):
    """The rails with a bit in `rails` fail the sender. It wants a `NewKey`, unless `grant` is 0."""

    rails: Annotated[int, msgspec.Meta(ge=0)]
    grant: int


class NewKey(_Tagged):
    """The owner's answer to `Avoid`: a further key to the same memory, or an empty one."""

    grant: int
    key: bytes


class Moved(_Tagged):
    """What the sender has read and written of all of the receiver's grants, directly."""

    bytes_read: Annotated[int, msgspec.Meta(ge=0)]
    bytes_written: Annotated[int, msgspec.Meta(ge=0)]
    wants_answer: bool


class MovedSeen(_Tagged):
    """The answer to `Moved`."""


class RingSignal(_Tagged):
    """Between the two ends of a deep ring. It is void once the channel has moved again."""

    moves: int


class Grow(RingSignal):
    """Asks for a deep ring of up to `size` bytes, for the sender's frames."""

    size: int


class Grown(RingSignal):
    """The answer to `Grow`. A `size` of 0 declines."""

    size: int = 0
    address: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] = 0
    rkey: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] = 0


class Shrink(RingSignal):
    """The sender has made its last write into the deep ring."""


_LaneSignal = Open | Accept | Close | Closed | Readdress | Avoid | NewKey | Moved | MovedSeen
Signal = _LaneSignal | Grow | Grown | Shrink
