"""How long to wait before dialling again."""

import random

import anyio

_FIRST, _LONGEST = 0.05, 5.0
_jitter = random.SystemRandom()  # workers that all seed `random` must still spread out


class Backoff:
    """Random delays for a pool or a joining worker, which double up to `_LONGEST` seconds."""

    def __init__(self) -> None:
        self._ceiling = _FIRST
        self._tried_at = anyio.current_time()

    def next_delay(self, *, was_connected: bool) -> float:
        # Only a connection that lasted starts it over: a peer may accept and then crash.
        if was_connected and anyio.current_time() - self._tried_at > self._ceiling:
            self._ceiling = _FIRST
        delay = _jitter.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(2 * self._ceiling, _LONGEST)
        self._tried_at = anyio.current_time() + delay
        return delay
