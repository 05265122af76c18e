"""Pools of workers that come, go and fail."""

import signal
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial

import anyio
import pytest

import aiordma
from aiordma import rpc
from aiordma._base.backoff import Backoff

from ..support import workers
from ..support.helpers import background, noise, reserved_port, scaled, until
from ..support.workers import BYTES, HOLD, HOLD_AGAIN, WHO, Stall

pytestmark = pytest.mark.anyio


@pytest.fixture
async def start(configure):
    """Serves a `Stall`, which gets `.server` and `.address`."""
    async with AsyncExitStack() as stack:

        async def start(name, labels=(), port=None):
            port = port or stack.enter_context(reserved_port())  # pools dial it after a shutdown
            stall = Stall(name, labels)
            serving = aiordma.serve(stall.service, port=port, config=configure())
            stall.server = await stack.enter_async_context(serving)
            stall.address = f"127.0.0.1:{stall.server.port}"
            return stall

        yield start


@pytest.fixture
def pool_of(configure):
    return lambda *stalls, **options: rpc.Pool(
        [stall.address for stall in stalls], config=configure(), **options
    )


def states(pool):
    return [worker.state for worker in pool.workers]


def crash(stall):
    for conn in stall.server.connections.values():
        conn.abort()


@pytest.mark.sample
async def test_calls_go_by_label_to_the_least_busy(start, pool_of, transport):
    a, b, c = await start("a", ["x"]), await start("b", ["x"]), await start("c", ["y"])
    async with pool_of(a, b, c) as pool:
        assert states(pool) == ["connecting"] * 3
        assert await pool.call(WHO, None, label="y") == "c"
        await pool.wait_ready(count=3)
        chosen = Counter([await pool.call(WHO, None, label="x") for _ in range(6)])
        assert chosen == {"a": 3, "b": 3}
        async with background(partial(pool.call, HOLD, "k", label="x")):
            await until(lambda: a.started or b.started)
            idle = "b" if a.started else "a"
            assert {await pool.call(WHO, None, label="x") for _ in range(4)} == {idle}
            assert sorted(worker.in_flight for worker in pool.workers) == [0, 0, 1]
        assert (pool.workers[2].labels, pool.workers[2].transport) == ({"y"}, transport)
        with pytest.raises(rpc.Unavailable, match=r"label 'z'.*labels \['y'\]"):
            await pool.call(WHO, None, label="z")


async def test_labels_change_while_a_worker_runs(start, pool_of):
    a, b = await start("a", ["x"]), await start("b")
    load = rpc.Method("load", str, None)

    @b.service.handle(load, threads=1)
    def in_a_thread(label):
        b.service.labels = [label]

    async with pool_of(b) as pool:
        await pool.call(load, "x")
        assert pool.workers[0].labels == {"x"}
        await pool.add(a.address)
        for _ in range(2):  # whichever is next, the pool has not heard yet
            a.service.labels = []
            assert await pool.call(WHO, None, label="x") == "b"
            a.service.labels = ["x"]
            await pool.wait_ready("x", count=2)


@pytest.mark.parametrize("method", [HOLD, HOLD_AGAIN], ids=["once", "idempotent"])
@pytest.mark.parametrize("fault", ["crash", "hang"])
async def test_a_call_that_may_have_run_is_retried_only_if_idempotent(
    start, pool_of, method, fault
):
    a, b = await start("a"), await start("b")
    b.release("k")
    async with pool_of(a) as pool:
        await pool.wait_ready()
        await pool.add(b.address)
        pool._roster.attempt_timeout = 0.05 if fault == "hang" else None
        async with background(pool.call, method, "k") as outcome:
            await until(lambda: a.started or outcome.done())  # it may expire on the way
            pool._roster.attempt_timeout = None  # a slow machine must not fail the second attempt
            if fault == "crash":
                crash(a)
            result = await outcome()
    if method.idempotent:
        assert result == "b"
    else:
        assert type(result) is (TimeoutError if fault == "hang" else aiordma.BrokenError)
        assert b.started == []


async def test_the_error_of_a_call_that_may_have_run_is_never_unavailable(start, pool_of):
    a = await start("a")
    async with pool_of(a, attempt_timeout=0.01) as pool:
        with pytest.raises(TimeoutError):
            await pool.call(HOLD_AGAIN, "k")
        with pytest.raises(rpc.RemoteError, match="UnknownMethod"):
            pool._roster.attempt_timeout = None
            await pool.call(rpc.Method("gone", None, None, idempotent=True), None)


async def test_a_worker_is_dialled_again_after_its_restart(start, pool_of, logs):
    a = await start("a", ["old"])
    async with pool_of(a) as pool:
        await pool.wait_ready()
        await a.server.shutdown()
        await until(lambda: "refused" in (pool.workers[0].error or ""))
        assert states(pool) == ["down"]
        with pytest.raises(rpc.Unavailable, match="is down, with cannot connect"):
            await pool.call(WHO, None)
        await start("again", ["new"], a.server.port)
        await pool.wait_ready("new")
        assert await pool.call(WHO, None) == "again"
    assert [entry["event"] for entry in logs()] == ["a worker is down"]


async def test_backoff_grows_with_jitter_up_to_a_limit():
    backoff = Backoff()
    delays = [backoff.next_delay(was_connected=False) for _ in range(12)]
    assert delays[0] <= 0.05 and delays[:7] == sorted(delays[:7])
    assert all(2.5 <= delay <= 5 for delay in delays[8:]) and len(set(delays)) == 12


async def test_a_graceful_shutdown_under_load_fails_no_call(start, pool_of):
    stalls, calls = [await start(name) for name in "abcd"], [0]

    async def keep_calling(size):
        while len(stalls) > 1 or calls[0] < scaled(300):
            assert await pool.call(BYTES, noise(size)) == noise(size)
            calls[0] += 1

    async with pool_of(*stalls) as pool, anyio.create_task_group() as tasks:
        await pool.wait_ready(count=4)
        for size in (1, 2, 3, 4, 5000, 100_000, 300_000):
            tasks.start_soon(keep_calling, size)
        while len(stalls) > 1:
            await until(lambda enough=calls[0] + 10: calls[0] > enough)
            await stalls[-1].server.shutdown(200)
            stalls.pop()


async def test_a_removed_worker_finishes_its_calls(start, pool_of):
    a = await start("a")
    async with pool_of(a) as pool, background(pool.call, HOLD, "k") as running:
        await until(lambda: a.started)
        removed = pool.remove(a.address)
        assert states(pool) == ["draining"]
        with pytest.raises(rpc.Unavailable):
            await pool.call(WHO, None)
        a.release("k")
        assert await running() == "a"
        await removed
        assert pool.workers == []
        with pytest.raises(KeyError, match="no worker"):
            pool.remove(a.address)


async def test_leaving_a_pool_ends_its_calls_and_wraps_no_error(start, pool_of):
    a = await start("a")
    pool = await pool_of(a).__aenter__()
    async with background(pool.call, HOLD, "k") as running:
        await until(lambda: a.started)
        await pool.__aexit__(None)
        assert type(await running()) is aiordma.ClosedError
    await until(lambda: not a.server.connections)
    with pytest.raises(KeyError):
        async with pool_of(a) as pool:
            raise KeyError
    with pytest.raises(aiordma.ClosedError, match="pool is closed"):
        await pool.call(WHO, None)


async def test_a_worker_joins_and_rejoins_a_restarted_controller(configure, port):
    stall, config = Stall("joiner", ["x"]), configure()
    async with background(partial(stall.service.join, f"127.0.0.1:{port}", config=config)) as join:
        for last in (False, True):
            async with rpc.Pool() as pool, aiordma.serve(pool.admit, port=port, config=config):
                await pool.wait_ready("x")
                assert await pool.call(WHO, None, label="x") == "joiner"
                if last:
                    await stall.service.shutdown(200)
                    assert await join() is None
                    await until(lambda: not pool.workers)


async def test_joining_with_the_wrong_secret_raises(configure):
    async with rpc.Pool() as pool:
        async with aiordma.serve(pool.admit, port=0, config=configure(secret="a")) as server:
            with pytest.raises(aiordma.AuthError):
                await rpc.Service().join(f"127.0.0.1:{server.port}", config=configure(secret="b"))


async def test_a_peer_that_runs_no_service_is_shown_as_down(configure):
    async with aiordma.serve(aiordma.Connection.wait_closed, port=0, config=configure()) as server:
        pool = rpc.Pool(config=configure())
        async with pool, aiordma.connect("127.0.0.1", server.port, config=configure()) as conn:
            pool._config = configure(connect_timeout=0.01)
            member = rpc._member.Member("silent")
            assert not await pool._attend(member, conn)
            assert (member.state, member.error) == (
                "down",
                "it does not run an aiordma.rpc.Service",
            )


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_pool_gets_past_a_killed_or_stopped_process(spawn, start, pool_of, fault):
    peer, spare = await spawn(workers.work), await start("spare")
    spare.release("k")
    async with pool_of(attempt_timeout=2 if fault == signal.SIGSTOP else None) as pool:
        async with background(pool.admit, peer.conn):
            await pool.wait_ready()
            await pool.add(spare.address)
            async with background(pool.call, HOLD_AGAIN, "k") as outcome:
                await peer.said()
                peer.signal(fault)
                assert await outcome() == "spare"
            assert {await pool.call(WHO, None) for _ in range(4)} == {"spare"}
