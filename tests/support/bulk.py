"""Bulk data over TCP: each way to move it, and a connection whose sockets pass a proxy."""

import random
from contextlib import asynccontextmanager
from itertools import pairwise

import anyio
import numpy as np
import pytest

import aiordma

from .helpers import KIB, MIB, background, noise, round_trip, until
from .proxy import Proxy

SIZE = 6 * MIB  # which is bulk on any link
PAGE = 16 * KIB


def on_loop(usual):
    """The test meets the other loops only in the whole matrix."""
    loops = ["asyncio", "uvloop", "trio"]
    cases = [pytest.param(loop, marks=[] if loop == usual else pytest.mark.long) for loop in loops]
    return pytest.mark.parametrize("anyio_backend", cases, indirect=True)


def over_tcp(**settings):
    return aiordma.Config(transports="tcp", **settings)


def same(first, second):
    """So that pytest does not work out how megabytes differ."""
    return bytes(first) == bytes(second)


@asynccontextmanager
async def proxied(config=None, listeners_config=None, **options):
    """Gives the dialling end, the listening end, and the `Proxy`, which has the `listener`."""
    config = config or over_tcp()
    async with aiordma.listen(port=0, config=listeners_config or config) as listener:
        with Proxy(listener.port, **options) as proxy:
            proxy.listener = listener
            near = await aiordma.connect("127.0.0.1", proxy.port, config=config)
            far = await listener.accept()
            try:
                yield near, far, proxy
            finally:
                near.abort()
                far.abort()


def lanes(conn):
    return conn.statistics().lanes


def lane_resets(*ends):
    return sum(conn.statistics().lane_resets for conn in ends)


def used(routes):
    return [route for route in routes if route.passed > 64 * KIB]


async def open_lanes(near, far):
    await check(write, near, far, size=4 * MIB)
    await until(lambda: lanes(near) == lanes(far) >= 2)


def hold_lanes(proxy, after=0):
    """Those that are open now. Later ones work."""
    held = proxy.open_lanes
    for lane in held:
        lane.hold(after)
    return held


async def until_holding(routes):
    await until(lambda: any(route.held > 64 * KIB for route in routes))


async def until_quiet(proxy):
    """For when no event tells that each side has sent all that it may."""
    ticks = proxy.quiet_ticks
    await until(lambda: proxy.quiet_ticks > ticks + 5)


async def only_one(held):
    """Once one of them holds bytes, release the others. Not every open lane need be in use."""
    await until_holding(held)
    kept = max(held, key=lambda route: route.held)
    for route in set(held) - {kept}:
        route.release()
    return kept


async def release_late(routes, near, far):
    """Returns once the receiver has read what was held, or has closed the socket instead."""
    for route in routes:
        route.cut_off_sender()
        route.release()
    await until(lambda: not any(route.is_open for route in routes))
    await round_trip(near, far)


async def cancel_once_held(routes, call, *arguments):
    async with background(call, *arguments) as outcome:
        await until_holding(routes)
        assert not outcome.done()


async def check(move, near, far, seed=0, size=SIZE):
    assert same(await move(near, far, noise(size, seed)), noise(size, seed)), move.__name__


async def check_together(*calls):
    async with anyio.create_task_group() as tasks:
        for seed, (move, near, far) in enumerate(calls):
            tasks.start_soon(check, move, near, far, seed)


# Each of these moves `data` by a call at `near`, and returns what had arrived when that ended.


async def write(near, far, data):
    async with far.expose(memory := bytearray(len(data)), "w") as grant:
        await near.write(grant.remote, data)
        return bytes(memory)


async def read(near, far, data):
    async with far.expose(data, "r") as grant:
        return bytes(await near.read(grant.remote))


def _shuffled_pages(data):
    order = random.Random(0).sample(range(len(data) // PAGE), len(data) // PAGE)
    return order, np.frombuffer(data, "u1").reshape(-1, PAGE)[order]


async def write_pages(near, far, data):
    order, shuffled = _shuffled_pages(data)
    async with far.expose(memory := bytearray(len(data)), "w") as grant:
        await near.write_pages(grant.remote, shuffled, list(enumerate(order)), PAGE)
        return bytes(memory)


async def read_pages(near, far, data):
    order, shuffled = _shuffled_pages(data)
    async with far.expose(shuffled, "r") as grant:
        into = bytearray(len(data))
        return bytes(await near.read_pages(grant.remote, into, np.c_[order, : len(order)], PAGE))


def _parts(data, count):
    cuts = sorted(random.Random(count).sample(range(len(data)), count - 1))
    return [bytearray(data[start:end]) for start, end in pairwise([0, *cuts, len(data)])]


async def write_lists(near, far, data):
    async with far.expose(parts := _parts(bytes(len(data)), 3000), "w") as grant:
        await near.write(grant.remote, _parts(data, 7))
        return b"".join(parts)


async def read_lists(near, far, data):
    async with far.expose(_parts(data, 7), "r") as grant:
        return b"".join(await near.read(grant.remote, _parts(bytes(len(data)), 3000)))


async def _pass(near, far, name, kind, message, into=None):
    async with background(near.queue(name, kind).send, message) as sent:
        arrived = await far.queue(name, kind).recv(into=into)
        assert await sent() is None
    return arrived


async def send(near, far, data):
    return await _pass(near, far, "bytes", bytes, data)


async def send_into(near, far, data):
    await _pass(near, far, "into", bytes, data, into := bytearray(len(data)))
    return into


async def send_array(near, far, data):
    return await _pass(near, far, "array", np.ndarray, np.frombuffer(data, "f4").reshape(4, -1))


async def send_dict(near, far, data):
    arrays = {str(index): np.frombuffer(part, "u1") for index, part in enumerate(_parts(data, 40))}
    return b"".join((await _pass(near, far, "dict", dict[str, np.ndarray], arrays)).values())


MOVES = [write, read, write_pages, read_pages, write_lists, read_lists]
MOVES += [send, send_into, send_array, send_dict]
