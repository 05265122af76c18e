"""The public `devices`: what sysfs says of each device, and its limits if it can be opened."""

from contextlib import suppress

import msgspec

from .._base.config import VerbsConfig
from . import sysfs
from .device import OpenDevice
from .sysfs import Port


class Device(msgspec.Struct, frozen=True):
    """An RDMA device."""

    name: str
    firmware: str
    bus: str  # "PCI", "Thunderbolt" or "virtual"
    ports: tuple[Port, ...]
    max_region: int | None = None  # in bytes; None where the device cannot be opened


def devices() -> list[Device]:
    """The RDMA devices of this machine. Empty where there is none."""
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
