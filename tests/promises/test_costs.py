"""Cost grows no faster than the job, and a busy task lets others run. Nothing is timed."""

import gc
import itertools
from collections import deque
from contextlib import suppress
from functools import partial

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import objects, rpc
from aiordma._loop import Semaphore
from aiordma._session.outbox import Outbox

from ..support import roles
from ..support.helpers import KIB, background, round_trip, scaled, until

pytestmark = pytest.mark.anyio

NEVER_SERVED = rpc.Method("never served", None, None)


@pytest.mark.transports("shm", "tcp")
@pytest.mark.parametrize("ending", ["abort", "cancel"])
async def test_ending_blocked_senders_never_searches_for_one(spawn, monkeypatch, ending):
    """Each would be found in a list only by passing all that are ahead of it."""
    count, steps = 3000, itertools.count()
    batch = Outbox._next_batch

    def counted(outbox):
        found = batch(outbox)
        next(itertools.islice(steps, found[0], None))
        return found

    monkeypatch.setattr(Outbox, "_next_batch", counted)
    peer = await spawn(roles.block_then_echo, queue_bytes=8 << 20)
    await peer.said()
    queue, scopes = peer.conn.queue("q", bytes), [anyio.CancelScope() for _ in range(count)]
    message, started = bytes(4 * KIB), []

    async def send(scope):
        with scope, suppress(aiordma.ClosedError):
            started.append(scope)
            await queue.send(message)

    async with anyio.create_task_group() as tasks:
        for scope in scopes:
            tasks.start_soon(send, scope)
        await until(lambda: len(started) == count)
        await anyio.wait_all_tasks_blocked()
        blocked = queue._sender.pending
        for_room = blocked & set(peer.conn._session.outbox._waiting)
        for_credit = blocked - for_room
        assert min(len(for_room), len(for_credit)) > count // 8
        holders = gc.get_referrers(for_room.pop(), for_credit.pop())
        assert not [len(h) for h in holders if isinstance(h, list | deque) and len(h) > 100]
        before = next(steps)
        for stop in [peer.conn.abort] if ending == "abort" else [s.cancel for s in scopes[::-1]]:
            stop()
    assert next(steps) - before < 5 * count


@pytest.mark.transports("shm")
async def test_any_of_many_waiters_can_leave_and_the_rest_keep_their_order(pair):
    out, back = (conn.queue("q", int) for conn in pair)
    scopes, got = [anyio.CancelScope() for _ in range(10_000)], {}

    async def receive(number):
        with scopes[number]:
            got[number] = await back.recv()

    async with anyio.create_task_group() as tasks:
        for number in range(len(scopes)):
            tasks.start_soon(receive, number)
        await anyio.wait_all_tasks_blocked()
        for number in reversed(range(len(scopes))):
            if number % 1000:
                scopes[number].cancel()
        await anyio.wait_all_tasks_blocked()
        assert back.statistics().tasks_waiting_receive == 10
        await out.send_many(range(10))
    assert sorted(got) == list(range(0, len(scopes), 1000))
    assert sorted(got.values()) == list(range(10))


async def test_a_semaphore_keeps_its_order_and_its_count_when_waiters_leave():
    semaphore, order, scopes = Semaphore(1), [], [anyio.CancelScope() for _ in range(6)]

    async def enter(number):
        with scopes[number]:
            async with semaphore:
                order.append(number)

    async with anyio.create_task_group() as tasks, semaphore:
        for number in range(6):
            tasks.start_soon(enter, number)
            await anyio.wait_all_tasks_blocked()
        for number in (3, 0):
            scopes[number].cancel()
    assert order == [1, 2, 4, 5]
    assert [semaphore.try_acquire() for _ in range(2)] == [True, False]


@pytest.mark.parametrize("form", ["generator", "array"])
async def test_pages_are_read_a_few_at_a_time(pair, form):
    count, read, seen = scaled(100_000), [0], []

    class Counted(np.ndarray):
        def tolist(self):
            read[0] += len(self)
            return super().tolist()

    def generate():
        for read[0] in range(count):
            yield read[0], read[0]

    async def watch():
        while True:
            seen.append(read[0])
            await anyio.lowlevel.checkpoint()

    array = np.arange(count).repeat(2).reshape(-1, 2).view(Counted)
    async with pair[1].expose(memory := bytearray(count), "w") as grant, background(watch):
        pages = generate() if form == "generator" else array
        await pair[0].write_pages(grant.remote, b"x" * count, pages, 1)
    assert memory == b"x" * count
    assert (
        0 < max(np.diff(seen)) <= 2 * 8192
    )  # trio may run a task last in one iteration, and then first


@pytest.mark.transports("shm", "tcp")
async def test_a_loop_of_calls_that_fail_at_once_still_yields(pair):
    near, far = pair
    queue, closed = near.queue("q", int), near.queue("closed", int)
    await closed.aclose()
    await far.queue("ended", int).send_eof()
    revoked = await far.expose(bytearray(1), "rw")
    await revoked.revoke()
    await round_trip(near, far)
    listener = await aiordma.listen(port=0)
    await listener.aclose()
    calls = [
        lambda: queue.send("not a number"),
        lambda: queue.send_many(["not a number"]),
        lambda: queue.send_many([]),
        lambda: closed.send(1),
        closed.recv,
        near.queue("ended", int).recv,
        lambda: near.write(revoked.remote, b"x"),
        lambda: near.read("not a RemoteBuffer"),
        lambda: near.expose(b"read-only", "w"),
        revoked.notified,
        revoked.revoke,
        closed.send_eof,
        listener.accept,
        lambda: objects.ObjectClient(near).open("../bad key").__aenter__(),
        lambda: rpc.Client(near).call(NEVER_SERVED, object()),
        lambda: objects.ObjectClient(near).stat("../bad key"),
    ]
    for call in calls:
        with anyio.CancelScope() as scope:
            scope.cancel()
            for _ in range(1000):
                with suppress(Exception):
                    await call()
        assert scope.cancelled_caught, call


async def test_send_returns_beside_a_task_that_keeps_an_upgraded_stream_busy():
    config = aiordma.Config(transports="tcp")
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        port = listener.extra(anyio.abc.SocketAttribute.local_port)
        ours = await anyio.connect_tcp("127.0.0.1", port)
        theirs = await listener.listeners[0].accept()
    async with background(
        partial(aiordma.upgrade, theirs, initiator=False, config=config)
    ) as other:
        near = await aiordma.upgrade(ours, initiator=True, config=config)
        far = await other()

    async def flood():
        while True:
            with suppress(aiordma.QueueFull):
                near.queue("flood", bytes).send_nowait(b"x")
            await anyio.lowlevel.checkpoint()

    async def drain():
        async for _ in far.queue("flood", bytes):
            pass

    async with near, far, background(flood), background(drain):
        with anyio.fail_after(30):
            for _ in range(20):
                await near.queue("q", bytes).send(b"mine")
        assert near.queue("flood", bytes).statistics().messages_sent < 10_000
