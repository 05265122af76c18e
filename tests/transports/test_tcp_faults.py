"""A lane that fails costs no data, and only the frames' socket is vital."""

import math
import random
import socket
import time
from contextlib import suppress

import anyio
import pytest

import aiordma

from ..support import bulk
from ..support.bulk import (
    SIZE,
    check,
    hold_lanes,
    lane_resets,
    lanes,
    on_loop,
    only_one,
    open_lanes,
    proxied,
    same,
    until_holding,
)
from ..support.helpers import KIB, MIB, background, noise, round_trip, until
from ..support.proxy import Route

pytestmark = pytest.mark.anyio
long = pytest.mark.long


@on_loop("uvloop")
@pytest.mark.parametrize("which", ["one", "all"])
@pytest.mark.parametrize("move", [bulk.write, bulk.read, bulk.send_into])
async def test_lanes_that_are_reset_lose_nothing(move, which):
    async with proxied() as (near, far, proxy):
        await open_lanes(near, far)
        held = hold_lanes(proxy, after=100 * KIB)
        async with background(check, move, near, far) as outcome:
            await until_holding(held)
            for lane in [await only_one(held)] if which == "one" else held:
                lane.reset()
            assert await outcome() is None
        assert lane_resets(near, far) >= 1
        await check(move, far, near, 1)


@on_loop("asyncio")
async def test_lanes_that_closed_while_the_loop_was_blocked_have_not_failed():
    async with proxied() as (near, far, proxy):
        await open_lanes(far, near)
        grant = await far.expose(memory := bytearray(SIZE), "w")
        await round_trip(near, far)
        data, idle = noise(SIZE), proxy.open_lanes
        for lane in idle:
            lane.reset()
        while any(lane.is_open for lane in idle):  # the proxy has its own thread
            time.sleep(0.001)
        await near.write(grant.remote, data)
        assert same(memory, data) and lanes(near) >= 2
        assert lane_resets(near) == 0 and near.statistics().lanes_declined is None


@on_loop("asyncio")
async def test_a_transfer_that_fails_costs_the_next_one_no_lane():
    """Both wait for the answer to a fence, and then get their first chunks in one go."""
    torch = pytest.importorskip("torch")
    async with proxied() as (near, far, proxy):
        await open_lanes(near, far)
        memory, tensor = bytearray(SIZE), torch.zeros(SIZE, dtype=torch.uint8)
        first, second = await far.expose(bytearray(SIZE), "w"), await far.expose(memory, "w")
        await round_trip(near, far)
        proxy.frames.hold()
        async with background(near.write, first.remote, noise(SIZE)):
            await bulk.until_quiet(proxy)
        async with background(near.write, first.remote, tensor) as failing:
            await bulk.until_quiet(proxy)
            async with background(near.write, second.remote, noise(SIZE)) as following:
                await bulk.until_quiet(proxy)
                tensor.untyped_storage().resize_(0)
                proxy.frames.release()
                assert isinstance(await failing(), aiordma.AccessError)
                assert await following() is None
        assert same(memory, noise(SIZE)) and lane_resets(near) == 0


@on_loop("asyncio")
async def test_the_frames_socket_serves_if_every_lane_fails_at_work():
    def greet(route):
        if route.number >= 2:
            route.reset(after=100 * KIB)

    async with proxied(greet=greet) as (near, far, proxy):
        await check(bulk.write, near, far)
        assert proxy.lanes[0].was_reset and proxy.frames.passed > SIZE / 2
        assert len(proxy.lanes) < 40  # it does not dial for ever


@on_loop("trio")
@pytest.mark.parametrize("move", [bulk.read, pytest.param(bulk.send, marks=long)])
async def test_a_slow_lane_does_not_hold_up_the_others(move):
    async with proxied() as (near, far, proxy):
        await open_lanes(near, far)
        held = hold_lanes(proxy)
        async with background(check, move, near, far) as outcome:
            slow = await only_one(held)
            before = slow.passed
            slow.slow(10_000)
            slow.release()
            assert await outcome() is None
        assert 0 < slow.passed - before < 128 * KIB and lane_resets(near, far) >= 1


@on_loop("asyncio")
@pytest.mark.parametrize("move", [bulk.write, pytest.param(bulk.read, marks=long)])
async def test_a_lane_that_swallows_everything_is_given_up(move):
    async with proxied() as (near, far, proxy):
        await open_lanes(near, far)
        held = hold_lanes(proxy)
        async with background(check, move, far, near) as outcome:
            hole = await only_one(held)
            assert await outcome() is None
        assert lane_resets(near, far) >= 1
        await until(lambda: any(flow.source_ended for flow in hole.flows))


@on_loop("trio")
@pytest.mark.parametrize("ending", ["reset", "abort", "aclose"])
async def test_a_connection_that_ends_in_mid_transfer_takes_its_lanes_along(ending):
    async with proxied() as (near, far, proxy):
        await open_lanes(near, far)
        held, memory = hold_lanes(proxy, after=100 * KIB), bytearray(SIZE)
        grant = await far.expose(memory, "w")
        async with background(near.write, grant.remote, noise(SIZE)) as writing:
            await until_holding(held)
            if ending == "aclose":
                await far.aclose()
            else:
                proxy.frames.reset() if ending == "reset" else far.abort()
                await far.wait_closed()
            memory[:] = bytes(SIZE)
            assert isinstance(await writing(), aiordma.Error)
        await near.wait_closed()
        assert lanes(near) == lanes(far) == 0
        for lane in held:
            lane.release()
        await until(lambda: not any(route.is_open for route in proxy.routes))
        assert not any(memory[::KIB])


@on_loop("asyncio")
async def test_closing_delivers_messages_whose_lanes_were_reset():
    async def send_and_close():
        async with near:
            for seed in range(2):
                await near.queue("q", bytes).send(noise(SIZE, seed))

    async with proxied() as (near, far, proxy):
        await open_lanes(near, far)
        held = hold_lanes(proxy)
        async with background(send_and_close) as closing:
            await until_holding(held)
            for lane in held:
                lane.reset()
            first, second = [message async for message in far.queue("q", bytes)]
            assert same(first, noise(SIZE)) and same(second, noise(SIZE, 1))
            assert await closing() is None


async def is_turned_away(port, data):
    with socket.create_connection(("127.0.0.1", port)) as sock, suppress(ConnectionError):
        sock.setblocking(False)
        sock.send(data)
        with anyio.move_on_after(5) as scope:  # which is less than `connect_timeout`
            while await anyio.wait_readable(sock) or sock.recv(MIB):
                pass
        return not scope.cancelled_caught
    return True


@on_loop("asyncio")
async def test_a_lane_with_a_wrong_token_is_refused(logs):
    def greet(route):
        if route.number >= 2:
            route.hold()

    async with proxied(greet=greet) as (near, far, proxy):
        async with background(check, bulk.write, near, far) as outcome:
            await until(lambda: proxy.lanes and proxy.lanes[0].held)
            proof = bytearray(proxy.lanes[0].up.opening)
            proof[-8] ^= 1
            assert await is_turned_away(proxy.listener.port, proof) and lanes(far) == 0
            assert ["token" in entry["reason"] for entry in logs()] == [True]
            proxy.greet = Route.release
            for lane in proxy.lanes:
                lane.release()
            assert await outcome() is None
        await until(lambda: lanes(far) >= 2)


@on_loop("asyncio")
async def test_the_first_bytes_of_a_socket_cannot_be_replayed(logs):
    async with proxied() as (near, far, proxy), far.expose(memory := bytearray(SIZE), "w") as grant:
        await near.write(grant.remote, noise(SIZE))
        memory[:] = bytes(SIZE)
        spent = bulk.used(proxy.lanes)[0]
        for route in (proxy.watch, spent):
            assert await is_turned_away(proxy.listener.port, route.up.opening)
        spent.reset()
        await until(lambda: lanes(far) == len(proxy.open_lanes) and not spent.is_open)
        assert await is_turned_away(proxy.listener.port, spent.up.opening)
        assert ["token" in entry["reason"] for entry in logs()] == [True] * 3
        assert not any(memory[::KIB])
        await check(bulk.write, near, far)


async def make_trouble(proxy, chance):
    """A lane's fault comes at a count of bytes, so a fast machine meets as many as a slow one."""

    def afflict(lane):
        after = chance.randrange(3 * MIB)
        lane.release()
        lane.slow(chance.choice([20e6, math.inf, math.inf]))
        lane.reset(after) if chance.random() < 0.25 else lane.hold(after)

    proxy.greet = afflict
    while True:
        await anyio.sleep(chance.random() / 50)
        proxy.frames.hold() if chance.random() < 0.2 else proxy.frames.release()
        for lane in proxy.open_lanes:
            if any(flow.source_ended for flow in lane.flows) and chance.random() < 0.3:
                lane.release()
            elif lane.held and chance.random() < 0.7:
                lane.cut_off_sender() if chance.random() < 0.2 else afflict(lane)


async def overwrite_cancelled_writes(near, far, chance, rounds):
    """Returns the memory, which is still exposed, and what it must hold for good."""
    grant = await far.expose(memory := bytearray(SIZE), "rw")
    for _ in range(rounds):
        source = bytearray(noise(SIZE, chance.random()))
        with anyio.move_on_after(chance.random() / 30):
            await near.write(grant.remote, source)
        await near.write(grant.remote, data := noise(SIZE, chance.random()), notify=1)
        await grant.notified()
        assert same(memory, data)
        with anyio.move_on_after(chance.random() / 30):
            await near.read(grant.remote, source)
        source[:] = bytes(SIZE)
        assert same(await near.read(grant.remote), data) and same(source, bytes(SIZE))
    return memory, data


@on_loop("asyncio")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=long) for seed in range(1, 10))])
async def test_random_faults_under_checked_traffic(seed):
    async def keep_moving(near, far, chance):
        for move in chance.sample(bulk.MOVES, 5):
            await check(move, near, far, chance.random(), chance.choice([64 * KIB, 4 * MIB, SIZE]))

    async with proxied() as (near, far, proxy):
        chances = [random.Random(f"{seed} {task}") for task in range(4)]
        async with background(make_trouble, proxy, chances[0]) as trouble:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_moving, near, far, chances[1])
                tasks.start_soon(keep_moving, far, near, chances[2])
                ends = chances[3].sample([near, far], 2)
                memory, data = await overwrite_cancelled_writes(*ends, chances[3], 3)
            assert not trouble.done()
        proxy.greet = Route.release
        proxy.frames.release()
        await bulk.release_late(proxy.open_lanes, near, far)
        assert same(memory, data) and lane_resets(near, far) >= 1
