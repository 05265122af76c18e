"""Sending one side's messages of calls."""

import random
from collections import deque
from collections.abc import Callable
from typing import Any

import aiordma

from .._loop import Changes, driver_of
from .._queues.snapshot import Snapshots
from ._errors import Unavailable
from ._payload import Decoder, Encoder
from ._wire import Carrier, Message, Owner, apart, cause

_tokens = random.SystemRandom()  # both ends may pick, and a program may seed `random`


class Outlet:
    """Sends in order and without waiting, so that no cancellation leaves a message in doubt."""

    def __init__(
        self,
        conn: aiordma.Connection,
        queue: aiordma.Queue[Any],
        cannot_send: Callable[[int, aiordma.MessageError], None],
    ) -> None:
        self._cannot_send = cannot_send
        self._conn = conn
        self._queue = queue
        self._driver = driver_of(conn)
        self._encoder = Encoder()
        self._changes = Changes()
        self.backlog: deque[Message] = deque()

    def post(self, message: Message) -> None:
        """If the connection has ended, it is dropped: the reader finds out, and says why."""
        if not self._try_now(message):
            self.backlog.append(message)
            if len(self.backlog) == 1:
                self._driver.spawn(self._send_backlog)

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
            raise _cannot_encode(decoder, error) from None

    def take(self, item: Any, decoder: Decoder) -> Any:
        """Encode `item` for `send_apart`, which sends or copies it before it first waits."""
        try:
            return Snapshots(self._conn, "aiordma.rpc.reply", decoder.kind).take(item)
        except aiordma.MessageError as error:
            raise _cannot_encode(decoder, error) from None

    def take_in_thread(self, carrier: Carrier, produce: Callable[[], Any], decoder: Decoder) -> Any:
        """Put what `produce` returns inside `carrier`, or else return it for `send_apart`.

        Either way the program can no longer change it. Any thread may call this.
        """
        item = produce()
        if (encoded := Encoder().inline(item, decoder)) is None:
            snapshot = self.take(item, decoder)
            del item
            snapshot.freeze()
            return snapshot
        carrier.body, attachments = encoded
        if attachments is not None:
            try:
                copies = Snapshots(self._conn, "aiordma.rpc.reply", Any).copy(attachments)
            except aiordma.MessageError as error:
                raise _cannot_encode(decoder, error) from None
            carrier.attached = Owner(carrier.id), copies
        return None

    async def send_apart(
        self, carrier: Carrier, item: Any, decoder: Decoder, announced: Callable[[], object]
    ) -> None:
        """Returns early if the peer does not want it or has gone. The reader learns which."""
        carrier.body, carrier.attached, carrier.apart = b"", None, _tokens.getrandbits(62) + 1
        try:
            async with apart(self._conn, carrier.apart, decoder.kind) as queue:
                self.post(carrier)
                announced()
                await queue.send(item)
        except aiordma.MessageError as error:
            raise _cannot_encode(decoder, error) from None
        except (aiordma.BrokenError, aiordma.ClosedError):
            pass
        except aiordma.Error as error:
            raise Unavailable(f"no queue is free for {decoder.what}: {cause(error)}") from None


def _cannot_encode(decoder: Decoder, error: aiordma.MessageError) -> aiordma.MessageError:
    return aiordma.MessageError(f"cannot encode {decoder.what}: {cause(error)}")
