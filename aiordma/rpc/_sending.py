"""Sending one side's messages: an envelope for each request or reply, and notices."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiordma

from .._base.errors import cause_of
from .._connection import addons
from ._errors import Unavailable
from ._payload import InlineEncoder, PayloadType
from ._wire import CallId, Envelope, Message, new_token, own_queue


class MessageSender:
    """Sends for a `Caller` or a `Responder`.

    Envelopes and notices go in order and without waiting, so that no cancellation leaves one in
    doubt. A small payload travels inside its envelope. A large one gets a queue of its own, where
    it holds up no other call.
    """

    def __init__(self, conn: aiordma.Connection, queue: aiordma.Queue[Any]) -> None:
        self.backlog = addons.pending_sends(queue)
        self._conn = conn
        self._queue = queue
        self._encoder = InlineEncoder()

    def post(self, message: Message | addons.Snapshot) -> None:
        """If the connection has ended, it is dropped: the reader finds out, and says why."""
        try:  # noqa: SIM105 (`suppress` would add a twentieth to a call)
            addons.post(self._queue, message)
        except (aiordma.BrokenError, aiordma.ClosedError):
            pass

    async def flushed(self) -> None:
        await addons.flushed(self._queue)

    def post_inline(self, envelope: Envelope, item: Any, payload: PayloadType) -> bool:
        """Post `item` inside `envelope`, or return False if it needs `send_on_own_queue`."""
        if not _enclose(self._encoder, envelope, item, payload):
            return False
        try:
            self.post(envelope)
        except aiordma.MessageError as error:
            raise payload.refusal(cause_of(error)) from None
        return True

    def snapshot(self, item: Any, payload: PayloadType, kind: Any) -> addons.Snapshot:
        """`item`, encoded for a queue of type `kind`. Sending it sends or copies it at once."""
        try:
            return addons.snapshots(self._conn, kind, payload.hooks)(item)
        except aiordma.MessageError as error:
            raise payload.refusal(cause_of(error)) from None

    def take_in_thread(
        self, envelope: Envelope, produce: Callable[[], Any], payload: PayloadType
    ) -> tuple[Envelope | addons.Snapshot, bool]:
        """Call `produce`, and put its result where the program can no longer change it.

        Returns the filled envelope and True, or what `send_on_own_queue` needs and False.
        """
        item = produce()
        is_inline = _enclose(InlineEncoder(), envelope, item, payload)
        if is_inline and envelope.attached is None:
            return envelope, True
        if is_inline:
            taken = self.snapshot(envelope, payload, Any)
        else:
            taken = self.snapshot(item, payload, payload.kind)
        del item
        taken.freeze()
        return taken, is_inline

    async def send_on_own_queue(
        self,
        envelope: Envelope,
        item: Any,
        payload: PayloadType,
        announced: Callable[[], object],
        *,
        asks_first: bool = False,
    ) -> None:
        """Returns early if the peer does not want it or has gone. The reader learns which."""
        envelope.queue = new_token()
        try:
            async with own_queue(self._conn, envelope.queue, payload) as queue:
                self.post(envelope)
                announced()
                if asks_first:
                    with suppress(aiordma.EndOfQueue):
                        await queue.recv()
                await queue.send(item)
        except aiordma.MessageError as error:
            raise payload.refusal(cause_of(error)) from None
        except (aiordma.BrokenError, aiordma.ClosedError):
            pass
        except aiordma.Error as error:
            raise Unavailable(f"no queue is free for {payload.what}: {cause_of(error)}") from None


def _enclose(encoder: InlineEncoder, envelope: Envelope, item: Any, payload: PayloadType) -> bool:
    if (encoded := encoder.encode_small(item, payload)) is None:
        return False
    envelope.body, attachments = encoded
    if attachments:
        envelope.attached = CallId(envelope.id), attachments
    return True
