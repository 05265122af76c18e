"""Prefaces: bytes that belong to the next BEGIN, GRANT or WRITE_DATA frame.

They are a message's announcement, a write's ranges or a grant's key, and can outgrow one frame.
"""

from .._base.errors import ProtocolError
from .frames import MAX_KEY_BYTES, Frame, Kind, pack

MAX_PREFACE = 4 << 20  # but for that of a GRANT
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
        self._require_at_most(MAX_KEY_BYTES)

    def take(self, most: int = MAX_PREFACE) -> bytes:
        self._require_at_most(most)
        preface = bytes(self.collected)
        self.collected.clear()
        return preface

    def _require_at_most(self, nbytes: int) -> None:
        if len(self.collected) > nbytes:
            raise ProtocolError("it sent a longer preface than it may")
