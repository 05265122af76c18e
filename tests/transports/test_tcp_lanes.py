"""Bulk data spreads over further sockets, which come and go with it."""

import os
import resource
import threading
from contextlib import ExitStack

import pytest

import aiordma

from ..support import bulk, gpus
from ..support.bulk import SIZE, check, lanes, on_loop, open_lanes, over_tcp, proxied, same, used
from ..support.helpers import KIB, MIB, background, noise, open_fds, round_trip, until
from ..support.processes import in_child

pytestmark = pytest.mark.anyio


def has_spread(proxy, nbytes):
    return len(used(proxy.lanes)) >= 2 and proxy.frames.passed < nbytes / 2


@on_loop("asyncio")
@pytest.mark.parametrize("caller", ["dialler", "listener"])
@pytest.mark.parametrize("move", bulk.MOVES)
async def test_bulk_spreads_over_several_sockets(move, caller):
    async with proxied() as (near, far, proxy):
        await check(move, *((near, far) if caller == "dialler" else (far, near)))
        assert has_spread(proxy, SIZE)
        assert sum(route.passed for route in proxy.routes) < 1.05 * SIZE


@on_loop("trio")
async def test_bulk_moves_both_ways_at_once():
    async with proxied() as (near, far, proxy):
        moves = bulk.write, bulk.read_pages, bulk.send
        await bulk.check_together(*[(m, *e) for m in moves for e in ((near, far), (far, near))])
        assert has_spread(proxy, 6 * SIZE)
        assert any(min(lane.up.passed, lane.down.passed) > 64 * KIB for lane in proxy.lanes)


@on_loop("asyncio")
@pytest.mark.parametrize("on_gpu", ["caller", "owner"])
@pytest.mark.parametrize("call", ["write", "read", "send"])
async def test_tensors_on_a_gpu_spread_too(monkeypatch, call, on_gpu):
    torch = pytest.importorskip("torch")
    gpu, data = gpus.StandIn(monkeypatch, "staged"), noise(SIZE)
    source, into = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in (data, SIZE))
    if (on_gpu == "caller") == (call == "read"):
        into = gpu.tensor(into)
    else:
        source = gpu.tensor(source)
    async with proxied() as (near, far, proxy):
        if call == "send":
            async with background(near.queue("q", torch.Tensor).send, source):
                await far.queue("q", torch.Tensor).recv(into=into)
        else:
            ours, theirs = (source, into) if call == "write" else (into, source)
            async with far.expose(theirs, "rw") as grant:
                await getattr(near, call)(grant.remote, ours)
        assert same(gpu.values(into).numpy(), data)
        assert has_spread(proxy, SIZE)
        assert (near if on_gpu == "caller" else far).statistics().gpu_path == "staged"


@on_loop("asyncio")
async def test_small_messages_and_transfers_need_only_two_sockets():
    async with proxied() as (near, far, proxy):
        for seed in range(100):
            for move in (bulk.send, bulk.write, bulk.read):
                await check(move, near, far, seed, size=16 * KIB)
        assert len(proxy.routes) == 2 and lanes(near) == lanes(far) == 0


def native_threads():
    return len(os.listdir("/proc/self/task")) - threading.active_count()


async def _come_and_go(ending):
    """In a process of its own, where nothing else opens a descriptor or starts a thread."""
    async with aiordma.listen(port=0, config=over_tcp()) as listener:

        async def pair():
            near = await aiordma.connect("127.0.0.1", listener.port, config=over_tcp())
            return near, await listener.accept()

        for conn in await pair():  # the loop makes what it needs for good
            conn.abort()
        unconnected, threads = open_fds(), native_threads()
        near, far = await pair()
        await until(lambda: open_fds() == unconnected + 4)
        await open_lanes(near, far)
        assert open_fds() >= unconnected + 8
        if ending == "idle":
            await until(lambda: open_fds() == unconnected + 4 and native_threads() == threads)
            assert lanes(near) == lanes(far) == bulk.lane_resets(near, far) == 0
            await open_lanes(far, near)
        await near.aclose() if ending == "aclose" else near.abort()
        await far.wait_closed()
        await near.wait_closed()
        assert lanes(near) == lanes(far) == 0
        await until(lambda: open_fds() == unconnected)  # the listener may be greeting a late lane
        far.abort()
        await until(lambda: native_threads() == threads)


@on_loop("asyncio")
@pytest.mark.parametrize(
    ("ending", "loop"), [("idle", "uvloop"), ("aclose", "trio"), ("abort", "asyncio")]
)
async def test_no_descriptor_or_thread_is_left(ending, loop):
    await in_child(loop, _come_and_go, ending)


@on_loop("uvloop")
@pytest.mark.parametrize(("diallers", "listeners"), [(0, 16), (16, 0), (1, 16), (16, 3)])
async def test_the_smaller_setting_bounds_the_lanes(diallers, listeners):
    """Each socket is capped, so that more would help."""
    configs = over_tcp(tcp_lanes=diallers), over_tcp(tcp_lanes=listeners)
    most = min(diallers, listeners)
    async with proxied(*configs, greet=lambda route: route.slow(40e6)) as (near, far, proxy):
        await check(bulk.write, far, near)
        while len(used(proxy.lanes)) < most:
            await check(bulk.write, near, far, size=16 * MIB)
        await check(bulk.send, near, far)
        assert len(proxy.lanes) == len(used(proxy.lanes)) == most


async def _with_few_descriptors():
    limit = 128
    async with aiordma.listen(port=0, config=over_tcp()) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port, config=over_tcp())
        far = await listener.accept()
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with ExitStack() as files:
            while open_fds() < limit // 2:
                files.enter_context(open(os.devnull))
            files.enter_context(open(os.devnull))
            before = open_fds()
            await bulk.check_together((bulk.write, near, far), (bulk.send, far, near))
            await round_trip(near, far)
            assert lanes(near) == lanes(far) == 0
            await until(lambda: open_fds() == before)
        near.abort()
        far.abort()
        near = await aiordma.connect("127.0.0.1", listener.port, config=over_tcp())
        async with near, await listener.accept() as far:
            await open_lanes(near, far)


@on_loop("asyncio")
async def test_lanes_leave_the_program_half_of_its_descriptors(loop_name):
    await in_child(loop_name, _with_few_descriptors)


def sockets():
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    targets = {os.readlink(link) for link in links if os.path.lexists(link)}
    return {target for target in targets if target.startswith("socket:")}


@on_loop("asyncio")
@pytest.mark.parametrize("caller", ["dialler", "listener"])
async def test_lanes_open_after_the_listener_has_closed(caller, port):
    async with aiordma.listen(port=port, config=over_tcp()) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port, config=over_tcp())
        far = await listener.accept()
    before = sockets()
    async with near, far:
        await open_lanes(*((near, far) if caller == "dialler" else (far, near)))
        await until(lambda: len(sockets() - before) == 2 * lanes(near))  # so none listens


async def _fork_in_mid_transfer():
    async with aiordma.listen(port=0, config=over_tcp()) as listener:
        before = sockets()
        near = await aiordma.connect("127.0.0.1", listener.port, config=over_tcp())
        async with near, await listener.accept() as far:
            await open_lanes(near, far)
            async with background(check, bulk.write, near, far, 1, 32 * MIB) as outcome:
                await until(lambda: far.statistics().bytes_written_by_peer > 4 * MIB)
                ours = sockets() - before
                assert len(ours) >= 8 and not outcome.done()
                if (child := os.fork()) == 0:
                    os._exit(len(sockets() & ours))
                assert os.waitpid(child, 0)[1] == 0
                assert await outcome() is None
            assert bulk.lane_resets(near, far) == 0


@on_loop("asyncio")
async def test_a_forked_child_holds_no_lane(loop_name):
    await in_child(loop_name, _fork_in_mid_transfer)
