"""Timing a connection for ``demo`` and ``bench``. Its far end is `partner.follow_orders`."""

import os
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import anyio

import aiordma

from . import perftest
from .host import Host, buffer_of
from .partner import Order, data_queue


class Meter:
    """Each measurement warms up, and then runs for about `seconds`. Large data lies on `gpu`."""

    def __init__(self, conn: aiordma.Connection, seconds: float, gpu: int | None = None) -> None:
        self._conn = conn
        self._gpu = gpu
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

    async def expect_partner(self, timeout: float) -> Host:
        """What it says of itself."""
        await self._orders.send(Order("describe"))
        with anyio.move_on_after(timeout):
            await self._answers.recv()
            return await self._conn.queue("host", Host).recv()
        raise ValueError("the other end is aiordma, but it is not `aiordma bench --listen`")

    async def _far_memory(self, size: int) -> aiordma.RemoteBuffer:
        await self._orders.send(Order("expose", size))
        remote: aiordma.RemoteBuffer = await self._answers.recv()
        return remote

    def _random_buffer(self, size: int) -> aiordma.Buffer:
        return buffer_of(os.urandom(size), self._gpu)

    async def check(self, sizes: list[int]) -> None:
        """Echo random bytes of each size, and compare."""
        for size in sizes:
            data, message = data_queue(self._conn, size), os.urandom(size)
            await self._orders.send(Order("echo", size, 1))
            await data.send(message)
            if bytes(await data.recv()) != message:
                raise ValueError(f"a message of {size} bytes came back changed")
            await self._answers.recv()

    async def check_transfers(self, pages: int, size: int) -> None:
        """Scatter random pages, gather them again, write them whole, and compare."""
        conn, data, order = self._conn, os.urandom(pages * size), _scattered(pages)
        remote = await self._far_memory(len(data))
        await conn.write_pages(remote, buffer_of(data, self._gpu), order, size)
        gathered = await conn.read_pages(remote, self._random_buffer(len(data)), order, size)
        await conn.write(remote, gathered)
        if await conn.read(remote) != data:
            raise ValueError(f"{pages} pages of {size} bytes came back changed")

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
        message: Any = self._random_buffer(size) if size >= 1 << 18 else os.urandom(size)

        async def run(count: int) -> None:
            await self._orders.send(Order("swallow", size, count))
            for _ in range(count):
                await data.send(message)
            await self._answers.recv()

        return await self._per_second(run)

    async def transfers(self, size: int, kind: Literal["read", "write"]) -> float:
        """One-sided transfers a second, one at a time."""
        return await self._calls_per_second(kind, size)

    async def paged_transfers(self, pages: int, size: int, kind: Literal["read", "write"]) -> float:
        """The same, each of that many scattered pages."""
        return await self._calls_per_second(f"{kind}_pages", pages * size, _scattered(pages), size)

    async def _calls_per_second(self, call: str, size: int, *paging: object) -> float:
        remote, local = await self._far_memory(size), self._random_buffer(size)
        move: Callable[..., Awaitable[object]] = getattr(self._conn, call)

        async def run(count: int) -> None:
            for _ in range(count):
                await move(remote, local, *paging)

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


def _scattered(count: int) -> list[tuple[int, int]]:
    return list(enumerate(random.Random(0).sample(range(count), count)))
