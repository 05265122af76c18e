"""Running one measurement in two fresh processes."""

import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from multiprocessing.connection import Connection as Pipe
from typing import Any, NamedTuple, Self

import anyio

from . import payloads

LOOPS = {
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "asyncio": ("asyncio", {}),
    "trio": ("trio", {}),
}


class Side(NamedTuple):
    """One of the two processes. `pipe` reaches the other, for set-up only."""

    leads: bool
    pipe: Pipe

    def swap(self, mine: Any = None) -> Any:
        self.pipe.send(mine)
        return self.pipe.recv()

    async def meet(self, mine: Any = None) -> Any:
        """As `swap`, with the loop running, for when the other side may still need an answer."""
        return await anyio.to_thread.run_sync(self.swap, mine)


class Channel(NamedTuple):
    send: Callable[[Any], Awaitable[Any]]
    recv: Callable[[], Awaitable[Any]]
    message: Any
    prepare: Callable[[Any], Any] = lambda array: array  # makes an array into what `send` takes


Contender = Callable[[Side, int], AbstractAsyncContextManager[Channel]]
Job = Callable[[Side], Awaitable[Any]]
Average = Callable[[list[float]], float]


class Failed(Exception):
    """One of a job's processes died or hung. Its own error is on standard error."""


def run_pair(job: Job, loop: str, seconds: float = 180) -> Any:
    """The leading side's result."""
    context = multiprocessing.get_context("fork")
    results, result_end = context.Pipe(duplex=False)

    def main(side: Side) -> None:
        backend, options = LOOPS[loop]
        result = anyio.run(job, side, backend=backend, backend_options=options)
        if side.leads:
            result_end.send(result)

    sides = [Side(leads, end) for leads, end in zip((True, False), context.Pipe(), strict=True)]
    processes = [context.Process(target=main, args=(side,), daemon=True) for side in sides]
    for process in processes:
        process.start()
    try:
        deadline = time.monotonic() + seconds
        while not results.poll(0.5):
            if any(process.exitcode for process in processes) or time.monotonic() > deadline:
                raise Failed
        return results.recv()
    finally:
        for process in processes:
            process.join(1)
            process.kill()
            process.join()


def on_one_core(job: Job) -> Job:
    """With both processes held to the same core."""

    async def held(side: Side) -> Any:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return await job(side)

    return held


def run_undisturbed(job: Job, loop: str) -> Any:
    """As `run_pair`, but again, up to a point, if a hypervisor took over 3% of the CPU time."""
    for _ in range(4):
        began, stolen = time.monotonic(), _stolen_seconds()
        result = run_pair(job, loop)
        if _stolen_seconds() - stolen <= 0.03 * (os.cpu_count() or 1) * (time.monotonic() - began):
            break
    return result


def _stolen_seconds() -> float:
    with open("/proc/stat") as table:
        return int(table.readline().split()[8]) / os.sysconf("SC_CLK_TCK")


class Figure(float):
    """A result that has others to be printed beside it."""

    notes: tuple[tuple[str, float], ...] = ()

    def noting(self, name: str, value: float) -> Self:
        self.notes += ((name, value),)
        return self


class Latency(Figure):
    """The average of some samples, in microseconds by default, and their 99th percentile."""

    @classmethod
    def of(
        cls, seconds: list[float], average: Average = statistics.median, unit: float = 1e-6
    ) -> "Latency":
        p99 = sorted(seconds)[len(seconds) * 99 // 100]
        return cls(average(seconds) / unit).noting("99th percentile", p99 / unit)


async def time_round_trips(side: Side, channel: Channel, count: int) -> list[float]:
    """The seconds that each took the leading side, after a warm-up of a fifth as many."""
    (send, recv, message, _), samples, clock = channel, [0.0], time.perf_counter
    for _ in range(count + count // 5):
        if side.leads:
            began = clock()
            await send(message)
            await recv()
            samples.append(clock() - began)
        else:
            await recv()
            await send(message)
    return samples[-count:]


def round_trip(
    contender: Contender, size: int, count: int, average: Average = statistics.median
) -> Job:
    """In microseconds."""

    async def job(side: Side) -> float:
        async with contender(side, size) as channel:
            return Latency.of(await time_round_trips(side, channel, count), average)

    return job


def rate(contender: Contender, size: int, count: int, unit: float = 1) -> Job:
    """`unit` times the messages a second, timed at the receiver after a warm-up."""

    async def job(side: Side) -> float:
        warm_up = count // 5
        async with contender(side, size) as (send, recv, message, _):
            began = 0.0
            if side.leads:
                for _ in range(warm_up):
                    await recv()
                await send(message)  # so that nothing timed was sent before the clock started
                began = time.perf_counter()
                for _ in range(count):
                    await recv()
                elapsed = time.perf_counter() - began
                await send(message)
                return unit * count / elapsed
            for batch in (warm_up, count):
                for _ in range(batch):
                    await send(message)
                await recv()
        return 0

    return job


def flow(
    contender: Contender,
    size: int,
    total: float,
    kind: str = "numpy",
    rotation: int = payloads.ROTATION,
) -> Job:
    """GB/s over `total` bytes, from a sender that goes round `rotation` bytes of arrays.

    A first round warms up. With a `rotation` of 0, no array is sent twice.
    """
    count = max(5, int(total // size))
    warm_up = max(2, (rotation or 64 * payloads.MIB) // size)

    async def job(side: Side) -> float:
        async with contender(side, size) as (send, recv, _, prepare):
            if not side.leads:
                arrays = payloads.rotation(kind, size, rotation or (warm_up + count) * size)
                turns = itertools.cycle([prepare(array) for array in arrays])
            for batch in (warm_up, count):
                await side.meet()
                side.swap()  # since a loop that polls is slow to come back from `meet`
                began = time.perf_counter()
                for _ in range(batch):
                    await (recv() if side.leads else send(next(turns)))
            ended = time.perf_counter()
            return size * count / (ended - await side.meet(began)) / 1e9  # from the sender's start

    return job
