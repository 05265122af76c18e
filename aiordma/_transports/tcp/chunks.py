"""What lanes carry, and the signals about them, which travel on the frames' socket."""

import struct
from typing import Annotated

import msgspec

from ..._base.errors import ProtocolError

# A chunk is this header, a table of ranges, and the bytes that fill them.
HEADER = struct.Struct("<QQBHI")  # number, id, kind, count of ranges, length of the bytes
MAX_CHUNK = 4 << 20
MAX_UNCONFIRMED = 2048  # so that a signal about all of them fits one frame

_Numbers = Annotated[list[int], msgspec.Meta(max_length=MAX_UNCONFIRMED)]


class Signal(msgspec.Struct, tag=str.lower, array_like=True, gc=False):
    pass


class Want(Signal):
    """To the dialling side: have this many lanes open, and then say `Dialled`."""

    count: int


class Dialled(Signal):
    failure: str  # why some could not be had, or empty


class Knock(Signal):
    """To the listener's side: dialling has failed, so is there a `SideDoor`?"""


class SideDoor(Signal):
    """If the listener has closed, a port that takes lanes until `Dialled`, and else 0."""

    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    beside: tuple[str, int]  # the address that the connection has reached, as this side sees it


class Landed(Signal):
    """Confirms chunks. Those that were `refused` have nowhere to go any more."""

    placed: _Numbers
    refused: _Numbers


class Fence(Signal):
    """No chunk numbered below `floor` may land from now on, unless it is `spared`."""

    floor: int
    spared: _Numbers


class Fenced(Signal):
    """The answer to each `Fence`."""


encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(
    Want | Dialled | Knock | SideDoor | Landed | Fence | Fenced
).decode


def decode(message: bytes) -> Signal:
    try:
        signal: Signal = _decode(message)
    except msgspec.DecodeError as error:
        raise ProtocolError(f"it sent a malformed signal about lanes: {error}") from None
    return signal
