"""Cancelling a call, in each way and at varying moments, loses and corrupts nothing."""

import itertools
import operator

import anyio
import numpy as np
import pytest

import aiordma

from ..support import roles
from ..support.helpers import (
    KIB,
    LARGE,
    SLOW,
    background,
    cancellers,
    filled,
    noise,
    open_fds,
    round_trip,
    scaled,
    until,
)
from ..support.interrupting import CANCELLED, Interruption, ways

pytestmark = pytest.mark.anyio


async def test_a_cancelled_recv_takes_nothing(pair, loop_name, logs):
    out, back = (conn.queue("q", int) for conn in pair)
    count, received = scaled(600), []

    async def send():
        for n in range(count):
            await out.send(n)
            for _ in range(n % 7):
                await anyio.lowlevel.checkpoint()

    async with background(send):
        for cancel, iterations in itertools.cycle(
            itertools.product(cancellers(loop_name), range(5))
        ):
            received += await cancel(back.recv, iterations)
            if len(received) == count:
                break
    assert received == list(range(count))
    assert logs() == []


async def test_a_cancelled_receiver_passes_its_wake_up_on(pair, loop_name):
    out, back = (conn.queue("q", int) for conn in pair)
    for cancel, iterations in itertools.product(cancellers(loop_name), range(2, 7)):
        async with (
            background(cancel, back.recv, iterations) as first,
            background(back.recv) as second,
        ):
            await out.send(1)
            if await first():
                await out.send(1)
            assert await second() == 1


@pytest.mark.parametrize("size", [10, 20 * KIB, LARGE // 3])
async def test_a_cancelled_send_delivers_all_or_nothing(pair, loop_name, size):
    out, back = pair[0].queue("q", bytes, capacity=2), pair[1].queue("q", bytes)
    attempts = list(itertools.product(cancellers(loop_name), (0, 1, 2, 3, 5, 8, 40)))
    source, returned = bytearray(size), set()

    async def receive():
        return [message[0] async for message in back if _is_whole(message, size)]

    async with background(receive) as receiving:
        for n, (cancel, iterations) in enumerate(attempts):
            source[:] = bytes([n]) * size
            if await cancel(lambda: out.send(source), iterations):
                returned.add(n)
            source[:] = b"\xff" * size
        await out.send(bytes([200]) * size)  # so no credit was lost either
        await out.send_eof()
        arrived = await receiving()
    assert arrived == sorted(set(arrived))
    assert returned | {200} <= set(arrived)
    assert out.statistics().messages_sent == len(arrived)


def _is_whole(message, size):
    assert message[0] != 0xFF
    assert message == message[:1] * size
    return True


@pytest.mark.parametrize("memory", [aiordma.allocate, bytearray])
async def test_a_cancelled_read_leaves_local_memory_alone(pair, loop_name, memory):
    near, far = pair
    exposed = memory(LARGE)
    memoryview(exposed)[:] = noise(LARGE)
    remote = (await far.expose(exposed, "r")).remote
    assert bytes(await near.read(remote[:KIB])) == noise(LARGE)[:KIB]
    cancelled = 0
    for cancel, iterations in itertools.product(cancellers(loop_name), (1, 3)):
        into = bytearray(LARGE)
        cancelled += not await cancel(lambda into=into: near.read(remote, into), iterations)
        into[:] = bytes(LARGE)
        await near.read(remote[:KIB])
        await round_trip(near, far)
        assert into == bytes(LARGE)
    assert cancelled


@pytest.mark.parametrize("memory", [aiordma.allocate, bytearray])
async def test_a_cancelled_write_cannot_overwrite_a_later_one(pair, loop_name, memory):
    near, far = pair
    exposed = memory(LARGE)
    remote = (await far.expose(exposed, "w")).remote
    await near.write(remote, b"opens the lanes")
    for n, (cancel, iterations) in enumerate(itertools.product(cancellers(loop_name), (1, 3))):
        source = filled(b"\xff" * LARGE)
        await cancel(lambda source=source: near.write(remote, source), iterations)
        source.close()
        await near.write(remote, bytes([n]) * LARGE)
        await round_trip(near, far)
        assert bytes(exposed) == bytes([n]) * LARGE


async def test_a_grant_is_revoked_when_its_block_is_cancelled(pair, loop_name):
    near, far = pair
    buffer = aiordma.allocate(KIB)
    await near.write((await far.expose(bytearray(1), "w")).remote, b"!")  # opens the lanes

    async def hold():
        async with far.expose(buffer, "w"):
            await anyio.lowlevel.checkpoint()

    for cancel, iterations in itertools.product(cancellers(loop_name), range(6)):
        await cancel(hold, iterations)
        assert far.statistics().grants == 1
    buffer.close()


async def test_a_cancelled_connect_leaves_nothing_behind(configure, loop_name):
    async def connect():
        return await aiordma.connect("127.0.0.1", server.port, config=configure())

    def server_is_idle():
        listener = server._listener
        return not (server.connections or listener._admitted or listener._handshakes)

    def holdings():
        return open_fds(), aiordma.statistics().pinned_bytes

    async with aiordma.serve(aiordma.Connection.wait_closed, port=0, config=configure()) as server:
        # It keeps open what connections share, such as a device.
        async with await connect():
            await until(lambda: server.connections and not server._listener._handshakes)
            before, cancelled = holdings(), 0
            for at, way in zip(
                itertools.count(0, 5 if SLOW else 1), itertools.cycle(ways(loop_name))
            ):
                if (conn := await (how := Interruption(way, at)).run(connect)) is CANCELLED:
                    cancelled += 1
                else:
                    await conn.aclose()
                if not how.fired:
                    break
            assert cancelled
            await until(lambda: all(map(operator.le, holdings(), before)))
        await until(server_is_idle)


async def test_calls_that_are_always_cancelled_still_make_progress(pair):
    out, back = (conn.queue("q", int) for conn in pair)
    await out.send_many(range(600))
    await round_trip(*pair)
    received = []
    for _ in range(2000):
        with anyio.CancelScope() as scope:
            scope.cancel()
            received.append(await back.recv())
    assert received == list(range(600))


async def test_a_cancelled_send_lets_go_of_the_callers_memory(pair):
    out, _ = (conn.queue("q", bytes) for conn in pair)
    await round_trip(*pair)
    with anyio.CancelScope() as scope, aiordma.allocate(8 * LARGE) as buffer:
        async with background(until, lambda: out.statistics().messages_sent and not scope.cancel()):
            await out.send(buffer)
    assert scope.cancelled_caught


async def test_sends_that_time_out_on_a_full_link_leave_nothing_behind(spawn, loop_name):
    peer = await spawn(roles.block_then_echo, queue_bytes=1 << 30)
    await peer.said()
    queue, message = peer.conn.queue("q", bytes), bytes(LARGE)
    with pytest.raises(aiordma.QueueFull):
        while True:
            queue.send_nowait(bytes(1000))
    with pytest.raises(aiordma.QueueFull):
        while True:
            queue.send_nowait(b"")
    for _ in range(50):
        await cancellers(loop_name)[0](lambda: queue.send(message), 4)
    assert len(peer.conn._session.outbox._waiting) <= 2
    arrays = peer.conn.queue("arrays", dict[str, np.ndarray])
    with_long_shapes = {"x" * 20_000: np.zeros(LARGE, "u1")}
    for _ in range(5):
        await cancellers(loop_name)[0](lambda: arrays.send(with_long_shapes), 4)
    assert len(peer.conn._session.outbox._waiting) <= 3
