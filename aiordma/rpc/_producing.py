"""Running a stream's generator, and sending its items on a queue of their own."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from inspect import GEN_SUSPENDED, getgeneratorstate
from typing import Any, NamedTuple

import anyio

import aiordma

from .._connection import addons
from .._loop import despite_cancellation, unprotected
from ._admission import Waiting
from ._payload import PayloadType
from ._sending import MessageSender
from ._threads import Threads
from ._turns import ITEMS_PER_TURN, Turns


class Outlet(NamedTuple):
    """Where one stream's items go."""

    queue: aiordma.Queue[Any]
    payload: PayloadType
    waiting: Waiting

    async def send(self, item: addons.Snapshot) -> None:
        with self.waiting(_reader_stalled):
            try:
                await self.queue.send(item)
            except aiordma.MessageError as error:
                raise self.payload.refusal(error) from None
            except (aiordma.BrokenError, aiordma.ClosedError):
                # The reader has left, and its Cancel follows. Ending now would expose the
                # generator's own clean-up to that cancellation.
                await anyio.sleep_forever()


def _reader_stalled() -> Exception:
    return TimeoutError(
        "the reader took nothing for peer_timeout, and another stream needed its place in max_calls"
    )


@unprotected
async def produce(items: AsyncGenerator[Any, None], outlet: Outlet, turns: Turns) -> None:
    queue = outlet.queue
    left = 1  # so that streams which begin together take turns from the start
    async with aclosing(items):
        async for item in items:
            try:
                item = addons.unless_sent(queue, item)
            except aiordma.MessageError as error:
                raise outlet.payload.refusal(error) from None
            if item is not None:
                await outlet.send(item)
            if not (left := left - 1):
                left = ITEMS_PER_TURN
                await turns.next()


async def produce_in_thread(
    items: Generator[Any, None, None], outlet: Outlet, threads: Threads, sender: MessageSender
) -> None:
    """Another stream may run between two items, and while the reader is slow."""

    def step() -> addons.Snapshot | None:
        try:
            return sender.take_in_thread(items.__next__, outlet.payload)
        except StopIteration:
            return None

    with threads.for_generator() as run:
        try:
            while (item := await run(step)) is not None:
                await outlet.send(item)
        finally:
            if getgeneratorstate(items) == GEN_SUSPENDED:
                await despite_cancellation(lambda: run(items.close))
