"""Large messages that are open at once on one queue."""

import itertools
import random

import anyio
import pytest

import aiordma

from ..support.helpers import KIB, MIB, background, cancellers, noise

pytestmark = pytest.mark.anyio

SIZE = 256 * KIB  # the least that goes by reference


def queues(pair, **options):
    return pair[0].queue("q", memoryview, **options), pair[1].queue("q", memoryview)


async def test_messages_of_mixed_sizes_keep_their_order(make_pair):
    out, back = queues(await make_pair(queue_bytes=MIB))
    runs = [(SIZE, 5), (10, 2), (SIZE + 1, 3), (100 * KIB, 1), (SIZE, 1), (0, 1), (SIZE, 2)]
    sizes = [size for size, count in runs for _ in range(count)]
    messages = [noise(size, seed) for seed, size in enumerate(sizes)]
    async with background(out.send_many, messages) as sending:
        assert [await back.recv() for _ in messages] == messages
        assert await sending() is None


async def test_cancelling_one_of_several_leaves_the_others_whole(pair, loop_name):
    out, back = queues(pair)
    choose, returned = random.Random(0).choice, set()
    sources = [aiordma.allocate(SIZE) for _ in range(3)]

    async def send(source, number, cancel, iterations):
        memoryview(source)[:] = bytes([number]) * SIZE
        if await cancel(lambda: out.send(source), iterations):
            returned.add(number)
        memoryview(source)[:] = b"\xff" * SIZE

    async def receive():
        return [bytes(message) async for message in back]

    async with background(receive) as receiving:
        numbers = itertools.count()
        for _ in range(6):
            async with anyio.create_task_group() as tasks:
                for source in sources:
                    how = choose(cancellers(loop_name)), choose((0, 1, 2, 3, 5, 8, 200))
                    tasks.start_soon(send, source, next(numbers), *how)
        await out.send(bytes([200]) * SIZE)
        await out.send_eof()
        arrived = await receiving()
    assert all(message == message[:1] * SIZE for message in arrived)
    numbers = [message[0] for message in arrived]
    assert len(set(numbers)) == len(numbers)
    assert returned | {200} <= set(numbers) <= {*range(18), 200}
