"""How many lanes to use. Only trying can tell whether one flow is capped, or the link is full."""

_FIRST = 2
_WORTHWHILE = 1.25  # how much faster twice the lanes must be
_SAMPLE_SECONDS, _SAMPLE_CHUNKS = 0.01, 3  # the chunks are for each lane
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0  # of busy time, between trials


class Width:
    """Tries twice and half the lanes in turn, at once while that wins, and else ever more rarely.

    So a wrong verdict, or a network that has changed, is put right.
    """

    def __init__(self, most: int) -> None:
        self.count = min(_FIRST, most)
        self._most = most
        self._settled = self.count  # `count` differs from it during a trial
        self._settled_rate = 0.0
        self._tries_more = True
        self._pause, self._until_trial = _SHORTEST_PAUSE, 0.0
        self.restart()

    def restart(self) -> None:
        self._bytes = self._chunks = 0
        self._seconds = 0.0

    def confirmed(self, chunks: int, nbytes: int, seconds: float) -> bool:
        """Returns whether `count` has changed. The `seconds` leave out idle time."""
        self._chunks += chunks
        self._bytes += nbytes
        self._seconds += seconds
        if self._seconds < _SAMPLE_SECONDS or self._chunks < _SAMPLE_CHUNKS * self.count:
            return False
        before, rate = self.count, self._bytes / self._seconds
        if self.count == self._settled:
            self._settled_rate = rate
            self._until_trial -= self._seconds
        else:
            self._judge(rate)
        if self._until_trial <= 0:
            self.count = min(2 * self.count, self._most) if self._tries_more else self.count // 2
            if self.count in (0, self._settled):
                self._turn_back()
        self.restart()
        return self.count != before

    def _judge(self, rate: float) -> None:
        if self._tries_more:
            wins = rate > _WORTHWHILE * self._settled_rate
        else:
            wins = _WORTHWHILE * rate > self._settled_rate
        if wins:
            self._settled, self._settled_rate = self.count, rate
        else:
            self._turn_back()

    def _turn_back(self) -> None:
        self.count, self._tries_more = self._settled, not self._tries_more
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._until_trial = self._pause * self.count  # since a trial of half costs more with many
