"""The public `devices`: what sysfs says of each device, and its limits if it can be opened."""

from contextlib import suppress

import msgspec

from .._base.config import VerbsConfig
from . import sysfs
from .device import OpenDevice
from .sysfs import Port


class Device(msgspec.Struct, frozen=True):
    """An RDMA device. Get one from `devices`.

    Attributes:
        bus: ``"PCI"``, ``"Thunderbolt"`` or ``"virtual"``.
        max_region: The most bytes that it can pin as one, or `None` if it cannot be opened.
    """

    name: str
    firmware: str
    bus: str
    ports: tuple[Port, ...]
    max_region: int | None = None


def devices() -> list[Device]:
    """List the RDMA devices of this machine. The list is empty where there is none."""
    return [_describe(name) for name in sysfs.device_names()]


def _describe(name: str) -> Device:
    ports = tuple(sysfs.ports(name, every_gid=True))
    max_region = None
    with suppress(OSError):
        device = OpenDevice.acquire(VerbsConfig(), name)
        try:
            max_region = device.context.limits.max_region
            ports = tuple(
                msgspec.structs.replace(port, mtu=device.context.query(port.number).mtu)
                for port in ports
            )
        finally:
            device.release()
    return Device(name, sysfs.firmware(name), sysfs.bus(name), ports, max_region)
