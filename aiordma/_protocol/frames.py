"""Frames: a header, a payload, and a last byte that says whether the frame counts.

The last byte exists for TCP, which can take part of a frame and refuse the rest. A sender that
must then report "not sent" finishes the frame with a zero, and the receiver drops it.
"""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec

HEADER = struct.Struct("<BBIQQ")  # kind, flag, payload length, id, value
COUNTS = b"\x01"
VOID = b"\x00"
OVERHEAD = HEADER.size + len(COUNTS)

NUMBER = struct.Struct("<Q")
RANGE = struct.Struct("<QQ")  # offset, length

Part = bytes | bytearray | memoryview  # a memoryview here is always flat, of single bytes

# Where a data frame's payload goes: one view, several in a row, or nowhere.
Destination = memoryview | list[memoryview] | None


class Kind(IntEnum):
    """What a frame is for. docs/wire-format.md gives the fields of each kind."""

    MESSAGE = 0  # framing.pyx relies on the values up to READ_DATA
    PIECE = 1
    WRITE_DATA = 2
    READ_DATA = 3
    OPEN = 4
    BEGIN = 5
    COMMIT = 6
    ABANDON = 7
    CREDIT = 8
    BLOCKED = 9
    EOF = 10
    CLOSE = 11
    GOODBYE = 12
    FAREWELL = 13
    REPLY = 14
    LINK = 15
    GRANT = 16
    REVOKE = 17
    WRITE_END = 18
    READ = 19
    NOTIFY = 20
    NOTIFY_CREDIT = 21
    SYNC = 22
    PREFACE = 23
    PROGRESS = 24
    ASK = 25
    ALLOW = 26
    RECALL = 27
    RETURN = 28


class Frame(msgspec.Struct, frozen=True, gc=False):
    kind: int
    flag: int
    id: int
    value: int
    payload: bytes


# How a message's payload is to be read: the flag of MESSAGE and BEGIN.
RAW, MSGPACK, WITH_ARRAYS = range(3)
HAS_TIES = 1 << 63  # added to the length of the body, which ends a message with arrays
LOST = 3  # never on the wire: it stands in an inbox for a message whose bytes are not there

BOOKKEEPING = 128  # the credit that a message costs beyond its size
MAX_OPEN_MESSAGES = 32  # on one queue, between BEGIN and their end


class Scattered(NamedTuple):
    """An encoded message that is not one `bytes`. Its parts may be the caller's own memory."""

    encoding: int
    size: int
    parts: list[Any]  # each a `Part` or, if `on_gpu`, perhaps a `GpuMemory`
    on_gpu: bool = False


Encoded = bytes | Scattered


class Snapshot:
    """An encoded value that the program may change as soon as it runs again.

    A queue of its type takes it in place of an item, and sends it at once or else freezes it.
    """

    def __init__(self, message: Encoded, unshare: Callable[[list[Any]], None]) -> None:
        self.message = message
        self._unshare: Callable[[list[Any]], None] | None = unshare

    def freeze(self) -> Encoded:
        """Copy each part that the program could still reach."""
        if self._unshare is not None and not isinstance(self.message, bytes):
            self._unshare(self.message.parts)
        self._unshare = None
        return self.message


def pack(kind: int, id: int = 0, value: int = 0, payload: bytes = b"", flag: int = 0) -> bytes:
    return HEADER.pack(kind, flag, len(payload), id, value) + payload + COUNTS


def around(kind: Kind, id: int, value: int, *payload: Part, flag: int = 0) -> tuple[Part, ...]:
    """The parts of a frame, without copying its payload."""
    return HEADER.pack(kind, flag, sum(map(len, payload)), id, value), *payload, COUNTS


# Limits on remote memory, which both sides hold each other to.
MAY_READ, MAY_WRITE, MAY_SCATTER = 1, 2, 4  # the flag of GRANT
SCATTERED = (1 << 64) - 1  # as the offset of WRITE_DATA: its ranges are in its preface
MAX_RANGE = 1 << 20  # in a frame. No link's `max_piece` is larger, though the two sides' may differ
MAX_SCATTERED_RANGES = 256
MAX_GRANTS = 65536
MAX_UNREAD_TAGS = 1024  # for each grant
MAX_READS = 64
MAX_READ_RANGES = 1024
SECRET_BYTES = 16
MAX_GRANTED_PARTS = 1 << 18  # of live grants in several parts; further ones have no key
MAX_KEY_BYTES = 128 << 20  # of all live grants, which those limits stay within
