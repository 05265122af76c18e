"""Calls that compete for queues and places, and calls that fail, use nothing up for good."""

import re
from contextlib import AsyncExitStack, suppress
from functools import partial

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import rpc
from aiordma._connection.addons import free_queues, max_queues

from ..support.helpers import KIB, LARGE, background, noise, until
from ..support.workers import BYTES, HOLD, WHO, Stall, hurry

pytestmark = pytest.mark.anyio
on_one_transport = pytest.mark.transports("tcp")

HANG = rpc.Stream("hang", None, int)
ENDLESS = rpc.Stream("endless", None, int)
SIZES = rpc.Stream("sizes", list[np.ndarray], int)
MAKE = rpc.Method("make", int, bytes)


def worker(**options):
    stall = Stall("worker", **options)

    @stall.service.handle(HANG)
    async def hang(_):
        yield 0
        await anyio.sleep_forever()

    @stall.service.handle(ENDLESS)
    async def endless(_):
        stall.started.append("endless")
        try:
            while True:
                yield 0
        finally:
            stall.cancelled.append("endless")

    @stall.service.handle(SIZES)
    async def sizes(arrays):
        for array in arrays:
            yield array.size

    @stall.service.handle(MAKE)
    async def make(size):
        stall.started.append("make")
        return noise(size)

    return stall


async def read(stream):
    async with stream as items:
        return [item async for item in items]


async def until_only(queues, pair):
    await until(lambda: all(conn.statistics().queues == queues for conn in pair))


@pytest.mark.parametrize(
    ("most", "streams"), [(32, 16), (6, 2), pytest.param(1024, 1000, marks=pytest.mark.long)]
)
async def test_large_calls_wait_their_turn_for_a_queue(make_pair, most, streams):
    pair = await make_pair(max_queues=most)
    client = rpc.Client(pair[0])

    async def call(seed):
        for _ in range(2):
            assert await client.call(BYTES, noise(100_000, seed)) == noise(100_000, seed)

    async with background(worker().service, pair[1]), AsyncExitStack() as stack:
        for _ in range(streams):
            await stack.enter_async_context(client.stream(HANG, None))
        async with anyio.create_task_group() as tasks:
            for seed in range(50):
                tasks.start_soon(call, seed)
        await until_only(2 + streams, pair)


@on_one_transport
async def test_both_ends_call_stream_and_cancel_with_few_queues(make_pair):
    pair, arrays = await make_pair(max_queues=12), [np.zeros(100 * KIB, "u1")]

    async def work(client, number):
        with anyio.move_on_after(number / 2000):
            await client.call(BYTES, noise(100 * KIB))
        assert await client.call(MAKE, 100 * KIB + number) == noise(100 * KIB + number)
        if number < 2:
            assert await read(client.stream(SIZES, arrays)) == [100 * KIB]

    async with background(worker().service, pair[0]), background(worker().service, pair[1]):
        async with anyio.create_task_group() as tasks:
            for number in range(40):
                tasks.start_soon(work, rpc.Client(pair[number % 2]), number // 2)
        await until_only(2, pair)


@on_one_transport
@pytest.mark.parametrize("full", [0, 1], ids=["caller", "worker"])
async def test_a_program_that_holds_every_queue_fails_only_the_calls_that_need_one(make_pair, full):
    pair = await make_pair(max_queues=8)
    client = rpc.Client(pair[0])
    async with background(worker().service, pair[1]):
        await client.call(WHO, None)
        own = [pair[full].queue(str(number), int) for number in range(6)]
        for attempt in (
            partial(client.call, BYTES, bytes(LARGE)),
            partial(read, client.stream(HANG, None)),
        ):
            with pytest.raises(rpc.Unavailable, match="max_queues is 8"):
                await attempt()
        with pytest.raises(aiordma.Error, match="max_queues is 8") as caught:
            await client.call(MAKE, LARGE)
        assert not isinstance(caught.value, rpc.Unavailable), "it has run"
        for number, queue in enumerate(own):
            await queue.aclose()
            await pair[1 - full].queue(str(number), int).aclose()
            await until(lambda: free_queues(pair[1 - full]))
        await until(lambda: min(map(free_queues, pair)) > 1)
        assert await client.call(BYTES, noise(100 * KIB)) == noise(100 * KIB)
        await until_only(2, pair)


@on_one_transport
async def test_streams_that_cannot_be_sent_use_nothing_up(make_pair):
    pair = await make_pair(max_queues=8, max_message=128 * KIB)
    client = rpc.Client(pair[0])
    async with background(worker().service, pair[1]):
        for request in [[object()], [np.array([None])], [np.zeros(200 * KIB, "u1")]] * 10:
            with pytest.raises(aiordma.MessageError, match="the request of 'sizes'"):
                await read(client.stream(SIZES, request))
        assert await read(client.stream(SIZES, [np.zeros(3)])) == [3]
        await until_only(2, pair)


@on_one_transport
async def test_a_stream_whose_envelope_is_too_large_frees_its_queue(make_pair):
    pair = await make_pair(max_queues=8, max_message=16 * KIB)
    client = rpc.Client(pair[0])
    async with background(worker().service, pair[1]):
        for _ in range(10):
            with pytest.raises(aiordma.MessageError, match="max_message"):
                await read(
                    client.stream(SIZES, [np.zeros(16 * KIB - 128, "u1"), np.zeros(1, "u1")])
                )
        await until_only(2, pair)


@on_one_transport
@pytest.mark.parametrize("size", [1, 100 * KIB])
async def test_an_array_that_the_worker_cannot_build_fails_its_stream(pair, monkeypatch, size):
    def lacking(*_):
        raise ValueError("the message needs torch")

    monkeypatch.setattr("aiordma._queues.decoder.Received", lacking)
    async with background(worker().service, pair[1]):
        with anyio.fail_after(20), pytest.raises(rpc.RemoteError, match="needs torch"):
            await read(rpc.Client(pair[0]).stream(SIZES, [np.zeros(size, "u1")]))
        await until_only(2, pair)


@on_one_transport
async def test_what_crosses_a_goodbye_fails_though_the_connection_stays(pair):
    client = rpc.Client(pair[0])
    answers = rpc._wire.answers(pair[1])
    await answers.send(rpc._wire.Status(frozenset(), False, False))
    async with (
        background(read, client.stream(HANG, None)) as reading,
        background(client.call, BYTES, bytes(LARGE)) as calling,
    ):
        await until(lambda: rpc._wire.calls(pair[1]).statistics().unread_messages == 2)
        await answers.send(rpc._wire.Goodbye())
        with anyio.fail_after(20):
            assert type(await reading()) is type(await calling()) is rpc.Unavailable


async def freeze(conn, pipe, during):
    """A role: begins two things, blocks its loop until it is told, and says how each ended."""
    client, outcomes = rpc.Client(conn), []

    async def begin():
        try:
            if during == "request":
                outcomes.append(len(await client.call(BYTES, bytes(100 * KIB))))
            elif during == "reply":
                outcomes.append(len(await client.call(MAKE, LARGE)))
            else:
                async with client.stream(ENDLESS, None) as items:
                    outcomes.append(len([await anext(items) for _ in range(1000)]))
        except aiordma.Error as error:
            outcomes.append(f"{type(error).__name__}: {error}")

    await client.call(WHO, None)
    async with anyio.create_task_group() as tasks:
        for _ in range(2):
            tasks.start_soon(begin)
        while sum(each.is_sent for each in client._caller.pending.values()) < 2:
            await anyio.lowlevel.checkpoint()
        pipe.send("frozen")
        pipe.recv()
    pipe.send(sorted(outcomes, key=str))


@on_one_transport
@pytest.mark.parametrize(
    ("during", "kept", "lost"),
    [
        ("request", 100 * KIB, "Unavailable: .* another call needed its place"),
        ("reply", LARGE, None),
        ("stream", 1000, "RemoteError: .* another stream needed its place"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_frozen_client_loses_only_the_places_that_others_need(
    spawn, pair, during, kept, lost
):
    stall, peer, other = worker(max_calls=2), await spawn(freeze, during), rpc.Client(pair[0])
    hurry(peer.conn, peer_timeout=0.1)

    async def is_served():
        with suppress(rpc.Unavailable):
            if during != "stream":
                return await other.call(WHO, None)
            async with other.stream(HANG, None) as items:
                return await anext(items) == 0

    async with background(stall.service, peer.conn), background(stall.service, pair[1]):
        await peer.said()
        await until(lambda: free_queues(peer.conn) == max_queues(peer.conn) - 4)
        with anyio.fail_after(20):
            while not await is_served():
                await anyio.sleep(0.02)
        peer.tell()
        first, second = await peer.said()
    assert first == kept
    assert second == kept if lost is None else re.match(lost, second), second


@on_one_transport
async def test_a_quiet_client_keeps_the_place_of_a_handler_that_is_working(make_pair):
    stall, pairs = worker(max_calls=1), [await make_pair() for _ in range(2)]
    hurry(pairs[0][1], peer_timeout=0.01)
    async with (
        background(stall.service, pairs[0][1]),
        background(stall.service, pairs[1][1]),
        background(rpc.Client(pairs[0][0]).call, HOLD, "k" * 100 * KIB) as holding,
    ):
        await until(lambda: stall.started)
        await anyio.sleep(0.05)
        with pytest.raises(rpc.Unavailable, match="max_calls"):
            await rpc.Client(pairs[1][0]).call(WHO, None)
        stall.release("k" * 100 * KIB)
        assert await holding() == "worker"
