"""Closing and aborting a connection: what is delivered, who is woken, and what is freed."""

import gc
import signal

import anyio
import pytest

import aiordma
from aiordma._rdma import device
from aiordma._rdma.regions import finish_unpinning

from ..support import roles
from ..support.helpers import (
    KIB,
    LARGE,
    MIB,
    background,
    noise,
    open_fds,
    round_trip,
    scaled,
    until,
)  # fmt: skip

pytestmark = pytest.mark.anyio


async def test_aclose_delivers_what_was_sent(pair):
    near, far = pair
    messages = [noise(n * 100, n) for n in range(scaled(200))]
    await near.queue("q", bytes).send_many(messages)
    await near.aclose()
    await far.wait_closed()
    assert not near.is_connected and not far.is_connected
    assert [message async for message in far.queue("q", bytes)] == messages
    with pytest.raises(aiordma.EndOfQueue):
        await far.queue("never opened", bytes).recv()
    with pytest.raises(aiordma.BrokenError, match="closed the connection"):
        await far.queue("q", bytes).send(b"")
    with pytest.raises(aiordma.ClosedError):
        near.queue("q", bytes)
    await far.aclose()


async def test_closing_wakes_every_waiter_and_may_be_repeated(pair):
    near, _ = pair
    queue = near.queue("q", bytes, capacity=1)
    await queue.send(b"")
    grant = await near.expose(buffer := aiordma.allocate(KIB), "w")
    async with (
        background(queue.recv) as receiving,
        background(queue.send, b"") as sending,
        background(grant.notified) as notified,
        background(near.aclose) as closing,
    ):
        await near.aclose()
        for outcome in (receiving, sending, notified):
            assert isinstance(await outcome(), aiordma.ClosedError)
        assert await closing() is None
    await near.aclose()
    buffer.close()


async def test_both_sides_close_at_once(pair):
    async with anyio.create_task_group() as tasks:
        for conn in pair:
            await conn.queue("q", bytes).send(b"unread")
            tasks.start_soon(conn.aclose)
    assert [conn._session.state.name for conn in pair] == ["CLOSED"] * 2


async def test_leaving_by_an_exception_aborts(pair):
    near, far = pair
    with pytest.raises(KeyError):
        async with near:
            await near.queue("q", str).send("arrived")
            await round_trip(near, far)
            raise KeyError
    await far.wait_closed()
    assert await far.queue("q", str).recv() == "arrived"
    with pytest.raises(aiordma.BrokenError, match="aborted"):
        async for _ in far.queue("q", str):
            pass


async def test_aclose_reports_a_loss_that_nothing_else_did(make_pair):
    for told in (False, True):
        near, far = await make_pair()
        await near.queue("q", bytes).send(b"never taken")
        far.abort()
        await near.wait_closed()
        if told:
            with pytest.raises(aiordma.BrokenError):
                await near.queue("q", bytes).recv()
        else:
            with pytest.raises(aiordma.BrokenError, match="may not all have been delivered"):
                await near.aclose()
        await near.aclose()


async def test_closing_ends_a_running_transfer(pair):
    near, far = pair
    remote = (await far.expose(aiordma.allocate(3 * LARGE), "w")).remote
    source = aiordma.allocate(3 * LARGE)
    async with background(near.write, remote, source) as writing:
        await until(lambda: near.statistics().transfers or writing.done())
        await near.aclose()
        outcome = await writing()
        assert outcome is None or isinstance(outcome, aiordma.ClosedError)
        assert near.statistics().transfers == 0
    source.close()


async def test_aclose_ends_by_close_timeout_when_the_peer_is_stopped(spawn):
    peer = await spawn(roles.echo, close_timeout=0.3, queue_bytes=256 * MIB)
    queue = peer.conn.queue("q", bytes)
    await queue.send(b"")
    await queue.recv()
    await peer.stop()
    before = open_fds()
    async with background(queue.send, bytes(4 * LARGE)) as sending:
        await until(lambda: queue.statistics().messages_sent == 2)
        with pytest.raises(aiordma.BrokenError, match="close_timeout"):
            await peer.conn.aclose()
        assert isinstance(await sending(), aiordma.ClosedError)
    assert open_fds() < before
    assert peer.conn.statistics().pinned_bytes == 0
    peer.signal(signal.SIGKILL)


@pytest.mark.parametrize("how", ["aclose", "abort"])
async def test_everything_is_freed(make_pair, how):
    async def use_and_end():
        near, far = await make_pair()
        await near.queue("q", memoryview).send(bytes(300 * KIB))
        await far.queue("q", memoryview).recv()
        await near.write((await far.expose(aiordma.allocate(KIB), "w")).remote, b"x")
        await near.aclose() if how == "aclose" else near.abort()
        await far.wait_closed()
        await anyio.wait_all_tasks_blocked()
        finish_unpinning()  # which `abort` leaves to a thread

    gc.collect()
    await use_and_end()
    before = open_fds()
    for _ in range(3):
        await use_and_end()
    await until(lambda: open_fds() <= before)  # a thread closes the device after the last unpinning
    assert device._open == {}
    with open("/proc/self/maps") as maps:
        assert "memfd:aiordma" not in maps.read()


async def test_leaving_a_queue_by_an_exception_is_not_a_clean_end(pair):
    with pytest.raises(KeyError):
        async with pair[0].queue("q", int) as queue:
            await queue.send(1)
            raise KeyError
    assert await pair[1].queue("q", int).recv() == 1
    with pytest.raises(aiordma.BrokenError, match="by an exception"):
        await pair[1].queue("q", int).recv()


async def test_a_write_after_the_owner_aborted_is_a_broken_connection(pair):
    near, far = pair
    remote = (await far.expose(aiordma.allocate(KIB), "w")).remote
    await near.write(remote, b"x")
    far.abort()
    with pytest.raises(aiordma.BrokenError):
        await near.write(remote, b"x")
