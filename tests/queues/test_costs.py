"""A queue's work and memory grow no faster than the job. Nothing is timed."""

import resource
import sys
import tracemalloc
from collections import OrderedDict
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec
import numpy as np
import pytest

import aiordma
from aiordma._queues.batches import Batches
from aiordma._queues.codec import Codec

from ..support.helpers import KIB, MIB, background, scaled, until
from ..support.processes import in_child

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm")]
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@contextmanager
def counting_calls():
    """Of Python functions, and each time that a coroutine runs again."""
    calls, before = [0], sys.getprofile()

    def count(frame, event, _):
        calls[0] += event == "call"

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(before)


@contextmanager
def at_most(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [8, MIB + 1])  # copied from the inbox, and placed
@pytest.mark.parametrize("plain_ones", [False, True])
async def test_a_message_wakes_few_of_the_tasks_that_wait_with_memory(pair, size, plain_ones):
    async def work_for(count):
        out, back = (conn.queue(str(count), bytes) for conn in pair)
        memory, message = bytearray(size), bytes(size)
        async with anyio.create_task_group() as tasks:
            for number in range(count):
                into = None if plain_ones and number % 3 == 0 else memory
                tasks.start_soon(partial(back.recv, into=into))
            await until(lambda: back.statistics().tasks_waiting_receive == count)
            with counting_calls() as calls:
                for sent in range(1, count + 1):
                    await out.send(message)
                    while (figures := back.statistics()).unread_messages or (
                        figures.messages_received < sent
                    ):
                        await anyio.lowlevel.checkpoint()
        return calls[0]

    assert await work_for(150) < 15 * await work_for(15)


class Blobs(msgspec.Struct):
    blobs: list[bytes]


@on_one_loop
async def test_an_item_above_max_message_is_refused_before_it_is_copied(make_pair):
    near, _ = await make_pair(max_message=4 * MIB)
    square, blobs = np.zeros((4096, 4096), "u1"), [bytes(MIB)] * 16
    for kind, item in [
        (np.ndarray, square.T),
        (np.ndarray, square.T.view(np.memmap)),
        (list[np.ndarray], list(square)),
        (list[np.ndarray], list(square.T)),
        (list[bytes], blobs),
        (Blobs, Blobs(blobs)),
        (Any, {"text": ["x" * MIB] * 16, "views": [memoryview(blobs[0])]}),
        (Any, [[[0.5] * 1000] * 1000] * 1000),
        (Any, [1j] * 16),
        (bytes, list(square[:2048])),
        (bytes, memoryview(square.T)),
    ]:
        queue = near.queue(str(id(item)), kind, enc_hook=lambda _: blobs[0])
        for send in (queue.send, lambda item, queue=queue: queue.send_many(iter([item]))):
            with at_most(6 * MIB), pytest.raises(aiordma.MessageError, match="max_message allows"):
                await send(item)


@on_one_loop
@pytest.mark.parametrize("count", [10_000, 100_000])
async def test_one_odd_value_among_many_costs_no_step_for_each(pair, count):
    queue, many = pair[0].queue("q", Any), [*range(count), *[Blobs([])] * count]
    with at_most(100 * count), counting_calls() as calls:
        with pytest.raises(aiordma.MessageError, match=rf"at `\$\['all'\]\[{2 * count}\]`"):
            await queue.send({"many": many, "all": [*many, object()]})
    assert calls[0] < 1000
    (reordered := OrderedDict(a=1, b=2)).move_to_end("a")
    with counting_calls() as calls:
        await queue.send([many[: count // 2], reordered])
    assert calls[0] < 1000


@on_one_loop
@pytest.mark.parametrize("count", [20, 200])
async def test_send_many_reads_a_generator_only_as_fast_as_it_sends(make_pair, count):
    pair = await make_pair(queue_bytes=256 * KIB)
    out, back = (conn.queue("q", np.ndarray) for conn in pair)
    array, made = np.empty(64 * KIB, "u1"), []

    def refilled():
        for number in range(count):
            array[:] = number
            made.append(number)
            yield array

    async with background(out.send_many, refilled()) as sending:
        for number in range(count):
            assert set((await back.recv())[::KIB]) == {number} and len(made) < number + 30
        assert await sending() is None


@on_one_loop
async def test_send_many_checks_all_of_a_list_and_holds_copies_of_only_some(pair, monkeypatch):
    monkeypatch.setattr("aiordma._queues.batches._STORED_BATCH", MIB)
    out, back = (conn.queue("q", Any) for conn in pair)
    strided = np.zeros((512, 512), "u1").T
    items = [(number, strided) for number in range(scaled(100))]
    with pytest.raises(aiordma.MessageError, match="object is not a type"):
        await out.send_many([*items, object()])
    assert out.statistics().messages_sent == 0
    with at_most(12 * MIB):
        async with background(out.send_many, items):
            assert [(await back.recv())[0] for _ in items] == list(range(len(items)))


async def test_only_copies_count_against_a_batch_of_a_list(monkeypatch):
    monkeypatch.setattr("aiordma._queues.batches._STORED_BATCH", 2 * MIB)
    array, tensor = np.zeros((1024, 1024), "u1"), pytest.importorskip("torch").zeros(512, 512)
    for kind, whole, strided in [
        (Any, array, array.T),
        (Any, tensor, tensor.T),
        (bytes, memoryview(array), memoryview(array.T)),
    ]:
        for item, expected in ((whole, 6), (strided, 2)):
            batches = Batches([item] * 6, Codec("q", kind), MIB)
            assert len(next(filter(None, iter(batches.step, None)))) == expected


@on_one_loop
@pytest.mark.transports("tcp")
async def test_each_of_many_connections_keeps_little_more_than_its_messages(make_pair, monkeypatch):
    monkeypatch.setattr("aiordma._memory.blocks._MAX_BYTES", 16 * MIB)
    pairs, source = [await make_pair() for _ in range(6)], np.zeros(2 * MIB, "u1")
    for size in range(MIB + 1, 2 * MIB, 128 * KIB):
        for pair in pairs:
            async with background(pair[0].queue("q", np.ndarray).send, source[:size]):
                assert len(await pair[1].queue("q", np.ndarray).recv()) == size
    assert sum(far.statistics().pooled_bytes for _, far in pairs) < (16 + 6 * 2) * MIB


async def receive_in_turn_with_little_room():
    config, size = aiordma.Config(transports="tcp"), 32 * MIB
    source = np.zeros(size, "u1")
    async with aiordma.listen(port=0, config=config) as listener, AsyncExitStack() as stack:
        pairs = []
        for _ in range(6):
            near = await aiordma.connect("127.0.0.1", listener.port, config=config)
            pairs.append((near, await listener.accept()))
            stack.callback(near.abort)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 4 * size, resource.RLIM_INFINITY))
        for (near, far), kind in zip(
            pairs, [np.ndarray] * 3 + [bytes, np.ndarray, bytes], strict=True
        ):
            async with background(near.queue("q", kind).send, source):
                assert len(await far.queue("q", kind).recv()) == size


@on_one_loop
async def test_idle_connections_give_up_their_memory_when_there_is_no_more():
    await in_child("asyncio", receive_in_turn_with_little_room)


async def fills_a_queue_again_and_again():
    config = aiordma.Config(transports="shm")
    async with (
        aiordma.listen(port=0, config=config) as listener,
        aiordma.connect("127.0.0.1", listener.port, config=config) as near,
        await listener.accept() as far,
    ):
        out, back = near.queue("q", memoryview), far.queue("q", memoryview)
        messages, faults = [bytes(MIB)] * (config.queue_bytes // MIB - 2), []
        for _ in range(4):
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
            await out.send_many(messages)
            await until(lambda: back.statistics().unread_messages == len(messages))
            for _ in messages:
                await back.recv()
    assert faults[3] - faults[2] < (faults[1] - faults[0]) / 10


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_queue_that_fills_again_reuses_its_pages():
    await in_child("asyncio", fills_a_queue_again_and_again)
