"""Small things that many tests need."""

import asyncio
import os
import random
import signal
import socket
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

import aiordma
from aiordma._memory import borrow

SLOW = bool(os.environ.get("AIORDMA_TEST_EMULATED"))  # in the test VM
KIB, MIB = 1 << 10, 1 << 20
LARGE = 1536 * KIB if SLOW else 24 * MIB  # more than the link under test holds


def scaled(count):
    return max(count // 10, 3) if SLOW else count


def noise(size, seed=0):
    block = random.Random(seed).randbytes(min(size, 65521))  # a prime, so no shift hides in it
    return (block * (size // 65521 + 1))[:size]


def filled(data):
    buffer = aiordma.allocate(len(data))
    memoryview(buffer)[:] = data
    return buffer


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def open_fds():
    return len(os.listdir("/proc/self/fd"))


@contextmanager
def reserved_port():
    """A loopback port that refuses connections, except while a listener has asked for it by number.

    A port that was merely closed will not do: the kernel may give it to the next listener on port
    0, in this test or in one that runs beside it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


async def until(condition, seconds=120 if SLOW else 60):
    """For state that has no event to wait on."""
    deadline = anyio.current_time() + seconds
    while not condition():
        assert anyio.current_time() < deadline, f"still false after {seconds:g} s"
        await anyio.sleep(0.001)


async def stop_process(pid):
    """SIGSTOP takes effect only once one thread has been scheduled. The others run meanwhile."""

    def is_stopped(thread):
        with suppress(FileNotFoundError, ProcessLookupError):
            return (thread / "stat").read_text().rpartition(")")[2].split()[0] == "T"

    os.kill(pid, signal.SIGSTOP)
    await until(lambda: all(map(is_stopped, Path(f"/proc/{pid}/task").iterdir())))


def lend_everything(conn):
    """Its messages go by reference from 256 KiB, whatever their memory, unless it is on TCP."""
    link, fast_path = conn._session.link, conn._session.outbox.fast_path
    if (direct := link.direct) is not None:
        usual = direct.lend
        # Or one that fits a frame would go at once, without anybody being asked.
        fast_path.take_sizes_of(SimpleNamespace(all_or_nothing=True, max_whole=16 * KIB))
        link._sink.resized = lambda: None
        direct.lend = lambda parts, _: usual(parts, 1 << 40) or borrow(parts, False, None, True)
    return conn


async def round_trip(near, far):
    """When this returns, each side has handled all that the other had sent."""
    for sender, receiver in ((near, far), (far, near)):
        await sender.queue("round trip", bytes).send(b"")
        await receiver.queue("round trip", bytes).recv()


@asynccontextmanager
async def background(function, *args):
    """Run a call beside the block. `await outcome()` gives its result or its exception."""
    results, done = [], anyio.Event()

    async def run():
        try:
            results.append(await function(*args))
        except Exception as error:
            results.append(error)
        done.set()

    async def outcome():
        await done.wait()
        return results[0]

    outcome.done = done.is_set
    failure = None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await anyio.lowlevel.checkpoint()
        try:
            yield outcome
        except (Exception, pytest.fail.Exception) as error:
            failure = error  # raised outside, so that it is not wrapped in a group
        tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure


async def _by_scope(call, iterations):
    results = []

    async def run():
        results.append(await call())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        for _ in range(iterations):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    return results


async def _by_task_cancel(call, iterations):
    task = asyncio.ensure_future(call())
    for _ in range(iterations):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return [] if task.cancelled() else [task.result()]


async def _by_timeout(call, iterations):
    with suppress(TimeoutError):
        async with asyncio.timeout(iterations * 2e-5):
            return [await call()]
    return []


def cancellers(backend):
    """Each runs a call, cancels it after some loop iterations, and lists its result if any."""
    return [_by_scope] if backend == "trio" else [_by_scope, _by_task_cancel, _by_timeout]


async def echo(conn):
    queue = conn.queue("q", str)
    async for text in queue:
        if text == "fail":
            raise RuntimeError("as asked")
        await queue.send(text)


async def ask(conn, text="hi"):
    await conn.queue("q", str).send(text)
    return await conn.queue("q", str).recv()
