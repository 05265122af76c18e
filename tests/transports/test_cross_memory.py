"""On shm, one copy between the ordinary memory of two processes, and what serves without it."""

import ctypes
import errno
import os
import signal
import threading
import warnings

import anyio
import numpy as np
import pytest

import aiordma
from aiordma._base.raw import address_of
from aiordma._transports.shm.copier import Copier, own_gate

from ..support.helpers import MIB, background, filled, noise, round_trip, until
from ..support.processes import in_child

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm")]

SIZE = 20 * MIB + 3  # several slices, and a ragged end
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])
PR_SET_DUMPABLE = 4


def copied(conn):
    return conn.statistics().cross_memory_bytes


def require_attaching(conn):
    if reason := conn.statistics().cross_memory_declined:
        pytest.skip(reason)


async def exposes_and_blocks(conn, pipe):
    memory = np.zeros(SIZE, "u1")
    async with conn.expose(memory, "rw") as grant:
        await conn.queue("q", aiordma.RemoteBuffer).send(grant.remote)
        pipe.recv()
    pipe.send(bytes(memory) == noise(SIZE))


async def test_transfers_need_no_loop_of_the_owners(spawn):
    peer = await spawn(exposes_and_blocks)
    require_attaching(conn := peer.conn)
    remote = await conn.queue("q", aiordma.RemoteBuffer).recv()
    await conn.write(remote, noise(SIZE))
    assert await conn.read(remote) == noise(SIZE)
    pages = await conn.read_pages(remote, bytearray(8192), [(0, 900), (1, 3)], 4096)
    assert pages == noise(SIZE)[900 * 4096 :][:4096] + noise(SIZE)[3 * 4096 :][:4096]
    assert copied(conn) == 2 * SIZE + 8192
    peer.tell()
    assert await peer.said()


async def test_a_grant_may_mix_kinds_of_memory(pair):
    near, far = pair
    parts = [np.zeros(5, "u1"), aiordma.allocate(MIB), bytearray(SIZE), aiordma.allocate(7)]
    async with far.expose(parts, "rw") as grant:
        await near.write(grant.remote, data := noise(len(grant.remote)))
    assert b"".join(map(bytes, parts)) == data and copied(near) == 5 + SIZE


async def test_a_message_is_copied_once_by_its_receiver(pair):
    out, back = (conn.queue("q", memoryview) for conn in pair)
    for source in (noise(SIZE), filled(noise(SIZE))):  # the second is mapped instead
        await out.send(source)
        assert await back.recv() == noise(SIZE)
        assert list(map(copied, pair)) == [0, SIZE]


async def exchange(near, far):
    out, back = near.queue("q", bytes), far.queue("q", bytes)
    await out.send(noise(SIZE))
    assert await back.recv() == noise(SIZE)
    async with far.expose(memory := bytearray(SIZE), "w") as grant:
        await near.write(grant.remote, noise(SIZE, 1))
    assert memory == noise(SIZE, 1)


@pytest.mark.parametrize("side", [0, 1])
async def test_either_side_can_turn_it_off(join, configure, side):
    pair = await join(*(configure(cross_memory=each != side) for each in (0, 1)))
    await exchange(*pair)
    for conn in pair:
        assert not copied(conn) and "cross_memory" in conn.statistics().cross_memory_declined


async def forbidden(when):
    """A process that is not dumpable can be attached to only with a capability, which root has."""

    def forbid():
        if os.geteuid() == 0:
            os.setresuid(65534, 65534, 65534)
        assert ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0

    config = aiordma.Config(transports="shm", secret="one that outlasts the change of user")
    async with aiordma.listen(port=0, config=config) as listener:
        async with aiordma.connect("127.0.0.1", listener.port, config=config) as warming_up:
            await exchange(warming_up, await listener.accept())  # root's modules may be private
        if when == "from the start":
            forbid()
        if not (child := os.fork()):
            run = threading.Thread(target=anyio.run, args=(echo_once, listener.port, config))
            run.start()
            run.join()
            os._exit(0)
        async with await listener.accept() as conn:
            forbid()
            await conn.queue("q", bytes).send(noise(SIZE))
            assert await conn.queue("q", bytes).recv() == noise(SIZE)
            assert "the kernel forbids it" in conn.statistics().cross_memory_declined
            assert not copied(conn)
        os.waitpid(child, 0)


async def echo_once(port, config):
    async with aiordma.connect("127.0.0.1", port, config=config) as conn:
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        await conn.queue("q", bytes).send(await conn.queue("q", bytes).recv())
        await conn.wait_closed()


@on_one_loop
@pytest.mark.parametrize("when", ["from the start", "later"])
async def test_where_the_kernel_forbids_it_the_ring_serves(when):
    await in_child("asyncio", forbidden, when)


def test_a_process_id_that_names_another_program_is_not_touched():
    token, gate = os.urandom(16), own_gate()
    assert Copier().aim_at(os.getpid(), gate, address_of(token), token) == 0
    assert Copier().aim_at(os.getpid(), gate, address_of(token), bytes(16)) == errno.ESRCH
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of forking beside threads
        child = os.fork()
    if not child:  # it has the token at the same address, as a peer's child with its id would
        os.read(reading, 1)
        os._exit(0)
    outcome = Copier().aim_at(child, gate, address_of(token), token)
    os.write(writing, b"!")
    os.waitpid(child, 0)
    os.close(reading)
    os.close(writing)
    assert outcome in (errno.EFAULT, errno.EPERM)


async def writes_for_ever(conn, pipe):
    remote = await conn.queue("q", aiordma.RemoteBuffer).recv()
    data = b"\1" * len(remote)
    with pytest.raises(aiordma.AccessError):
        while True:
            await conn.write(remote, data)
    pipe.send("refused")
    await conn.wait_closed()


async def test_revoking_ends_a_copy_into_ordinary_memory(spawn):
    peer, memory = await spawn(writes_for_ever), np.zeros(SIZE, "u1")
    async with peer.conn.expose(memory, "w") as grant:
        await peer.conn.queue("q", aiordma.RemoteBuffer).send(grant.remote)
        await until(lambda: memory[-1])
    memory[:] = 0
    assert await peer.said() == "refused" and not memory.any()


@on_one_loop
async def test_memory_outlives_its_connection_while_a_stopped_peer_is_copying(spawn):
    peer = await spawn(writes_for_ever, close_timeout=0.1)
    require_attaching(peer.conn)
    memory = bytearray(SIZE)
    grant = await peer.conn.expose(memory, "w")
    await peer.conn.queue("q", aiordma.RemoteBuffer).send(grant.remote)
    await until(lambda: memory[-1])
    await peer.stop()
    while not peer.conn._session.link.direct._table.peer_touches():
        peer.signal(signal.SIGCONT)
        await anyio.sleep(0.001)
        await peer.stop()
    peer.conn.abort()

    def is_let_go():
        try:
            memory.append(0)
        except BufferError:
            return False
        return True

    assert not is_let_go()
    peer.signal(signal.SIGKILL)
    await until(is_let_go)


async def test_freed_tensors_are_not_written_to(pair):
    """The writer reads torch's private fields of the storage, so this fails if those move."""
    torch = pytest.importorskip("torch")
    near, far = pair
    tensor = torch.zeros(SIZE, dtype=torch.uint8)
    async with far.expose(tensor, "rw") as grant:
        await near.write(grant.remote, noise(SIZE))
        assert copied(near) == SIZE
        tensor.untyped_storage().resize_(0)
        for call in (near.write, near.read):
            with pytest.raises(aiordma.AccessError):
                await call(grant.remote, bytearray(SIZE))
    await round_trip(near, far)


async def test_a_source_that_is_reused_after_a_cancelled_send_never_arrives(pair):
    out, back = (conn.queue("q", bytes) for conn in pair)
    source = bytearray(noise(SIZE))
    async with background(out.send, source):
        while not copied(pair[1]):
            await anyio.lowlevel.checkpoint()
    source[:] = bytes(SIZE)
    async with background(out.send, b"next"):
        assert await back.recv() in (b"next", noise(SIZE))  # the copy may have ended first


async def copy_with_help():
    def native_threads():
        python = {str(thread.native_id) for thread in threading.enumerate()}
        return set(os.listdir("/proc/self/task")) - python

    async def watch():
        while True:
            helpers.update(native_threads() - before)
            await anyio.lowlevel.checkpoint()  # it runs between the slices of a copy

    async with aiordma.listen(port=0) as listener:
        async with (
            aiordma.connect("127.0.0.1", listener.port) as near,
            await listener.accept() as far,
        ):
            before, helpers = native_threads(), set()
            async with background(watch):
                await exchange(near, far)
            assert bool(helpers) == (len(os.sched_getaffinity(0)) > 1)
            await until(lambda: native_threads() <= before)


@on_one_loop
async def test_a_thread_helps_with_a_large_copy_and_then_ends():
    """In a child, which has no such thread left from an earlier test."""
    await in_child("asyncio", copy_with_help)


@on_one_loop
async def test_idle_receive_memory_is_the_kernels_to_take_and_is_used_again(pair):
    def lazily_freed():
        with open("/proc/self/smaps_rollup") as figures:
            return next(int(line.split()[1]) << 10 for line in figures if "LazyFree" in line)

    out, back = (conn.queue("q", memoryview) for conn in pair)
    await out.send(noise(SIZE))
    address, before = address_of(await back.recv()), lazily_freed()
    await until(lambda: not pair[1].statistics().pooled_bytes)
    assert lazily_freed() - before > SIZE * 0.9
    await out.send(noise(SIZE, 1))
    assert (message := await back.recv()) == noise(SIZE, 1) and address_of(message) == address
