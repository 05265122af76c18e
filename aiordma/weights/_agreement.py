"""Checking that published tensors which are taken for one another do have the same values."""

import zlib
from functools import partial
from typing import NamedTuple

from .._loop import run_all
from . import _wire
from ._catalog import Holding, MismatchError
from ._link import Contact, Lost, as_lost

_WINDOWS, _WINDOW_BYTES = 64, 256  # of a sample


class Claim(NamedTuple):
    """That all of `holdings` have the same bytes. `denial` is the error's text if they do not."""

    holdings: list[Holding]
    is_sampled: bool
    denial: str

    def extents(self) -> list[tuple[int, _wire.Extent]]:
        return [
            (rank, (entry.offset, entry.box.volume * entry.itemsize, self.is_sampled))
            for rank, entry in self.holdings
        ]


def checksum(snapshot: memoryview, extent: _wire.Extent) -> int:
    offset, nbytes, is_sampled = extent
    data = snapshot[offset : offset + nbytes]
    if not is_sampled or nbytes <= _WINDOWS * _WINDOW_BYTES:
        return zlib.crc32(data)
    starts = ((nbytes - _WINDOW_BYTES) * index // (_WINDOWS - 1) for index in range(_WINDOWS))
    return zlib.crc32(b"".join(data[start : start + _WINDOW_BYTES] for start in starts))


async def verify(claims: list[Claim], contacts: list[Contact], version: int) -> None:
    """The publishers work out the checksums, so no tensor's bytes move."""
    extents = [claim.extents() for claim in claims]
    sums: dict[int, dict[_wire.Extent, int]] = {}
    for each in extents:
        for rank, extent in each:
            sums.setdefault(rank, {})[extent] = 0

    async def ask(rank: int) -> None:
        with as_lost():
            answers = await contacts[rank].client.call(_wire.CHECKSUMS, (version, list(sums[rank])))
        if answers is None:
            raise Lost
        sums[rank] = dict(zip(sums[rank], answers, strict=True))

    await run_all(*(partial(ask, rank) for rank in sums))
    for claim, each in zip(claims, extents, strict=True):
        if len({sums[rank][extent] for rank, extent in each}) > 1:
            raise MismatchError(claim.denial)
