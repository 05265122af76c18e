"""The card's keys for pinned memory: our own for the engine, and telling them to the peer."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from ..._memory import Loan
from ..._memory.pins import Pins
from ..._memory.spans import Layout
from ..._rdma.device import OpenDevice
from ..._rdma.regions import Pinned
from .scheduler import Keys

Devices = tuple[OpenDevice | None, ...]  # for each rail, or None where it is not to be used
Rows = list[list[int | None]]  # for each part, its key on each rail

_MOST_BYTES = 1 << 62
_NOWHERE = Layout()
_NOWHERE.append(0, 1)


class _Part(msgspec.Struct, array_like=True):
    """Where a part of some memory is, and its key on each rail. A key is a list of these."""

    address: Annotated[int, msgspec.Meta(ge=0, lt=_MOST_BYTES)]
    rkeys: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None]
    nbytes: Annotated[int, msgspec.Meta(gt=0, le=_MOST_BYTES)]


_decode = msgspec.msgpack.Decoder(Annotated[list[_Part], msgspec.Meta(min_length=1)]).decode


def _regions(pins: Pins, devices: Devices) -> Iterator[Pinned | None]:
    return (pins.regions.get(device) if device else None for device in devices)


def local(memory: Loan, devices: Devices) -> Keys:
    rows = [[each.lkey if each else None for each in _regions(p, devices)] for p in memory.pins]
    return Keys(rows, len(devices))


def remote_rows(memory: Loan, devices: Devices) -> Rows:
    return [[each.rkey if each else None for each in _regions(p, devices)] for p in memory.pins]


def exported(memory: Loan, rows: Rows) -> bytes:
    """What the peer needs to reach `memory`."""
    ranges = enumerate(memory.layout.ranges())
    return msgspec.msgpack.encode([(address, rows[n], nbytes) for n, (address, nbytes) in ranges])


def remote(key: bytes, rails: int) -> tuple[Layout, Keys]:
    """The inverse of `exported`. A key that makes no sense reaches nothing, on no rail."""
    layout = Layout()
    try:
        parts = _decode(key)
        for part in parts:
            layout.append(part.address, part.nbytes)
    except (msgspec.DecodeError, ValueError):
        return _NOWHERE, Keys([[]], rails)
    return layout, Keys([part.rkeys for part in parts], rails)
