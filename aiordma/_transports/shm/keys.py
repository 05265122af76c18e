"""The keys by which one side of an shm link names its memory to the other.

A grant that lies wholly in mappings has a *plain* key. Any other, and every offer, has a *mixed*
one, which only a peer with the feature "cross memory" is sent. Their lengths tell them apart.
"""

import struct
from typing import NamedTuple

from ..._base.interruptions import raise_if_from_signal
from ..._base.raw import Memory
from ..._memory.spans import Layout
from .copier import KEY_PART_BYTES, PeerMemory
from .mappings import PART, Mappings

_ONE = struct.Struct("<QQQQ")  # mapping, offset in it, slot in the shared grant table, serial
# The others have the slot and serial, and then each part.
_GRANT = struct.Struct("<QQ")
_MIXED = b"\0"  # ends a mixed key


class Mapped(NamedTuple):
    """What a plain key stands for in this process."""

    slot: int
    serial: int
    layout: Layout
    mappings: list[Memory]  # held, so that they stay mapped


class Mixed(NamedTuple):
    slot: int
    serial: int
    memory: PeerMemory


def plain(slot: int, serial: int, described: bytes) -> bytes:
    """`described` is from `Mappings.describe`."""
    if len(described) == PART.size:
        return _ONE.pack(*PART.unpack(described)[:2], slot, serial)
    return _GRANT.pack(slot, serial) + described


def mixed(slot: int, serial: int, parts: list[bytes]) -> bytes:
    return b"".join((_GRANT.pack(slot, serial), *parts, _MIXED))


def resolve(key: bytes, mappings: Mappings) -> Mapped | Mixed | None:
    """None if the key makes no sense, or not all of its mappings could be made."""
    if len(key) == _ONE.size:
        number, offset, slot, serial = _ONE.unpack(key)
        located = mappings.locate([(number, offset, None)])
    elif len(key) % PART.size == _GRANT.size:
        slot, serial = _GRANT.unpack_from(key)
        located = mappings.locate_parts(key[_GRANT.size :])
    else:
        return resolve_mixed(key, mappings)
    return located and Mapped(slot, serial, *located)


def resolve_mixed(key: bytes, mappings: Mappings) -> Mixed | None:
    if len(key) % KEY_PART_BYTES != _GRANT.size + len(_MIXED):
        return None
    slot, serial = _GRANT.unpack_from(key)
    try:
        return Mixed(slot, serial, PeerMemory(key[_GRANT.size : -len(_MIXED)], mappings.find))
    except (LookupError, ValueError) as error:
        raise_if_from_signal(error)
        return None
