"""Ten times the job takes about ten times the work, and no more memory. Nothing is timed."""

import sys
import tracemalloc

import anyio
import pytest

import aiordma
from aiordma import rpc
from aiordma.pipeline import Pipeline, Stage
from aiordma.streams import byte_stream

from ..support.helpers import KIB, MIB, background
from ..support.workers import BYTES, Stall

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.transports("shm"),
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

ITEMS = rpc.Stream("items", tuple[int, int], bytes)


@pytest.fixture
def service():
    service = Stall().service

    @service.handle(ITEMS)
    async def items(request):
        for _ in range(request[0]):
            yield bytes(request[1])

    return service


async def work_of(job, count):
    """The lines of Python that it runs."""
    lines, before = 0, sys.gettrace()

    def counter(frame, event, _):
        nonlocal lines
        lines += 1
        return counter

    sys.settrace(counter)
    try:
        await job(count)
    finally:
        sys.settrace(before)
    return lines


async def check_growth(job, count):
    await job(2)
    usual, tenfold = await work_of(job, count), await work_of(job, 10 * count)
    assert tenfold < 14 * usual, (usual, tenfold)


async def at_once(count, function, *arguments):
    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(function, *arguments)


@pytest.mark.parametrize(("size", "count"), [(8, 100), (70 * KIB, 15)])
async def test_calls_that_wait_for_places_and_queues(make_pair, service, size, count):
    near, far = await make_pair(max_queues=8)
    async with background(service, far):
        await check_growth(lambda n: at_once(n, rpc.Client(near).call, BYTES, bytes(size)), count)


async def test_calls_through_a_pool(service, configure):
    async with (
        aiordma.serve(service, port=0, config=configure()) as server,
        rpc.Pool([f"127.0.0.1:{server.port}"], config=configure()) as pool,
    ):
        await check_growth(lambda count: at_once(count, pool.call, BYTES, b""), 50)


async def test_streams_that_are_open_together(pair, service):
    async def read():
        async with rpc.Client(pair[0]).stream(ITEMS, (2, 1)) as items:
            assert len([item async for item in items]) == 2

    async with background(service, pair[1]):
        await check_growth(lambda count: at_once(count, read), 30)


async def test_a_long_stream_takes_no_more_memory(make_pair, service):
    async def peak_for(count):
        tracemalloc.start()
        try:
            async with rpc.Client(near).stream(ITEMS, (count, 16 * KIB)) as items:
                assert sum([1 async for _ in items]) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    near, far = await make_pair(queue_bytes=MIB)
    async with background(service, far):
        assert await peak_for(2000) < await peak_for(200) + MIB


async def test_runs_of_a_pipeline(configure):
    async with (
        aiordma.serve(Stage(lambda: abs, int), port=0, config=configure()) as server,
        Pipeline(f"127.0.0.1:{server.port}", int, config=configure()) as pipeline,
    ):
        await check_growth(lambda count: at_once(count, pipeline.run, 1), 50)


async def test_a_list_of_many_parts_on_a_byte_stream(make_pair):
    near, far = map(byte_stream, await make_pair(max_message=16 * KIB))

    async def carry(count):
        async with background(near.send, [bytes(4 * KIB)] * count):
            left = count * 4 * KIB
            while left:
                left -= len(await far.receive())

    await carry(8)  # which finds the size that fits
    await check_growth(carry, 200)
