"""A simulation: how much of a 400 Gb/s link one core at each end can use, with default settings.

docs/performance.md says what the simulated card charges, and what it leaves out. The ends are two
processes on uvloop, each held with all its threads to a core of its own.
"""

import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import aiordma

from . import card, card_loads, payloads
from .card_loads import PAGES, Load
from .contenders import bare_eventfd, connection
from .harness import Failed, Side, run_pair, time_round_trips
from .payloads import GIB, KIB, MIB

_TITLE = "simulated link"
_GIGABITS, _LATENCY_NS = 400, 5000
_LINK = _GIGABITS / 8 * 1e9 * 4096 / (4096 + 82)  # the bytes of payload a second on a full wire
_SECONDS = 0.2  # of a sample
_COMPARED = "every byte compared"

_SIZES = [32 * KIB, 64 * KIB, 100_003, 256 * KIB, 600_011, MIB, 2 * MIB, 3_300_007, 8 * MIB]
_HUGE_SIZES = [16 * MIB, 25_000_009, 64 * MIB]
_FEW_SIZES = [64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB]

Figures = dict[str, list[float]]


def _messages(what: str, sizes: Sequence[int], **settings: object) -> Iterator[Load]:
    for size in sizes:
        yield Load(f"{what}, {payloads.size_title(size)}", "send", size)._replace(**settings)


def _loads(sizes: Sequence[int]) -> Iterator[Load]:
    yield from _messages("numpy", sizes or _SIZES + _HUGE_SIZES, kind="numpy")
    yield from _messages("torch", sizes or [*_SIZES, 16 * MIB], kind="torch")
    for kind in ("numpy", "torch"):
        yield from _messages(f"never reused {kind}", sizes or _FEW_SIZES, kind=kind, reused=False)
    yield from _messages(f"a dict of {payloads.TENSORS} tensors", sizes or [8 * MIB], kind="dict")
    yield from _messages("allocate in 8 tasks", sizes or [MIB], tasks=8)
    yield from _messages("allocate in one task", sizes or [MIB, 16 * MIB])
    for call in ("read", "write"):
        yield Load(f"{call}, 64 MiB", call, 64 * MIB)
        yield Load(f"{call}, 256 KiB, 32 at once", call, 256 * KIB, 32)
        yield Load(f"{call}_pages, {PAGES} of 16 KiB, 4 at once", f"{call}_pages", 16 * KIB, 4)
        yield Load(f"{call}, 8 GiB beside a thread with the GIL", call, 8 * GIB, beside_gil=True)
    yield Load(f"8 cards, write_pages, {PAGES} of 64 KiB", "write_pages", 64 * KIB, 4, devices=8)


def _compared_loads(sizes: Sequence[int]) -> Iterator[Load]:
    for load in _loads(sizes):
        if load.kind in ("numpy", "torch") and not sizes and load.size % KIB == 0:
            continue  # the odd sizes are enough
        if load.reused and not load.beside_gil:
            yield load._replace(title=f"{_COMPARED}, {load.title}")


def _cores() -> list[int]:
    """One allowed CPU of each physical core."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    allowed = sorted(os.sched_getaffinity(0))
    return list({Path(topology.format(cpu)).read_text(): cpu for cpu in allowed}.values())


async def _round_trips_beside(conn: aiordma.Connection, work: Awaitable[object]) -> list[float]:
    """The seconds that 64 B take there and back, about once a millisecond until `work` ends."""
    small, task, seconds = conn.queue("small", bytes), asyncio.ensure_future(work), []
    while not task.done():
        await asyncio.sleep(0.001)
        began = time.perf_counter()
        await small.send(bytes(64))
        await small.recv()
        seconds.append(time.perf_counter() - began)
    await task
    return seconds


async def _lead(conn: aiordma.Connection, load: Load, rounds: int) -> Figures:
    figures: Figures = {"rate": [], "memcpy": [], "alone": [], "beside": []}
    drive = card_loads.sending if load.call == "send" else card_loads.transferring
    async with drive(conn, load) as (run, memcpy):
        for _ in range(rounds):
            figures["rate"].append(await run(_SECONDS))
            figures["memcpy"] += [memcpy()] if memcpy else []
            if load.reused and not load.beside_gil:
                figures["beside"] += await _round_trips_beside(conn, run(_SECONDS))
        if figures["beside"]:
            figures["alone"] = await _round_trips_beside(conn, asyncio.sleep(_SECONDS))
    await conn.queue("small", bytes).send_eof()
    return figures


async def _follow(conn: aiordma.Connection, load: Load, compares: bool) -> None:
    async def echo() -> None:
        async for message in (small := conn.queue("small", bytes)):
            await small.send(message)

    serve = card_loads.receive if load.call == "send" else card_loads.serve
    await asyncio.gather(echo(), serve(conn, load, compares))


def _sample(load: Load, rounds: int) -> Figures:
    compares, cores = load.title.startswith(_COMPARED), _cores()
    model = card.Card(load.devices, _GIGABITS, _LATENCY_NS, moves_all=compares)
    settings = card_loads.config(model)
    if load.call == "send":
        payloads.message_type(load.kind)  # imports torch once, for all the processes to come

    async def job(side: Side) -> Figures:
        os.sched_setaffinity(0, [cores[side.leads]])  # threads that start later inherit it
        figures = {}
        async with connection(side, transports="verbs", verbs=settings.verbs) as conn:
            if side.leads:
                figures = await _lead(conn, load, 0 if compares else rounds)
            else:
                await _follow(conn, load, compares)
            await side.meet()
        async with bare_eventfd(side, 0) as channel:
            return figures | {"wake-ups": await time_round_trips(side, channel, 500)}

    with card.plugged_in(model), suppress(Failed):
        return run_pair(job, "uvloop", 60)
    return {}


def measure(loads: list[list[object]], rounds: int) -> None:
    """In a process that `card.run` has made."""
    for load in loads:
        card.hand_back(_sample(Load(*load), rounds))


def _p99(seconds: list[float]) -> float:
    return sorted(seconds)[len(seconds) * 99 // 100] * 1e6


def _line(load: Load, figures: Figures) -> str:
    if not (rates := figures["rate"]):
        return "the same"
    rate = statistics.median(rates)
    line = f"{rate * 8e-9:5.1f} Gb/s ({min(rates) * 8e-9:.0f} to {max(rates) * 8e-9:.0f}), "
    line += f"{rate / _LINK / load.devices:.0%} of the link"
    if load.call == "send" and load.kind != "allocate":
        ratio = statistics.median(a / b for a, b in zip(rates, figures["memcpy"], strict=True))
        line += f", {ratio:.2f} of memcpy's {statistics.median(figures['memcpy']) * 8e-9:.0f}"
    elif load.call == "send" and load.tasks == 1:
        wire, wake_up = load.size / _LINK * 1e6, statistics.median(figures["wake-ups"]) / 2e-6
        line += f", {load.size / rate * 1e6:.0f} µs each (wire {wire:.0f}, wake-up {wake_up:.0f})"
    if figures["beside"]:
        line += f"; 64 B: {_p99(figures['beside']):.0f} µs, alone {_p99(figures['alone']):.0f}"
    return line


def report(chosen: Callable[[str], bool], sizes: Sequence[int], rounds: int) -> list[str]:
    """Print the chosen rows, and return the titles of those that failed."""
    loads = [*_loads(sizes), *_compared_loads(sizes)]
    loads = [load for load in loads if chosen(f"{_TITLE}, {load.title}")]
    failures = []
    if loads and len(_cores()) < 2:
        print(f"{_TITLE}: skipped, as it needs two cores")
    elif loads:
        print(f"{_TITLE} of {_GIGABITS} Gb/s. 64 B: a round trip's 99th percentile beside the load")
        for load, figures in zip(loads, card.run(measure, loads, rounds), strict=False):
            print(
                f"    {load.title:42} {_line(load, figures) if figures else 'failed'}", flush=True
            )
            failures += [] if figures else [f"{_TITLE}, {load.title}"]
    return failures
