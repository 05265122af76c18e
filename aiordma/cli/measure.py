"""Timing a connection for ``demo`` and ``bench``. Its far end is `partner.follow_orders`."""

import os
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Literal

import anyio

import aiordma

from . import perftest
from .partner import Order, data_queue


class Meter:
    """Each measurement warms up, and then runs for about `seconds`."""

    def __init__(self, conn: aiordma.Connection, seconds: float) -> None:
        self._conn = conn
        self._seconds = seconds
        self._orders = conn.queue("orders", Order)
        self._answers = conn.queue("answers", aiordma.RemoteBuffer | None)

    async def _per_second(self, run: Callable[[int], Awaitable[None]]) -> float:
        count = 1
        while True:
            began = time.perf_counter()
            await run(count)
            elapsed = time.perf_counter() - began
            if elapsed >= self._seconds / 2 and count > 1:
                return count / elapsed
            count = max(2, min(count * 16, int(count * self._seconds / elapsed)))

    async def expect_partner(self, timeout: float) -> None:
        await self._orders.send(Order("echo", 0))
        with anyio.move_on_after(timeout):
            await self._answers.recv()
            return
        raise ValueError("the other end is aiordma, but it is not `aiordma bench --listen`")

    async def check(self, sizes: list[int]) -> None:
        """Echo random bytes of each size, and compare."""
        for size in sizes:
            data, message = data_queue(self._conn, size), os.urandom(size)
            await self._orders.send(Order("echo", size, 1))
            await data.send(message)
            if bytes(await data.recv()) != message:
                raise ValueError(f"a message of {size} bytes came back changed")
            await self._answers.recv()

    async def round_trip(self, size: int) -> tuple[float, float]:
        """The median and the 99th percentile, in microseconds."""
        data, message = data_queue(self._conn, size), bytes(size)
        samples: list[float] = []

        async def run(count: int) -> None:
            samples.clear()
            await self._orders.send(Order("echo", size, count))
            for _ in range(count):
                began = time.perf_counter()
                await data.send(message)
                await data.recv()
                samples.append((time.perf_counter() - began) * 1e6)
            await self._answers.recv()

        await self._per_second(run)
        return statistics.median(samples), sorted(samples)[len(samples) * 99 // 100]

    async def rate(self, size: int) -> float:
        """Messages a second, one way."""
        data = data_queue(self._conn, size)
        message = memoryview(_filled(size)) if size >= 1 << 18 else os.urandom(size)

        async def run(count: int) -> None:
            await self._orders.send(Order("swallow", size, count))
            for _ in range(count):
                await data.send(message)
            await self._answers.recv()

        return await self._per_second(run)

    async def transfers(self, size: int, kind: Literal["read", "write"]) -> float:
        """One-sided transfers a second, one at a time."""
        await self._orders.send(Order("expose", size))
        remote, local = await self._answers.recv(), _filled(size)
        move: Callable[..., Awaitable[object]] = getattr(self._conn, kind)

        async def run(count: int) -> None:
            for _ in range(count):
                await move(remote, local)

        return await self._per_second(run)

    async def beside(self, program: perftest.Program, size: int, per_second: float) -> float | None:
        """perftest's figure, if both hosts have it. `per_second` is about how many it will do."""
        if not perftest.is_usable(self._conn, program):
            return None
        count = min(max(8, int(per_second * self._seconds)), 1_000_000)
        await self._orders.send(Order(program, size, count))
        port = await self._conn.queue("ports", int | None).recv()
        await self._answers.recv()
        return port and await perftest.measure(self._conn, program, size, count, port)


def _filled(size: int) -> aiordma.Buffer:
    buffer = aiordma.allocate(size)
    memoryview(buffer)[:] = os.urandom(size)
    return buffer
