"""Large messages that are open at once on one queue, or were begun before they were sent."""

import itertools
import random

import anyio
import pytest

import aiordma

from ..support.helpers import KIB, MIB, SLOW, background, cancellers, noise, round_trip, until

pytestmark = pytest.mark.anyio

SIZE = 256 * KIB  # the least that a card writes directly
on_a_card = pytest.mark.transports("strict", "verbs")


def queues(pair, **options):
    return pair[0].queue("q", memoryview, **options), pair[1].queue("q", memoryview)


async def repeat_a_size(out, back, count=6):
    """Afterwards, on verbs, the next messages of that size have been begun."""
    for n in range(count):
        await out.send(noise(SIZE, n))
        assert await back.recv() == noise(SIZE, n)


def blocks_being_filled(conn):
    return sum(block.filling for block in conn._queues.blocks._blocks)


def watch_blocks(conn):
    """Lists how many blocks are being filled, each time that one is taken for a message."""
    counts, blocks = [], conn._queues.blocks
    take = blocks.take
    blocks.take = lambda size: (take(size), counts.append(blocks_being_filled(conn)))[0]
    return counts


async def test_messages_of_mixed_sizes_keep_their_order(make_pair):
    out, back = queues(await make_pair(queue_bytes=MIB))
    runs = [(SIZE, 5), (10, 2), (SIZE + 1, 3), (100 * KIB, 1), (SIZE, 1), (0, 1), (SIZE, 2)]
    sizes = [size for size, count in runs for _ in range(count)]
    messages = [noise(size, seed) for seed, size in enumerate(sizes)]
    async with background(out.send_many, messages) as sending:
        assert [await back.recv() for _ in messages] == messages
        assert await sending() is None


@on_a_card
async def test_several_messages_are_open_at_once(pair):
    out, back = queues(pair)
    await round_trip(*pair)
    messages = [noise(SIZE + n, n) for n in range(6)]
    counts = watch_blocks(pair[1])
    await out.send_many(messages)
    assert [await back.recv() for _ in messages] == messages
    assert max(counts) == len(messages)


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


@on_a_card
async def test_memory_is_offered_ahead_for_a_repeated_size_and_then_given_back(pair):
    out, back = queues(pair)
    counts, source = watch_blocks(pair[1]), aiordma.allocate(SIZE)
    await out.send_many([source] * 6)
    figures = out.statistics()
    assert (figures.messages_sent, figures.unacknowledged_messages) == (6, 6)
    await until(lambda: len(counts) > 6 and not blocks_being_filled(pair[1]))
    assert back.statistics().unread_messages == 6


@on_a_card
async def test_memory_that_was_offered_ahead_is_given_back_after_a_recv_into(pair):
    """That tells the sender to begin no more messages ahead, after it has begun some."""
    out, back = queues(pair)
    await out.send(b"x")
    await back.recv(into=bytearray(1))
    await out.send_many([noise(SIZE)] * 8)
    assert [await back.recv() == noise(SIZE) for _ in range(8)] == [True] * 8
    await until(lambda: not pair[1].statistics().pooled_bytes, 60 if SLOW else 15)


@pytest.mark.parametrize("then", ["small", "nowait", "larger", "eof", "close", "goodbye"])
async def test_what_follows_a_repeated_size(make_pair, then, logs):
    near, far = await make_pair()
    out, back = queues((near, far), capacity=3)
    await repeat_a_size(out, back)
    last = {"small": b"small", "nowait": b"now", "larger": noise(SIZE + 1)}.get(then)
    if then == "nowait":
        out.send_nowait(last)
    elif last:
        await out.send(last)
    await {"close": out.aclose, "goodbye": near.aclose}.get(then, out.send_eof)()
    assert [message async for message in back] == ([last] if last else [])
    assert logs() == []
