"""How long to wait before dialling again."""

import random
import time

FIRST_SECONDS = 0.05
_jitter = random.SystemRandom()  # workers that all seed `random` must still spread out


class Backoff:
    """Random delays, so that a crowd spreads out, which double up to `longest` seconds."""

    def __init__(self, longest: float = 5.0) -> None:
        self._longest = longest
        self._ceiling = FIRST_SECONDS
        self._tried_at = time.monotonic()

    def next_delay(self, *, was_connected: bool = False) -> float:
        # Only a connection that lasted starts it over: a peer may accept and then crash.
        if was_connected and time.monotonic() - self._tried_at > self._ceiling:
            self._ceiling = FIRST_SECONDS
        delay = _jitter.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(2 * self._ceiling, self._longest)
        self._tried_at = time.monotonic() + delay
        return delay
