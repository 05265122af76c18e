"""What a BEGIN frame says of a large message, beyond its size and encoding."""

from typing import Annotated

import msgspec

from .._base.errors import ProtocolError

Range = tuple[int, int]  # a start and an end, in the message


class Announcement(msgspec.Struct, array_like=True, gc=False):
    """With `ranges`, the message is sent by reference: the receiver is to fetch those.

    Attributes:
        shapes: The end of a message with arrays, which tells where each one belongs. It may be
            left out.
        key: Of the sender's memory, which holds the `ranges` end to end.
        request: The number under which the receiver says whether it has fetched them.
    """

    shapes: bytes = b""
    key: bytes = b""
    ranges: tuple[Range, ...] = ()
    request: Annotated[int, msgspec.Meta(ge=0)] = 0


encode = msgspec.msgpack.Encoder().encode  # which takes the first few fields as a tuple too
_decode = msgspec.msgpack.Decoder(Announcement).decode


def decode(encoded: bytes, size: int) -> Announcement:
    """Of a message that has `size` bytes."""
    try:
        announcement = _decode(encoded)
    except msgspec.DecodeError as error:
        raise ProtocolError(f"it sent a malformed BEGIN frame: {error}") from None
    reached = 0
    for start, end in announcement.ranges:
        if not reached <= start < end <= size:
            raise ProtocolError("it referred to ranges that are not those of its message")
        reached = end
    return announcement
