"""Telling a client that is frozen from one that only pauses between the parts of an object."""

from collections.abc import Callable

import anyio

import aiordma

from .._connection import addons
from .._connection.stalls import move_on_if_stalled, when_stalled
from .._loop import Stop


def when_frozen(conn: aiordma.Connection, seconds: float, callback: Callable[[], object]) -> Stop:
    """Call back once the peer has stalled for `seconds`, and then its loop does not answer."""
    stop: Stop

    async def probe() -> None:
        while conn.is_connected:
            with move_on_if_stalled(conn, addons.config_of(conn).peer_timeout) as silence:
                await addons.echo(conn)
            if silence.cancelled_caught:
                callback()
                return
            with move_on_if_stalled(conn, seconds):
                await anyio.sleep_forever()

    def start_probing() -> None:  # only now, since a task costs more than most transfers
        nonlocal stop
        stop = addons.driver_of(conn).spawn(probe)

    stop = when_stalled(conn, seconds, start_probing)
    return lambda: stop()
