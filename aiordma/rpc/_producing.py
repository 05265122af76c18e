"""Running a stream's generator, and sending its items on a queue of their own."""

import contextvars
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from functools import partial
from inspect import GEN_SUSPENDED, getgeneratorstate
from typing import Any

import anyio

import aiordma

from .._base.errors import cause_of
from .._connection import addons
from .._loop import despite_cancellation, unprotected
from ._payload import PayloadType
from ._threads import OwnThread
from ._turns import ITEMS_PER_TURN, Turns


async def _send(queue: aiordma.Queue[Any], item: addons.Snapshot, payload: PayloadType) -> None:
    try:
        await queue.send(item)
    except aiordma.MessageError as error:
        raise payload.refusal(cause_of(error)) from None
    except (aiordma.BrokenError, aiordma.ClosedError):
        # The reader has left, and its Cancel follows. Ending now would expose the generator's own
        # clean-up to that cancellation.
        await anyio.sleep_forever()


@unprotected
async def produce(
    items: AsyncGenerator[Any, None], queue: aiordma.Queue[Any], payload: PayloadType, turns: Turns
) -> None:
    left = 1  # so that streams which begin together take turns from the start
    async with aclosing(items):
        async for item in items:
            try:
                item = addons.unless_sent(queue, item)
            except aiordma.MessageError as error:
                raise payload.refusal(cause_of(error)) from None
            if item is not None:
                await _send(queue, item, payload)
            if not (left := left - 1):
                left = ITEMS_PER_TURN
                await turns.next()


async def produce_in_thread(
    items: Generator[Any, None, None],
    queue: aiordma.Queue[Any],
    payload: PayloadType,
    thread: OwnThread,
    snapshot: Callable[[Any], addons.Snapshot],
) -> None:
    """The thread is free for other streams between two items, and while the reader is slow."""
    in_context = contextvars.copy_context().run  # the same for every step

    def step() -> addons.Snapshot | None:
        try:
            item = next(items)
        except StopIteration:
            return None
        try:
            item = snapshot(item)
        except aiordma.MessageError as error:
            raise payload.refusal(cause_of(error)) from None
        item.freeze()
        return item

    try:
        while (item := await thread.run(partial(in_context, step))) is not None:
            await _send(queue, item, payload)
    finally:
        if getgeneratorstate(items) == GEN_SUSPENDED:
            await despite_cancellation(lambda: thread.run(partial(in_context, items.close)))
