"""What RPC, objects, pipelines, streams and Dask need of a connection beyond its public API.

They import this module, `_base` and `_loop`, and nothing else that is private.
"""

from collections.abc import Callable, Sized
from typing import Any

from .._base import services
from .._base.errors import Error, fresh
from .._base.hooks import NO_HOOKS, Hooks
from .._loop import Driver, protect_from_ctrl_c
from .._memory.parts import flat_views as flat_views
from .._memory.parts import is_in_parts as is_in_parts
from .._memory.views import flat_view as flat_view
from .._protocol.frames import Snapshot as Snapshot
from .._queues.arrays import copy_of as copy_of
from .._queues.codec import Codec
from .._queues.queue import Queue
from .._queues.snapshot import snapshot
from .connection import Connection


def driver_of(conn: Connection) -> Driver:
    """The connection's own driver. An interruption of the add-on then breaks the connection."""
    if conn._driver.is_trio:
        protect_from_ctrl_c()  # the add-on may have been imported after the driver was made
    return conn._driver


def close_reason(conn: Connection) -> Error | None:
    """What sending would raise: `ClosedError` if this side has closed. None while it is open."""
    error = conn._session.error
    return None if error is None else fresh(error)


def wrong_service(conn: Connection, wanted: str) -> str | None:
    """Why the peer will never answer a client of the `wanted` kind, if that is known."""
    return services.mismatch(conn._peer_service, wanted, conn.peer_address)


def snapshots(conn: Connection, kind: Any, hooks: Hooks = NO_HOOKS) -> Callable[[Any], Snapshot]:
    """A function that encodes items for `conn`'s queues of that type, in any one thread.

    Drop every reference to an item before freezing its snapshot, and it may need no copy.
    """
    codec = Codec("", kind, conn._session.same_long_double, hooks, conn._queues.ties)
    return lambda item: snapshot(codec.encode(item))


def post(queue: Queue[Any], item: Any) -> None:
    """Send `item` without waiting, copying it if it cannot go at once. It raises as `send` does.

    The caller must bound how many are pending.
    """
    if (message := queue._outflow.offer_nowait(item)) is not None:
        queue._sender.post(message if type(item) is Snapshot else snapshot(message).freeze())


def pending_sends(queue: Queue[Any]) -> Sized:
    """A live collection, as long as the number of sends and posts that have not gone yet."""
    return queue._sender.pending


async def flushed(queue: Queue[Any]) -> None:
    """Wait until every pending send and post has gone or failed."""
    await queue._sender.flushed()


async def send_or_undo(queue: Queue[Any], item: Any, undo: Callable[[], object]) -> None:
    """As `send`. If it raises or is cancelled, `undo` is called unless `item` will arrive."""
    try:
        message = queue._outflow.offer(item)
    except BaseException:
        undo()
        raise
    if message is not None:
        await queue._sender.send([message], undo)


def unread_messages(queue: Queue[Any]) -> int:
    return queue._inflow.unread


def messages_taken(queue: Queue[Any]) -> int:
    """How many `recv` has taken from the inbox, or closing has dropped."""
    return queue._inflow.traffic.messages - queue._inflow.unread
