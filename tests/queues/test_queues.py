"""Queues: order, credit, fairness and how they end."""

import dataclasses
import datetime
from typing import Any

import anyio
import anyio.abc
import msgspec
import numpy
import numpy as np
import pytest

import aiordma

from ..support.helpers import KIB, LARGE, MIB, SLOW, background, noise, round_trip, scaled, until

pytestmark = pytest.mark.anyio


class Job(msgspec.Struct):
    id: int
    name: str


@dataclasses.dataclass
class Point:
    x: float
    tags: list[str]


class Stamped(msgspec.Struct):
    text: str
    when: datetime.datetime


def ends(pair, kind=bytes, name="q", **options):
    return pair[0].queue(name, kind, **options), pair[1].queue(name, kind)


async def test_both_ends_describe_the_same_connection(pair, transport):
    near, far = pair
    assert near.transport == far.transport == transport
    assert near.id == far.id
    assert (near.local_address, near.peer_address) == (far.peer_address, far.local_address)
    assert near.is_connected
    assert near.declined == {}


@pytest.mark.parametrize("kind", [bytes, memoryview])
async def test_every_size_arrives_intact(make_pair, kind):
    pair = await make_pair(max_message=LARGE)
    out, back = ends(pair, kind)
    edges = [128, 4 * KIB, 8 * KIB, 16 * KIB, 256 * KIB, pair[0]._session.link.max_piece]
    sizes = [0, 1, *(edge + step for edge in edges for step in (-1, 0, 1)), LARGE]
    for size in sizes:
        await out.send(noise(size, size))
        received = await back.recv()
        assert type(received) is kind
        assert bytes(received) == noise(size, size)
        assert kind is bytes or not received.readonly
    assert pair[1].statistics().bytes_received == out.statistics().bytes_sent == sum(sizes)


async def test_typed_items(pair):
    items = [
        (str, "żółć\n"),
        (int, -(2**63)),
        (Job, Job(1, "a")),
        (Point, Point(0.5, ["b"])),
        (Job | None, None),
        (dict[str, list[int]], {"a": [1]}),
        (Any, {"k": [b"x", None, 1.5]}),
        (str, "x" * 300_000),
    ]
    for index, (kind, item) in enumerate(items):
        out, back = ends(pair, kind, f"q{index}")
        await out.send(item)
        assert await back.recv() == item


async def test_structs_of_every_size_and_a_deep_inbox(pair):
    out, back = ends(pair, Job)
    edges = [128, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB]
    sizes = [*range(300), *(edge + step for edge in edges for step in range(-24, 2, 5)), 300_000, 1]
    jobs = [Job(size, noise(size, size).hex()[:size]) for size in sizes]
    for job in jobs:
        await out.send(job)
    assert [await back.recv() for _ in jobs] == jobs


async def test_an_item_may_send_while_it_is_encoded(pair):
    class Meddler(datetime.tzinfo):
        def utcoffset(self, when):
            out.send_nowait(inner)
            return datetime.timedelta()

    out, back = ends(pair, Stamped)
    inner, outer = (Stamped(text, datetime.datetime(2000, 1, 1)) for text in ("in" * 50, "out"))
    await out.send(outer)  # which leaves a frame to be used again
    await out.send(Stamped("meddled", outer.when.replace(tzinfo=Meddler())))
    assert [(await back.recv()).text for _ in range(3)] == ["out", "in" * 50, "meddled"]


async def test_any_alignment_arrives_intact(pair):
    out, back = ends(pair, memoryview)
    data = memoryview(noise(300 * KIB))
    for start in range(0, 130, 43 if SLOW else 7):
        for size in (8 * KIB + start, 270 * KIB - 3 * start):
            await out.send(data[start : start + size])
            assert await back.recv() == data[start : start + size]


async def test_pointers_are_not_bytes(pair):
    pointers = memoryview(numpy.array([object()]))
    with pytest.raises(aiordma.MessageError, match="pointers"):
        await pair[0].queue("q", bytes).send(pointers)
    with pytest.raises(aiordma.AccessError, match="pointers"):
        await pair[0].expose(pointers, "w")
    await pair[0].expose(memoryview(numpy.zeros(1, [("Offset", "i4")])), "w")


async def test_order_holds_in_both_directions_under_backpressure(make_pair):
    queues = ends(await make_pair(queue_bytes=64 * KIB))
    messages = [noise(n * 7919 % (90_000 if n % 50 == 0 else 900), n) for n in range(scaled(3000))]

    async def send(queue):
        for message in messages:
            await queue.send(message)
        await queue.send_eof()

    async def receive(queue):
        assert [message async for message in queue] == messages

    async with anyio.create_task_group() as tasks:
        for queue in queues:
            tasks.start_soon(send, queue)
            tasks.start_soon(receive, queue)


async def test_many_tasks_share_a_queue(pair):
    out, back = ends(pair, tuple[int, int, bytes], capacity=3)
    count, seen = scaled(60), []

    async def send(task):
        for n in range(count):
            await out.send((task, n, bytes(300_000 if n == task else 0)))

    async def receive():
        async for task, n, _ in back:
            seen.append((task, n))

    async with anyio.create_task_group() as receivers:
        for _ in range(4):
            receivers.start_soon(receive)
        async with anyio.create_task_group() as senders:
            for task in range(5):
                senders.start_soon(send, task)
        await out.send_eof()
    for task in range(5):
        assert [n for sender, n in seen if sender == task] == list(range(count))


async def test_either_side_may_open_first(pair):
    near, far = pair
    await near.queue("early", str).send("waiting")
    await round_trip(near, far)
    assert far.queue("early", str).recv_nowait() == "waiting"
    assert far.queue("early", str) is far.queue("early", str)
    assert isinstance(far.queue("early", str), anyio.abc.ObjectStream)


async def test_capacity_counts_messages_not_yet_taken(pair):
    out, back = ends(pair, int, capacity=2)
    assert (out.capacity, back.capacity) == (2, None)
    for n in range(0, 6, 3):
        out.send_nowait(n)
        out.send_nowait(n + 1)
        with pytest.raises(aiordma.QueueFull):
            out.send_nowait(-1)
        assert await back.receive() == n
        await round_trip(*pair)
        out.send_nowait(n + 2)
        assert [await back.recv(), await back.recv()] == [n + 1, n + 2]
        await round_trip(*pair)
    with pytest.raises(aiordma.QueueEmpty):
        back.recv_nowait()


@pytest.mark.parametrize("size", [0, 1000])
async def test_a_full_queue_holds_up_only_its_own_senders(make_pair, size):
    pair = await make_pair(queue_bytes=8 * KIB)
    out, back = ends(pair)
    async with background(out.send_many, [bytes(size)] * 100) as sending:
        await round_trip(*pair)
        await round_trip(*pair)
        assert not sending.done()
        assert back.statistics().unread_messages == 8 * KIB // (size + 128)
        assert out.statistics().tasks_waiting_send == 1
        assert [await back.recv() for _ in range(100)] == [bytes(size)] * 100
        assert await sending() is None


async def test_a_message_above_queue_bytes_waits_for_the_peer_to_open_and_goes_alone(make_pair):
    near, far = await make_pair(queue_bytes=KIB)
    async with background(near.queue("q", bytes).send_many, [noise(5000)] * 2):
        await round_trip(near, far)
        assert far.statistics().messages_received == 1  # the round trip's own
        back = far.queue("q", bytes)
        await round_trip(near, far)
        await round_trip(near, far)
        assert back.statistics().unread_messages == 1
        assert [await back.recv(), await back.recv()] == [noise(5000)] * 2


async def test_a_large_message_does_not_hold_up_other_queues(pair):
    big, big_back = ends(pair, name="big")
    small, small_back = ends(pair, name="small")
    await round_trip(*pair)
    async with background(big.send, bytes(2 * LARGE)):
        await until(lambda: big.statistics().messages_sent)
        await small.send(b"quick")
        assert await small_back.recv() == b"quick"
        assert big_back.statistics().messages_received == 0
        assert len(await big_back.recv()) == 2 * LARGE


@pytest.mark.transports("shm")
async def test_one_send_does_not_wait_out_the_turn_of_a_task_that_keeps_sending(pair):
    busy, quiet = (pair[0].queue(name, bytes) for name in ("busy", "quiet"))

    async def keep_sending():
        while True:
            await busy.send(b"")

    async with background(keep_sending):
        await until(lambda: busy.statistics().messages_sent)
        before = busy.statistics().messages_sent
        await quiet.send(b"")
        assert busy.statistics().messages_sent == before


async def test_send_nowait_delivers_exactly_what_it_accepted(make_pair, transport):
    # On verbs both ends share a completion queue here, so polling for room also empties the link.
    out, back = ends(await make_pair(queue_bytes=MIB if transport == "verbs" else 256 * MIB))
    for size in (10_001, 70_001, 3 * MIB):
        accepted = 0
        with pytest.raises(aiordma.QueueFull):
            while True:
                out.send_nowait(noise(size, accepted))
                accepted += 1
        assert accepted or size > 10_001
        async with background(out.send, b"end"):
            for n in range(accepted):
                assert await back.recv() == noise(size, n)
            assert await back.recv() == b"end"


@pytest.mark.parametrize("size", [100, 20_000, LARGE])
async def test_the_item_is_the_callers_again_and_so_is_the_result(pair, size):
    out, back = ends(pair, memoryview)
    source, kept = bytearray(size), []
    for n in range(3):
        source[:] = noise(size, n)
        await out.send(source)
        source[:] = bytes(size)
        kept.append(await back.recv())
    assert [bytes(view) for view in kept] == [noise(size, n) for n in range(3)]


async def test_unfit_items_are_refused_and_the_queue_goes_on(configure, join):
    pair = await join(configure(), configure(max_message=1000))
    out, back = ends(pair, Job)
    for item, cause in [
        (Job(1, "x" * 1000), "max_message allows 1000"),
        ("text", "cannot send on queue 'q' of Job: expected Job, got str"),
        (Job(1, object()), "object is not a type"),
        (Job(2**70, ""), "cannot send"),
    ]:
        with pytest.raises(aiordma.MessageError, match=cause):
            await out.send(item)
        with pytest.raises(aiordma.MessageError, match=cause):
            out.send_nowait(item)
        with pytest.raises(aiordma.MessageError, match=cause):
            await out.send_many([Job(0, "not sent"), item])
    await out.send_many([Job("one", "a"), Job(2, "b")])
    with pytest.raises(aiordma.MessageError, match=r"Expected `int`, got `str` - at `\$.id`"):
        await back.recv()
    assert await back.recv() == Job(2, "b")
    with pytest.raises(aiordma.MessageError, match="not str"):
        await pair[0].queue("raw", bytes).send("text")


async def test_ends_of_different_types_never_misread(pair):
    near, far = pair
    await near.queue("a", bytes).send(b"\x01")  # which is also msgpack's 1
    await near.queue("b", int).send(1)
    for queue in (far.queue("a", int), far.queue("b", bytes)):
        with pytest.raises(aiordma.MessageError):
            await queue.recv()


@pytest.mark.transports("shm")
async def test_queue_rejects_what_cannot_work(pair):
    class Opaque:
        pass

    conn = pair[0]
    for kind in (Opaque, list[Opaque], aiordma.RemoteBuffer | int, Job | Point, 5):
        with pytest.raises(TypeError, match="cannot carry"):
            conn.queue("q", kind)
    for capacity in (0, -1, 1.5):
        with pytest.raises(ValueError, match="capacity"):
            conn.queue("q", str, capacity=capacity)
    assert conn.queue("numpy's", str, capacity=np.int64(4)).capacity == 4
    with pytest.raises(ValueError, match="1024 bytes"):
        conn.queue("x" * 1025, str)
    conn.queue("q", str)
    with pytest.raises(TypeError, match="open for str, not int"):
        conn.queue("q", int)


async def test_send_eof_ends_one_direction(pair):
    out, back = ends(pair, str)
    await out.send("last")
    await out.send_eof()
    with pytest.raises(aiordma.ClosedError):
        await out.send("more")
    assert [text async for text in back] == ["last"]
    await back.send("reply")
    assert await out.recv() == "reply"


async def test_closing_a_queue_wakes_both_sides(pair):
    out, back = ends(pair, capacity=1)
    await out.send(b"delivered")
    async with background(out.send, b"blocked") as sending, background(out.recv) as receiving:
        await out.aclose()
        await out.aclose()
        assert isinstance(await sending(), aiordma.ClosedError)
        assert isinstance(await receiving(), aiordma.ClosedError)
    assert [message async for message in back] == [b"delivered"]
    with pytest.raises(aiordma.BrokenError, match="no longer reads"):
        await back.send(b"")


@pytest.mark.parametrize("closer", [0, 1])
async def test_closing_a_queue_in_the_middle_of_a_large_message(pair, closer):
    queues = ends(pair)
    await round_trip(*pair)
    async with background(queues[0].send, bytes(4 * LARGE)) as sending:
        await until(lambda: queues[0].statistics().messages_sent)
        await queues[closer].aclose()
        assert isinstance(await sending(), [aiordma.ClosedError, aiordma.BrokenError][closer])
    with pytest.raises([aiordma.EndOfQueue, aiordma.ClosedError][closer]):
        await queues[1].recv()
    await round_trip(*pair)


async def test_a_name_is_free_once_both_have_closed_it(make_pair):
    near, far = await make_pair(max_queues=3)
    for n in range(6):
        async with near.queue("q", int) as out, far.queue("q", int) as back:
            await out.send(n)
            await out.send(-1)  # never read, and never seen by the next queue of this name
            assert await back.recv() == n
        await round_trip(near, far)
    assert near.statistics().queues == far.statistics().queues == 1
    near.queue("a", int), near.queue("b", int)
    with pytest.raises(aiordma.Error, match="max_queues is 3"):
        near.queue("c", int)


@pytest.mark.parametrize("spin", [0, 5])
async def test_other_tasks_get_to_run(make_pair, spin):
    out, back = ends(await make_pair(spin=spin))
    iterations = 0

    async def count_iterations():
        nonlocal iterations
        while True:
            iterations += 1
            await anyio.lowlevel.checkpoint()

    async with background(count_iterations):
        for step in (lambda: out.send(b""), back.recv):
            before = iterations
            for _ in range(1300):
                await step()
            assert iterations >= before + 2
        async with background(back.recv) as receiving:
            await out.send(b"while the other task spins")
            assert await receiving() == b"while the other task spins"
