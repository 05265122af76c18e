"""The work of grants and transfers grows no faster than the job. Nothing is timed."""

import sys
from collections import Counter
from contextlib import asynccontextmanager
from unittest.mock import patch

import anyio
import numpy as np
import pytest

import aiordma
from aiordma._memory.pins import Pins
from aiordma._memory.steps import PARTS_PER_STEP

from ..support.helpers import SLOW, background, until
from ..support.tracing import LIBRARY

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio"])
def anyio_backend(request):
    return request.param


@asynccontextmanager
async def calls_in_each_turn():
    """Counts the loop thread's calls of the library's Python functions, by turn of the loop.

    The methods of `Pins` count too. They are compiled, and a list has one for each part.
    """
    calls, turn = Counter(), 0

    def count(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(LIBRARY):
            calls[turn] += 1

    def counted(method):
        def call(*arguments):
            if sys.getprofile() is count:
                calls[turn] += 1
            return method(*arguments)

        return call

    async def count_turns():
        nonlocal turn
        while True:
            await anyio.lowlevel.checkpoint()
            turn += 1

    methods = {name: counted(each) for name, each in vars(Pins).items() if callable(each)}
    async with background(count_turns):
        with patch.multiple(Pins, **methods):
            sys.setprofile(count)
            try:
                yield calls
            finally:
                sys.setprofile(None)


@pytest.mark.transports("shm", "tcp", "strict")
async def test_a_long_list_is_worked_through_in_steps(pair):
    near, far = pair
    count = 12 * PARTS_PER_STEP
    rows, apart = list(np.ones((count, 16), "u1")[:, :8]), [bytearray(8) for _ in range(count)]
    if near.transport == "verbs":  # where the simulated card takes long over each region and part
        apart[count // 3 :] = rows[count // 3 :]
    remote = (await far.expose(aiordma.allocate(8 * count), "rw")).remote
    await near.write(remote, b"opens the lanes")
    async with calls_in_each_turn() as calls:
        for parts in (rows, apart):
            await near.write_pages(remote, parts, [(count - 1, 0)], 8)
            async with far.expose(parts, "rw") as grant:
                await near.write(grant.remote[-8:], b"the last")
            assert bytes(parts[-1]) == b"the last"
    assert calls.total() > 2 * count and max(calls.values()) < count / 2


async def test_a_long_list_is_done_with_wherever_it_is_cancelled(pair):
    near, far = pair
    parts = [bytearray(8) for _ in range(2 * PARTS_PER_STEP + 1)]
    remote = (await far.expose(aiordma.allocate(8 * len(parts)), "rw")).remote

    async def expose():
        async with near.expose(parts, "w"):
            pass

    for call in (lambda: near.read(remote[:8], parts), expose):
        for turns in range(0, 12, 5 if SLOW else 1):
            async with background(call):
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
            for part in parts:
                part.append(part.pop())
    assert near.statistics().grants == 0


@pytest.mark.transports("shm")
async def test_credit_for_tags_wakes_only_the_writers_that_it_serves(pair, monkeypatch):
    monkeypatch.setattr("aiordma._protocol.frames.MAX_UNREAD_TAGS", 8)
    near, far = pair

    async def work(count):
        async with far.expose(bytearray(1), "w") as grant, calls_in_each_turn() as calls:
            async with anyio.create_task_group() as tasks:
                for _ in range(count):
                    tasks.start_soon(lambda: near.write(grant.remote, b"x", notify=1))
                await until(lambda: near.statistics().transfers == 0 and calls.total() > count)
                for _ in range(count):
                    await grant.notified()
        return calls.total()

    assert await work(1000) < 13 * await work(100)


@pytest.mark.transports("shm", "tcp", "strict")
async def test_a_page_of_registered_tensors_looks_only_at_its_own(pair, monkeypatch):
    torch = pytest.importorskip("torch")
    near, far = pair
    looks, data_ptr = [], torch.UntypedStorage.data_ptr
    monkeypatch.setattr(torch.UntypedStorage, "data_ptr", lambda s: looks.append(1) or data_ptr(s))

    async def work(count):
        layers, theirs = ([torch.zeros(2) for _ in range(count)] for _ in range(2))
        with aiordma.register(layers) as registered:
            async with far.expose(theirs, "rw") as grant:
                looks.clear()
                for page in range(count):
                    await near.write_pages(grant.remote, registered, [(page, page)], 8, notify=1)
                    await near.read_pages(grant.remote, registered, [(page, page)], 8)
                    await grant.notified()
        return len(looks) + sum(tensor._version for tensor in layers + theirs)

    assert await work(100) < 12 * await work(10)
