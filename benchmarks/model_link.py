"""A simulation: how full one core at each end keeps a model of a 400 Gb/s link, by the wall clock.

The model card moves no bulk payload. In each direction it puts requests on the wire one after
another, in the order posted, as RoCE v2 packets of 4096 bytes with 82 more for headers and framing.
So a full wire carries 392 Gb/s of payload. A request arrives and completes 5 µs after its last byte
has left. The model has no PCIe, memory bandwidth, doorbells or congestion, and its bookkeeping and
timers run on the two cores that are measured.

The ends are two processes on uvloop, each pinned with all its threads to a core of its own. The
sender runs without a break, and each sample is the share of an interval that its wire was busy.
"""

import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiordma

from . import card
from .card_loads import KIB, MIB, PAGES, config, scattered_pages, slab
from .harness import Side, run_pair

TITLE = "verbs, a model link (a simulation)"
_GIGABITS, _LATENCY_NS = 400, 5000
_SECONDS = 0.3  # of a sample, and of the warm-up
_MANY = 64  # messages in one `send_many`


class Load(NamedTuple):
    """Each of `tasks` calls the method `call` in a loop, on pages or buffers of `size` bytes."""

    title: str
    call: str
    size: int
    tasks: int
    queue_bytes: int = 4 * MIB  # the default
    devices: int = 1


def _message_loads(window: int) -> list[Load]:
    title = f"messages of 1 MiB, queue_bytes {window // MIB} MiB"
    return [
        Load(f"{title}, send in one task", "send", MIB, 1, window),
        Load(f"{title}, send_many of {_MANY}", "send_many", MIB, 1, window),
        Load(f"{title}, send in 16 tasks", "send", MIB, 16, window),
    ]


_LOADS = [
    Load(f"pages of 16 KiB, 4 calls of {PAGES} at once", "write_pages", 16 * KIB, 4),
    Load("writes of 256 KiB, 32 at once", "write", 256 * KIB, 32),
    *_message_loads(4 * MIB),
    *_message_loads(32 * MIB),
    Load(
        f"8 cards, pages of 64 KiB, 4 calls of {PAGES} at once",
        "write_pages",
        64 * KIB,
        4,
        devices=8,
    ),
]


class Sample(NamedTuple):
    busy: float  # the share of the time, on average over the wires
    gigabits: float  # of payload a second, by the calls that returned


async def _prepare(
    conn: aiordma.Connection, load: Load
) -> tuple[Callable[[], Awaitable[None]], int]:
    """The call to repeat, and the bytes that it moves."""
    remote = await conn.queue("grant", aiordma.RemoteBuffer).recv()
    if load.call == "write_pages":
        pages, source = scattered_pages(), slab(load.size)
        return partial(conn.write_pages, remote, source, pages, load.size), PAGES * load.size
    queue: aiordma.Queue[Any] = conn.queue("messages", memoryview)
    source = aiordma.allocate(load.size)
    if load.call == "send_many":
        return partial(queue.send_many, [source] * _MANY), _MANY * load.size
    if load.call == "send":
        return partial(queue.send, source), load.size
    return partial(conn.write, remote, source), load.size


async def _send(conn: aiordma.Connection, model: card.Card, load: Load, count: int) -> list[Sample]:
    call, nbytes = await _prepare(conn, load)
    await call()  # pins the memory and opens the lanes
    calls, running, samples = 0, True, []

    async def repeat() -> None:
        nonlocal calls
        while running:
            await call()
            calls += 1

    async with asyncio.TaskGroup() as tasks:
        for _ in range(load.tasks):
            tasks.create_task(repeat())
        for _ in range(1 + count):
            began, busy, calls = time.perf_counter(), model.busy_seconds(), 0
            await asyncio.sleep(_SECONDS)
            busy, elapsed = model.busy_seconds() - busy, time.perf_counter() - began
            samples.append(Sample(busy / elapsed, calls * nbytes * 8e-9 / elapsed))
        running = False
    await conn.queue("messages", memoryview).send_eof()
    return samples[1:]


async def _receive(conn: aiordma.Connection, load: Load) -> None:
    memory = slab(load.size) if load.call == "write_pages" else aiordma.allocate(load.size)
    async with conn.expose(memory, "w") as grant:
        await conn.queue("grant", aiordma.RemoteBuffer).send(grant.remote)
        async for _ in conn.queue("messages", memoryview):
            pass


def _cores() -> list[int]:
    """One allowed CPU of each physical core."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    allowed = sorted(os.sched_getaffinity(0))
    return list({Path(topology.format(cpu)).read_text(): cpu for cpu in allowed}.values())


def measure(model: card.Card, index: int, count: int) -> None:
    """Sample one load, in a process that `card.run` has made."""
    load, cores = _LOADS[index], _cores()
    settings = config(model, load.queue_bytes)

    async def job(side: Side) -> list[Sample]:
        os.sched_setaffinity(0, [cores[side.leads]])  # threads that start later inherit it
        if side.leads:
            async with aiordma.connect("127.0.0.1", side.swap(), config=settings) as conn:
                return await _send(conn, model, load, count)
        async with aiordma.listen("127.0.0.1", 0, config=settings) as listener:
            side.swap(listener.port)
            async with await listener.accept() as conn:
                await _receive(conn, load)
        return []

    card.hand_back(run_pair(job, "uvloop"))


def report(rounds: int = 5) -> None:
    if len(_cores()) < 2:
        print(f"{TITLE}: skipped, as it needs two cores")
        return
    try:
        with card.built() as folder:
            print(f"{TITLE}: {_GIGABITS} Gb/s, {_LATENCY_NS / 1000:g} µs, one core at each end")
            for index, load in enumerate(_LOADS):
                model = card.Card(load.devices, _GIGABITS, _LATENCY_NS)
                samples = card.run(folder, model, "model_link.measure", index, rounds)
                busy, gigabits = zip(*samples, strict=True)
                print(
                    f"    {load.title:58}{statistics.median(busy):7.1%} full "
                    f"({min(busy):.1%} to {max(busy):.1%}), "
                    f"{statistics.median(gigabits):.0f} Gb/s of payload",
                    flush=True,
                )
    except card.Unavailable as error:
        print(f"{TITLE}: skipped, as {error}")


if __name__ == "__main__":
    report()
