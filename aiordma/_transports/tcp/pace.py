"""How fast one socket is, and so how much to give it at a time.

Whatever lies unsent in a socket delays all that follows it. So a socket gets pieces that take about
a millisecond each, and holds only a few.
"""

import math
import socket
import time

from ..._protocol.frames import MAX_RANGE
from .. import sockets

_PIECE_SECONDS = 0.001
_LEAST_PIECE, _FIRST_PIECE = 16 << 10, 64 << 10
_IDLE_SECONDS = 0.003
_SAMPLE_PIECES = 16  # a sample ends after that many, or after the time that they should take
_MOST_CHANGE = 4  # for each sample, since a burst or a hiccup can make one far off
_HOLDS_ANYWAY = 4 << 20  # the usual bound on a socket's buffer
_NEEDS_NO_THROTTLE = _HOLDS_ANYWAY / (2 * _PIECE_SECONDS)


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


class Throttle:
    """Keeps little unsent in the frames' socket, and learns its `pace` from the waits for it."""

    def __init__(self, sock: socket.socket) -> None:
        self.pace = Pace()
        self._socket = sock
        self._pieces = 1.0  # that may be unsent
        self._is_holding_back = False
        self._sent_at = self._waiting_since = self._waited = self._peer_was_full = 0.0

    def holds_back(self) -> bool:
        """Whether a piece must wait. The socket then counts as writable only once it need not."""
        if self.pace.piece == MAX_RANGE and self.pace.at_most > _NEEDS_NO_THROTTLE:
            return False
        most = int(self._pieces * self.pace.piece)
        if most >= _HOLDS_ANYWAY or sockets.unsent(self._socket) <= most:
            return False
        self._is_holding_back = True
        self._wake_below(most)
        return True

    def _wake_below(self, unsent: int) -> None:
        """0 is for no limit. The kernel wakes a writer at half of its setting."""
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * unsent)

    def begin_wait(self) -> None:
        self._waiting_since = time.monotonic()

    def end_wait(self) -> None:
        if self._is_holding_back:
            self._is_holding_back = False
            self._wake_below(0)
        if sockets.unsent(self._socket):
            self._waited += time.monotonic() - self._waiting_since
            self._pieces = max(0.9 * self._pieces, 1)
        else:  # this loop was late, and needs more unsent to keep the link busy
            self._pieces = min(1.5 * self._pieces, _HOLDS_ANYWAY / self.pace.piece)

    def sent(self, nbytes: int) -> float:
        """Returns the seconds that this piece has taken, or 0 if they say nothing of the socket."""
        now = time.monotonic()
        elapsed, waited = now - (self._sent_at or now), self._waited
        self._sent_at, self._waited = now, 0.0
        is_telling = elapsed - waited < _IDLE_SECONDS and (waited or self.pace.piece == MAX_RANGE)
        if self.pace.add(nbytes, waited=waited, elapsed=elapsed):
            before, self._peer_was_full = self._peer_was_full, sockets.tcp_info(self._socket).full
            self.pace.conclude(excused=self._peer_was_full - before)
        return elapsed if is_telling else 0
