"""One-sided transfers, and the floors beside them. Bandwidths are in GB/s."""

import ctypes
import random
import resource
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import numpy as np

import aiordma

from .contenders import connection
from .harness import Average, Job, Side

PAGE = 16384

Pairs = list[tuple[int, int]]


def touched(size: int) -> np.ndarray:
    array = np.frombuffer(aiordma.allocate(size), "u1")
    array[:] = 1
    return array


async def seconds_each(
    step: Callable[[], Awaitable[object]], count: int, average: Average = statistics.median
) -> float:
    samples = []
    for _ in range(count + 2):
        began = time.perf_counter()
        await step()
        samples.append(time.perf_counter() - began)
    return average(samples[2:])


def memcpy(size: int, count: int) -> Job:
    async def job(side: Side) -> float:
        if not side.leads:
            return 0
        source, destination = touched(size), touched(size)

        async def copy() -> None:
            ctypes.memmove(destination.ctypes.data, source.ctypes.data, size)

        return size / await seconds_each(copy, count) / 1e9

    return job


def _against_owner(
    transport: str, size: int, lead: Callable[..., Awaitable[float]], **settings: object
) -> Job:
    async def job(side: Side) -> float:
        async with connection(side, transports=transport, **settings) as conn:
            offers = conn.queue("offers", aiordma.RemoteBuffer)
            if side.leads:
                return await lead(conn, await offers.recv(), touched(size))
            await offers.send((await conn.expose(touched(size), "rw")).remote)
            await conn.wait_closed()
            return 0

    return job


def transfer(transport: str, kind: str, size: int, count: int, in_flight: int = 1) -> Job:
    async def lead(
        conn: aiordma.Connection, remote: aiordma.RemoteBuffer, local: np.ndarray
    ) -> float:
        async def repeat(times: int) -> None:
            for _ in range(times):
                await getattr(conn, kind)(remote, local)

        await repeat(2)
        began = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for _ in range(in_flight):
                tasks.start_soon(repeat, count // in_flight)
        return size * count / (time.perf_counter() - began) / 1e9

    return _against_owner(transport, size, lead)


def write_time(transport: str, size: int, count: int) -> Job:
    """Median microseconds."""

    async def lead(
        conn: aiordma.Connection, remote: aiordma.RemoteBuffer, local: np.ndarray
    ) -> float:
        return await seconds_each(partial(conn.write, remote, local), count) * 1e6

    return _against_owner(transport, size, lead)


def between_ordinary_arrays(kind: str, size: int, count: int) -> Job:
    """On shm, while the owner's loop is blocked."""

    async def job(side: Side) -> float:
        memory, seconds = np.ones(size, "u1"), 1.0
        async with connection(side, transports="shm") as conn:
            if side.leads:
                step = partial(getattr(conn, kind), side.swap(), memory)
                seconds = await seconds_each(step, count, statistics.fmean)
            else:
                side.swap((await conn.expose(memory, "rw")).remote)
            side.swap()
        return size / seconds / 1e9

    return job


def scattered(count: int, stride: int = 1) -> Pairs:
    """Pages in random order at both ends. With a `stride` of 2, no two can be merged."""
    shuffled, places = random.Random(0).sample, range(0, count * stride, stride)
    return list(zip(shuffled(places, count), shuffled(places, count), strict=True))


def write_pages(transport: str, pages: Pairs, count: int, average: Average) -> Job:
    async def lead(
        conn: aiordma.Connection, remote: aiordma.RemoteBuffer, local: np.ndarray
    ) -> float:
        step = partial(conn.write_pages, remote, local, pages, PAGE)
        return len(pages) * PAGE / await seconds_each(step, count, average) / 1e9

    return _against_owner(transport, (max(map(max, pages)) + 1) * PAGE, lead)


def extra_memory(transport: str, size: int) -> Job:
    """The growth of the peak resident size, in MiB, over a write and a read."""

    async def lead(
        conn: aiordma.Connection, remote: aiordma.RemoteBuffer, local: np.ndarray
    ) -> float:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        await conn.write(remote, local)
        await conn.read(remote, local)
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024

    return _against_owner(transport, size, lead)


def expose_and_revoke(transport: str, size: int, count: int) -> Job:
    """Microseconds, on a pinned buffer."""

    async def job(side: Side) -> float:
        async with connection(side, transports=transport) as conn:
            if not side.leads:
                await conn.wait_closed()
                return 0
            buffer = aiordma.allocate(size)
            await buffer.pin()

            async def cycle() -> None:
                await (await conn.expose(buffer, "rw")).revoke()

            return await seconds_each(cycle, count) * 1e6

    return job


def idle(transport: str, field: str) -> Job:
    """A statistic's value (for wake-ups, its growth) over two idle seconds in `recv`."""

    async def job(side: Side) -> float:
        async with connection(side, transports=transport) as conn:
            queue = conn.queue("idle", bytes)
            await queue.send(b"")
            await queue.recv()
            await anyio.sleep(0.2)
            before = conn.statistics().wakeups
            with anyio.move_on_after(2):
                await queue.recv()
            after = conn.statistics()
            side.swap()
            return after.wakeups - before if field == "wakeups" else after.pinned_bytes / 1024

    return job
