"""How many lanes to use. Only trying can tell whether one flow is capped, or the link is full."""

import itertools

from .pace import Pace

_FIRST = 2
_WORTHWHILE = 1.25  # how much faster more lanes must be
_REPAYS_LANES = 1.5  # the same against none, since their rate leaves out the waits between calls
_FAST = 1e9  # bytes a second. On a slower socket, bulk would hold small messages up
_SAMPLE_SECONDS, _SAMPLE_CHUNKS = 0.01, 3  # the chunks are for each lane
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0  # of busy time, between rounds of trials
_TWICE, _HALF, _NONE = 2, 0.5, 0


class Width:
    """Tries twice the lanes, none and half in turn: at once while that wins, else ever more rarely.

    So a wrong verdict, or a network that has changed, is put right.

    Args:
        frames: The pace of the frames' socket, which carries the bulk while `count` is 0.
    """

    def __init__(self, most: int, frames: Pace) -> None:
        self.count = min(_FIRST, most)
        self._most, self._frames = most, frames
        self._settled = self.count  # `count` differs from it during a trial
        self._settled_rate = 0.0
        self._rounds = itertools.cycle([(_TWICE, _NONE), (_HALF,)])
        self._trials = list(next(self._rounds))
        self._pause, self._until_trial = _SHORTEST_PAUSE, 0.0
        self.restart()

    def restart(self) -> None:
        self._bytes = self._chunks = 0
        self._seconds = 0.0

    def carried(self, chunks: int, nbytes: int, seconds: float) -> bool:
        """Returns whether `count` has changed. The `seconds` leave out idle time."""
        self._chunks += chunks
        self._bytes += nbytes
        self._seconds += seconds
        if self._seconds < _SAMPLE_SECONDS or self._chunks < _SAMPLE_CHUNKS * self.count:
            return False
        before, rate = self.count, self._bytes / self._seconds
        if self.count == self._settled:
            self._settled_rate = (rate + (self._settled_rate or rate)) / 2
            self._until_trial -= self._seconds
        elif self._wins(rate):
            self._settled, self._settled_rate = self.count, rate
        else:
            self._end_trial()
        if not self._settled and self._settled_rate < _FAST:
            self.count = self._settled = min(_FIRST, self._most)
            self._settled_rate, self._trials, self._until_trial = 0.0, [_TWICE], 0.0
        elif self._until_trial <= 0:
            self._begin_trial()
        self.restart()
        return self.count != before

    def _wins(self, rate: float) -> bool:
        margin = _WORTHWHILE if self.count and self._settled else _REPAYS_LANES
        if self.count > self._settled:
            return rate > margin * self._settled_rate
        return margin * rate > self._settled_rate and bool(self.count or rate >= _FAST)

    def _begin_trial(self) -> None:
        while self._until_trial <= 0:
            self.count = self._count_for(self._trials[0])
            if self.count != self._settled:
                return
            self._end_trial()

    def _count_for(self, factor: float) -> int:
        if factor == _NONE:
            could_win = _FAST <= self._settled_rate < _REPAYS_LANES * self._frames.at_most
            return 0 if could_win else self._settled
        if factor == _TWICE:
            return min(2 * (self._settled or _FIRST), self._most)
        return self._settled // 2 or self._settled

    def _end_trial(self) -> None:
        self.count = self._settled
        del self._trials[0]
        if not self._trials:
            self._trials = list(next(self._rounds))
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            # Longer where a trial costs more: with many lanes, or with none open.
            self._until_trial = self._pause * (self.count or 8)
