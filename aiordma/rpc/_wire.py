"""The messages of a call, and the queues that carry them. docs/wire-format.md has the rules."""

from typing import Annotated, Any

import msgspec

import aiordma

from .._base import services

MAX_CALLS = 256  # in flight on one connection

ITEMS_AHEAD = 256  # of its reader, for each stream


class Message(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Envelope(Message):
    """The payload is `body`, or else the one message on the numbered `queue`."""

    id: int
    body: bytes = b""
    encoding: Annotated[int, msgspec.Meta(ge=0, le=2)] = 1  # as the flag of a MESSAGE frame
    queue: int = 0


class Call(Envelope, tag=0):
    method: str = ""
    timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None
    label: str | None = None
    trace: dict[str, str] | None = None
    items: int = 0  # the number of a stream's queue
    size: Annotated[int, msgspec.Meta(ge=0)] = 0  # of a request that is on its own queue


class Cancel(Message, tag=1):
    id: int
    is_satisfied: bool = False  # a stream's reader has had enough, which is no failure


class Unused(Message, tag=8):
    """The caller opened this queue for a call that it then did not send."""

    queue: int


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
    return conn.queue(f"aiordma.{kind}.calls", Call | Cancel | Unused)


def answers(conn: aiordma.Connection, kind: str = services.RPC) -> aiordma.Queue[Any]:
    messages = Reply | Failed | Refused | Stopped | Status | Goodbye
    return conn.queue(f"aiordma.{kind}.answers", messages)
