"""Mixed traffic with peers that are killed and restarted, and many idle connections and queues.

AIORDMA_TEST_SOAK_SECONDS makes the first go on for that long.
"""

import ctypes
import gc
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
from collections import Counter
from functools import partial

import anyio
import pytest

import aiordma
from aiordma import rpc
from aiordma._rdma.regions import finish_unpinning

from ..support import traffic
from ..support.helpers import MIB, SLOW, open_fds, until

pytestmark = pytest.mark.anyio
SECONDS = float(os.environ.get("AIORDMA_TEST_SOAK_SECONDS", 0))
ROUNDS = (1, 2) if SLOW else (2, 6)  # at least, of two peers each: to warm up, and to measure


def holdings():
    gc.collect()
    finish_unpinning()
    ctypes.CDLL(None).malloc_trim(0)  # or what is free, and only kept for reuse, would count
    with open("/proc/self/statm") as pages:
        resident = int(pages.read().split()[1]) * resource.getpagesize()
    held = {"fds": open_fds(), "pinned": aiordma.statistics().pinned_bytes}
    for kind in ("qp", "mr", "cq") if shutil.which("rdma") and SLOW else ():
        listing = subprocess.check_output(["rdma", "resource", "show", kind], text=True)
        # The kernel lists a region under the thread that pinned it, so count the whole VM's.
        held[kind] = listing.count(" mrn " if kind == "mr" else f" pid {os.getpid()} ")
    return held | {"threads": threading.active_count(), "resident": resident}


def gains(first, last):
    allowed = Counter(first) + Counter(resident=8 * MIB)
    return Counter(last) - allowed


def live_objects():
    """Those of the library's classes. They show a leak that is too small for the memory to."""
    kinds = map(type, gc.get_objects())
    return Counter(kind for kind in kinds if str(kind.__module__).startswith("aiordma"))


@pytest.mark.timeout(SECONDS + 400)
@pytest.mark.transports("shm", "tcp", "verbs")
async def test_peers_come_and_go_and_nothing_is_lost_or_left(spawn):
    chance, totals, spawning = random.Random(0), {"peers": 0, "exchanges": 0}, anyio.Lock()

    async def one_life():
        async with spawning:
            peer = await spawn(traffic.keep_busy)
        counter, enough = [0], chance.randint(3, 12) * (1 if SLOW else 10)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(traffic.serve, peer.conn, counter)
            await until(lambda: counter[0] >= enough or not peer.conn.is_connected)
            if not totals["peers"] and peer.conn.transport == "verbs":
                assert all(holdings().values()), "the counts that must stay flat do count"
            peer.signal(signal.SIGKILL)
        assert await peer.exit_code() == -signal.SIGKILL, "the peer saw something wrong"
        spawn.forget(peer)
        totals["peers"] += 1
        totals["exchanges"] += counter[0]

    async def phase(rounds, seconds):
        async def lives(end):
            for _ in range(rounds):
                await one_life()
            while anyio.current_time() < end:
                await one_life()

        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(lives, anyio.current_time() + seconds)
        await anyio.wait_all_tasks_blocked()

    await phase(ROUNDS[0], SECONDS / 5)
    first, objects = holdings(), live_objects()
    await phase(ROUNDS[1], SECONDS * 4 / 5)
    # What a peer was copying as it died is let go by a thread, which may not have run yet.
    with anyio.move_on_after(30):
        await until(lambda: not gains(first, holdings()))
    print(totals, first, last := holdings())
    assert gains(first, last) == {}
    grown = live_objects() - objects
    assert all(count < 2 * ROUNDS[1] for count in grown.values()), "each peer left some behind"


@pytest.mark.timeout(SECONDS * 2 + 240)
@pytest.mark.transports("shm", "tcp", "verbs")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_thousand_connections_and_a_thousand_queues(configure):
    count = 30 if SLOW and not SECONDS else 1000
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    before, config, service = open_fds(), configure(), rpc.Service()
    service.handle(traffic.ECHO)(traffic.echo)
    async with aiordma.serve(service, port=0, config=config) as server:
        dial = partial(aiordma.connect, "127.0.0.1", server.port, config=config)
        first, *idle = conns = [await dial() for _ in range(count)]
        for conn in conns:
            assert await rpc.Client(conn).call(traffic.ECHO, conn.id.encode()) == conn.id.encode()
        await anyio.wait_all_tasks_blocked()
        wakeups = sum(conn.statistics().wakeups for conn in idle)
        for number in range(1000):
            await first.queue(str(number), int).send(number)
        for number in reversed(range(1000)):
            assert await server.connections[first.id].queue(str(number), int).recv() == number
        assert sum(conn.statistics().wakeups for conn in idle) == wakeups
        for conn in conns:
            await conn.aclose()
    await until(lambda: open_fds() <= before)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
