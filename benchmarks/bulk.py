"""Bulk over TCP, timed and checked turn by turn, and round trips beside it. For shaped links."""

import socket
import statistics
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from functools import partial
from typing import Any

import anyio
import numpy as np

import aiordma
from aiordma.weights import Publisher, Subscriber

from .contenders import connection, queue, streams
from .engines import Engine, Work
from .harness import Channel, Figure, Job, Latency, Side
from .payloads import mark

_SMALL = bytes(64)
_PAUSE = 0.003  # between round trips, or the quick ones would crowd out the slow in the samples

# Both sides await it. It moves the rows of the work's pairs, and returns any that are new arrays.
Move = Callable[[], Awaitable[Any]]
# The channel, if there is one, is for small messages beside the bulk.
Mover = Callable[[Side, Work, np.ndarray], AbstractAsyncContextManager[tuple[Move, Channel | None]]]
Start = Callable[[aiordma.Connection, Side, Work, np.ndarray], Awaitable[Move]]


def _on_a_connection(start: Start) -> Mover:
    @asynccontextmanager
    async def open(side: Side, work: Work, memory: np.ndarray) -> AsyncIterator[Any]:
        async with connection(side, transports="tcp") as conn:
            small = conn.queue("small", bytes)
            yield await start(conn, side, work, memory), Channel(small.send, small.recv, _SMALL)

    return open


async def _grant(conn: aiordma.Connection, side: Side, memory: np.ndarray) -> aiordma.RemoteBuffer:
    return await side.meet(None if side.leads else (await conn.expose(memory, "rw")).remote)


def transfers(in_flight: int = 1) -> Mover:
    """A `write` or a `read` for each row."""

    async def start(conn: aiordma.Connection, side: Side, work: Work, memory: np.ndarray) -> Move:
        remote = await _grant(conn, side, memory)

        async def share(first: int) -> None:
            for here, there in work.pairs[first::in_flight]:
                place = remote[there * work.size : (there + 1) * work.size]
                await getattr(conn, work.kind)(place, memory[here])

        async def move() -> None:
            async with anyio.create_task_group() as tasks:
                for first in range(in_flight if side.leads else 0):
                    tasks.start_soon(share, first)

        return move

    return _on_a_connection(start)


@_on_a_connection
async def pages(conn: aiordma.Connection, side: Side, work: Work, memory: np.ndarray) -> Move:
    remote = await _grant(conn, side, memory)

    async def move() -> None:
        if side.leads:
            await getattr(conn, f"{work.kind}_pages")(remote, memory, work.pairs, work.size)

    return move


@_on_a_connection
async def messages(conn: aiordma.Connection, side: Side, work: Work, memory: np.ndarray) -> Move:
    data, receipts = conn.queue("data", np.ndarray), conn.queue("receipts", bytes)

    async def send() -> None:
        for here, _ in work.pairs:
            await data.send(memory[here])
        await receipts.recv()  # since `send` can return with bytes on their way

    async def receive() -> list[np.ndarray]:
        arrays = [await data.recv() for _ in work.pairs]
        await receipts.send(b"")
        return arrays

    return send if side.leads else receive


@asynccontextmanager
async def weights(side: Side, work: Work, memory: np.ndarray) -> AsyncIterator[Any]:
    """From the start of `publish` to the end of `update`, with a tensor for each row."""
    config = aiordma.Config(transports="tcp")
    state, versions = {f"layer{n}": row for n, row in enumerate(memory)}, iter(range(1 << 30))
    if side.leads:
        async with Publisher(port=0, config=config) as publisher:
            side.swap(publisher.port)
            yield lambda: publisher.publish(state, next(versions)), None
    else:
        async with Subscriber(f"127.0.0.1:{side.swap()}", config=config) as subscriber:

            async def update() -> None:
                await subscriber.update(state, version=next(versions))

            yield update, None


@asynccontextmanager
async def plain_sockets(side: Side, work: Work, memory: np.ndarray) -> AsyncIterator[Any]:
    """A blocking socket and a thread for each row. Small messages have a socket of their own."""

    def carry(sock: socket.socket, row: np.ndarray) -> None:
        if work.is_source(side):
            sock.sendall(row)
        else:
            sock.recv_into(row, 0, socket.MSG_WAITALL)

    async def move() -> None:
        async with anyio.create_task_group() as tasks:
            for sock, row in zip(sockets, memory, strict=True):
                tasks.start_soon(anyio.to_thread.run_sync, carry, sock, row)

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        dial = partial(socket.create_connection, side.swap(listener.getsockname()))
        sockets = [
            stack.enter_context(listener.accept()[0] if side.leads else dial()) for _ in memory
        ]
        async with streams(socket.AF_INET)(side, len(_SMALL)) as channel:
            yield move, channel


def by_engine(engine: Engine) -> Mover:
    """For one that serves its peer from a thread of its own."""

    @asynccontextmanager
    async def open(side: Side, work: Work, memory: np.ndarray) -> AsyncIterator[Any]:
        async def move() -> None:
            if side.leads:
                batch()

        async with engine(side, work, memory) as batch:
            yield move, None

    return open


async def _rate(side: Side, work: Work, memory: np.ndarray, move: Move) -> Figure:
    """Mb/s in up to `work.count` turns after the first, whose own rate is noted.

    None starts after two seconds, so a first turn that is slower gives both figures. Each has bytes
    of its own, and the clock is stopped while they are made and checked.
    """
    seconds: list[float] = []
    while len(seconds) <= work.count and sum(seconds) < 2:
        mark(memory, 2 * len(seconds) + side.leads)
        await side.meet()
        side.swap()  # so that both start together
        began = time.perf_counter()
        received = await move()
        ended = time.perf_counter()
        other_began, other_ended = await side.meet((began, ended))
        seconds.append(max(ended, other_ended) - min(began, other_began))
        rows = received or [memory[pair[not side.leads]] for pair in work.pairs]
        checksums = [zlib.crc32(row) for row in rows]
        if await side.meet(checksums) != checksums:
            raise RuntimeError("the bytes that arrived are not those that were sent")
        del received, rows  # so that the next turn's arrays can have their memory
    megabits = work.size * len(work.pairs) * 8 / 1e6
    return Figure(megabits / statistics.fmean(seconds[1:] or seconds)).noting(
        "first", megabits / seconds[0]
    )


def rate(mover: Mover, work: Work) -> Job:
    async def job(side: Side) -> float:
        memory = work.memory(0)
        async with mover(side, work, memory) as (move, _):
            return await _rate(side, work, memory, move)

    return job


async def _with_round_trips(side: Side, channel: Channel, samples: list[float], move: Move) -> Any:
    """The leading side adds the seconds of round trips to `samples`, for as long as it moves."""
    moved = anyio.Event()

    async def ask() -> None:
        while not moved.is_set():
            began = time.perf_counter()
            await channel.send(_SMALL)
            await channel.recv()
            samples.append(time.perf_counter() - began)
            await anyio.sleep(_PAUSE)
        await channel.send(b"")

    async def answer() -> None:
        while await channel.recv():
            await channel.send(_SMALL)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask if side.leads else answer)
        received = await move()
        moved.set()
    return received


def round_trip_beside(mover: Mover, work: Work) -> Job:
    """In milliseconds, with the rate of the bulk, which shows whether that filled the link."""

    async def job(side: Side) -> float:
        memory, samples = work.memory(0), []
        async with mover(side, work, memory) as (move, channel):
            both = partial(_with_round_trips, side, channel, samples, move)
            bulk = await _rate(side, work, memory, both)
        return Latency.of(samples, unit=1e-3).noting("bulk in Mb/s", bulk) if side.leads else 0

    return job


async def round_trip_alone(side: Side) -> float:
    samples: list[float] = []
    async with queue("tcp")(side, len(_SMALL)) as channel:
        await _with_round_trips(side, channel, samples, partial(anyio.sleep, 1))
    return Latency.of(samples, unit=1e-3) if side.leads else 0
