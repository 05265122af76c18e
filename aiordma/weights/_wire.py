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


decode_manifest = msgspec.msgpack.Decoder(list[Entry]).decode


class Offer(msgspec.Struct, frozen=True):
    """What a publisher holds. Its `run` changes when it restarts."""

    run: bytes
    manifests: dict[int, bytes]  # the digest of each version's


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
    ticket: bytes = b""
    done: _Size = 0  # chunks, from the first
    failed: bytes = b""  # the ticket of a relay that did not serve it


OFFERS = rpc.Stream("aiordma.weights.offers", None, Offer)
MANIFEST = rpc.Method("aiordma.weights.manifest", bytes, bytes)
READ = rpc.Stream("aiordma.weights.read", Want, Route)
REPORT = rpc.Method("aiordma.weights.report", Report, None)
LEND = rpc.Stream("aiordma.weights.lend", tuple[bytes, _Size], aiordma.RemoteBuffer)
