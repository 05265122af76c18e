"""A publisher's copies of the weights."""

import hashlib
import time
from collections.abc import Collection
from functools import partial
from typing import Any

import msgspec

import aiordma

from .._base.raw import is_tensor
from .._connection import addons
from .._loop import off_loop, run_all
from . import _shards
from ._agreement import checksum
from ._chain import Chain
from ._followers import Reader
from ._shards import Shard
from ._wire import Entry, Extent, Held

_ALIGNMENT = 64


class Layout:
    """Where each of `shards` goes in a snapshot, with what is floating-point cast to `dtype`."""

    def __init__(self, shards: list[Shard], buffers: Collection[str], dtype: str | None) -> None:
        self.nbytes = 0
        self.copies: list[tuple[Shard, Entry]] = []
        offsets: dict[object, int] = {}
        entries = []
        for shard in shards:
            library, name = _stored_as(shard, dtype)
            itemsize, offset = _shards.dtype_in(library, name).itemsize, self.nbytes
            if nbytes := shard.box.volume * itemsize:
                offset = offsets.setdefault(shard.identity, offset)
            kind: Any = "buffer" if shard.name in buffers else "plain"
            kind = "distributed" if shard.is_distributed else kind
            entries.append(
                Entry(shard.name, library, name, itemsize, shard.shape, shard.box, offset, kind)
            )
            if nbytes and offset == self.nbytes:
                self.copies.append((shard, entries[-1]))
                self.nbytes += nbytes + -nbytes % _ALIGNMENT
        self.manifest = msgspec.msgpack.encode(entries)
        self._is_given_up = False

    def fill(self, buffer: aiordma.Buffer) -> None:
        """It blocks, so call it in a thread."""
        memory = memoryview(buffer)
        for shard, entry in self.copies:
            if self._is_given_up:
                return
            place = _shards.over(memory[entry.offset :], entry.library, entry.box.size, entry.dtype)
            _shards.assign(place, shard.local)

    def give_up(self) -> None:
        """Have `fill` end after the tensor that it is copying."""
        self._is_given_up = True


def _stored_as(shard: Shard, dtype: str | None) -> tuple[Any, str]:
    local = shard.local
    if dtype is None or not (
        local.is_floating_point() if is_tensor(local) else local.dtype.kind == "f"
    ):
        return _shards.library_of(local), shard.dtype if is_tensor(local) else local.dtype.name
    is_numpys = not is_tensor(local) and dtype in ("float16", "float32", "float64")
    return "numpy" if is_numpys else "torch", dtype


class Snapshot:
    def __init__(self, version: int, manifest: bytes, buffer: aiordma.Buffer) -> None:
        self.version = version
        self.manifest = manifest
        self.held = Held(hashlib.sha256(manifest).digest(), time.time())
        self.buffer = buffer
        self.readers: set[Reader] = set()
        self.chains: dict[bytes, Chain] = {}
        self.is_retired = False
        self._checksums: dict[Extent, int] = {}

    async def checksums(self, extents: list[Extent]) -> list[int] | None:
        """None if it was retired meanwhile, since its bytes may then have changed."""

        def work(buffer: aiordma.Buffer) -> None:
            with memoryview(buffer) as memory:
                for extent in extents:
                    if extent not in self._checksums:
                        self._checksums[extent] = checksum(memory, extent)

        await off_loop(partial(work, self.buffer), to_the_end=True)
        return None if self.is_retired else [self._checksums[extent] for extent in extents]

    async def retire(self) -> None:
        """Afterwards no read of it can succeed, so its memory may be written again."""
        self.is_retired = True
        for reader in self.readers:
            reader.changes.announce()
        leases = [(reader.conn, reader.grant) for reader in self.readers if reader.grant]
        await run_all(*(partial(addons.stop_reads, *lease) for lease in leases))
