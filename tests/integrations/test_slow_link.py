"""RPC, pipelines, byte streams and Dask over 4 Mb/s: the bytes cross once, and nobody is dropped.

A call and a close take longer than the timeouts that could cut them short.
"""

import asyncio
import os
from contextlib import suppress

import anyio
import pytest

import aiordma
from aiordma import rpc
from aiordma.pipeline import Pipeline, Stage
from aiordma.streams import byte_stream

from ..support.helpers import background, noise
from ..support.slow_link import carried, run_on_slow_link
from ..support.workers import BYTES, WHO, Stall, hurry

SIZE = 1_100_000  # 2.3 s
SMALL = 200_000
HASTY = {"peer_timeout": 1.5, "close_timeout": 1.5}  # above a pause for lost packets
PARTS = rpc.Stream("parts", int, bytes)


async def over_rpc():
    service, data, ratios = Stall(max_calls=1).service, noise(SIZE), {}

    @service.handle(PARTS)
    async def parts(count):
        for _ in range(count):
            yield noise(SMALL // count)

    async def handler(conn):
        hurry(conn, **HASTY)
        await service(conn)

    async def compete(client):
        """For the only place, which a stalled client would lose."""
        while True:
            await anyio.sleep(0.2)
            with suppress(rpc.Unavailable):
                await client.call(WHO, None)

    async with (
        aiordma.serve(handler, port=0) as server,
        aiordma.connect("127.0.0.1", server.port) as conn,
        aiordma.connect("127.0.0.1", server.port) as other,
        rpc.Pool([f"127.0.0.1:{server.port}"]) as pool,
    ):
        await pool.wait_ready()
        before = carried()
        async with background(compete, rpc.Client(other)):
            assert await pool.call(BYTES, data) == data
        ratios["call"], before = (carried() - before) / (2 * SIZE), carried()
        async with rpc.Client(conn).stream(PARTS, 4) as items:
            assert [item async for item in items] == [noise(SMALL // 4)] * 4
        ratios["stream"] = (carried() - before) / SMALL
    return ratios


async def over_a_pipeline():
    data = noise(SMALL)
    async with aiordma.serve(Stage(lambda: len, bytes), port=0) as last:
        first = Stage(lambda: bytes, bytes, next=f"127.0.0.1:{last.port}")
        async with (
            aiordma.serve(first, port=0) as server,
            Pipeline(f"127.0.0.1:{server.port}", int) as pipeline,
        ):
            before = carried()
            assert await pipeline.run(data) == len(data)
            return {"pipeline": (carried() - before) / (2 * SMALL)}


async def over_a_byte_stream():
    async def read_all(conn):
        return b"".join([chunk async for chunk in byte_stream(conn)])

    async with aiordma.listen(port=0) as listener:
        near, far = await aiordma.connect("127.0.0.1", listener.port), await listener.accept()
    hurry(near, **HASTY)
    before = carried()
    async with far, background(read_all, far) as received:
        async with near, byte_stream(near) as stream:
            await stream.send(noise(SIZE))
        assert await received() == noise(SIZE)
    return {"byte stream": (carried() - before) / SIZE}


async def over_the_add_ons():
    return await over_rpc() | await over_a_pipeline() | await over_a_byte_stream()


async def over_dask():
    """`close` comes while a write is under way."""
    from distributed.comm import connect, listen
    from distributed.protocol import to_serialize

    os.environ["AIORDMA_CLOSE_TIMEOUT"] = "1.5"
    accepted, parts = asyncio.Queue(), [noise(SIZE // 4, seed) for seed in range(4)]
    async with listen("aiordma://127.0.0.1:0", accepted.put) as listener:
        near, far = await connect(listener.contact_address), await accepted.get()
        before = carried()
        writing = asyncio.ensure_future(near.write(list(map(to_serialize, parts))))
        while not (near._writing.locked() or writing.done()):
            await asyncio.sleep(0)
        _, _, arrived = await asyncio.gather(writing, near.close(), far.read())
        assert list(arrived) == parts
        await far.close()
    return {"dask": (carried() - before) / SIZE}


@pytest.mark.parametrize("program", [over_the_add_ons, over_dask])
def test_the_link_carries_the_bytes_about_once(program):
    ratios = run_on_slow_link(program).value
    assert all(1 < ratio < 1.3 for ratio in ratios.values()), ratios
