"""What many connections in one process cost. They are slow to open, so one job has every figure."""

import os
import statistics
import time
from contextlib import AsyncExitStack
from typing import NamedTuple

import aiordma

from .harness import Channel, Job, Latency, Side, run_pair, time_round_trips
from .report import show

CONNECTIONS = 500
TITLE = f"verbs, {CONNECTIONS} connections"
_TRIPS = 600
_AROUND_THE_TENTH, _LAST = slice(4, 15), slice(-11, None)


class Figures(NamedTuple):
    tenth_connect: float  # ms
    last_connect: float
    descriptors: float  # for each connection, on the side that has more
    alone: Latency
    crowded: Latency


def _descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def measure(transport: str) -> Job:
    async def job(side: Side) -> Figures:
        config = aiordma.Config(transports=transport, connect_timeout=60)
        milliseconds: list[float] = []

        async def open_one(stack: AsyncExitStack) -> aiordma.Connection:
            await side.meet()  # so that the end of the previous one is not timed with this one
            began = time.perf_counter()
            if side.leads:
                conn = await aiordma.connect("127.0.0.1", port, config=config)
            else:
                conn = await listener.accept()
            milliseconds.append((time.perf_counter() - began) * 1e3)
            return await stack.enter_async_context(conn)

        async with AsyncExitStack() as stack:
            if side.leads:
                port = side.swap()
            else:
                listener = await stack.enter_async_context(aiordma.listen(port=0, config=config))
                side.swap(listener.port)
            queue = (await open_one(stack)).queue("data", bytes)
            channel = Channel(queue.send, queue.recv, os.urandom(64))
            # Alone both before and after, so that a drift in the machine's speed cancels out.
            alone = await time_round_trips(side, channel, _TRIPS // 2)
            before = _descriptors()  # with those that all connections share
            async with AsyncExitStack() as idle:
                for _ in range(CONNECTIONS - 1):
                    await open_one(idle)
                crowded = await time_round_trips(side, channel, _TRIPS)
                descriptors = (_descriptors() - before) / (CONNECTIONS - 1)
                descriptors = max(descriptors, await side.meet(descriptors))
            await side.meet()
            alone += await time_round_trips(side, channel, _TRIPS // 2)
        tenth, last = (statistics.median(milliseconds[part]) for part in (_AROUND_THE_TENTH, _LAST))
        return Figures(tenth, last, descriptors, Latency.of(alone), Latency.of(crowded))

    return job


def report(loop: str, rounds: int) -> None:
    runs = [run_pair(measure("verbs"), loop, seconds=900) for _ in range(rounds)]
    tenth, last, descriptors, alone, crowded = map(list, zip(*runs, strict=True))
    show(f"{TITLE}, connecting, {loop}", "ms", {"the last": last, "the tenth": tenth})
    show(f"{TITLE}, file descriptors", "", {"for each": descriptors})
    trips = {f"beside {CONNECTIONS - 1} idle": crowded, "alone": alone}
    show(f"{TITLE}, round trip, 64 B, {loop}", "µs", trips)
