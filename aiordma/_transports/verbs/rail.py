"""One proven path, and the frames that open and close lanes on it."""

from typing import Annotated

import msgspec

from ..._rdma.binding import Route
from ..._rdma.device import OpenDevice
from ..link import PathStatistics
from .channel import Bits24
from .path import Endpoint


class Rail:
    def __init__(self, device: OpenDevice, near: Endpoint, far: Endpoint, route: Route) -> None:
        self.device = device
        self.near = near
        self.far = far
        self.route = route
        self.transferred_bytes = 0
        self.resting_until = 0.0  # after a fault, while other rails can serve

    def statistics(self) -> PathStatistics:
        return PathStatistics(
            device=self.near.device,
            port=self.near.port,
            gid_index=self.near.gid_index,
            address=self.near.address,
            peer_address=self.far.address,
            mtu=self.route.mtu,
            transferred_bytes=self.transferred_bytes,
        )


class _Signal(msgspec.Struct, tag=str.lower, array_like=True):
    lane: int  # numbered by the side that reads and writes through it


class Open(_Signal):
    rail: Annotated[int, msgspec.Meta(ge=0)]
    number: Bits24
    psn: Bits24


class Accept(_Signal):
    number: Bits24
    psn: Bits24


class Close(_Signal):
    """The initiator has destroyed its end."""


class Closed(_Signal):
    """The owner has destroyed its end, or could not make one."""

    fenced: bool = False


Signal = Open | Accept | Close | Closed
