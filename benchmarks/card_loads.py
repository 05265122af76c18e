"""The loads on the simulated card. Each is a pair of context managers, one for each end."""

import asyncio
import ctypes
import itertools
import mmap
import os
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import aiordma

from . import payloads
from .card import Card
from .payloads import MIB, ROTATION

PAGES = 1024  # in one call of `write_pages` or `read_pages`


class Load(NamedTuple):
    """Each of `tasks` calls the method `call` in a loop, on pages or arrays of `size` bytes."""

    title: str
    call: str
    size: int
    tasks: int = 1
    kind: str = "allocate"  # of a message, as `payloads` names it
    reused: bool = True
    beside_gil: bool = False
    devices: int = 1


class Driven(NamedTuple):
    run: Callable[[float], Awaitable[float]]  # for about so many seconds; gives bytes a second
    memcpy: Callable[[], float] | None = None


def config(card: Card) -> aiordma.Config:
    verbs = aiordma.VerbsConfig(binding="ibverbs", devices=card.names)
    return aiordma.Config(transports=("verbs",), verbs=verbs)


def slab(page_size: int) -> aiordma.Buffer:
    """Memory for either end of `scattered_pages`."""
    return aiordma.allocate(2 * PAGES * page_size)


def scattered_pages() -> list[tuple[int, int]]:
    """Every other page, shuffled. No two are neighbours at either end, so none can be merged."""
    shuffle, pages = random.Random(0), range(0, 2 * PAGES, 2)
    return list(zip(shuffle.sample(pages, PAGES), shuffle.sample(pages, PAGES), strict=True))


def _require_equal(found: np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(found, expected):
        raise AssertionError("the bytes that arrived are not those that were sent")


# Messages


@asynccontextmanager
async def sending(conn: aiordma.Connection, load: Load) -> AsyncIterator[Driven]:
    """A run ends when the receiver has its last message."""
    queue = conn.queue("messages", payloads.message_type(load.kind))
    counts = conn.queue("counts", int)
    messages, sent = payloads.rotation(load.kind, load.size), 0
    turns = itertools.cycle(messages if load.reused else ())

    async def send(source: Iterator[Any], deadline: float) -> None:
        nonlocal sent
        for message in source:
            await queue.send(message)
            sent += 1
            if time.perf_counter() > deadline:
                break

    async def run(seconds: float) -> float:
        if not load.reused:
            messages.clear()
            messages.extend(payloads.rotation(load.kind, load.size))
        source, before = turns if load.reused else iter(messages), sent
        began = time.perf_counter()
        await asyncio.gather(*(send(source, began + seconds) for _ in range(load.tasks)))
        await counts.send(sent)
        await counts.recv()
        return (sent - before) * load.size / (time.perf_counter() - began)

    # A library may treat memory differently once it has seen it.
    while sent < (2 * len(messages) if load.reused else 1):
        await run(0.05)
    yield Driven(run, partial(payloads.memcpy_rate, messages))
    await queue.send_eof()
    await counts.send_eof()


async def receive(conn: aiordma.Connection, load: Load, compares: bool) -> None:
    counts, arrived = conn.queue("counts", int), asyncio.Event()
    received = awaited = 0

    async def answer() -> None:
        nonlocal awaited
        async for count in counts:
            if received < (awaited := count):
                await arrived.wait()
                arrived.clear()
            await counts.send(received)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(answer())
        async for message in conn.queue("messages", payloads.message_type(load.kind)):
            if compares:
                number = received % max(2, ROTATION // load.size)
                expected = payloads.message(load.kind, load.size, number)
                for pair in zip(payloads.parts(message), payloads.parts(expected), strict=True):
                    _require_equal(*pair)
            received += 1
            if received == awaited:
                arrived.set()


# Transfers


def _aliased(size: int) -> aiordma.Buffer:
    """Many GiB of addresses for the same 64 MiB, so that a small machine can run it."""
    step, whole = 64 * MIB, mmap.mmap(-1, size)
    address, fd = np.frombuffer(whole, "u1").ctypes.data, os.memfd_create("aliased")
    os.ftruncate(fd, step)
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | 0x10  # MAP_FIXED
    for start in range(address, address + size, step):
        arguments = start, step, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0
        ctypes.CDLL(None).mmap(*map(ctypes.c_long, arguments))
    os.close(fd)
    return aiordma.register(whole)


def _memory(load: Load, number: int) -> aiordma.Buffer:
    if load.size > ROTATION:
        return _aliased(load.size)
    size = 2 * PAGES * load.size if load.call.endswith("pages") else load.size
    return payloads.message("allocate", size, number)


@contextmanager
def _gil_held() -> Iterator[None]:
    def spin() -> None:
        while running:
            pass

    running, thread = True, threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()


@asynccontextmanager
async def transferring(conn: aiordma.Connection, load: Load) -> AsyncIterator[Driven]:
    local = _memory(load, 0)
    remote = await conn.queue("grant", aiordma.RemoteBuffer).recv()
    paging = (scattered_pages(), load.size) if load.call.endswith("pages") else ()
    call, calls = partial(getattr(conn, load.call), remote, local, *paging), 0

    async def repeat(deadline: float) -> None:
        nonlocal calls
        while True:
            await call()
            calls += 1
            if time.perf_counter() > deadline:
                break

    async def run(seconds: float) -> float:
        with _gil_held() if load.beside_gil else nullcontext():
            before, began = calls, time.perf_counter()
            await asyncio.gather(*(repeat(began + seconds) for _ in range(load.tasks)))
            elapsed = time.perf_counter() - began
        return (calls - before) * load.size * (PAGES if paging else 1) / elapsed

    await call()  # pins the memory and opens the lanes
    yield Driven(run)
    await conn.queue("outcome", memoryview).send(local if load.size <= ROTATION else b"")


async def serve(conn: aiordma.Connection, load: Load, compares: bool) -> None:
    memory = _memory(load, 1)
    async with conn.expose(memory, "rw") as grant:
        await conn.queue("grant", aiordma.RemoteBuffer).send(grant.remote)
        theirs = await conn.queue("outcome", memoryview).recv()
    if compares:
        pages = scattered_pages() if load.call.endswith("pages") else [(0, 0)]
        ends = [payloads.bytes_of(each).reshape(-1, load.size) for each in (theirs, memory)]
        for local, remote in pages:
            _require_equal(ends[0][local], ends[1][remote])
