"""Promises that take a second process to show."""

import os
import signal
import subprocess
import sys

import anyio
import pytest

import aiordma
from aiordma._base.secret import secret_of

from ..support import roles
from ..support.helpers import KIB, LARGE, MIB, SLOW, background, filled, noise, scaled

pytestmark = pytest.mark.anyio


async def echoes(conn, size=100):
    queue = conn.queue("q", bytes)
    await queue.send(noise(size))
    return await queue.recv() == noise(size)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio"])
async def test_any_two_loops_talk(spawn, loop):
    peer = await spawn(roles.echo, loop=loop)
    assert await echoes(peer.conn, 0)
    assert await echoes(peer.conn, LARGE // 2)
    await peer.conn.aclose()
    assert await peer.exit_code() == 0


async def test_a_message_arrives_though_its_sender_then_blocks(spawn):
    sizes = [0, 100, LARGE, 20 * KIB, 1]
    peer = await spawn(roles.send_then_block, sizes)
    for size in sizes:
        assert await peer.conn.queue("q", bytes).recv() == noise(size)


async def test_a_busy_peer_is_not_dead(spawn):
    peer = await spawn(roles.block_then_echo, peer_timeout=2, queue_bytes=256 * MIB)
    assert await peer.said() == "blocked"
    async with background(echoes, peer.conn, LARGE) as echoing:
        with anyio.move_on_after(2.5):
            await peer.conn.wait_closed()
        assert peer.conn.is_connected
        peer.tell()
        assert await echoing() is True


async def test_a_peer_killed_in_the_middle_of_a_message_breaks_only_its_connection(spawn):
    healthy = await spawn(roles.echo, queue_bytes=1 << 30)
    doomed = await spawn(roles.block_in_the_middle_of_a_message, 8 * LARGE, queue_bytes=1 << 30)
    queue = doomed.conn.queue("q", bytes)
    await queue.send(b"go on")
    assert await doomed.said() == "begun"
    doomed.signal(signal.SIGKILL)
    await doomed.conn.wait_closed()
    assert await queue.recv() == b"whole"
    with pytest.raises(aiordma.BrokenError, match="process ended"):
        await queue.recv()
    assert await echoes(healthy.conn)


async def test_an_owner_notices_that_a_reader_died(spawn):
    buffer = filled(noise(64 * KIB))
    for _ in range(2):
        peer = await spawn(roles.keep_transferring, "read")
        grant = await peer.conn.expose(buffer, "r")
        await peer.conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
        assert await peer.said() == "running"
        peer.signal(signal.SIGKILL)
        with pytest.raises(aiordma.BrokenError):
            await grant.notified()
        await grant.revoke()
        assert peer.conn.statistics().grants == 0
    buffer.close()


async def test_waiting_sleeps(spawn):
    count = scaled(30)
    peer = await spawn(roles.idle, 0.5, count)
    assert await echoes(peer.conn)
    wakeups, context_switches, cpu_seconds = await peer.said()
    assert wakeups <= 1  # the wake-up for the message before may still have been on its way
    assert context_switches <= 15
    assert cpu_seconds < 0.25
    for _ in range(count):
        await peer.conn.queue("q", bytes).send(b"")
        await anyio.sleep(0.01)
    assert await peer.said() <= count + 3


@pytest.mark.parametrize("lingers", [False, True])
async def test_a_forked_child_cannot_use_disturb_or_keep_alive(spawn, configure, lingers):
    parent = await spawn(roles.fork_a_child, lingers, configure())
    assert await echoes(parent.conn)
    async with await parent.listener.accept() as childs_own:
        assert [message async for message in childs_own.queue("q", bytes)] == [b"its own"]
    assert await parent.said() == ["closed"] * 3
    remote = await parent.conn.queue("offers", aiordma.RemoteBuffer).recv()
    assert await parent.conn.read(remote[:5]) == bytes(5)  # what the child wrote is its own
    assert await echoes(parent.conn, 300 * KIB)
    parent.signal(signal.SIGKILL)
    with pytest.raises(aiordma.BrokenError):
        await parent.conn.queue("q", bytes).recv()


@pytest.mark.transports("shm", "strict", "verbs")
async def test_transfers_finish_while_the_owners_loop_is_blocked(spawn):
    size = MIB if SLOW else 8 * MIB
    peer = await spawn(roles.expose_then_block, size)
    remote = await peer.conn.queue("offers", aiordma.RemoteBuffer).recv()
    await peer.conn.write(remote, b"opens the lanes", notify=0)
    assert await peer.said() == "blocked"
    await peer.conn.write(remote, noise(size), notify=1)
    assert bytes(await peer.conn.read(remote)) == noise(size)
    peer.tell()
    assert await peer.said() is True


@pytest.mark.parametrize("memory", [aiordma.allocate, bytearray])
async def test_a_write_delayed_past_revoke_changes_nothing(spawn, memory):
    page = memory(4 * KIB)
    peer = await spawn(roles.write_late, len(page))
    async with peer.conn.expose(page, "w") as grant:
        await peer.conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
        assert await peer.said() == "blocked"
    memoryview(page)[:] = noise(len(page))
    peer.tell()
    assert await peer.said() == "refused"
    assert await echoes(peer.conn)
    assert bytes(page) == noise(len(page))


@pytest.mark.parametrize("memory", [aiordma.allocate, bytearray])
async def test_revoke_stops_a_peer_that_keeps_writing(spawn, memory):
    exposed = memory(LARGE // 2)
    peer = await spawn(roles.keep_transferring, "write")
    async with peer.conn.expose(exposed, "w") as grant:
        await peer.conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
        assert await peer.said() == "running"
    memoryview(exposed)[:] = bytes(len(exposed))
    assert await peer.said() == "refused"
    assert await peer.exit_code() == 0
    assert bytes(exposed) == bytes(len(exposed))


@pytest.mark.transports("shm")
async def test_revoke_says_so_when_it_cannot_make_sure(spawn):
    peer = await spawn(roles.stop_in_the_middle_of_a_copy, close_timeout=0.2)
    grant = await peer.conn.expose(aiordma.allocate(KIB), "w")
    await peer.conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
    assert await peer.said() is True
    for _ in range(2):
        with pytest.raises(aiordma.RevokeError, match="do not reuse"):
            await grant.revoke()
        peer.conn.abort()
    peer.signal(signal.SIGKILL)
    await peer.exit_code()
    await grant.revoke()


@pytest.mark.transports("verbs")
async def test_a_user_who_may_lock_only_8_mib(spawn, configure):
    config = configure(secret=secret_of(configure()).value)  # the other user has another
    destination = aiordma.allocate(LARGE)
    peer = await spawn(roles.as_a_user_with_8_mib_to_lock, 64 * MIB, config)
    async with await peer.listener.accept() as conn, conn.expose(destination, "w") as grant:
        await conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
        message = await peer.said()
        assert all(fact in message for fact in ("64 MiB", "only 8 MiB", "ulimit -l"))
        assert await grant.notified() == 1
    assert bytes(destination) == noise(LARGE)
    (warning,), pinned_before, pinned_after = await peer.said()
    assert "ulimit -l" in warning["reason"]
    assert pinned_after == pinned_before


FORK_AND_EXIT = """
import asyncio, os, sys, aiordma

async def main():
    async with aiordma.listen(port=0) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port)
        far = await listener.accept()
    out, back = near.queue("q", int, capacity=1), far.queue("q", int)
    await out.send(0)
    loop = asyncio.get_running_loop()
    if (child := os.fork()) == 0:
        loop.stop()  # in a forked child, 3.14's asyncio loses the SystemExit and runs on
        sys.exit()  # unwinds the inherited loop, with a message unread in the shared ring
    os.waitpid(child, 0)
    for n in range(50):
        assert await back.recv() == n
        await out.send(n + 1)
    await near.aclose()
    print("unharmed")

asyncio.run(asyncio.wait_for(main(), 100))
"""


@pytest.mark.transports("shm", "tcp", "verbs")
def test_a_forked_child_that_exits_normally_harms_nothing(transport):
    variables = os.environ | {"AIORDMA_TRANSPORTS": transport}
    result = subprocess.run([sys.executable, "-c", FORK_AND_EXIT], env=variables, stdout=-1)
    assert result.stdout == b"unharmed\n"
