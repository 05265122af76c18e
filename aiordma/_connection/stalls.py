"""The one rule for giving up on a peer that is alive: no byte has moved for a while.

A fixed time for a step would take a slow link for a dead one. Add-ons may import this module.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from .._loop import Stop
from .._queues.queue import Queue
from .connection import Connection

# Quiet checks are counted, and not seconds, so that a pause of this side's loop blames nobody.
_QUIET_CHECKS = 4


def when_stalled(
    conn: Connection | Queue[Any], seconds: float, callback: Callable[[], object]
) -> Stop:
    """Call back once, when no byte has moved either way, in frames or directly, for `seconds`.

    That is noticed within half as long again. Calling the result ends the watch.
    """
    driver, progress = conn._driver, conn._session.progress
    total, quiet = progress.total(), 0
    stop_timer: Stop

    def check() -> None:
        nonlocal total, quiet, stop_timer
        before, total = total, progress.total()
        quiet = quiet + 1 if total == before else 0
        if quiet == _QUIET_CHECKS:
            callback()
        else:
            progress.ask()
            stop_timer = driver.call_later(seconds / _QUIET_CHECKS, check)

    stop_timer = driver.call_later(seconds / _QUIET_CHECKS, check)
    return lambda: stop_timer()


@contextmanager
def move_on_if_stalled(conn: Connection, seconds: float) -> Iterator[anyio.CancelScope]:
    """As `anyio.move_on_after`, but the time starts again whenever a byte moves."""
    with anyio.CancelScope() as scope:
        stop = when_stalled(conn, seconds, scope.cancel)
        try:
            yield scope
        finally:
            stop()
