"""Prefaces: bytes that belong to a BEGIN, OFFER, REPLY or WRITE_DATA frame, and go ahead of it.

They are a message's shapes, a write's ranges, or the key of memory in many parts, and can outgrow
one frame.
"""

from .._base.errors import ProtocolError
from .frames import Frame, Kind, pack

MAX_PREFACE = 4 << 20
_PER_FRAME = 16 << 10


def prefaced(preface: bytes, frame: bytes) -> list[bytes]:
    """Runs of frames that every link can take whole. Post them with nothing in between."""
    starts = range(0, len(preface), _PER_FRAME)
    runs = [pack(Kind.PREFACE, payload=preface[start : start + _PER_FRAME]) for start in starts]
    return [*runs[:-1], b"".join((*runs[-1:], frame))]


class Prefaces:
    """Collects the peer's PREFACE frames until the frame that they belong to."""

    def __init__(self) -> None:
        self.collected = bytearray()

    def add(self, frame: Frame) -> None:
        self.collected += frame.payload
        if len(self.collected) > MAX_PREFACE:
            raise ProtocolError("it sent a longer preface than it may")

    def take(self) -> bytes:
        preface = bytes(self.collected)
        self.collected.clear()
        return preface
