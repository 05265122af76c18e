"""The calls between subscribers, publishers and relays. docs/wire-format.md has the rules."""

from typing import Annotated, Literal

import msgspec

import aiordma
from aiordma import rpc

from ._boxes import Box

HEARTBEAT_SECONDS = 0.2  # between a subscriber's reports, while it is reading

_Size = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A publisher's part of one tensor, and where that lies in its snapshot. Ties share a place."""

    name: str
    library: Literal["numpy", "torch"]
    dtype: str
    itemsize: Annotated[int, msgspec.Meta(ge=1)]
    shape: tuple[_Size, ...]
    box: Box
    offset: _Size
    # Where several ranks hold one box, a DTensor says that they agree, and buffers need not.
    kind: Literal["plain", "distributed", "buffer"]


decode_manifest = msgspec.msgpack.Decoder(list[Entry]).decode


class Predecessor(msgspec.Struct, array_like=True, frozen=True):
    """The last publisher that the same process had on the same port."""

    number: int = 0  # how many there have been
    last_published: float = 0.0
    ended: float = 0.0


class Run(msgspec.Struct, frozen=True):
    """One publisher's life. All times are by the wall clock of a publisher's host."""

    id: bytes
    started: float
    predecessor: Predecessor = Predecessor()


class Held(msgspec.Struct, array_like=True, frozen=True):
    manifest: bytes  # its digest
    published: float


class Offer(msgspec.Struct, frozen=True):
    """What a publisher holds."""

    run: Run
    held: dict[int, Held]
    recent: list[int]  # the last versions that it published, held or not
    first: int | None  # the first that it published
    partners_started: float | None = None  # the latest that a `Report` gave
    is_crowded: bool = False  # the older snapshot is being read, so the next replaces the newer
    serial: int = 0  # rises with each change


class Relay(msgspec.Struct, frozen=True):
    """How to get one download's chunks from the subscriber that is making it."""

    address: str
    key: bytes  # for the handshake
    ticket: bytes  # names the download


class Want(msgspec.Struct, frozen=True):
    run: bytes
    version: int
    ticket: bytes
    chunks: _Size
    group: bytes | None = None  # the same for subscribers with the same chunks, or None to go alone
    relay: Relay | None = None


class Route(msgspec.Struct, frozen=True):
    snapshot: aiordma.RemoteBuffer
    source: Relay | None  # or else the snapshot
    has_readers: bool


class Report(msgspec.Struct, frozen=True):
    version: int | None  # that the subscriber last received whole
    needs: int | None  # the version that it has yet to read from this publisher
    partners_started: float | None  # the latest start among ranks that it saw share a version
    ticket: bytes = b""
    done: _Size = 0  # chunks, from the first
    failed: bytes = b""  # the ticket of a relay that did not serve it


Extent = tuple[_Size, _Size, bool]  # an offset in a snapshot, a length, and whether to sample it

OFFERS = rpc.Stream("aiordma.weights.offers", None, Offer)
MANIFEST = rpc.Method("aiordma.weights.manifest", bytes, bytes)
CHECKSUMS: rpc.Method[tuple[int, list[Extent]], list[int] | None] = rpc.Method(
    "aiordma.weights.checksums", tuple[int, list[Extent]], list[int] | None
)
READ = rpc.Stream("aiordma.weights.read", Want, Route)
REPORT = rpc.Method("aiordma.weights.report", Report, int)  # gives the serial of the current offer
LEND = rpc.Stream("aiordma.weights.lend", tuple[bytes, _Size], aiordma.RemoteBuffer)
