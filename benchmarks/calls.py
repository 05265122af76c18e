"""Unary calls to an async handler that returns its request: 64 bytes, or else a torch tensor."""

import asyncio
import os
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio

from aiordma import rpc

from .contenders import connection
from .harness import Job, Latency, Side

Call = Callable[[], Awaitable[Any]]
Library = Callable[[Side, int], AbstractAsyncContextManager[Call | None]]  # None on the worker


def _request(size: int) -> Any:
    if size <= 64:
        return os.urandom(size)
    import torch

    return torch.ones(size // 4)


async def _echo(request: Any, *_: object) -> Any:
    return request


@asynccontextmanager
async def aiordma_rpc(side: Side, size: int) -> AsyncIterator[Call | None]:
    request = _request(size)
    method = rpc.Method("echo", type(request), type(request))
    async with connection(side, transports="shm") as conn:
        if side.leads:
            client = rpc.Client(conn)
            yield lambda: client.call(method, request)
        else:
            service = rpc.Service()
            service.handle(method)(_echo)
            await service(conn)
            yield None


@asynccontextmanager
async def grpc_aio(side: Side, size: int) -> AsyncIterator[Call | None]:
    """With no protobuf in the way: bytes go as they are, and a tensor as its bytes."""
    os.environ["GRPC_VERBOSITY"] = "NONE"
    import grpc

    request, pack, unpack = _request(size), None, None
    if not isinstance(request, bytes):
        import torch

        warnings.simplefilter("ignore")  # that the tensor is read-only, which saves it a copy

        def pack(tensor: Any) -> bytes:
            return tensor.numpy().tobytes()

        def unpack(data: bytes) -> Any:
            return torch.frombuffer(data, dtype=torch.float32)

    if side.leads:
        async with grpc.aio.insecure_channel(side.swap()) as channel:
            call = channel.unary_unary("/bench/echo", pack, unpack)
            yield lambda: call(request)
        side.swap()
    else:
        handlers = {"echo": grpc.unary_unary_rpc_method_handler(_echo, unpack, pack)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bench", handlers)])
        server.add_insecure_port(address := f"unix-abstract:aiordma-bench-{os.getpid()}")
        await server.start()
        side.swap(address)
        await asyncio.to_thread(side.swap)
        await server.stop(0)
        yield None


async def repeat(call: Call, count: int, in_flight: int) -> None:
    async def one_at_a_time() -> None:
        for _ in range(count // in_flight):
            await call()

    async with anyio.create_task_group() as tasks:
        for _ in range(in_flight):
            tasks.start_soon(one_at_a_time)


def rate(library: Library, size: int, count: int, in_flight: int, unit: float) -> Job:
    async def job(side: Side) -> float:
        async with library(side, size) as call:
            if call is None:
                return 0
            await repeat(call, count // 5, in_flight)
            began = time.perf_counter()
            await repeat(call, count, in_flight)
            return unit * (count - count % in_flight) / (time.perf_counter() - began)

    return job


def round_trip(library: Library, count: int) -> Job:
    async def job(side: Side) -> float:
        samples = [0.0]
        async with library(side, 64) as call:
            for _ in range(count + count // 5 if call else 0):
                began = time.perf_counter()
                await call()
                samples.append(time.perf_counter() - began)
        return Latency.of(samples[-count:])

    return job


def resident_kib() -> int:
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024


def growth(count: int) -> Job:
    """Of both processes together, after a warm-up. A tenth of the calls are cancelled."""
    hold, size = rpc.Method("hold", bool, None), rpc.Method("size", None, int)
    service = rpc.Service()

    @service.handle(hold)
    async def maybe_hold(for_ever: bool) -> None:
        if for_ever:
            await anyio.sleep_forever()

    @service.handle(size)
    async def own_size(_: None) -> int:
        return resident_kib()

    async def job(side: Side) -> float:
        async def ten_calls() -> None:
            with anyio.move_on_after(0.001):
                await client.call(hold, True)
            for _ in range(9):
                await client.call(hold, False)

        async with connection(side, transports="shm") as conn:
            if not side.leads:
                await service(conn)
                return 0
            client, sizes = rpc.Client(conn), []
            for calls in (count // 5, count):
                await repeat(ten_calls, calls // 10, 50)
                sizes.append(resident_kib() + await client.call(size, None))
            return sizes[1] - sizes[0]

    return job
