"""When a value is the program's again: at once if returned or yielded, else when the call ends."""

import gc
import tracemalloc
import weakref
from typing import Any

import anyio
import msgspec
import numpy as np
import pytest

import aiordma
from aiordma import objects, rpc
from aiordma.pipeline import Pipeline, Stage

from ..support.helpers import KIB, LARGE, MIB, background, cancellers, round_trip

pytestmark = pytest.mark.anyio

SIZES = [64, 20 * KIB, 200 * KIB, LARGE // 8]


def refillers(size):
    """Each fills memory that it keeps, and returns it in another guise."""
    array, raw, cache = np.zeros(size, "u1"), bytearray(size), weakref.WeakValueDictionary()

    def filled(memory, number):
        memory[:] = number
        return memory

    def weakly_cached(number):
        return filled(cache.setdefault(0, np.empty(size, "u1")), number)

    def as_bytes(number):
        filled(np.frombuffer(raw, "u1"), number)
        return raw

    return [
        (np.ndarray, lambda number: filled(array, number)),
        (np.ndarray, lambda number: filled(array, number)[1:].reshape(1, -1)),
        (np.ndarray, lambda number: filled(np.frombuffer(raw, "u1"), number)),
        (np.ndarray, weakly_cached),
        (list[np.ndarray], lambda number: [filled(array, number)]),
        (bytes, as_bytes),
        (memoryview, lambda number: memoryview(as_bytes(number))),
    ]


def values_of(reply):
    array = np.frombuffer(reply, "u1") if isinstance(reply, bytes) else np.asarray(reply)
    return {int(array.min()), int(array.max())}


async def assert_each_call_gets_its_own(pair, refillers, threads):
    service, client, methods = rpc.Service(), rpc.Client(pair[0]), []
    for index, (kind, refill) in enumerate(refillers):

        async def on_the_loop(number, refill=refill):
            return refill(number)

        methods.append(rpc.Method(str(index), int, kind))
        service.handle(methods[-1], threads=threads)(refill if threads else on_the_loop)

    async def call(method, number):
        assert values_of(await client.call(method, number)) == {number}, method

    async with background(service, pair[1]):
        for method in methods:
            async with anyio.create_task_group() as tasks:
                for number in range(6):
                    tasks.start_soon(call, method, number)


@pytest.mark.parametrize("threads", [0, 1])
async def test_a_handler_may_reuse_what_it_returned(pair, threads):
    every = [refiller for size in SIZES for refiller in refillers(size)]
    await assert_each_call_gets_its_own(pair, every, threads)


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.transports("shm", "tcp")
async def test_a_handler_may_reuse_the_storage_of_its_tensors(pair, threads):
    torch = pytest.importorskip("torch")
    size = SIZES[-1]
    tensor, array = torch.zeros(size, dtype=torch.uint8), np.zeros(size, "u1")
    storage = torch.UntypedStorage(size)
    guises = [
        (torch.Tensor, tensor.fill_),
        (torch.Tensor, lambda number: tensor.fill_(number)[1:]),
        (torch.Tensor, lambda number: tensor.fill_(number).detach()),
        (torch.Tensor, lambda number: tensor.new_empty(0).set_(storage).fill_(number)),
        (torch.Tensor, lambda number: torch.from_numpy(array).fill_(number)),
        (np.ndarray, lambda number: tensor.fill_(number).numpy()),
    ]
    await assert_each_call_gets_its_own(pair, guises, threads)


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.parametrize("library", ["numpy", "tensors"])
@pytest.mark.transports("tcp")
async def test_a_reply_that_nothing_else_can_reach_is_not_copied(pair, library, threads):
    ones = np.ones if library == "numpy" else pytest.importorskip("torch").ones
    method, service = rpc.Method("fresh", None, Any), rpc.Service()

    def fresh(_):
        reply = {"view": ones(4 * MIB)[1:]}
        tracemalloc.start()
        return reply

    async def on_the_loop(_):
        return fresh(_)

    service.handle(method, threads=threads)(fresh if threads else on_the_loop)
    async with background(service, pair[1]):
        try:
            reply = await rpc.Client(pair[0]).call(method, None)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert values_of(reply["view"]) == {1}
    assert peak < 8 * MIB  # the reply has twice that at least, and the receiver maps its own


@pytest.mark.transports("shm", "tcp")
async def test_a_steps_output_is_the_programs_again_at_once(configure):
    shared = np.zeros(LARGE, "u1")

    def step(number):
        shared[:] = number
        return shared

    async with (
        aiordma.serve(Stage(lambda: np.copy, np.ndarray), port=0, config=configure()) as last,
        aiordma.serve(
            Stage(lambda: step, int, next=f"127.0.0.1:{last.port}", config=configure()),
            port=0,
            config=configure(),
        ) as first,
        Pipeline(f"127.0.0.1:{first.port}", np.ndarray, config=configure()) as pipeline,
        background(pipeline.run, 1) as outcome,
    ):
        (conn,) = last.connections.values()
        while not conn.statistics().pooled_bytes:  # until the output has begun to arrive
            await anyio.lowlevel.checkpoint()
        shared[:] = 2
        assert values_of(await outcome()) == {1}


async def test_send_many_takes_each_item_of_a_generator_as_it_comes(pair):
    for index, (kind, refill) in enumerate(each for size in SIZES for each in refillers(size)):
        out, back = (conn.queue(str(index), kind) for conn in pair)
        async with background(out.send_many, map(refill, range(4))):
            assert [values_of(await back.recv()) for _ in range(4)] == [{0}, {1}, {2}, {3}]


async def test_a_generator_of_pages_may_refill_one_pair(pair):
    def pages():
        both = [0, 0]
        for both[0], both[1] in ((0, 2), (1, 1), (2, 0)):
            yield both

    async with pair[1].expose(memory := bytearray(3), "w") as grant:
        await pair[0].write_pages(grant.remote, b"abc", pages(), 1)
    assert memory == b"cba"


async def test_a_cancelled_call_keeps_no_view_of_the_callers_memory(pair, loop_name):
    near, far = pair
    remote = (await far.expose(bytearray(LARGE), "rw")).remote
    method = rpc.Method("never served", bytes, None)
    calls = [
        lambda memory: near.write(remote, memory),
        lambda memory: near.read(remote, memory),
        lambda memory: near.write_pages(remote, memory, [(n, n) for n in range(64)], LARGE // 64),
        lambda memory: near.queue("unopened", bytes).send(memory),
        lambda memory: near.queue("unopened too", Any).send_many([np.frombuffer(memory, "u1")]),
        lambda memory: rpc.Client(near).call(method, memory),
        lambda memory: objects.ObjectClient(near).get("never served", into=memory),
    ]
    await round_trip(near, far)
    for call in calls:
        memory = bytearray(LARGE)

        async def resize_afterwards(call=call, memory=memory):
            try:
                await call(memoryview(memory))
            finally:
                memory.clear()

        for cancel in cancellers(loop_name):
            for iterations in (2, 5):
                memory[:] = bytes(LARGE)
                await cancel(resize_afterwards, iterations)


@pytest.mark.transports("shm", "tcp")
async def test_a_failed_call_keeps_no_view_of_the_callers_memory(pair):
    near, far = pair
    remote = (await far.expose(bytearray(8), "rw")).remote
    client = objects.ObjectClient(near)

    async def send_nowait(memory):
        near.queue("unopened", bytes).send_nowait(memory.pop())

    calls = [
        (KeyError, lambda box: client.get("missing", into=box.pop())),
        (ValueError, lambda box: client.put("../bad key", box.pop())),
        (aiordma.AccessError, lambda box: near.write(remote, box.pop())),
        (aiordma.AccessError, lambda box: near.read_pages(remote, box.pop(), [(0, 9)], 8)),
        (aiordma.MessageError, lambda box: near.queue("q", Any).send([box.pop(), object()])),
        (aiordma.QueueFull, send_nowait),
    ]
    async with background(objects.ObjectService(objects.MemoryStore()), far):
        for error, call in calls:
            buffer = aiordma.allocate(8 * MIB)
            with pytest.raises(error) as caught:
                await call([np.frombuffer(buffer, "u1")])
            buffer.close()
            assert caught.value.__traceback__ is not None


async def test_revoking_in_the_middle_of_a_read_keeps_no_view(pair):
    near, far = pair
    gc.disable()  # a view that only a cycle keeps alive would go at some collection
    try:
        for turns in range(1, 8):
            grant = await far.expose(memory := bytearray(LARGE), "r")
            async with background(near.read, grant.remote):
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
                await grant.revoke()
                memory.clear()
    finally:
        gc.enable()


@pytest.mark.transports("shm")
async def test_calls_that_fail_with_one_exception_object_all_raise_it(pair):
    queue, shared = pair[0].queue("q", int), OSError("the one source failed")

    def failing():
        raise shared
        yield

    async def send():
        with pytest.raises(OSError, match="the one source"):
            await queue.send_many(failing())

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(send)


@pytest.mark.transports("shm")
async def test_an_item_that_cannot_be_encoded_fails_only_its_own_run(configure):
    class Slots(msgspec.Struct):
        number: int

    unset = Slots(1)
    del unset.number
    async with (
        aiordma.serve(Stage(lambda: abs, int), port=0, config=configure()) as server,
        Pipeline(f"127.0.0.1:{server.port}", int, config=configure()) as pipeline,
    ):
        with pytest.raises(aiordma.MessageError, match="number"):
            await pipeline.run(unset)
        assert await pipeline.run(-1) == 1
