"""Large messages that their receiver fetches from the sender's memory."""

import errno
import itertools
import random
from contextlib import asynccontextmanager

import anyio
import numpy as np
import pytest

import aiordma
from aiordma._protocol import announcement
from aiordma._protocol.announcement import Announcement
from aiordma._protocol.frames import MAX_OPEN_MESSAGES, Kind, pack

from ..support import strict_card
from ..support.helpers import (
    KIB,
    MIB,
    SLOW,
    background,
    cancellers,
    filled,
    lend_everything,
    noise,
    round_trip,
    scaled,
    until,
)

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm", "strict", "verbs")]

SIZE = 256 * KIB  # the least that goes by reference


def queues(pair, kind=memoryview, **options):
    return lend_everything(pair[0]).queue("q", kind, **options), pair[1].queue("q", kind)


def fetched(conn):
    return conn._session.link.direct_bytes()


def open_messages(queue):
    return len(queue._receiver.assembler._open)


async def test_only_the_large_parts_are_fetched(pair):
    out, back = queues(pair, dict[str, np.ndarray])
    sizes = {"a": 10, "b": SIZE + 1, "c": 0, "d": 64 * KIB, "e": 40 * KIB, "f": SIZE}
    sent = {name: np.frombuffer(noise(size, size), "u1") for name, size in sizes.items()}
    await out.send(sent)
    np.testing.assert_equal(await back.recv(), sent)
    assert (fetched(pair[0]), fetched(pair[1])) == (0, 2 * SIZE + 1 + 64 * KIB)


async def test_messages_of_mixed_sizes_keep_their_order(make_pair):
    out, back = queues(await make_pair(queue_bytes=MIB))
    runs = [(SIZE, 5), (10, 2), (SIZE + 1, 3), (100 * KIB, 1), (SIZE, 1), (0, 1), (SIZE, 2)]
    sizes = [size for size, count in runs for _ in range(count)]
    messages = [noise(size, seed) for seed, size in enumerate(sizes)]
    async with background(out.send_many, messages) as sending:
        assert [await back.recv() for _ in messages] == messages
        assert await sending() is None


async def test_references_overlap_and_take_no_memory_until_there_is_room(make_pair):
    pair = await make_pair(queue_bytes=2 * SIZE + KIB)
    out, back = queues(pair)
    messages = [noise(SIZE, seed) for seed in range(6)]
    async with background(out.send_many, messages) as sending:
        await until(lambda: back.statistics().unread_messages == 2 and open_messages(back) == 4)
        await round_trip(*pair)
        assert fetched(pair[1]) == 2 * SIZE and pair[1].statistics().pooled_bytes < 3 * SIZE
        assert [await back.recv() for _ in messages] == messages
        assert await sending() is None


async def test_those_of_a_full_queue_leave_a_listeners_memory_to_other_queues(make_pair):
    pair = await make_pair(queue_bytes=SIZE + KIB, listener_bytes=16 * SIZE)
    out, back = queues(pair)
    async with background(out.send_many, [noise(SIZE)] * MAX_OPEN_MESSAGES):
        await until(lambda: back.statistics().unread_messages)
        for _ in range(scaled(20)):  # each may raise the share
            await round_trip(*pair)
        with anyio.fail_after(60 if SLOW else 10):
            await pair[0].queue("other", bytes).send(noise(SIZE))


async def test_capacity_counts_references(pair):
    out, back = queues(pair, capacity=2)
    async with background(out.send_many, [noise(SIZE)] * 3) as sending:
        await until(lambda: back.statistics().unread_messages == 2)
        await round_trip(*pair)
        assert not open_messages(back) and not sending.done()
        await back.recv()
        assert await sending() is None


async def test_one_that_is_cancelled_while_it_waits_for_room_leaves_nothing(make_pair):
    pair = await make_pair(queue_bytes=SIZE + KIB)
    out, back = queues(pair)
    await out.send(noise(SIZE))
    async with background(out.send, source := bytearray(SIZE)):
        await until(lambda: open_messages(back))
    source.clear()  # which a view of it would prevent
    await out.send(b"next")
    assert [await back.recv(), await back.recv()] == [noise(SIZE), b"next"]
    await round_trip(*pair)
    assert out.statistics().messages_sent == 2 and not pair[0]._session.requests._pending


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
    assert not pair[1].statistics().lane_resets


@pytest.mark.parametrize("has_memory", [False, True])
async def test_what_cannot_be_fetched_comes_as_bytes(pair, has_memory):
    out, back = queues(pair)
    pair[0]._session.link.direct.offer = lambda loan: bytes(16)
    async with background(lambda: back.recv(into=bytearray(SIZE) if has_memory else None)) as got:
        await out.send(noise(SIZE))
        assert await got() == noise(SIZE) and not fetched(pair[1])


async def test_a_loop_of_calls_with_memory_needs_no_other_though_the_sender_is_ahead(
    pair, monkeypatch
):
    monkeypatch.setattr("aiordma._queues.assembler._NEXT_CALL_SECONDS", 60)
    out, back = queues(pair)
    messages, into = [noise(SIZE, seed) for seed in range(5)], bytearray(SIZE)
    async with background(lambda: back.recv(into=into)) as first:
        await until(lambda: back.statistics().tasks_waiting_receive)
        async with background(out.send_many, messages):
            assert await first() == messages[0]
            for message in messages[1:]:
                await round_trip(*pair)
                assert await back.recv(into=into) == message
    assert pair[1].statistics().pooled_bytes == 0


async def test_a_sender_does_not_wait_long_for_a_call_that_does_not_come(pair):
    out, back = queues(pair)
    await out.send(b"x")
    await back.recv(into=bytearray(1))
    await out.send_many([noise(SIZE)] * 2)
    assert [await back.recv(), await back.recv()] == [noise(SIZE)] * 2


async def test_tensors_that_are_freed_while_they_wait_are_not_delivered(make_pair):
    torch = pytest.importorskip("torch")
    out, back = queues(await make_pair(queue_bytes=SIZE + KIB), bytes)
    tensor = torch.ones(SIZE, dtype=torch.uint8)
    async with background(out.send_many, [noise(SIZE), tensor, noise(SIZE, 1)]) as sending:
        await until(lambda: back.statistics().unread_messages and open_messages(back) == 2)
        tensor.untyped_storage().resize_(0)
        assert await back.recv() == noise(SIZE)
        assert "freed" in str(error := await sending()) and type(error) is aiordma.MessageError
    await out.send(b"next")
    assert await back.recv() == b"next"


async def test_nor_are_tensors_that_were_waiting_to_go_as_bytes(pair):
    torch = pytest.importorskip("torch")
    out, back = (conn.queue("q", bytes, capacity=1) for conn in pair)
    await out.send(b"first")
    async with background(out.send, tensor := torch.ones(SIZE, dtype=torch.uint8)) as sending:
        await until(lambda: out.statistics().tasks_waiting_send)
        tensor.untyped_storage().resize_(0)
        assert await back.recv() == b"first"
        assert "freed" in str(error := await sending()) and type(error) is aiordma.MessageError
    await out.send(b"next")
    assert await back.recv() == b"next"


@asynccontextmanager
async def fetch_in_flight(pair):
    """Gives a `recv(into=)` that the card is reading for, and the scope that can cancel it."""
    (out, back), scope = queues(pair), anyio.CancelScope()

    async def receive():
        with scope:
            await back.recv(into=into)

    await out.send(into := aiordma.allocate(SIZE))  # which opens the lanes
    await back.recv()
    strict_card.held.set()
    async with background(receive) as receiving:
        await until(lambda: back.statistics().tasks_waiting_receive)
        async with background(out.send, noise(SIZE)):
            try:
                await until(lambda: back._inflow.is_held)
                await round_trip(*pair)
                yield receiving, scope
            finally:
                strict_card.held.clear()


@pytest.mark.transports("strict")
async def test_a_sender_that_gives_up_is_not_answered_while_the_card_still_reads(pair):
    async with fetch_in_flight(pair) as (receiving, scope):
        scope.cancel()
        await round_trip(*pair)
        await pair[0].queue("q", memoryview).aclose()
        await round_trip(*pair)
        assert pair[0]._session.requests._pending
        strict_card.held.clear()
        await receiving()
    await until(lambda: not pair[0]._session.requests._pending)
    assert not pair[1].statistics().lane_resets


@pytest.mark.transports("strict")
async def test_the_end_of_a_queue_says_that_the_card_had_begun_on_the_memory(pair):
    async with fetch_in_flight(pair) as (receiving, _):
        await pair[0].queue("q", memoryview).aclose()
        await round_trip(*pair)
        strict_card.held.clear()
        assert "has part of a message that the peer gave up" in str(await receiving())


@pytest.mark.transports("strict")
async def test_a_message_with_no_memory_to_move_to_is_lost_and_holds_up_no_other(pair, monkeypatch):
    def no_memory(nbytes):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    out, back = queues(pair)
    async with fetch_in_flight(pair) as (_, scope):
        monkeypatch.setattr(pair[1]._queues.blocks, "take", no_memory)
        scope.cancel()
        await round_trip(*pair)
        strict_card.held.clear()
        with anyio.fail_after(60), pytest.raises(aiordma.MessageError, match="lost"):
            await back.recv()
    await out.send(b"next")
    assert await back.recv() == b"next"


@pytest.mark.transports("strict", "verbs")
async def test_tasks_that_send_registered_memory_at_once_keep_to_references(pair):
    out, back = (conn.queue("q", memoryview) for conn in pair)
    source, rounds = filled(noise(size := 2 * SIZE)), scaled(20)

    async def send():
        for _ in range(rounds):
            await out.send(source)

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(send)
        for _ in range(4 * rounds):
            assert await back.recv() == noise(size)
    assert fetched(pair[1]) >= 2 * rounds * size


def begin(ranges=((0, SIZE),)):
    return pack(Kind.BEGIN, 1, SIZE, announcement.encode(Announcement(b"", b"key", ranges, 1)))


LIES = [
    ("malformed BEGIN", pack(Kind.BEGIN, 1, SIZE, b"\xc1")),
    ("not those of its message", begin(ranges=((0, SIZE + 1),))),
    ("not those of its message", begin(ranges=((8, 16), (0, 8)))),
    ("bytes missing", begin() + pack(Kind.COMMIT, 1)),
    ("out of order", begin() + pack(Kind.PIECE, 1, 0, b"early")),
    ("out of turn", begin() * (MAX_OPEN_MESSAGES + 1)),
    ("out of turn", begin() + pack(Kind.BEGIN, 1, 9)),
]


@pytest.mark.transports("shm", "tcp")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_false_reference_costs_its_sender_the_connection(make_pair):
    for cause, frames in LIES:
        liar, victim = await make_pair(queue_bytes=8192)
        liar.queue("q", bytes)
        liar._session.outbox.post(frames)
        await victim.wait_closed()
        with pytest.raises(aiordma.BrokenError, match=f"{cause}|transport cannot follow"):
            await victim.queue("q", bytes).send(b"")
