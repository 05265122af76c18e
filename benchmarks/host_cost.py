"""The CPU time of the verbs path, binding included, over a card that does nothing.

Both ends of a connection run on one uvloop, and a figure is the CPU time of that whole process. It
includes the card's bookkeeping and its eventfd, and no real driver's work. The process is held to
one CPU.

Each thing is measured first as a program that cares about throughput would use it, with several in
flight. The last line for each has one in flight at a time.
"""

import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import uvloop

import aiordma

from . import card
from .card_loads import PAGES, config, scattered_pages, slab
from .payloads import KIB, MIB, message

TITLE = "verbs, cost on the host"
_TURNS, _TURN_SECONDS = 6, 0.02  # for each line in each round, after one turn of warm-up

Step = Callable[[], Awaitable[int]]  # returns how many pages, writes or messages it moved


async def _in_tasks(call: Callable[[], Awaitable[object]], tasks: int, calls: int) -> int:
    async def repeat() -> None:
        for _ in range(calls):
            await call()

    await asyncio.gather(*(repeat() for _ in range(tasks)))
    return tasks * calls


async def _transfers(near: aiordma.Connection, far: aiordma.Connection) -> dict[str, Step]:
    grant = await far.expose(slab(16 * KIB), "w")
    await far.queue("grant", aiordma.RemoteBuffer).send(grant.remote)
    remote = await near.queue("grant", aiordma.RemoteBuffer).recv()
    write_pages = partial(near.write_pages, remote, slab(16 * KIB), scattered_pages(), 16 * KIB)
    write = partial(near.write, remote, aiordma.allocate(256 * KIB))

    async def pages(tasks: int) -> int:
        return PAGES * await _in_tasks(write_pages, tasks, 4)

    return {
        f"a page of 16 KiB, 4 calls of {PAGES} at once": partial(pages, 4),
        "a page of 16 KiB, one call at a time": partial(pages, 1),
        "a write of 256 KiB, 16 at once": partial(_in_tasks, write, 16, 32),
        "a write of 256 KiB, one at a time": partial(_in_tasks, write, 1, 256),
    }


def _messages(
    what: str, sender: aiordma.Queue[Any], receiver: aiordma.Queue[Any], message: object, count: int
) -> dict[str, Step]:
    send = partial(sender.send, message)

    async def stream(sending: Callable[[], Awaitable[object]]) -> int:
        await asyncio.gather(sending(), _in_tasks(receiver.recv, 1, count))
        return count

    async def singly() -> int:
        for _ in range(count):
            await send()
            await receiver.recv()
        return count

    return {
        f"{what}, send_many": partial(stream, partial(sender.send_many, [message] * count)),
        f"{what}, send in 8 tasks": partial(stream, partial(_in_tasks, send, 8, count // 8)),
        f"{what}, send in one task": partial(stream, partial(_in_tasks, send, 1, count)),
        f"{what}, one at a time": singly,
    }


async def _cpu_seconds_each(step: Step) -> float:
    count, began, deadline = 0, time.process_time(), time.monotonic() + _TURN_SECONDS
    while not count or time.monotonic() < deadline:
        count += await step()
    return (time.process_time() - began) / count


async def _measure(settings: aiordma.Config) -> dict[str, float]:
    async with (
        aiordma.listen("127.0.0.1", 0, config=settings) as listener,
        aiordma.connect("127.0.0.1", listener.port, config=settings) as near,
        await listener.accept() as far,
    ):
        large = near.queue("large", memoryview), far.queue("large", memoryview)
        small = near.queue("small", bytes), far.queue("small", bytes)
        steps = await _transfers(near, far)
        steps |= _messages("a message of 1 MiB", *large, message("allocate", MIB, 0), 128)
        steps |= _messages("a message of 64 B", *small, bytes(64), 1024)
        medians = {}
        for what, step in steps.items():
            await _cpu_seconds_each(step)
            medians[what] = statistics.median(
                [await _cpu_seconds_each(step) for _ in range(_TURNS)]
            )
        return medians


def measure(rounds: int) -> None:
    """In a process that `card.run` has made."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with card.plugged_in(idle := card.Card()):
        for _ in range(rounds):
            card.hand_back(uvloop.run(_measure(config(idle))))


def report(rounds: int) -> None:
    if not (samples := list(card.run(measure, rounds))):
        return
    print(f"{TITLE}: CPU time of both ends over a card that does nothing, uvloop")
    for what in samples[0]:
        costs = [sample[what] * 1e6 for sample in samples]
        spread = f"({min(costs):.3g} to {max(costs):.3g})"
        print(f"    {what:44}{statistics.median(costs):8.3g} µs {spread}", flush=True)
