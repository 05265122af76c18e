"""Endpoints, and the order in which a port's GIDs (its addresses) are tried for a connection.

`survey.py` calls `choices` for each local port, and `route` gives the settings of a pair of
endpoints. Nothing here opens a device or sends anything.

On RoCE the best is a v2 GID with the handshake socket's own address, then any routable v2 GID, then
v1, then link-local. On InfiniBand, addressing by LID comes before a global route header.
"""

import ipaddress
import math
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from ..._base.config import Config, VerbsConfig
from ..._base.log import printable
from ..._protocol.handshake import Record
from ..._rdma.binding import Route
from ..._rdma.sysfs import Gid, Port, is_soft_roce

MAX_ENDPOINTS = 32

# An endpoint's rank, from best to worst.
SAME_AS_HANDSHAKE, ROUTABLE, ROUTABLE_V1, LINK_LOCAL = range(4)
_ROUTED_INFINIBAND = "InfiniBand with a GRH"


class Endpoint(msgspec.Struct, frozen=True):
    """One address of one port of one device, with its limits. It is sent in the handshake."""

    device: Annotated[str, msgspec.Meta(max_length=64)]
    port: int
    fabric: Annotated[str, msgspec.Meta(max_length=64)]  # only equal fabrics can be paired
    rank: int
    gid_index: int | None
    gid: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    lid: Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)]
    mtu: Literal[256, 512, 1024, 2048, 4096]
    max_transfer: Annotated[int, msgspec.Meta(ge=4096)]
    max_rd_atomic: Annotated[int, msgspec.Meta(ge=1, le=255)]
    rate: Annotated[float, msgspec.Meta(ge=0, le=1e9)]  # Gb/s; 0 for a software device
    position: int  # of its card, in PCI order or in the settings' order
    subnet: Annotated[str, msgspec.Meta(max_length=64)]
    by_gpu: bool  # it shares a PCI switch with a GPU

    @property
    def address(self) -> str:
        if self.gid_index is None:
            return f"LID {self.lid}"
        gid = ipaddress.IPv6Address(self.gid)
        return str(gid.ipv4_mapped or gid)

    def __str__(self) -> str:
        return f"{printable(self.device)}:{self.port} ({self.address})"


Pair = tuple[Endpoint, Endpoint]  # ours, and the peer's


class Endpoints(Record, frozen=True):
    """A handshake record: one side's endpoints, and how it wants them used."""

    endpoints: Annotated[list[Endpoint], msgspec.Meta(max_length=MAX_ENDPOINTS)]
    named: Annotated[int, msgspec.Meta(ge=0, le=MAX_ENDPOINTS)]  # devices that its settings name
    frugal: bool  # host memory should use one card

    @property
    def has_several(self) -> bool:
        return len({endpoint.device for endpoint in self.endpoints}) > 1


class Choice(msgspec.Struct, frozen=True):
    """An entry of a port's GID table that is worth trying, or the port's LID."""

    fabric: str
    rank: int
    gid: Gid | None

    def gid_bytes(self) -> bytes:
        address = ipaddress.ip_address(self.gid.address if self.gid else "::")
        return address.packed if address.version == 6 else b"\0" * 10 + b"\xff\xff" + address.packed


def choices(port: Port, config: VerbsConfig, handshake_host: str) -> list[Choice]:
    """The best way to use `port` on each fabric. Raises LookupError with the reason for none."""
    infiniband = port.link_layer == "InfiniBand"
    if infiniband and config.gid_index is None:
        # Some ports, such as virtual functions, refuse a path that has no global route header.
        routed = [Choice(_ROUTED_INFINIBAND, ROUTABLE_V1, gid) for gid in port.gids[:1]]
        return [Choice("InfiniBand", ROUTABLE, None), *routed]
    gids = [gid for gid in port.gids if config.gid_index in (None, gid.index)]
    if not gids:
        which = "" if config.gid_index is None else f" at index {config.gid_index}"
        raise LookupError(f"the port has no GID{which}; give its interface an IP address")
    if infiniband:
        return [Choice(_ROUTED_INFINIBAND, ROUTABLE, gids[0])]
    best: dict[str, Choice] = {}
    for choice in sorted((_rate(gid, handshake_host) for gid in gids), key=lambda c: c.rank):
        best.setdefault(choice.fabric, choice)
    return list(best.values())


def _rate(gid: Gid, handshake_host: str) -> Choice:
    """Name a RoCE GID's fabric, and rank it. `handshake_host` is the handshake socket's address."""
    address = ipaddress.ip_address(gid.address)
    version_2 = gid.type == "RoCE v2"
    if address.is_link_local:
        rank = LINK_LOCAL + (not version_2)
    elif not version_2:
        rank = ROUTABLE_V1
    else:
        rank = SAME_AS_HANDSHAKE if gid.address == handshake_host else ROUTABLE
    scope = " link-local" if address.is_link_local else ""
    return Choice(f"RoCE v{1 + version_2} IPv{address.version}{scope}", rank, gid)


def distance(a: Endpoint, b: Endpoint) -> int:
    """In whole bytes, so that neighbours in one subnet count as equally near."""
    differing = int.from_bytes(a.gid) ^ int.from_bytes(b.gid)
    return max(1, (differing.bit_length() + 7) // 8)


def current_form(endpoint: Endpoint, ports: list[Port], config: VerbsConfig) -> Endpoint:
    """`endpoint` as its device's `ports` are now: the same address if it is left, or else the best
    of the same fabric. With neither, it is unchanged.
    """
    for port in ports:
        if port.number == endpoint.port:
            same = tuple(gid for gid in port.gids if gid.address == endpoint.address)
            for gids in (same, port.gids):
                with suppress(LookupError):
                    for choice in choices(replace(port, gids=gids), config, ""):
                        if choice.gid and choice.fabric == endpoint.fabric:
                            gid = choice.gid_bytes()
                            return replace(endpoint, gid_index=choice.gid.index, gid=gid)
    return endpoint


def route(ours: Endpoint, theirs: Endpoint, config: Config) -> Route:
    """The settings for queue pairs between two endpoints, within the limits of both."""
    verbs = config.verbs
    # Half of peer_timeout for all the tries, since a card may round each wait up.
    each_try = config.peer_timeout / 2 / (verbs.retry_count + 1)
    fitting = min(max(math.floor(math.log2(each_try / 4.096e-6)), 10), 20)
    mtu, largest = min(ours.mtu, theirs.mtu), min(ours.max_transfer, theirs.max_transfer)
    if ours.gid != theirs.gid and not ours.rate and is_soft_roce(ours.device):
        # Soft-RoCE resets its count of retries only at an acknowledgement, which comes at the end
        # of a work request. So a long request runs out of retries under loss or reordering, however
        # steadily it advances. Four packets get through even if each try delivers only one.
        largest = max(4 * mtu, 4096)
    return Route(
        port=ours.port,
        gid_index=ours.gid_index,
        peer_gid=theirs.gid,
        peer_lid=theirs.lid,
        mtu=mtu,
        timeout=verbs.timeout or fitting,
        max_rd_atomic=min(ours.max_rd_atomic, theirs.max_rd_atomic),
        largest_work=largest,
        config=verbs,
    )
