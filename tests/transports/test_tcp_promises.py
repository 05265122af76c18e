"""Order, tags, cancelling and revoking, when a lane's bytes come late.

A lane is held either before a chunk, or in the middle of one.
"""

import math
import mmap
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import pytest

import aiordma

from ..support import bulk
from ..support.bulk import (
    SIZE,
    cancel_once_held,
    check,
    hold_lanes,
    on_loop,
    only_one,
    open_lanes,
    proxied,
    release_late,
    same,
    until_holding,
    until_quiet,
)
from ..support.helpers import KIB, MIB, background, noise, round_trip, until

pytestmark = pytest.mark.anyio
MID_CHUNK = 100 * KIB
held_after = pytest.mark.parametrize("after", [0, MID_CHUNK])


@pytest.fixture
async def ends():
    """With lanes open."""
    async with proxied() as (near, far, proxy):
        await open_lanes(near, far)
        yield near, far, proxy


async def let_the_rest_arrive(near, far):
    for _ in range(20):
        await round_trip(near, far)


@on_loop("trio")
async def test_a_tag_arrives_after_the_bytes_of_every_lane(ends):
    async def bytes_at_the_tag():
        await grant.notified()
        return bytes(memory)

    near, far, proxy = ends
    held = hold_lanes(proxy)
    grant = await far.expose(memory := bytearray(SIZE), "w")
    write = partial(near.write, grant.remote, noise(SIZE), notify=1)
    async with background(write) as writing, background(bytes_at_the_tag) as seen:
        late = await only_one(held)
        await let_the_rest_arrive(near, far)
        late.release()
        assert same(await seen(), noise(SIZE)) and await writing() is None


@on_loop("asyncio")
async def test_messages_stay_in_order_behind_one_that_is_late(ends):
    async def send_all():
        async with anyio.create_task_group() as tasks:
            for message in messages:
                tasks.start_soon(near.queue("q", bytes).send, message)
                await round_trip(near, far)

    near, far, proxy = ends
    messages = [noise(size, seed) for seed, size in enumerate([SIZE, 1, 4 * MIB, 0, MIB, 99])]
    held = hold_lanes(proxy)
    async with background(send_all) as sending:
        late = await only_one(held)
        await let_the_rest_arrive(near, far)
        late.release()
        for message in messages:
            assert same(await far.queue("q", bytes).recv(), message)
        assert await sending() is None


@on_loop("asyncio")
@pytest.mark.parametrize(
    ("later", "after"),
    [
        ("small", 0),
        ("small", MID_CHUNK),
        ("large", MID_CHUNK),
        pytest.param("large", 0, marks=pytest.mark.long),
    ],
)
async def test_a_cancelled_write_cannot_overwrite_a_later_one(ends, later, after):
    near, far, proxy = ends
    held, source = hold_lanes(proxy, after), bytearray(b"o" * SIZE)
    grant = await far.expose(memory := bytearray(SIZE), "w")
    await cancel_once_held(held, near.write, grant.remote, source)
    source[:] = b"x" * SIZE
    size = SIZE if later == "large" else 64
    starts = range(0, SIZE, max(size, 64 * KIB))
    for start in starts:
        await near.write(grant.remote[start:], b"n" * size)
    await release_late(held, near, far)
    assert all(same(memory[start : start + size], b"n" * size) for start in starts)
    assert memory.find(b"x") == -1


@on_loop("trio")
async def test_a_cancelled_write_is_harmless_though_the_frames_come_later_still(ends):
    """So the owner has not heard of the cancellation when both writes' chunks could arrive."""
    near, far, proxy = ends
    grant = await far.expose(memory := bytearray(SIZE), "w")
    await round_trip(near, far)
    held = hold_lanes(proxy)
    async with background(near.write, grant.remote, b"o" * SIZE):
        late = await only_one(held)
        await let_the_rest_arrive(near, far)
        proxy.frames.hold()
    async with background(near.write, grant.remote, b"n" * SIZE) as writing:
        await until_quiet(proxy)
        late.cut_off_sender()
        late.release()
        await until(lambda: not late.is_open)
        proxy.frames.release()
        assert await writing() is None
    assert same(memory, b"n" * SIZE)


@on_loop("uvloop")
async def test_a_cancelled_write_in_frames_cannot_overwrite_a_later_one_on_lanes(ends):
    near, far, proxy = ends
    grant = await far.expose(memory := bytearray(SIZE), "w")
    await round_trip(near, far)
    proxy.frames.hold()
    async with background(near.write, grant.remote, b"o" * 4 * KIB):
        await until(lambda: proxy.frames.held > 4 * KIB)
    async with background(near.write, grant.remote, b"n" * SIZE) as writing:
        await until_quiet(proxy)
        proxy.frames.release()
        assert await writing() is None
    assert same(memory, b"n" * SIZE)


@on_loop("uvloop")
@held_after
@pytest.mark.parametrize("move", ["write", "read", "send"])
async def test_the_stale_copy_on_a_lost_lane_never_lands(ends, move, after):
    near, far, proxy = ends
    held, memory, data = hold_lanes(proxy, after), bytearray(SIZE), noise(SIZE)

    async def run():
        if move == "write":
            await near.write((await far.expose(memory, "w")).remote, data)
        elif move == "read":
            await near.read((await far.expose(data, "r")).remote, memory)
        else:
            async with background(near.queue("q", bytes).send, data):
                await far.queue("q", bytes).recv(into=memory)

    async with background(run) as outcome:
        while not outcome.done():
            for lane in held:
                if lane.held:
                    lane.cut_off_sender()
            await anyio.sleep(0.005)
        assert await outcome() is None
    assert same(memory, data) and any(lane.held for lane in held)
    memory[:] = bytes(SIZE)
    await release_late(held, near, far)
    assert same(memory, bytes(SIZE))


@on_loop("trio")
@held_after
async def test_a_cancelled_read_leaves_its_memory_alone(ends, after):
    near, far, proxy = ends
    held, into = hold_lanes(proxy, after), bytearray(SIZE)
    grant = await far.expose(noise(SIZE), "r")
    await cancel_once_held(held, near.read, grant.remote, into)
    into[:] = bytes(SIZE)
    await release_late(held, near, far)
    await check(bulk.read, near, far, 1)
    assert same(into, bytes(SIZE))


@on_loop("asyncio")
@held_after
async def test_a_cancelled_recv_leaves_its_memory_alone_and_the_message_whole(ends, after):
    near, far, proxy = ends
    held, into, queue = hold_lanes(proxy, after), bytearray(SIZE), far.queue("q", bytes)
    is_receiving = anyio.Event()

    async def send():
        await is_receiving.wait()  # or the message would get memory of its own
        await near.queue("q", bytes).send(noise(SIZE))

    async with background(send) as sending:
        async with background(partial(queue.recv, into=into)):
            await anyio.wait_all_tasks_blocked()
            is_receiving.set()
            await until_holding(held)
            await until(lambda: not after or any(into[::KIB]))
        into[:] = bytes(SIZE)
        for lane in held:
            lane.release()
        assert same(await queue.recv(), noise(SIZE)) and await sending() is None
    assert same(into, bytes(SIZE))


@on_loop("uvloop")
@pytest.mark.parametrize("fate", ["release", "reset"])
async def test_a_cancelled_send_delivers_all_or_nothing(ends, fate):
    near, far, proxy = ends
    held, source = hold_lanes(proxy, MID_CHUNK), bytearray(noise(SIZE))
    await cancel_once_held(held, near.queue("q", bytes).send, source)
    source[:] = bytes(SIZE)
    async with background(near.queue("q", bytes).send, noise(SIZE, 1)):
        await let_the_rest_arrive(near, far)
        for lane in held:
            getattr(lane, fate)()
        if same(message := await far.queue("q", bytes).recv(), noise(SIZE)):
            message = await far.queue("q", bytes).recv()
    assert same(message, noise(SIZE, 1))


@on_loop("trio")
@held_after
async def test_held_chunks_do_not_land_after_revoke(ends, after):
    near, far, proxy = ends
    held, grant = hold_lanes(proxy, after), await far.expose(memory := bytearray(SIZE), "w")
    async with background(near.write, grant.remote, noise(SIZE)) as writing:
        await until_holding(held)
        await until(lambda: not after or any(memory[::KIB]))
        await grant.revoke()
        memory[:] = bytes(SIZE)
        for lane in held:
            lane.release()
        assert isinstance(await writing(), aiordma.AccessError)
    await check(bulk.write, near, far)
    assert same(memory, bytes(SIZE))


@on_loop("asyncio")
@pytest.mark.parametrize("fate", ["release", "reset"])
async def test_a_read_never_sees_what_was_changed_after_revoke(ends, fate):
    near, far, proxy = ends
    held, into = hold_lanes(proxy, MID_CHUNK), bytearray(SIZE)
    grant = await far.expose(memory := bytearray(b"o" * SIZE), "r")
    async with background(near.read, grant.remote, into) as reading:
        await until_holding(held)
        await grant.revoke()
        memory[:] = b"x" * SIZE
        for lane in held:
            getattr(lane, fate)()
        assert isinstance(await reading(), aiordma.AccessError) or same(into, b"o" * SIZE)
    await check(bulk.read, near, far)
    assert into.find(b"x") == -1


def shrink_send_buffers(ports):
    """Of this process's sockets to and from those ports, so that none takes a chunk whole."""
    addresses = {("127.0.0.1", port) for port in ports}
    for path in filter(Path.is_socket, Path("/proc/self/fd").iterdir()):
        with suppress(OSError), socket.socket(fileno=os.dup(int(path.name))) as sock:
            if addresses & {sock.getsockname(), sock.getpeername()}:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 * KIB)


@on_loop("asyncio")
@pytest.mark.parametrize("ending", ["cancel", "revoke"])
async def test_a_chunk_that_is_half_sent_reads_its_source_no_more(ends, ending):
    """The sockets are full, and the frames are held, so the receiver takes whatever comes."""

    async def fill_the_sockets():
        await until(lambda: b"o" in into)
        proxy.frames.hold()
        await until_quiet(proxy)

    async def change_the_source():
        source[:], before = b"x" * len(source), into.count(b"o")
        for lane in proxy.lanes:
            lane.slow(math.inf)
        passed = None
        while passed != (passed := [lane.passed for lane in proxy.lanes]):
            await until_quiet(proxy)
        assert before < into.count(b"o") < len(into) and into.find(b"x") == -1

    near, far, proxy = ends
    source, into = bytearray(b"o") * 16 * MIB, bytearray(16 * MIB)
    grant = await far.expose(into if ending == "cancel" else source, "rw")
    await round_trip(near, far)
    shrink_send_buffers([proxy.port, proxy.listener.port])
    proxy.greet = lambda lane: lane.slow(10_000)
    for lane in proxy.lanes:
        proxy.greet(lane)
    if ending == "cancel":
        async with background(near.write, grant.remote, source):
            await fill_the_sockets()
        await change_the_source()
    else:
        async with background(near.read, grant.remote, into):
            await fill_the_sockets()
            await grant.revoke()
            await change_the_source()


def free_and_reuse(tensor):
    """Free its storage, and return the arrays of 0xEE that have taken its place."""
    start, mappings, heirs = tensor.data_ptr(), [], []
    tensor.untyped_storage().resize_(0)
    while sum(map(len, heirs)) < SIZE:
        assert len(mappings) < 200, "the kernel never gave the same address"
        mappings.append(array := np.frombuffer(mmap.mmap(-1, 32 * MIB), "u1"))
        offset = start - array.ctypes.data
        heirs.append(array[max(0, offset) : max(0, offset + SIZE)])
        heirs[-1].fill(0xEE)
    return heirs


@on_loop("asyncio")
@pytest.mark.parametrize("freed", ["source", "destination"])
@pytest.mark.parametrize("call", ["write", "read"])
async def test_tensors_that_are_freed_half_way_give_an_error(ends, call, freed):
    torch = pytest.importorskip("torch")
    near, far, proxy = ends
    # Larger than any hole in the heap, so freeing it unmaps it.
    tensor = torch.empty(256 * MIB, dtype=torch.uint8)[128 * MIB :][:SIZE].fill_(1)
    held, other = hold_lanes(proxy, MID_CHUNK), bytearray(SIZE)
    is_ours = (call == "write") == (freed == "source")
    ours, theirs = (tensor, other) if is_ours else (other, tensor)
    grant = await far.expose(theirs, "rw")
    async with background(getattr(near, call), grant.remote, ours) as outcome:
        await until_holding(held)
        await round_trip(near, far)
        heirs = free_and_reuse(tensor)
        for lane in held:
            lane.reset() if freed == "source" else lane.release()
        assert isinstance(await outcome(), aiordma.AccessError)
    await check(bulk.write, near, far)
    assert all((heir == 0xEE).all() for heir in heirs) and other.find(0xEE) == -1


@on_loop("asyncio")
@pytest.mark.parametrize("call", ["write", "read"])
async def test_a_destination_that_is_freed_within_a_frame_is_left_alone(call):
    torch = pytest.importorskip("torch")
    tensor = torch.empty(256 * MIB, dtype=torch.uint8)[128 * MIB :][:SIZE].fill_(0)
    ours, theirs = (b"\1" * SIZE, tensor) if call == "write" else (tensor, b"\1" * SIZE)
    async with bulk.proxied(bulk.over_tcp(tcp_lanes=0)) as (near, far, proxy):
        grant = await far.expose(theirs, "w" if call == "write" else "r")
        proxy.frames.hold(20_000)
        async with background(getattr(near, call), grant.remote, ours) as outcome:
            await until(lambda: tensor[10_000] == 1)
            heirs = free_and_reuse(tensor)
            proxy.frames.release()
            assert isinstance(await outcome(), aiordma.AccessError)
        await check(bulk.write, near, far)
    assert all((heir == 0xEE).all() for heir in heirs)
