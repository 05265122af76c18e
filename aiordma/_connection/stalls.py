"""How add-ons give up on a peer that is alive, by the rule in `_session/progress.py`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from .._loop import Stop
from .._queues.queue import Queue
from .connection import Connection


def when_stalled(
    conn: Connection | Queue[Any], seconds: float, callback: Callable[[], object]
) -> Stop:
    """Call back once, when no byte has moved either way, in frames or directly, for `seconds`.

    That is noticed within half as long again. Calling the result ends the watch.
    """
    return conn._session.progress.when_stalled(seconds, callback)


@contextmanager
def move_on_if_stalled(conn: Connection, seconds: float) -> Iterator[anyio.CancelScope]:
    """As `anyio.move_on_after`, but the time starts again whenever a byte moves."""
    with anyio.CancelScope() as scope:
        stop = when_stalled(conn, seconds, scope.cancel)
        try:
            yield scope
        finally:
            stop()
