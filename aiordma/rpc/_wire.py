"""The messages of a call, and the queues that carry them. docs/wire-format.md has the rules."""

import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Annotated, Any

import msgspec

import aiordma

from .._log import log
from .._tasks import Changes, Loop
from ._errors import Unavailable
from ._payload import Decoder, Encoder

VERSION = 1
MAX_CALLS = 256  # in flight on one connection

_tokens = random.SystemRandom()  # both ends may pick, and a program may seed `random`
_last_owner: ContextVar[int | None] = ContextVar("last_owner", default=None)


class Owner(msgspec.Struct, array_like=True, gc=False):
    """Is decoded just before the attachments, so their call is known even if they cannot be."""

    id: int

    def __post_init__(self) -> None:
        _last_owner.set(self.id)


def owner_of_unreadable() -> int | None:
    """After a `MessageError` from `recv`, the call that it concerns."""
    return _last_owner.get()


class Message(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Carrier(Message):
    """The payload is `body` with `attached`, or else the one message on the queue `apart`."""

    id: int
    body: bytes = b""
    attached: tuple[Owner, list[Any]] | None = None
    apart: int = 0


class Call(Carrier, tag=0):
    method: str = ""
    timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None
    label: str | None = None
    trace: dict[str, str] | None = None


class Cancel(Message, tag=1):
    id: int


class Reply(Carrier, tag=2):
    pass


class Failed(Message, tag=3):
    id: int
    kind: str
    text: str


class Refused(Message, tag=4):
    id: int
    reason: str


class Stopped(Message, tag=5):
    """By a `Cancel`, or by its deadline."""

    id: int


class Status(Message, tag=6):
    version: int
    labels: frozenset[str]
    draining: bool


class Goodbye(Message, tag=7):
    """No call that is still unanswered has run, or will."""


def calls(conn: aiordma.Connection) -> aiordma.Queue[Any]:
    return conn.queue("aiordma.rpc.calls", Call | Cancel)


def answers(conn: aiordma.Connection) -> aiordma.Queue[Any]:
    return conn.queue("aiordma.rpc.answers", Reply | Failed | Refused | Stopped | Status | Goodbye)


def _apart(conn: aiordma.Connection, token: int, kind: Any) -> aiordma.Queue[Any]:
    return conn.queue(f"aiordma.rpc.{token:x}", kind)


def _open_announced(conn: aiordma.Connection, token: int, kind: Any) -> aiordma.Queue[Any]:
    try:
        return _apart(conn, token, kind)
    except (aiordma.Error, TypeError) as error:
        if conn.is_connected:  # the sender would wait for ever
            log("error", "dropped a connection that cannot take a large payload", why=str(error))
            conn.abort()
        raise


async def receive_apart(conn: aiordma.Connection, token: int, decoder: Decoder) -> Any:
    async with _open_announced(conn, token, decoder.kind) as queue:
        try:
            return await queue.recv()
        except aiordma.MessageError as error:
            raise decoder.misfit(cause(error)) from None


async def refuse_apart(conn: aiordma.Connection, token: int) -> None:
    """Stop the sender, and free the queue: it counts until both sides have closed it."""
    with suppress(aiordma.Error):
        await _open_announced(conn, token, bytes).aclose()


def cause(error: aiordma.Error) -> str:
    """Without the name of a queue that the program never opened."""
    text = str(error)
    return (text.partition(": ")[2] or text) if "aiordma.rpc." in text else text


class Outlet:
    """Sends in order and without waiting, so that no cancellation leaves a message in doubt."""

    def __init__(
        self,
        conn: aiordma.Connection,
        queue: aiordma.Queue[Any],
        loop: Loop,
        cannot_send: Callable[[int, aiordma.MessageError], None],
    ) -> None:
        self._cannot_send = cannot_send
        self._conn = conn
        self._queue = queue
        self._loop = loop
        self._encoder = Encoder()
        self._changes = Changes()
        self.backlog: deque[Message] = deque()

    def post(self, message: Message) -> None:
        """If the connection has ended, it is dropped: the reader finds out, and says why."""
        if not self._try_now(message):
            self.backlog.append(message)
            if len(self.backlog) == 1:
                self._loop.detach(self._send_backlog)

    def _try_now(self, message: Message) -> bool:
        try:
            if self.backlog:
                return False
            self._queue.send_nowait(message)
        except aiordma.QueueFull:
            return False
        except (aiordma.BrokenError, aiordma.ClosedError):
            pass
        return True

    async def _send_backlog(self) -> None:
        try:
            while batch := list(self.backlog):
                try:
                    await self._queue.send_many(batch)
                except aiordma.MessageError:
                    await self._send_singly(batch)
                for _ in batch:
                    self.backlog.popleft()
        except aiordma.Error:
            if self._conn.is_connected:  # a call would wait for ever
                self._conn.abort()
        finally:
            self.backlog.clear()
            self._changes.announce()

    async def _send_singly(self, batch: list[Message]) -> None:
        for message in batch:
            try:
                await self._queue.send(message)
            except aiordma.MessageError as error:
                if not isinstance(message, Carrier):
                    raise
                self._cannot_send(message.id, error)

    async def flushed(self) -> None:
        await self._changes.until(lambda: not self.backlog)

    def post_inline(self, carrier: Carrier, item: Any, decoder: Decoder) -> bool:
        """Post `item` inside `carrier`, or return False if it must go by `send_apart`."""
        if (encoded := self._encoder.inline(item, decoder)) is None:
            return False
        carrier.body, attachments = encoded
        try:
            if attachments is None:
                self.post(carrier)
                return True
            # They are the caller's memory, so they cannot wait in the backlog.
            carrier.attached = Owner(carrier.id), attachments
            return self._try_now(carrier)
        except aiordma.MessageError as error:
            raise aiordma.MessageError(f"cannot encode {decoder.what}: {cause(error)}") from None

    async def send_apart(
        self, carrier: Carrier, item: Any, decoder: Decoder, announced: Callable[[], object]
    ) -> None:
        """Returns early if the peer does not want it or has gone. The reader learns which."""
        carrier.body, carrier.attached, carrier.apart = b"", None, _tokens.getrandbits(62) + 1
        try:
            async with _apart(self._conn, carrier.apart, decoder.kind) as queue:
                self.post(carrier)
                announced()
                await queue.send(item)
        except aiordma.MessageError as error:
            raise aiordma.MessageError(f"cannot encode {decoder.what}: {cause(error)}") from None
        except (aiordma.BrokenError, aiordma.ClosedError):
            pass
        except aiordma.Error as error:
            raise Unavailable(f"no queue is free for {decoder.what}: {cause(error)}") from None
