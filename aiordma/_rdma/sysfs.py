"""What the kernel says about RDMA devices. It needs no binding, and only it has GID types."""

import ipaddress
from pathlib import Path

import msgspec

ROOT = Path("/sys/class/infiniband")


class Gid(msgspec.Struct, frozen=True):
    """One entry of a port's GID table."""

    index: int
    address: str  # IPv4 where the entry is an IPv4-mapped address
    type: str  # "RoCE v2" or "IB/RoCE v1"
    interface: str


class Port(msgspec.Struct, frozen=True):
    """One port of a device."""

    number: int
    state: str  # "ACTIVE", "DOWN", "INIT" or "ARMED"
    link_layer: str  # "Ethernet" or "InfiniBand"
    rate: float  # Gb/s
    lid: int
    gids: tuple[Gid, ...]
    mtu: int | None = None  # None where the device cannot be opened


def read(path: Path) -> str:
    """The text of a file, or none: many entries exist and still refuse to be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _numbered(folder: Path) -> list[int]:
    return sorted(int(entry.name) for entry in folder.glob("[0-9]*"))


def device_names() -> list[str]:
    return sorted(entry.name for entry in ROOT.glob("*"))


def firmware(device: str) -> str:
    return read(ROOT / device / "fw_ver")


def bus(device: str) -> str:
    hardware = ROOT / device / "device"
    if not hardware.exists():
        return "virtual"
    hardware = hardware.resolve()
    # A card in a Thunderbolt enclosure is a PCI device that the kernel marks as removable.
    external = any(read(p / "removable") == "removable" for p in (hardware, *hardware.parents))
    native = (hardware / "subsystem").resolve().name == "thunderbolt"
    return "Thunderbolt" if external or native else "PCI"


def ports(device: str) -> list[Port]:
    folder = ROOT / device / "ports"
    return [_port(folder / str(number)) for number in _numbered(folder)]


def _port(folder: Path) -> Port:
    entries = (_gid(folder, index) for index in _numbered(folder / "gids"))
    return Port(
        number=int(folder.name),
        state=read(folder / "state").rpartition(" ")[2] or "UNKNOWN",
        link_layer=read(folder / "link_layer"),
        rate=float(read(folder / "rate").partition(" ")[0] or 0),
        lid=int(read(folder / "lid") or "0", 0),
        gids=tuple(gid for gid in entries if gid is not None),
    )


def _gid(port: Path, index: int) -> Gid | None:
    try:
        address = ipaddress.IPv6Address(read(port / f"gids/{index}"))
    except ValueError:
        return None
    if address in (ipaddress.IPv6Address("::"), ipaddress.IPv6Address("fe80::")):
        return None
    return Gid(
        index,
        str(address.ipv4_mapped or address),
        read(port / f"gid_attrs/types/{index}"),
        read(port / f"gid_attrs/ndevs/{index}"),
    )
