"""What the kernel says about RDMA devices. It needs no binding, and only it has GID types."""

import ipaddress
from collections.abc import Iterator
from pathlib import Path

import msgspec

ROOT = Path("/sys/class/infiniband")

_MAX_GID_INDEX = 255  # a queue pair takes the index as one byte
_LONGEST_GAP = 16


class Gid(msgspec.Struct, frozen=True):
    """One entry of a port's GID table.

    Attributes:
        address: It is written as IPv4 where the entry is an IPv4-mapped address.
        type: ``"RoCE v2"`` or ``"IB/RoCE v1"``.
    """

    index: int
    address: str
    type: str
    interface: str


class Port(msgspec.Struct, frozen=True):
    """One port of a device.

    Attributes:
        state: ``"ACTIVE"``, ``"DOWN"``, ``"INIT"`` or ``"ARMED"``.
        link_layer: ``"Ethernet"`` or ``"InfiniBand"``.
        rate: In Gb/s.
        mtu: It is `None` if the device cannot be opened.
    """

    number: int
    state: str
    link_layer: str
    rate: float
    lid: int
    gids: tuple[Gid, ...]
    mtu: int | None = None


def read(path: Path | str) -> str:
    """The text of a file, or none: many entries exist and still refuse to be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096).decode(errors="replace").strip()
    except OSError:
        return ""


def read_all(path: Path | str) -> str:
    """The same for a file that may be longer than a page, as those in /proc are."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def device_names() -> list[str]:
    return sorted(entry.name for entry in ROOT.glob("*"))


def firmware(device: str) -> str:
    return read(ROOT / device / "fw_ver")


def is_soft_roce(device: str) -> bool:
    return read(ROOT / device / "node_desc") == "rxe"


def is_iwarp(device: str) -> bool:
    return read(ROOT / device / "node_type").endswith("RNIC")


def subnet_manager(device: str, port: int) -> int:
    """Its LID, which all the ports of one InfiniBand subnet agree on. It is 0 if unknown."""
    return int(read(ROOT / device / f"ports/{port}/sm_lid") or "0", 0)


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


def has_changed(device: str, port: Port) -> bool:
    """A cheap check: its state, its addresses, and the entry that a new address would take."""
    folder = f"{ROOT}/{device}/ports/{port.number}"
    known = {gid.index: gid.address for gid in port.gids}
    free = min(set(range(len(known) + 1)) - set(known))
    if _state(folder) != port.state or (port.link_layer != "Ethernet" and _lid(folder) != port.lid):
        return True
    return any(_address(folder, index) != known.get(index) for index in (*known, free))


def _state(port: Path | str) -> str:
    return read(f"{port}/state").rpartition(" ")[2] or "UNKNOWN"


def _lid(port: Path | str) -> int:
    return int(read(f"{port}/lid") or "0", 0)


def _port(folder: Path, every_gid: bool) -> Port:
    return Port(
        number=int(folder.name),
        state=_state(folder),
        link_layer=read(folder / "link_layer"),
        rate=float(read(folder / "rate").partition(" ")[0] or 0),
        lid=_lid(folder),
        gids=tuple(_gids(folder, every_gid)),
    )


def _address(port: Path | str, index: int) -> str | None:
    text = read(f"{port}/gids/{index}")
    if not text.removeprefix("fe80").strip("0:"):
        return None
    address = ipaddress.IPv6Address(text)
    return str(address.ipv4_mapped or address)


def _gids(port: Path, every: bool) -> Iterator[Gid]:
    """Tables are long, slow to read, and filled from the start. But in a container the entries of
    other namespaces look empty, so the search stops early only after a routable one.
    """
    last = _MAX_GID_INDEX
    for index in range(_MAX_GID_INDEX + 1):
        if index > last:
            return
        if (address := _address(port, index)) is None:
            continue
        if not every and not ipaddress.ip_address(address).is_link_local:
            last = index + _LONGEST_GAP
        yield Gid(
            index,
            address,
            read(f"{port}/gid_attrs/types/{index}"),
            read(f"{port}/gid_attrs/ndevs/{index}"),
        )
