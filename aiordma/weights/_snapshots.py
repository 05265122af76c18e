"""A publisher's copies of the weights. It has at most two, and reuses their memory."""

import hashlib
from functools import partial
from typing import Any

import anyio
import msgspec

import aiordma

from .._base.raw import is_tensor
from .._connection import addons
from .._loop import Changes, run_all
from . import _shards
from ._chain import Chain, Member
from ._shards import Shard
from ._wire import Entry, Want

_ALIGNMENT = 64
_STALL_SECONDS = 2.0


class Layout:
    """Where each of `shards` goes in a snapshot, with what is floating-point cast to `dtype`."""

    def __init__(self, shards: list[Shard], dtype: str | None) -> None:
        self.nbytes = 0
        self.copies: list[tuple[Shard, Entry]] = []
        offsets: dict[object, int] = {}
        entries = []
        for shard in shards:
            library, name = _stored_as(shard, dtype)
            itemsize, offset = _shards.dtype_in(library, name).itemsize, self.nbytes
            if nbytes := shard.box.volume * itemsize:
                offset = offsets.setdefault(shard.identity, offset)
            entries.append(
                Entry(shard.name, library, name, itemsize, shard.shape, shard.box, offset)
            )
            if nbytes and offset == self.nbytes:
                self.copies.append((shard, entries[-1]))
                self.nbytes += nbytes + -nbytes % _ALIGNMENT
        self.manifest = msgspec.msgpack.encode(entries)

    def fill(self, buffer: aiordma.Buffer) -> None:
        """It blocks, so call it in one of anyio's threads."""
        memory = memoryview(buffer)
        for shard, entry in self.copies:
            anyio.from_thread.check_cancelled()
            place = _shards.over(memory[entry.offset :], entry.library, entry.box.size, entry.dtype)
            _shards.assign(place, shard.local)


def _stored_as(shard: Shard, dtype: str | None) -> tuple[Any, str]:
    local = shard.local
    if dtype is None or not (
        local.is_floating_point() if is_tensor(local) else local.dtype.kind == "f"
    ):
        return _shards.library_of(local), shard.dtype if is_tensor(local) else local.dtype.name
    is_numpys = not is_tensor(local) and dtype in ("float16", "float32", "float64")
    return "numpy" if is_numpys else "torch", dtype


class Reader(Member):
    """One subscriber's lease of a snapshot."""

    def __init__(self, conn: aiordma.Connection, want: Want) -> None:
        self.changes = Changes()
        super().__init__(want.chunks, want.relay is not None, self.changes.announce)
        self.conn = conn
        self.want = want
        self.grant: aiordma.Grant | None = None
        self.chain: Chain | None = None
        self.advanced_at = anyio.current_time()

    @property
    def is_reading(self) -> bool:
        return not self.has_finished and anyio.current_time() - self.advanced_at < _STALL_SECONDS


class Snapshot:
    def __init__(self, version: int, manifest: bytes, buffer: aiordma.Buffer) -> None:
        self.version = version
        self.manifest = manifest
        self.digest = hashlib.sha256(manifest).digest()
        self.buffer = buffer
        self.readers: set[Reader] = set()
        self.chains: dict[bytes, Chain] = {}
        self.is_retired = False

    async def retire(self) -> None:
        """Afterwards no read of it can succeed, so its memory may be written again."""
        self.is_retired = True
        for reader in self.readers:
            reader.changes.announce()
        leases = [(reader.conn, reader.grant) for reader in self.readers if reader.grant]
        await run_all(*(partial(addons.stop_reads, *lease) for lease in leases))


def to_replace(older: Snapshot, newer: Snapshot) -> Snapshot:
    """If both are being read the older stays, so that its readers do finish."""
    return newer if any(reader.is_reading for reader in older.readers) else older
