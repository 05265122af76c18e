"""No byte lands in a grant once its connection has ended, and none in memory that was freed."""

import signal
import threading
from contextlib import suppress

import anyio
import numpy as np
import pytest

import aiordma

from ..support.helpers import MIB, background, filled, until

pytestmark = pytest.mark.anyio

SIZE = 16 * MIB
on_shm = pytest.mark.transports("shm")
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def writes_for_ever(conn, pipe):
    remote, data = await conn.queue("q", aiordma.RemoteBuffer).recv(), filled(b"\1" * SIZE)
    with suppress(aiordma.Error):
        while True:
            await conn.write(remote, data)
    conn.abort()
    pipe.send("ended")


async def being_written(spawn, **settings):
    peer, memory = await spawn(writes_for_ever, **settings), aiordma.allocate(SIZE)
    grant = await peer.conn.expose(memory, "w")
    await peer.conn.queue("q", aiordma.RemoteBuffer).send(grant.remote)
    array = np.frombuffer(memory, "u1")
    await until(lambda: array[-1])
    return peer, array


async def stop_in_a_copy(peer):
    await peer.stop()
    while not peer.conn._session.link.direct._table.peer_touches():
        peer.signal(signal.SIGCONT)
        await anyio.sleep(0.001)
        await peer.stop()


async def leave_by_an_exception(conn):
    with suppress(KeyError):
        async with conn:
            raise KeyError


async def abort_and_wait(conn):
    conn.abort()
    await conn.wait_closed()


async def cancel_aclose(conn):
    with anyio.move_on_after(0):
        await conn.aclose()


@on_shm
@pytest.mark.parametrize("end", [leave_by_an_exception, abort_and_wait, cancel_aclose])
async def test_ending_a_connection_waits_for_a_peer_that_is_held_up_in_a_write(spawn, end):
    peer, array = await being_written(spawn)
    await stop_in_a_copy(peer)
    async with background(end, peer.conn) as outcome:
        await until(lambda: peer.conn._session.freed.is_set)
        await anyio.wait_all_tasks_blocked()
        assert not outcome.done()
        peer.signal(signal.SIGCONT)
        assert await outcome() is None
        array[:] = 0
    assert await peer.said() == "ended" and not array.any()


@on_shm
@on_one_loop
async def test_abort_outlasts_the_copy_of_a_peer_that_goes_on(spawn, monkeypatch):
    monkeypatch.setattr("aiordma._remote_memory.table._ONE_COPY_SECONDS", 60)
    peer, array = await being_written(spawn)
    await stop_in_a_copy(peer)
    table = peer.conn._session.link.direct._table
    (resume := threading.Timer(0.05, peer.signal, [signal.SIGCONT])).start()
    peer.conn.abort()
    assert not table.peer_touches()
    array[:] = 0
    resume.join()
    assert await peer.said() == "ended" and not array.any()


@on_shm
@on_one_loop
async def test_a_peer_that_stays_stopped_in_a_write_is_reported(spawn):
    peer, _ = await being_written(spawn, close_timeout=0.1)
    await stop_in_a_copy(peer)
    with pytest.raises(aiordma.RevokeError, match="stopped in the middle of a copy"):
        await leave_by_an_exception(peer.conn)
    peer.signal(signal.SIGKILL)
    await peer.exit_code()
    await peer.conn.wait_closed()


@pytest.mark.transports("shm", "tcp")
@pytest.mark.parametrize("call", ["read", "write"])
async def test_a_transfer_stops_at_a_part_that_another_task_has_freed(pair, call):
    near, far = pair
    kept, freed = np.zeros(2 * SIZE, "u1"), np.zeros(40 * MIB, "u1")
    async with (
        far.expose(aiordma.allocate(kept.size + freed.size), "rw") as grant,
        background(getattr(near, call), grant.remote, [kept, freed]) as outcome,
    ):
        while not near.statistics().transfers:
            await anyio.lowlevel.checkpoint()
        freed.resize(1, refcheck=False)
        with pytest.raises(aiordma.AccessError, match=r"part 1 .* freed, resized or moved"):
            raise await outcome()
    assert near.is_connected
