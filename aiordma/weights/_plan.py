"""Which bytes a subscriber needs from each publisher, cut into chunks.

Subscribers that need the same bytes get the same chunks, whatever the order of their dicts and the
layout of their tensors. So one can pass a chunk to another by its number alone.
"""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

import aiordma

from .._base.log import printable
from .._connection import addons
from . import _shards
from ._boxes import Box, Run
from ._shards import Shard
from ._wire import Entry

Manifest = dict[str, Entry]

# A chain of relays ends one chunk later for each member, so there are many. But each costs a call.
_CHUNKS = 512
_CHUNK_BYTES = {
    "shm": (16 << 20, 16 << 20),
    "verbs": (1 << 20, 64 << 20),
    "tcp": (1 << 18, 8 << 20),
}
_MOST_BLOCKS = 256


class MismatchError(aiordma.Error, ValueError):
    """A tensor is not among those published, or has another shape or dtype. It is named."""


class Block(NamedTuple):
    """A `box` that is both in a publisher's `entry` and in this side's `shard`."""

    entry: Entry
    shard: Shard
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.entry.itemsize


class Chunk(list[Block]):
    def runs(self) -> list[Run]:
        """Where its bytes are in the publisher's snapshot."""
        return [
            run
            for entry, _, box in self
            for run in box.runs_in(entry.box, entry.offset, entry.itemsize)
        ]

    def memory(self) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """Contiguous parts for its bytes. Those that stand in for strided ones come paired."""
        parts, stand_ins = [], []
        for _, shard, box in self:
            part = shard.part(box)
            if not (shard.is_flat if part is shard.local else addons.is_flat(part, False)):
                stand_in = _shards.empty(_shards.library_of(part), box.size, shard.dtype)
                stand_ins.append((stand_in, part))
                part = stand_in
            parts.append(part)
        return parts, stand_ins


class Share(NamedTuple):
    """What is read from one publisher. `digest` names its bytes."""

    chunks: list[Chunk]
    digest: bytes


def chunk_bytes(transport: str, total: int) -> int:
    least, most = _CHUNK_BYTES[transport]
    return max(least, min(total // _CHUNKS, most))


class Plan:
    """Making one checks every name, shape and dtype, and touches no tensor.

    Attributes:
        shares: For each publisher.
        repeats: Pairs of a shard and the one to copy it from, where only the trainer ties them.
    """

    def __init__(
        self, shards: list[Shard], manifests: Sequence[Manifest], transports: Sequence[str]
    ) -> None:
        self.repeats: list[tuple[Shard, Shard]] = []
        blocks: list[list[Block]] = [[] for _ in manifests]
        # Of names that are tied here the last counts, as in `load_state_dict`.
        found = {shard.identity: (shard, list(_blocks_of(shard, manifests))) for shard in shards}
        firsts: dict[object, Shard] = {}
        for shard, parts in found.values():
            places = tuple((rank, block.entry.offset, block.box) for rank, block in parts)
            if parts and (first := firsts.setdefault(places, shard)) is not shard:
                self.repeats.append((shard, first))
                continue
            for rank, block in parts:
                blocks[rank].append(block)
        self.shares = list(map(_share_of, blocks, transports))


def entries_of(name: str, manifests: Sequence[Manifest]) -> list[tuple[int, Entry]]:
    found = [(rank, each[name]) for rank, each in enumerate(manifests) if name in each]
    if not found:
        tail = name.rpartition(".")[2]
        alike = (other for other in manifests[0] if other.endswith(name) or name.endswith(other))
        similar = next(alike, None) or next((o for o in manifests[0] if o.endswith(tail)), None)
        hint = "" if similar is None else f"; it has names such as {printable(similar, 200)!r}"
        raise MismatchError(f"{name!r} is not among the tensors that the trainer published{hint}")
    return found


def _blocks_of(shard: Shard, manifests: Sequence[Manifest]) -> Iterator[tuple[int, Block]]:
    holders: dict[Box, list[tuple[int, Entry]]] = {}
    for rank, entry in entries_of(shard.name, manifests):
        for what, ours, theirs in (
            ("shape", shard.shape, entry.shape),
            ("dtype", shard.dtype, entry.dtype),
        ):
            if ours != theirs:
                published = printable(str(theirs))
                raise MismatchError(
                    f"{shard.name!r} has the {what} {ours} here, and {published} as published"
                )
        holders.setdefault(entry.box, []).append((rank, entry))
    covered = 0
    for held, copies in holders.items():
        if volume := (box := held.overlap(shard.box)).volume:
            covered += volume
            # What several ranks hold is spread over them.
            rank, entry = copies[zlib.crc32(shard.name.encode()) % len(copies)]
            yield rank, Block(entry, shard, box)
    if covered != shard.box.volume:
        raise MismatchError(
            f"the publishers' shards have {covered} of the {shard.box.volume} elements of "
            f"{shard.name!r} that are needed; give the address of each rank of one trainer"
        )


def _share_of(blocks: list[Block], transport: str) -> Share:
    blocks.sort(key=lambda block: (block.entry.offset, block.box))
    most = chunk_bytes(transport, sum(block.nbytes for block in blocks))
    chunks: list[Chunk] = []
    room = 0
    for entry, shard, whole in blocks:
        for box in whole.split(max(1, most // entry.itemsize)):
            block = Block(entry, shard, box)
            if block.nbytes > room or len(chunks[-1]) == _MOST_BLOCKS:
                chunks.append(Chunk())
                room = most
            chunks[-1].append(block)
            room -= block.nbytes
    named = msgspec.msgpack.encode((most, [(block.entry, block.box) for block in blocks]))
    return Share(chunks, hashlib.sha256(named).digest())
