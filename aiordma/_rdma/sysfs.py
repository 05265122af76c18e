"""What the kernel says about RDMA devices. It needs no binding, and only it has GID types."""

import ipaddress
from collections.abc import Iterator
from pathlib import Path

import msgspec

ROOT = Path("/sys/class/infiniband")

_MAX_GID_INDEX = 255  # a queue pair takes the index as one byte
_LONGEST_GAP = 16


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


def read(path: Path | str) -> str:
    """The text of a file, or none: many entries exist and still refuse to be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096).decode(errors="replace").strip()
    except OSError:
        return ""


def device_names() -> list[str]:
    return sorted(entry.name for entry in ROOT.glob("*"))


def firmware(device: str) -> str:
    return read(ROOT / device / "fw_ver")


def is_soft_roce(device: str) -> bool:
    return read(ROOT / device / "node_desc") == "rxe"


def bus(device: str) -> str:
    hardware = ROOT / device / "device"
    if not hardware.exists():
        return "virtual"
    hardware = hardware.resolve()
    # A card in a Thunderbolt enclosure is a PCI device that the kernel marks as removable.
    external = any(read(p / "removable") == "removable" for p in (hardware, *hardware.parents))
    native = (hardware / "subsystem").resolve().name == "thunderbolt"
    return "Thunderbolt" if external or native else "PCI"


def ports(device: str, *, every_gid: bool = False) -> list[Port]:
    folder = ROOT / device / "ports"
    numbers = sorted(int(entry.name) for entry in folder.glob("[0-9]*"))
    return [_port(folder / str(number), every_gid) for number in numbers]


def _port(folder: Path, every_gid: bool) -> Port:
    return Port(
        number=int(folder.name),
        state=read(folder / "state").rpartition(" ")[2] or "UNKNOWN",
        link_layer=read(folder / "link_layer"),
        rate=float(read(folder / "rate").partition(" ")[0] or 0),
        lid=int(read(folder / "lid") or "0", 0),
        gids=tuple(_gids(folder, every_gid)),
    )


def _gids(port: Path, every: bool) -> Iterator[Gid]:
    """Tables are long, slow to read, and filled from the start. But in a container the entries of
    other namespaces look empty, so the search stops early only after a routable one.
    """
    last = _MAX_GID_INDEX
    for index in range(_MAX_GID_INDEX + 1):
        if index > last:
            return
        text = read(f"{port}/gids/{index}")
        if not text.removeprefix("fe80").strip("0:"):
            continue
        address = ipaddress.IPv6Address(text)
        if not every and not address.is_link_local:
            last = index + _LONGEST_GAP
        yield Gid(
            index,
            str(address.ipv4_mapped or address),
            read(f"{port}/gid_attrs/types/{index}"),
            read(f"{port}/gid_attrs/ndevs/{index}"),
        )
