"""Streams of 64-byte items that their handler has ready, and a service under too much load."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, NamedTuple

import anyio

import aiordma
from aiordma import rpc

from .calls import resident_kib
from .contenders import connection
from .harness import Job, Latency, Side

ITEM = os.urandom(64)
ITEMS = rpc.Stream("items", int, bytes)
SIZE = rpc.Method("size", None, int)


class Client(NamedTuple):
    read: Callable[[int], Awaitable[None]]  # that many items, in one stream
    call: Callable[[], Awaitable[Any]]


Library = Callable[[Side], AbstractAsyncContextManager[Client | None]]  # None on the worker


async def _items(count: int, *_: object) -> AsyncIterator[bytes]:
    for _ in range(count):
        yield ITEM


async def _size(*_: object) -> int:
    return resident_kib()


def _service(**options: Any) -> rpc.Service:
    service = rpc.Service(**options)
    service.handle(ITEMS)(_items)
    service.handle(SIZE)(_size)
    return service


@asynccontextmanager
async def aiordma_rpc(side: Side) -> AsyncIterator[Client | None]:
    async def read(count: int) -> None:
        async with client.stream(ITEMS, count) as items:
            async for _ in items:
                pass

    async with connection(side, transports="shm") as conn:
        if side.leads:
            client = rpc.Client(conn)
            yield Client(read, lambda: client.call(SIZE, None))
        else:
            await _service()(conn)
            yield None


@asynccontextmanager
async def grpc_aio(side: Side) -> AsyncIterator[Client | None]:
    os.environ["GRPC_VERBOSITY"] = "NONE"
    import grpc

    async def read(count: int) -> None:
        async for _ in stream(count):
            pass

    def pack(number: int) -> bytes:
        return b"%d" % number

    if side.leads:
        async with grpc.aio.insecure_channel(side.swap()) as channel:
            stream = channel.unary_stream("/bench/items", pack)
            yield Client(read, lambda: channel.unary_unary("/bench/size")(b""))
        side.swap()
    else:
        handlers = {
            "items": grpc.unary_stream_rpc_method_handler(_items, int),
            "size": grpc.unary_unary_rpc_method_handler(_size, None, pack),
        }
        # Under 1,000 streams the server is slow to take calls, and would cancel those that wait.
        patience = [("grpc.server_max_unrequested_time_in_server", 3600)]
        server = grpc.aio.server(options=patience)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", handlers)])
        server.add_insecure_port(address := f"unix-abstract:aiordma-bench-{os.getpid()}")
        await server.start()
        side.swap(address)
        await asyncio.to_thread(side.swap)
        await server.stop(0)
        yield None


def rate(library: Library, streams: int, items: int) -> Job:
    """Thousands of items a second, counting the opening of each stream."""

    async def job(side: Side) -> float:
        async with library(side) as client:
            if client is None:
                return 0
            for count in (items // 10, items):
                began = time.perf_counter()
                async with anyio.create_task_group() as tasks:
                    for _ in range(streams):
                        tasks.start_soon(client.read, count)
            return streams * items / (time.perf_counter() - began) / 1e3

    return job


def call_beside(library: Library, streams: int) -> Job:
    """A call's time in microseconds, while that many streams run flat out."""

    async def job(side: Side) -> float:
        samples = [0.0]
        async with library(side) as client, anyio.create_task_group() as tasks:
            if client is not None:
                for _ in range(streams):
                    tasks.start_soon(client.read, 1 << 40)
                await anyio.sleep(1)
                for _ in range(15):
                    began = time.perf_counter()
                    await client.call()
                    samples.append(time.perf_counter() - began)
                tasks.cancel_scope.cancel()
        return Latency.of(samples[-15:])

    return job


def growth(*, overloaded: bool) -> Job:
    """Of both processes, in KiB, in five seconds that follow two of the same.

    Either a reader has stopped, or 160 tasks send 256 KiB each to a service that takes 16 calls.
    """
    slow, load = rpc.Method("slow", bytes, None), bytes(256 << 10)

    async def take_time(_: bytes) -> None:
        await anyio.sleep(0.01)

    async def keep_calling(client: rpc.Client) -> None:
        while True:
            with suppress(rpc.Unavailable):
                await client.call(slow, load)

    async def stop_reading(client: rpc.Client) -> None:
        async with client.stream(ITEMS, 1 << 40):
            await anyio.sleep_forever()

    async def job(side: Side) -> float:
        async with connection(side, transports="shm") as conn, anyio.create_task_group() as tasks:
            if not side.leads:
                (service := _service(max_calls=16)).handle(slow)(take_time)
                tasks.start_soon(service, conn)
                for _ in range(2):
                    await side.meet()
                    side.swap(resident_kib())
                return 0
            client, sizes = rpc.Client(conn), []
            for work in [keep_calling] * 160 if overloaded else [stop_reading]:
                tasks.start_soon(work, client)
            for seconds in (2, 5):
                await anyio.sleep(seconds)
                await side.meet()
                sizes.append(resident_kib() + side.swap())
            tasks.cancel_scope.cancel()
        return sizes[1] - sizes[0]

    return job


async def after_restart(side: Side) -> float:
    """The longest of eight waits, in ms, from a worker's listening to a waiting call's answer."""
    if not side.leads:
        port = 0
        for outage in (0, *(0.2 + 0.33 * number for number in range(8))):
            await anyio.sleep(outage)
            async with aiordma.serve(_service(), port=port) as server:
                listening = time.monotonic()
                port = port or side.swap(server.port) or server.port
                await side.meet(listening)
            await side.meet()
        return 0
    waits = []
    async with rpc.Pool([f"127.0.0.1:{side.swap()}"]) as pool:
        for _ in range(9):
            await pool.call(SIZE, None, timeout=30, wait_for_ready=True)
            waits.append(time.monotonic() - await side.meet())
            await side.meet()
    return max(waits[1:]) * 1e3
