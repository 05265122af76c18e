"""A peer has stalled when no byte moves, however long the work takes."""

import socket

import anyio
import pytest

import aiordma
from aiordma._connection.stalls import move_on_if_stalled, when_stalled

from ..support import roles
from ..support.helpers import KIB, LARGE, MIB, background, noise, round_trip, stop_process, until
from ..support.slow_link import carried, run_on_slow_link

pytestmark = pytest.mark.anyio


async def test_a_peer_that_answers_but_moves_nothing_has_stalled(pair):
    await round_trip(*pair)
    with anyio.fail_after(60), move_on_if_stalled(pair[0], 0.05) as scope:
        await pair[0].queue("q", bytes).recv()
    assert scope.cancelled_caught
    await round_trip(*pair)


async def test_what_lies_in_a_frozen_peers_buffers_has_not_moved(spawn):
    peer = await spawn(roles.echo)
    queue, stalls = peer.conn.queue("q", bytes), []
    await stop_process(peer.process.pid)
    when_stalled(peer.conn, 0.1, lambda: stalls.append(queue.statistics().messages_sent))
    with anyio.fail_after(60):
        while not stalls:
            await queue.send(b"news")
            await anyio.sleep(0.01)
    assert 1 < stalls[0] < 100


@pytest.mark.parametrize("kind", ["read", "write", "send"])
async def test_both_sides_count_the_bytes_however_they_move(pair, kind):
    near, far = pair
    data = bytearray(noise(LARGE))
    async with far.expose(aiordma.allocate(LARGE), "rw") as grant:
        await round_trip(near, far)
        if kind == "send":
            async with background(far.queue("q", memoryview).recv) as received:
                await near.queue("q", memoryview).send(memoryview(data))
                await received()
        else:
            await getattr(near, kind)(grant.remote, data)
    for conn in pair:
        progress = conn._session.progress
        progress.ask()
        await until(lambda progress=progress: progress.total() >= LARGE)


async def _send_while_both_watch():
    async with aiordma.listen(port=0) as listener:
        async with aiordma.connect("127.0.0.1", listener.port) as near:
            far = await listener.accept()
            with move_on_if_stalled(near, 1), move_on_if_stalled(far, 1.5):
                async with background(near.queue("q", bytes).send, noise(MIB)):
                    return await far.queue("q", bytes).recv() == noise(MIB)


def test_a_slow_link_has_not_stalled_while_one_frame_takes_longer_than_the_limit():
    result = run_on_slow_link(_send_while_both_watch)
    assert result.value is True
    assert MIB < result.carried < 1.2 * MIB


async def _close_behind_a_message():
    config = aiordma.Config(close_timeout=1)
    async with aiordma.listen(port=0, config=config) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port, config=config)
        far = await listener.accept()
    near._session.link._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
    for _ in range(6):
        near.queue("q", bytes).send_nowait(noise(64 * KIB))
    assert carried() < 100 * KIB  # so what is left takes longer than the limit
    await near.aclose()
    return len([each async for each in far.queue("q", bytes)]) == 6


def test_closing_waits_for_a_slow_link():
    assert run_on_slow_link(_close_behind_a_message, rate="1500kbit").value is True


async def _abort_behind_a_message():
    async with aiordma.listen(port=0, config=aiordma.Config(peer_timeout=1.5)) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port)
        far = await listener.accept()
    queue = far.queue("q", bytes)
    await round_trip(near, far)
    near._session.link._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
    near.queue("q", bytes).send_nowait(noise(480 * KIB))
    near.abort()
    return await queue.recv() == noise(480 * KIB)


def test_what_a_peer_sent_before_it_ended_still_crosses_a_slow_link():
    assert run_on_slow_link(_abort_behind_a_message, rate="1500kbit").value is True
