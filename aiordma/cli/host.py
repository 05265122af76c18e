"""One end of ``aiordma bench``: the memory that it moves, and what a report says of it."""

import importlib
import platform
import re
from importlib import metadata
from typing import Any

import msgspec

import aiordma

from .._rdma.sysfs import read
from .common import loop_name


class Host(msgspec.Struct):
    """What someone who reads the figures needs to know of one end."""

    software: str
    machine: str
    memory: str
    cards: list[str]


def describe(conn: aiordma.Connection, gpu: int | None) -> Host:
    cpu = re.search(r"^model name\s*: (.*)", read("/proc/cpuinfo"), re.MULTILINE)
    return Host(
        f"aiordma {metadata.version('aiordma')}, Python {platform.python_version()}, {loop_name()}",
        f"{cpu[1] if cpu else platform.machine()}, Linux {platform.release()}",
        "host" if gpu is None else f"GPU {gpu}, {_torch(gpu).cuda.get_device_name(gpu)}",
        _cards(conn),
    )


def _cards(conn: aiordma.Connection) -> list[str]:
    paths = conn.statistics().paths
    devices = aiordma.devices() if paths else []
    return [
        f"{device.name}/{port.number}, {port.rate:g} Gb/s {port.link_layer}, MTU {path.mtu}"
        + (f", firmware {device.firmware}" if device.firmware else "")
        for path in paths
        for device in devices
        for port in device.ports
        if (device.name, port.number) == (path.device, path.port)
    ]


def buffer_of(data: bytes, gpu: int | None) -> aiordma.Buffer:
    """A copy of `data` in the fastest kind of memory, on that GPU or else on the host."""
    if gpu is None:
        buffer = aiordma.allocate(len(data))
        memoryview(buffer)[:] = data
        return buffer
    torch = _torch(gpu)
    return aiordma.register(torch.frombuffer(bytearray(data), dtype=torch.uint8).cuda(gpu))


def check_gpu(gpu: int) -> None:
    _torch(gpu)


def _torch(gpu: int) -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise ValueError("GPU memory needs torch: pip install torch") from None
    if gpu >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no GPU {gpu}: torch {torch.__version__} finds {count}")
    return torch
