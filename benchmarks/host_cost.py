"""The CPU time of the verbs path, with no device, and the sizes that follow from it.

aiordma's share is timed over a card that does nothing. A binding's share is its time to build the
requests, with the call into libibverbs left out. Neither has the driver's own work.
"""

import asyncio
import ctypes
import os
import random
import statistics
import time
import timeit
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import uvloop

import aiordma
from aiordma._loop import current_driver
from aiordma._rdma import binding
from aiordma._rdma.binding import SIGNALED, WRITE, WRITE_WITH_IMM, Limits, Route
from aiordma._session.session import Limits as SessionLimits
from aiordma._session.session import Session
from aiordma._transports.verbs.channel import FrameChannel
from aiordma._transports.verbs.link import VerbsLink
from aiordma._transports.verbs.rail import Rail

PAGE, PAGES = 4096, 4096


def _ignore(*arguments: object) -> None:
    pass


class IdleCard:
    """Work completes at once, and moves only the frames that a connection sends to itself."""

    name = binding = "idle"
    inherited = False
    limits = Limits(1 << 40, 1 << 16, 1 << 15, 16)
    number = max_inline = lkey = rkey = 1

    def __init__(self) -> None:
        self.context, self.observers, self.event_fd = self, set(), os.eventfd(0)

    def share(self) -> "IdleCard":
        return self

    release = close = _ignore
    kept_open = staticmethod(nullcontext)

    def register(self, *arguments: object) -> "IdleCard":
        return self

    def create_cq(self, depth: int) -> "IdleQueue":
        return IdleQueue()

    def create_qp(self, cq: "IdleQueue", *arguments: object) -> "IdleQueue":
        return cq


class IdleQueue:
    """A queue pair and its completion queue in one."""

    number = max_inline = 1
    connect = post_recvs = fail = close = arm = _ignore

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._completions: list[binding.Completion] = []

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self.fd)

    def poll(self, limit: int) -> list[binding.Completion]:
        polled, self._completions = self._completions, []
        return polled

    def post(self, chain: list[binding.Work]) -> None:
        if not self._completions:
            os.eventfd_write(self.fd, 1)
        id, opcode, flags, address, length, _, remote, _, immediate = chain[-1]
        if opcode == WRITE_WITH_IMM:
            ctypes.memmove(remote, address, length)
            self._completions.append((0, 0, immediate))
        if flags & SIGNALED:
            self._completions.append((id, 0, 0))


def _connection_to_itself() -> aiordma.Connection:
    driver, card, config = current_driver(), IdleCard(), aiordma.Config()
    channel = FrameChannel(driver, card, config.verbs.cq_depth)
    route = Route(1, None, bytes(16), 0, 4096, 14, 16, 1 << 30, config.verbs)
    channel.connect(route, channel.end)
    stream = SimpleNamespace(watch_for_end=_ignore, abort=_ignore)
    handshake = SimpleNamespace(driver=driver, config=config, stream=stream)
    link = VerbsLink(handshake, channel, [Rail(card, None, None, route)], {})
    session = Session(driver, link, config, SessionLimits(4 << 20, 1 << 30, 9), "0" * 32, "")
    return aiordma.Connection(session, "verbs", {}, ("", 0), ("", 0))


async def _own_shares() -> dict[str, float]:
    """Seconds for each. A message is both sent and received."""
    conn = _connection_to_itself()
    small, large = conn.queue("small", bytes), conn.queue("large", memoryview)
    memory, piece = aiordma.allocate(PAGE * PAGES), aiordma.allocate(1 << 20)
    remote = (await conn.expose(memory, "w")).remote
    pages = list(enumerate(random.Random(0).sample(range(PAGES), PAGES)))

    async def pass_on(queue: aiordma.Queue[Any], message: object, count: int) -> None:
        for _ in range(count):
            await queue.send(message)
        for _ in range(count):
            await queue.recv()

    async def write() -> None:
        for _ in range(8):
            await conn.write(remote, piece)

    async def each(step: Callable[[], Awaitable[object]], repeats: int, units: int) -> float:
        samples = []
        for _ in range(7):
            began = time.thread_time()
            for _ in range(repeats):
                await step()
            samples.append((time.thread_time() - began) / repeats / units)
        return statistics.median(samples)

    shares = {
        "a message": await each(partial(pass_on, small, bytes(64), 32), 3000, 32),
        "a page": await each(partial(conn.write_pages, remote, memory, pages, PAGE), 20, PAGES),
        "a write": await each(lambda: asyncio.gather(*(write() for _ in range(4))), 150, 32),
        "a direct message": await each(partial(pass_on, large, piece, 2), 500, 2),
    }
    conn.abort()
    return shares


def _seconds(step: Callable[[], object], count: int) -> float:
    return min(timeit.repeat(step, number=count, repeat=5, timer=time.thread_time)) / count


def _posters() -> Iterator[tuple[str, Callable[[Any], None]]]:
    for name in ("pyverbs", "ibverbs"):
        with suppress(OSError):
            adapter: Any = binding.load(name)
            qp = object.__new__(adapter.QP)
            qp._raw = SimpleNamespace(post_send=id)
            if name == "pyverbs":
                qp._sge = adapter.wr.SGE(0, 0, 0)
                qp._send = adapter.wr.SendWR(num_sge=1, sg=[qp._sge])
            yield name, qp.post


def report() -> None:
    shares = uvloop.run(_own_shares())
    one = [(1, WRITE_WITH_IMM, 0, 1 << 40, 87, 9, 1 << 40, 9, 87)]
    card = IdleQueue()
    scratch = ctypes.addressof(memory := ctypes.create_string_buffer(128))
    idle = [(1, WRITE_WITH_IMM, 0, scratch, 87, 9, scratch, 9, 87)]
    shares["a message"] -= _seconds(partial(card.post, idle), 10_000)
    del memory
    batch = [(1, WRITE, 0, 1 << 40, PAGE, 9, 1 << 40, 9, 0)] * 31
    print("verbs, cost on the host. The sizes at which one core would fill a link are a projection")
    for name, post in _posters():
        alone = _seconds(partial(post, one), 20_000)
        chained = _seconds(partial(post, batch), 1000) / len(batch)
        # A direct message is announced, answered, written, committed and credited.
        posting = alone, chained, alone, 5 * alone
        for (what, own), theirs in zip(shares.items(), posting, strict=True):
            sizes = [
                f"{(own + theirs) * rate / 8e-9 / 1024:.0f} KiB at {rate}" for rate in (100, 400)
            ]
            print(
                f"    {what}: aiordma {own * 1e6:.2f} µs, {name} {theirs * 1e6:.2f} µs; "
                f"{' and '.join(sizes)} Gb/s"
            )
