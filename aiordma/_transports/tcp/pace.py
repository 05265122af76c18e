"""How fast one socket is, and so how much to give it at a time.

Whatever lies unsent in a socket delays all that follows it. So a socket gets pieces that take about
a millisecond each, and holds only a few.
"""

import math

from ..._protocol.frames import MAX_RANGE

_PIECE_SECONDS = 0.001
_LEAST_PIECE, _FIRST_PIECE = 16 << 10, 64 << 10
_SAMPLE_PIECES = 16  # a sample ends after that many, or after the time that they should take
_MOST_CHANGE = 4  # for each sample, since a burst or a hiccup can make one far off


class Pace:
    """A socket's rate is known only between bounds, unless it was busy all the time.

    Attributes:
        at_most: Bytes a second, by the last sample. It is infinite if the socket never held us up.
    """

    def __init__(self, piece: int = _FIRST_PIECE) -> None:
        self.piece = piece
        self.at_most = math.inf
        self._bytes = 0
        self._waited = self._elapsed = 0.0

    @property
    def rate(self) -> float:
        return self.piece / _PIECE_SECONDS

    def add(self, nbytes: int, *, waited: float, elapsed: float) -> bool:
        """Returns whether that makes a sample, and so it is time for `conclude`."""
        self._bytes += nbytes
        self._waited += waited
        self._elapsed += elapsed
        return max(self._bytes / self.piece, self._waited / _PIECE_SECONDS) >= _SAMPLE_PIECES

    def conclude(self, excused: float = 0.0) -> None:
        """`excused` is how much of the waiting was not the network's doing."""
        waited = self._waited - excused
        at_least = self._bytes / max(self._elapsed, 1e-6)
        self.at_most = max(self._bytes / waited, at_least) if waited > 0 else math.inf
        piece = min(max(self.rate, at_least), self.at_most) * _PIECE_SECONDS
        piece = min(max(piece, self.piece / _MOST_CHANGE), self.piece * _MOST_CHANGE)
        self.piece = int(min(max(piece, _LEAST_PIECE), MAX_RANGE))
        self._bytes, self._waited, self._elapsed = 0, 0.0, 0.0
