"""What the kernel says of the network interfaces behind RoCE ports: their subnets and bonds."""

import ipaddress
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import sysfs

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def _folder(interface: str) -> Path:
    return sysfs.ROOT.parent / "net" / interface


def master(interface: str) -> str:
    """The bond or bridge that it is a member of, if any."""
    link = _folder(interface) / "master"
    return link.resolve().name if link.is_symlink() else ""


def bond_rate(interface: str) -> float:
    """In Gb/s, of all its members together. It is 0 for what is not a bond."""
    if not (interface and (_folder(interface) / "bonding").is_dir()):
        return 0
    speed = sysfs.read(_folder(interface) / "speed")
    return int(speed) / 1000 if speed.isdigit() else 0


def subnet(gid: sysfs.Gid) -> str:
    """The network that its address reaches with no router, as "10.0.1.0/24", if that is known."""
    address = ipaddress.ip_address(gid.address)
    if address.is_link_local:
        return ""
    found = [each for each in _networks(gid.interface, address.version) if address in each]
    return str(max(found, key=lambda each: each.prefixlen, default=""))


def _networks(interface: str, version: int) -> Iterator[_Network]:
    tables = sysfs.ROOT.parent.parent.parent / "proc/net"
    for line in sysfs.read_all(tables / ("route" if version == 4 else "if_inet6")).splitlines():
        with suppress(ValueError):  # the line of headings
            match line.split():
                case name, start, "00000000", _, _, _, _, mask, *_ if name == interface:
                    if int(mask, 16):
                        yield ipaddress.IPv4Network(f"{_ipv4(start)}/{_ipv4(mask)}")
                case address, _, length, _, _, name if name == interface:
                    yield ipaddress.IPv6Network((int(address, 16), int(length, 16)), strict=False)


def _ipv4(word: str) -> ipaddress.IPv4Address:
    """The kernel prints the four bytes as one number of this machine's."""
    return ipaddress.IPv4Address(int(word, 16).to_bytes(4, sys.byteorder))
