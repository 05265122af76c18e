"""What the add-ons, such as RPC and the blocking calls, need of a connection beyond its public API.

They import this module, `_base` and `_loop`, and nothing else that is private.
"""

import math
from collections.abc import Callable, Iterable, Sized
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import anyio

from .._base import services
from .._base.config import Config
from .._base.errors import Error, QueueEmpty, fresh
from .._base.hooks import NO_HOOKS, Hooks
from .._base.interruptions import forget_locals
from .._loop import Driver, protect_from_ctrl_c
from .._memory.autograd import filled as filled
from .._memory.gpu import gpus_settled as gpus_settled
from .._memory.gpu import keep_current_streams as keep_current_streams
from .._memory.gpu import using_stream as using_stream
from .._memory.parts import flat_views as flat_views
from .._memory.parts import is_in_parts as is_in_parts
from .._memory.spans import PageMask as PageMask
from .._memory.views import flat_view as flat_view
from .._memory.views import is_flat as is_flat
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import Encoded as Encoded
from .._protocol.frames import Kind, pack
from .._protocol.frames import Snapshot as Snapshot
from .._protocol.inflow import EMPTY as EMPTY
from .._queues.arrays import dtype_name as dtype_name
from .._queues.batches import Batches
from .._queues.codec import Codec as Codec
from .._queues.into import Into
from .._queues.into_call import IntoCall, Timeout
from .._queues.queue import Queue
from .._queues.queue import QueueStatistics as QueueStatistics
from .._queues.receiver import Receiver
from .._queues.snapshot import snapshot as snapshot
from .._remote_memory.grants import Grant
from .._remote_memory.pages import Pages as Pages
from .connection import Connection
from .connection import ConnectionStatistics as ConnectionStatistics
from .listener import address_to_listen_on as address_to_listen_on
from .listener import listener_bytes as listener_bytes
from .stalls import when_stalled


def driver_of(conn: Connection) -> Driver:
    """The connection's own driver. An interruption of the add-on then breaks the connection."""
    if conn._driver.is_trio:
        protect_from_ctrl_c()  # the add-on may have been imported after the driver was made
    return conn._driver


def close_reason(conn: Connection) -> Error | None:
    """What sending would raise: `ClosedError` if this side has closed. None while it is open."""
    error = conn._session.error
    return None if error is None else fresh(error)


def service_of(conn: Connection) -> str:
    """The kind that the peer's handshake named. Empty for a handler of the program's own."""
    return conn._peer_service


def wrong_service(conn: Connection, wanted: str) -> str | None:
    """Why the peer will never answer a client of the `wanted` kind, if that is known."""
    return services.mismatch(conn._peer_service, wanted, conn.peer_address)


async def until_given_up(conn: Connection, wanted: str) -> None:
    """Wait while the peer may yet start a service of the `wanted` kind. Cancel it once that has.

    A server that named the kind will. Any other handler gets `connect_timeout`, which starts over
    if the peer's loop turns out to have been blocked, as by loading a model.
    """
    session, seconds = conn._session, conn._session.config.connect_timeout
    if conn._peer_service == wanted:
        return await conn.wait_closed()
    while session.error is None:
        await anyio.sleep(seconds)
        asked_at = anyio.current_time()
        await echo(conn)
        if anyio.current_time() - asked_at < max(seconds / 10, 0.1):
            return


async def echo(conn: Connection) -> None:
    """Wait until the peer's loop has answered, or the connection has ended."""
    session = conn._session
    with session.guard:
        request = session.requests.new()
        if request.outcome is None:
            session.outbox.post(pack(Kind.SYNC, request.id))
    await request.settled.wait()


def max_message(conn: Connection) -> int:
    return conn._session.limits.max_message


def max_queues(conn: Connection) -> int:
    return conn._session.limits.max_queues


def free_queues(conn: Connection) -> int:
    """How many more this side may open now."""
    return max_queues(conn) - conn._queues._opened_here


def when_freed(conn: Connection, queue: Queue[Any], callback: Callable[[], object]) -> None:
    """Call back once both sides have closed `queue`, which is open, so that it no longer counts."""
    conn._queues.on_freed[queue._receiver] = callback


def config_of(conn: Connection) -> Config:
    return conn._session.config


async def read_runs(
    conn: Connection, remote: RemoteBuffer, into: Any, runs: list[tuple[int, int, int, int]]
) -> None:
    """Fill `into` from runs of `remote`: each an offset, a length, a count and a step."""
    await conn._transfers.run(remote, into, False, None, None, runs)


async def expose_for_reading(conn: Connection, memory: Any, mask: PageMask | None) -> Grant:
    """As `expose(memory, "r")`. With a mask, the peer can read only those pages."""
    return await conn._grants.expose(memory, "r", None, mask)


async def stop_reads(conn: Connection, grant: Grant) -> None:
    """Revoke a read-only grant, so that its memory may be changed, however stuck the peer is."""
    await grant._stop_reads(is_on_shm=conn.transport == "shm")


def codec_for(conn: Connection, kind: Any, hooks: Hooks = NO_HOOKS) -> Codec:
    """Encodes and decodes as `conn`'s queues of that type do, in one thread at a time."""
    return Codec("", kind, conn._session.same_long_double, hooks, conn._queues.ties)


def snapshots(conn: Connection, kind: Any, hooks: Hooks = NO_HOOKS) -> Callable[[Any], Snapshot]:
    """A function that encodes items for `conn`'s queues of that type, in any one thread.

    Drop every reference to an item before freezing its snapshot, and it may need no copy.
    """
    codec = codec_for(conn, kind, hooks)
    return lambda item: snapshot(codec.encode(item))


def post(queue: Queue[Any], item: Any) -> None:
    """Send `item` without waiting, copying it if it cannot go at once. It raises as `send` does.

    The caller must bound how many are pending.
    """
    if (message := queue._outflow.offer_nowait(item)) is not None:
        queue._sender.post(message if type(item) is Snapshot else snapshot(message).freeze())


def unless_sent(queue: Queue[Any], item: Any) -> Snapshot | None:
    """Send `item` if it can go at once. Otherwise drop it, and `send` what this returns."""
    message = queue._outflow.offer(item)
    return None if message is None else snapshot(message)


def close_now(queue: Queue[Any]) -> None:
    """`aclose`, for a caller that cannot await."""
    queue._close(aborted=False)


def is_open(queue: Queue[Any]) -> bool:
    return not queue._inflow.is_discarding


def pending_sends(queue: Queue[Any]) -> Sized:
    """A live collection, as long as the number of sends and posts that have not gone yet."""
    return queue._sender.pending


async def flushed(queue: Queue[Any]) -> None:
    """Wait until every pending send and post has gone or failed."""
    await queue._sender.flushed()


def batches_for(queue: Queue[Any], items: Iterable[Any]) -> Batches:
    """The first half of `send_many`, in any thread. `send_encoded` is the second."""
    session = queue._session
    codec = Codec(queue._name, queue._kind, session.same_long_double, *queue._codec.options)
    return Batches(items, codec, session.limits.queue_bytes)


async def send_encoded(
    queue: Queue[Any], messages: list[Encoded], undo: Callable[[], object] | None = None
) -> None:
    await queue._sender.send(messages, undo)


async def send_or_undo(
    queue: Queue[Any], item: Any, undo: Callable[[], object], stream: Any = None
) -> None:
    """As `send`. If it raises or is cancelled, `undo` is called unless `item` will arrive."""
    try:
        with nullcontext() if stream is None else using_stream(stream):
            message = queue._outflow.offer(item)
    except BaseException:
        undo()
        raise
    if message is not None:
        await queue._sender.send([message], undo)


async def recv_into(queue: Queue[Any], memory: Any, stream: Any, seconds: float | None) -> Any:
    """As `recv(into=memory)`, with the timeout that `sync.Queue.recv` describes."""
    timeout = None
    if seconds is not None and seconds != math.inf:
        patience = max(seconds, queue._session.config.peer_timeout)
        timeout = Timeout(seconds, partial(when_stalled, queue, patience))
    try:
        return await queue._recv_into(memory, stream, timeout)
    except QueueEmpty as error:
        forget_locals(error)
        raise TimeoutError(*error.args) from None


async def copy_into(queue: Queue[Any], taken: tuple[int, Any], memory: Any, stream: Any) -> Any:
    """As `recv(into=memory)`, of a message that was `taken` from the queue before."""
    with nullcontext() if stream is None else using_stream(stream):
        into = Into(memory, queue._codec)
    await into.settled()
    call = IntoCall(queue._session, queue._receiver, queue._codec, into)
    return (await call.copy(*taken)).message()


class QueueParts(NamedTuple):
    """What the blocking calls use in a queue, so that most need no task."""

    queue: Queue[Any]
    receiver: Receiver
    offer: Callable[[Any], Encoded | None]
    poll: Callable[[], object]
    restart_time_slice: Callable[[], None]
    sends_compiled: bool  # so no signal handler can run once a message has begun to go


def parts_of(queue: Queue[Any], transport: str) -> QueueParts:
    calls = queue._outflow.offer, queue._session.link.poll, queue._session.time_slice.restart
    return QueueParts(queue, queue._receiver, *calls, transport == "shm")


def unread_messages(queue: Queue[Any]) -> int:
    return queue._inflow.unread


def messages_taken(queue: Queue[Any]) -> int:
    """How many `recv` has taken from the inbox, or closing has dropped."""
    return queue._inflow.traffic.messages - queue._inflow.unread
