"""The key by which one side of an shm link names a grant or an offer to the other."""

import struct
from typing import NamedTuple

from .mappings import Mappings
from .peer_memory import KEY_PART_BYTES, PeerMemory

_HEAD = struct.Struct("<QQ")  # the slot in the shared grant table, and the serial; the parts follow


class Remote(NamedTuple):
    """What a key stands for in this process."""

    slot: int
    serial: int
    memory: PeerMemory


def pack(slot: int, serial: int, parts: bytes) -> bytes:
    """`parts` is a `mapped_part` or an `attached_part` for each part of the memory."""
    return _HEAD.pack(slot, serial) + parts


def serial_of(key: bytes) -> int:
    return int(_HEAD.unpack_from(key)[1])


def resolve(key: bytes, mappings: Mappings) -> Remote | None:
    """None if the key makes no sense, or not all of its mappings could be made."""
    if len(key) % KEY_PART_BYTES != _HEAD.size:
        return None
    slot, serial = _HEAD.unpack_from(key)
    memory = mappings.locate(key[_HEAD.size :])
    return None if memory is None else Remote(slot, serial, memory)
