"""Which bytes a subscriber needs from each publisher, cut into chunks.

Subscribers that need the same bytes get the same chunks, whatever the order of their dicts and the
layout of their tensors. So one can pass a chunk to another by its number alone.
"""

import hashlib
import zlib
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from .._base.log import printable
from .._connection import addons
from . import _shards
from ._agreement import Claim
from ._boxes import Box, Run, are_on_one_grid
from ._catalog import Catalog, Holding, MismatchError
from ._shards import Shard
from ._wire import Entry

# A chain of relays ends one chunk later for each member, so there are many. But each costs a call.
_CHUNKS = 512
_CHUNK_BYTES = {
    "shm": (16 << 20, 16 << 20),
    "verbs": (1 << 20, 64 << 20),
    "tcp": (1 << 18, 8 << 20),
}
_MOST_BLOCKS = 256
_ONE_TRAINER = "; give the address of each rank of one trainer"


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
        claims: What must be verified before they are read.
    """

    def __init__(
        self,
        shards: list[Shard],
        buffers: Collection[str],
        catalog: Catalog,
        transports: Sequence[str],
    ) -> None:
        self.claims: list[Claim] = []
        self._repeats: list[tuple[Shard, Shard]] = []  # where only the trainer ties two names
        self._overlaps: list[tuple[Shard, Shard]] = []  # each with the memory that stands in for it
        found: dict[tuple[Any, ...], tuple[Shard, list[tuple[int, Block]]]] = {}
        for shard in shards:
            parts = list(self._blocks_of(shard, catalog[shard.name], shard.name in buffers))
            if parts and (tied := found.setdefault(shard.identity, (shard, parts)))[1] is not parts:
                self._claim_equal(tied[1], parts)
        for key in _overlapping({key: shard for key, (shard, _) in found.items()}):
            shard, parts = found[key]
            stand_in = shard._replace(local=_blank_like(shard), is_flat=True)
            found[key] = stand_in, [(rank, each._replace(shard=stand_in)) for rank, each in parts]
            self._overlaps.append((shard, stand_in))
        blocks: list[list[Block]] = [[] for _ in transports]
        firsts: dict[object, Shard] = {}
        for shard, parts in found.values():
            if (first := firsts.setdefault(_places(parts), shard)) is not shard:
                self._repeats.append((shard, first))
                continue
            for rank, block in parts:
                blocks[rank].append(block)
        self.shares = list(map(_share_of, blocks, transports))

    def _blocks_of(
        self, shard: Shard, holdings: list[Holding], is_buffer: bool
    ) -> Iterator[tuple[int, Block]]:
        if len(holdings) == 1:  # the usual case, which is worth a shortcut
            ((rank, entry),) = holdings
            if (entry.box, entry.shape, entry.dtype) == (shard.box, shard.shape, shard.dtype):
                if shard.box.volume:
                    yield rank, Block(entry, shard, shard.box)
                return
        holders: dict[Box, list[Holding]] = {}
        for rank, entry in holdings:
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
        boxes = []
        for held, copies in holders.items():
            if (box := held.overlap(shard.box)).volume:
                boxes.append(box)
                rank, entry = copies[0] if len(copies) == 1 else self._one_of(copies, is_buffer)
                yield rank, Block(entry, shard, box)
        if len(boxes) > 1 and not are_on_one_grid(boxes):
            raise MismatchError(
                f"the publishers shard {shard.name!r} in different ways{_ONE_TRAINER}"
            )
        if (covered := sum(box.volume for box in boxes)) != shard.box.volume:
            raise MismatchError(
                f"the publishers' shards have {covered} of the {shard.box.volume} elements of "
                f"{shard.name!r} that are needed{_ONE_TRAINER}"
            )

    def _one_of(self, copies: list[Holding], is_buffer: bool) -> Holding:
        first = copies[0][1]
        if is_buffer or any(entry.kind == "buffer" for _, entry in copies):
            return copies[0]
        if any(entry.kind == "plain" for _, entry in copies):
            denial = (
                f"the ranks published different values as {first.name!r}. If each holds its own "
                "part, publish a DTensor, or give each part its own name. If it is a buffer, "
                "publish the module and not its state_dict()"
            )
            self.claims.append(Claim(copies, True, denial))
        # The ranks share the load. Tied names have one offset, and so are read once.
        return copies[zlib.crc32(b"%d" % first.offset) % len(copies)]

    def _claim_equal(self, parts: list[tuple[int, Block]], others: list[tuple[int, Block]]) -> None:
        """For two names that are one tensor here."""
        if _places(parts) == _places(others):
            return
        denial = _tie_denied(parts[0][1].shard.name, others[0][1].shard.name)
        by_box = {block.entry.box: (rank, block.entry) for rank, block in others}
        for rank, (entry, _, _) in parts:
            if entry.box not in by_box:
                raise MismatchError(denial)
            self.claims.append(Claim([(rank, entry), by_box[entry.box]], False, denial))

    @property
    def has_copies(self) -> bool:
        return bool(self._repeats or self._overlaps)

    def make_copies(self) -> None:
        """Fill what was not read in place, once the shares have been read. It blocks."""
        for shard, source in self._repeats + self._overlaps:
            _shards.assign(shard.local, source.local)
        for shard, source in self._overlaps:
            _shards.assign(now := _blank_like(shard), shard.local)
            if not _shards.same_bytes(now, source.local):
                raise MismatchError(
                    f"{shard.name!r} shares memory with another tensor here, but the trainer "
                    "published different values for the two"
                )


def _tie_denied(name: str, other: str) -> str:
    return (
        f"{name!r} and {other!r} are one tensor here, but the trainer published different ones; "
        "tie them on both sides or on neither"
    )


def _places(parts: list[tuple[int, Block]]) -> object:
    return tuple([(rank, block.entry.offset, block.box) for rank, block in parts])


def _blank_like(shard: Shard) -> Any:
    return _shards.empty(_shards.library_of(shard.local), shard.box.size, shard.dtype)


def _overlapping(shards: dict[tuple[Any, ...], Shard]) -> set[tuple[Any, ...]]:
    """The identities of those that share memory in another way, as with a tensor's transpose.

    Addresses on the host and on all GPUs are of one space.
    """
    dense = sorted((key for key, shard in shards.items() if shard.is_dense), key=itemgetter(0))
    found: set[tuple[Any, ...]] = set()
    furthest: tuple[Any, ...] = ()
    end = 0
    for key in dense:
        if key[0] < end:
            found.update((furthest, key))
        if (reach := key[0] + shards[key].local.nbytes) > end:
            furthest, end = key, reach
    return found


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
