"""Sending one side's messages: an envelope for each request or reply, and notices."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiordma

from .._connection import addons
from ._payload import Codecs, PayloadType
from ._wire import Envelope, Message


class MessageSender:
    """Sends for a `Caller` or a `Responder`.

    Envelopes and notices go in order and without waiting, so that no cancellation leaves one in
    doubt. A small payload travels inside its envelope. A large one gets a queue of its own, where
    it holds up no other call.
    """

    def __init__(self, conn: aiordma.Connection, queue: aiordma.Queue[Any]) -> None:
        self.backlog = addons.pending_sends(queue)
        self.codecs = Codecs(conn)
        self._conn = conn
        self._queue = queue
        self._for_threads: list[Codecs] = []  # that none is using

    def post(self, message: Message) -> None:
        """If the connection has ended, it is dropped: the reader finds out, and says why."""
        try:  # noqa: SIM105 (`suppress` would add a twentieth to a call)
            addons.post(self._queue, message)
        except (aiordma.BrokenError, aiordma.ClosedError):
            pass

    async def flushed(self) -> None:
        await addons.flushed(self._queue)

    def post_inline(
        self, envelope: Envelope, message: addons.Encoded, payload: PayloadType
    ) -> bool:
        """Post `message` inside `envelope`, or return False if it needs `send_on_own_queue`."""
        if isinstance(message, bytes):
            if len(message) > payload.inline_bytes:
                return False
            envelope.encoding, envelope.body = self.codecs[payload].encoding, message
        elif message.size > payload.inline_bytes or message.on_gpu:  # a GPU must be awaited
            return False
        else:
            envelope.encoding, envelope.body = message.encoding, b"".join(message.parts)
        try:
            self.post(envelope)
        except aiordma.MessageError as error:
            raise payload.refusal(error) from None
        return True

    def take_in_thread(self, produce: Callable[[], Any], payload: PayloadType) -> addons.Snapshot:
        """Call `produce`, and put its result where the program can no longer change it."""
        try:
            codecs = self._for_threads.pop()
        except IndexError:
            codecs = Codecs(self._conn)
        try:
            taken = addons.snapshot(codecs.encode(produce(), payload))
        finally:
            self._for_threads.append(codecs)
        taken.freeze()
        return taken


async def send_on_own_queue(
    queue: aiordma.Queue[Any],
    message: addons.Encoded | addons.Snapshot,
    payload: PayloadType,
    *,
    asks_first: bool = False,
) -> None:
    """Returns early if the peer does not want it or has gone. The reader learns which."""
    try:
        async with queue:
            if asks_first:
                with suppress(aiordma.EndOfQueue):
                    await queue.recv()
            if isinstance(message, addons.Snapshot):
                await queue.send(message)
            else:
                await addons.send_encoded(queue, [message])
    except aiordma.MessageError as error:
        raise payload.refusal(error) from None
    except (aiordma.BrokenError, aiordma.ClosedError):
        pass
