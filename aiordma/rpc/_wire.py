"""The messages of a call, and the queues that carry them. docs/wire-format.md has the rules."""

import random
from contextlib import suppress
from contextvars import ContextVar
from typing import Annotated, Any

import msgspec

import aiordma

from .._base import services
from .._base.errors import cause_of
from .._base.log import log
from .._connection import addons
from ._payload import PayloadType

MAX_CALLS = 256  # in flight on one connection

ITEMS_AHEAD = 256  # of its reader, for each stream

_tokens = random.SystemRandom()  # both ends may pick, and a program may seed `random`
_UNWANTED = PayloadType(bytes, "a payload that is refused")
_last_call_id: ContextVar[int | None] = ContextVar("last_call_id", default=None)


class CallId(msgspec.Struct, array_like=True, gc=False):
    """Names the call of the *attachments*: the arrays and descriptors that travel beside a body.

    It is decoded just before them, so their call is known even if they cannot be decoded.
    """

    id: int

    def __post_init__(self) -> None:
        _last_call_id.set(self.id)


def unreadable_call() -> int | None:
    """After a `MessageError` from `recv`, the call that it concerns."""
    return _last_call_id.get()


class Message(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Envelope(Message):
    """The payload is `body` with `attached`, or else the one message on the numbered `queue`."""

    id: int
    body: bytes = b""
    attached: tuple[CallId, list[Any]] | None = None
    queue: int = 0


class Call(Envelope, tag=0):
    method: str = ""
    timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None
    label: str | None = None
    trace: dict[str, str] | None = None
    items: int = 0  # the number of a stream's queue


class Cancel(Message, tag=1):
    id: int


class Reply(Envelope, tag=2):
    pass


class Failed(Message, tag=3):
    """The handler raised, or the method, request or reply was unfit."""

    id: int
    kind: str
    text: str


class Refused(Message, tag=4):
    """The call did not run, so another worker may be tried."""

    id: int
    reason: str


class Stopped(Message, tag=5):
    """By a `Cancel`, or by its deadline."""

    id: int


class Status(Message, tag=6):
    labels: frozenset[str]
    draining: bool
    is_limited: bool  # so a large request waits for the worker to end its side of the queue


class Goodbye(Message, tag=7):
    """No call that is still unanswered has run, or will."""


def calls(conn: aiordma.Connection, kind: str = services.RPC) -> aiordma.Queue[Any]:
    """Each kind of service has its own two queues, so that several can share a connection."""
    return conn.queue(f"aiordma.{kind}.calls", Call | Cancel)


def answers(conn: aiordma.Connection, kind: str = services.RPC) -> aiordma.Queue[Any]:
    messages = Reply | Failed | Refused | Stopped | Status | Goodbye
    return conn.queue(f"aiordma.{kind}.answers", messages)


def new_token() -> int:
    return _tokens.getrandbits(62) + 1


def own_queue(
    conn: aiordma.Connection, token: int, payload: PayloadType, capacity: int | None = None
) -> aiordma.Queue[Any]:
    name, enc_hook, dec_hook = f"aiordma.rpc.{token:x}", *msgspec.structs.astuple(payload.hooks)
    return conn.queue(name, payload.kind, capacity=capacity, enc_hook=enc_hook, dec_hook=dec_hook)


def open_announced(
    conn: aiordma.Connection, token: int, payload: PayloadType, capacity: int | None = None
) -> aiordma.Queue[Any]:
    try:
        return own_queue(conn, token, payload, capacity)
    except (aiordma.Error, TypeError) as error:
        if conn.is_connected:  # the peer would wait for ever
            log("error", "dropped a connection that cannot take a large payload", why=str(error))
            conn.abort()
        raise


async def receive_on_own_queue(
    conn: aiordma.Connection, token: int, payload: PayloadType, *, was_asked: bool = False
) -> Any:
    async with open_announced(conn, token, payload) as queue:
        if was_asked:
            await queue.send_eof()
        try:
            return await queue.recv()
        except aiordma.MessageError as error:
            raise payload.misfit(cause_of(error)) from None


def refuse_own_queue(conn: aiordma.Connection, token: int) -> None:
    """Stop the peer, and free the queue: it counts until both sides have closed it."""
    with suppress(aiordma.Error):
        addons.close_now(open_announced(conn, token, _UNWANTED))
