"""A rail, and the signals by which the two sides open and close lanes (queue pairs) on it."""

from typing import Annotated

import msgspec

from ..._rdma.binding import Route
from ..._rdma.device import OpenDevice
from ..link import PathStatistics
from .channel import Bits24
from .path import Endpoint


class Rail:
    """A tested path from a local RDMA port, `near`, to one of the peer's, `far`."""

    def __init__(self, device: OpenDevice, near: Endpoint, far: Endpoint, route: Route) -> None:
        self.device = device
        self.near = near
        self.far = far
        self.route = route
        self.flush_target = 0, 0  # the address and key of a byte to read into, unless it is alone
        self.resting_until = 0.0  # after a fault, while other rails can serve

    def statistics(self, transferred_bytes: int) -> PathStatistics:
        return PathStatistics(
            device=self.near.device,
            port=self.near.port,
            gid_index=self.near.gid_index,
            address=self.near.address,
            peer_address=self.far.address,
            mtu=self.route.mtu,
            transferred_bytes=transferred_bytes,
        )


class _Signal(msgspec.Struct, tag=str.lower, array_like=True):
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


Signal = Open | Accept | Close | Closed
