"""Making a task yield to the event loop, even if none of its calls has to wait.

It is compiled, since every call asks it. The `.pxd` file then puts a C clock in place of `time`.
"""

import time
from collections.abc import Awaitable, Callable

_MAX_CALLS = 256
_MAX_SECONDS = 1e-3


class TimeSlice:
    """How long the calls on one connection may go on without yielding: 256 calls, or 1 ms.

    Each call that could return without waiting asks `is_over` or awaits `yield_if_over`. Yielding
    at every call instead would cost more than sending a small message does.
    """

    def __init__(self, pause: Callable[[], Awaitable[None]]) -> None:
        self._pause = pause
        self._calls = 0
        self._began = 0.0

    def is_over(self) -> bool:
        """Count one call. Once it is true, it stays so until `restart`."""
        self._calls += 1
        if self._calls < 4:
            return False  # a request and its reply never read the clock
        if self._calls == 4:
            self._began = time.monotonic()
        elif self._calls > _MAX_CALLS or (
            (self._calls < 16 or self._calls % 4 == 0)
            and time.monotonic() - self._began > _MAX_SECONDS
        ):
            self._calls = _MAX_CALLS
            return True
        return False

    def restart(self) -> None:
        self._calls = 0

    async def yield_if_over(self) -> None:
        if self.is_over():
            await self.yield_now()

    async def yield_now(self) -> None:
        self.restart()  # so that a task which makes a call or two meanwhile need not yield too
        try:
            await self._pause()
        finally:
            self.restart()  # or a caller with a short timeout would never get past here
