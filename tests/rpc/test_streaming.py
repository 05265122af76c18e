"""Streams of replies, on one connection and through a pool."""

import itertools
import threading
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import rpc
from aiordma.rpc._wire import ITEMS_AHEAD, MAX_CALLS

from ..support.helpers import KIB, SLOW, background, round_trip, until

pytestmark = pytest.mark.anyio
on_one_transport = pytest.mark.transports("shm")

COUNT = rpc.Stream("count", int, int)
COUNT_AGAIN = rpc.Stream("count again", int, int, idempotent=True)
PING = rpc.Method("ping", None, str)
ENDLESS, FAILS, HANGS = -1, -2, -3


class Counter:
    """A service that counts up to its request, or as one of the three above says."""

    def __init__(self, threads=0, name="pong", **options):
        self.service, self.yielded, self.started, self.ended = rpc.Service(**options), 0, 0, 0
        for method in (COUNT, COUNT_AGAIN):
            self.service.handle(method, threads=threads)(self.plain if threads else self.count)

        @self.service.handle(PING)
        async def ping(_):
            return name

    def plain(self, request):
        self.started += 1
        try:
            for number in itertools.count() if request == ENDLESS else range(abs(request)):
                self.yielded += 1
                yield number
            if request == FAILS:
                raise KeyError("as asked")
        finally:
            self.ended += 1

    async def count(self, request):
        numbers = self.plain(request)
        try:
            if request == HANGS:
                self.started += 1
                await anyio.sleep_forever()
            for number in numbers:
                yield number
        finally:
            numbers.close()


@asynccontextmanager
async def client_of(service, pair):
    async with background(service, pair[1]):
        yield rpc.Client(pair[0])


async def read(stream):
    async with stream as items:
        return [item async for item in items]


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.sample
async def test_items_come_in_order_and_then_the_handlers_error(pair, threads):
    async with client_of(Counter(threads).service, pair) as client:
        for count in (0, 1, 10 if threads else 3 * ITEMS_AHEAD):
            assert await read(client.stream(COUNT, count)) == list(range(count))
        async with client.stream(COUNT, FAILS) as items:
            assert [await anext(items), await anext(items)] == [0, 1]
            with pytest.raises(rpc.RemoteError, match=r"KeyError.*as asked"):
                await anext(items)
        await round_trip(*pair)
        assert pair[0].statistics().queues == 3  # the calls', the answers' and the round trip's


@pytest.mark.parametrize("threads", [0, 1])
@on_one_transport
async def test_a_stopped_reader_holds_up_only_its_own_handler(pair, threads):
    counter = Counter(threads)
    async with client_of(counter.service, pair) as client:
        async with client.stream(COUNT, ENDLESS) as items:
            await until(lambda: counter.yielded > ITEMS_AHEAD)
            assert await read(client.stream(COUNT, 3)) == [0, 1, 2]
            assert await client.call(PING, None) == "pong"
            assert counter.yielded == ITEMS_AHEAD + 1 + 3 and await anext(items) == 0
        await until(lambda: counter.ended == 2)
        with pytest.raises(aiordma.ClosedError):
            await anext(items)


@pytest.mark.parametrize("threads", [0, 1])
async def test_a_handler_may_refill_what_it_has_yielded(pair, threads):
    method, service = rpc.Stream("fill", np.ndarray, np.ndarray), rpc.Service()
    shared = np.empty(300 * KIB if SLOW else 1500 * KIB, "u1")

    def fill(request):
        for number in range(4):
            shared[:] = request[-1] + number
            yield shared

    async def fill_on_the_loop(request):
        for item in fill(request):
            yield item

    async def check(first):
        items = await read(client.stream(method, np.full(100 * KIB, first, "u1")))
        assert [np.unique(item).tolist() for item in items] == [[first + n] for n in range(4)]

    service.handle(method, threads=threads)(fill if threads else fill_on_the_loop)
    async with client_of(service, pair) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(check, 10)
        tasks.start_soon(check, 20)


@on_one_transport
async def test_a_generators_clean_up_is_not_cut_short(pair):
    method, service, steps = rpc.Stream("tidy", None, int), rpc.Service(), []

    @service.handle(method)
    async def tidy(_):
        try:
            while True:
                yield 0
        finally:
            with anyio.CancelScope(shield=True):  # which does not stop asyncio's `task.cancel()`
                await round_trip(*pair)
            steps.append("done")

    async with client_of(service, pair) as client:
        async with client.stream(method, None) as items:
            await anext(items)
        await until(lambda: steps)


@on_one_transport
async def test_a_timeout_covers_all_the_items(pair):
    counter = Counter()
    async with client_of(counter.service, pair) as client:
        for request, timeout in (HANGS, 0.05), (ENDLESS, 0.05), (1, 0):
            with pytest.raises(TimeoutError, match="'count' in time"):
                await read(client.stream(COUNT, request, timeout=timeout))
        await until(lambda: not client._caller.pending)


@on_one_transport
async def test_a_stream_that_is_cut_short_never_looks_complete(pair):
    counter = Counter()
    async with client_of(counter.service, pair) as client, client.stream(COUNT, ENDLESS) as items:
        await until(lambda: counter.yielded > ITEMS_AHEAD)
        await pair[1].aclose()
        assert [await anext(items) for _ in range(ITEMS_AHEAD)] == list(range(ITEMS_AHEAD))
        with pytest.raises(aiordma.BrokenError):
            await anext(items)


@on_one_transport
async def test_streams_leave_the_places_of_calls_and_stop_at_max_queues(make_pair):
    most = 2 * MAX_CALLS + 8
    pair = await make_pair(max_queues=most + 16)
    async with client_of(Counter().service, pair) as client:
        for _ in range(2):  # the second time, the first streams' queues are still being closed
            async with AsyncExitStack() as stack:
                for _ in range(most):
                    await stack.enter_async_context(client.stream(COUNT, HANGS))
                assert await client.call(PING, None) == "pong"
                with pytest.raises(rpc.Unavailable, match="max_queues"):
                    await read(client.stream(COUNT, 1))


@on_one_transport
async def test_busy_streams_take_turns_with_a_call(pair):
    counter, streams = Counter(), 100

    async def drain():
        async with client.stream(COUNT, ENDLESS) as items:
            async for _ in items:
                pass

    async with client_of(counter.service, pair) as client, anyio.create_task_group() as tasks:
        for _ in range(streams):
            tasks.start_soon(drain)
        await until(lambda: counter.started == streams)
        before = counter.yielded
        await client.call(PING, None)
        assert counter.yielded - before < streams * 64 / 2
        tasks.cancel_scope.cancel()


@on_one_transport
async def test_mistakes_are_named(pair):
    service = Counter().service
    with pytest.raises(TypeError, match="must be a generator"):
        service.handle(rpc.Stream("other", int, int))(anyio.sleep)
    with pytest.raises(TypeError, match="plain function with threads"):
        service.handle(rpc.Stream("other", int, int))(Counter().plain)
    async with client_of(service, pair) as client:
        with pytest.raises(TypeError, match="pass it to `stream`"):
            await client.call(COUNT, 1)
        with pytest.raises(TypeError, match="pass it to `call`"):
            client.stream(PING, None)
        with pytest.raises(RuntimeError, match="async with"):
            await anext(client.stream(COUNT, 1))
        with pytest.raises(rpc.RemoteError, match="no stream 'ping'"):
            await read(client.stream(rpc.Stream("ping", None, str), None))
        with pytest.raises(aiordma.MessageError, match="an item of 'count' is not of its type"):
            await read(client.stream(rpc.Stream("count", int, str), 1))
        with pytest.raises(rpc.RemoteError, match="the request of 'count' is not of its type"):
            await read(client.stream(rpc.Stream("count", str, int), "three"))


@pytest.fixture
async def serve(configure):
    async with AsyncExitStack() as stack:

        async def serve(counter, port=0):
            serving = aiordma.serve(counter.service, port=port, config=configure())
            counter.server = await stack.enter_async_context(serving)
            return f"127.0.0.1:{counter.server.port}"

        yield serve


@on_one_transport
async def test_a_pool_moves_a_stream_only_before_its_first_item(serve, configure):
    counters = Counter(), Counter()

    def crash_the_busy_one():
        busy = max(counters, key=lambda each: each.started)
        busy.started = 0
        for conn in busy.server.connections.values():
            conn.abort()

    async with rpc.Pool([await serve(each) for each in counters], config=configure()) as pool:
        for method, request, moves in (
            (COUNT, HANGS, 0),
            (COUNT_AGAIN, ENDLESS, 0),
            (COUNT_AGAIN, HANGS, 1),
        ):
            await pool.wait_ready(count=2)
            async with background(read, pool.stream(method, request)) as reading:
                await until(lambda: any(each.started for each in counters))
                await until(lambda r=request: r == HANGS or sum(c.yielded for c in counters) > 300)
                crash_the_busy_one()
                if moves:
                    await until(lambda: any(each.started for each in counters))
                else:
                    assert isinstance(await reading(), aiordma.BrokenError)
                    assert not any(each.started for each in counters)
        await until(lambda: not any(worker.in_flight for worker in pool.workers))


@on_one_transport
async def test_attempt_timeout_is_for_the_first_item(serve, configure):
    async with rpc.Pool([await serve(Counter())], attempt_timeout=1, config=configure()) as pool:
        async with pool.stream(COUNT, 2) as items:
            with pytest.raises(TimeoutError):
                await read(pool.stream(COUNT, HANGS))
            assert [item async for item in items] == [0, 1]


@on_one_transport
async def test_waiting_for_a_worker_that_is_not_up_yet(serve, configure, port):
    address = f"127.0.0.1:{port}"
    with pytest.raises(aiordma.ConnectError, match=r"refused.*tried for connect_timeout"):
        await aiordma.connect(address, config=configure(connect_timeout=0.2), wait_for_ready=True)
    async with rpc.Pool([address], config=configure()) as pool:
        with pytest.raises(TimeoutError, match="is down"):
            await pool.call(PING, None, timeout=0.2, wait_for_ready=True)
        dial = partial(aiordma.connect, address, config=configure(), wait_for_ready=True)
        async with (
            background(partial(pool.call, PING, None, wait_for_ready=True)) as calling,
            background(read, pool.stream(COUNT, 2, wait_for_ready=True)) as reading,
            background(dial) as dialling,
        ):
            await anyio.wait_all_tasks_blocked()
            await serve(Counter(), port)
            assert (await calling(), await reading()) == ("pong", [0, 1])
            await (await dialling()).aclose()


async def test_max_calls_counts_over_connections_and_takes_no_large_request_in(make_pair):
    hold, service, release = rpc.Method("hold", bytes, int), rpc.Service(max_calls=1), anyio.Event()
    first, second, entered, large = await make_pair(), await make_pair(), [], bytes(200 * KIB)

    @service.handle(hold)
    async def held(request):
        entered.append(None)
        await release.wait()
        return len(request)

    async with client_of(service, first) as one, client_of(service, second) as other:
        async with background(one.call, hold, large) as holding:
            await until(lambda: entered)
            with pytest.raises(rpc.Unavailable, match=r"max_calls \(1\)"):
                await other.call(hold, large)
            assert second[0].statistics().bytes_sent < KIB
            release.set()
            assert await holding() == await other.call(hold, large) == len(large)


@on_one_transport
async def test_a_waiting_stream_gets_the_place_that_another_leaves(serve, configure):
    counter = Counter(max_calls=1)
    async with (
        rpc.Pool([await serve(counter)], config=configure()) as pool,
        AsyncExitStack() as first,
    ):
        await anext(await first.enter_async_context(pool.stream(COUNT, ENDLESS)))
        assert await pool.call(PING, None) == "pong"
        with pytest.raises(rpc.Unavailable, match="max_calls"):
            await read(pool.stream(COUNT, 1))
        async with background(read, pool.stream(COUNT, 1, wait_for_ready=True)) as reading:
            await pool.call(PING, None)
            await first.aclose()
            assert await reading() == [0]


@on_one_transport
async def test_an_initializer_runs_once_in_each_of_the_handlers_threads(pair):
    method, service = rpc.Method("where", bool, int), rpc.Service()
    initialized, both = [], threading.Barrier(2)
    started, stopped = threading.Event(), threading.Event()

    @service.handle(
        method, threads=2, initializer=lambda: initialized.append(threading.get_ident())
    )
    def where(until_cancelled):
        assert rpc.context().connection is pair[1]
        if not until_cancelled:
            both.wait(60)
            return threading.get_ident()
        started.set()
        with suppress(BaseException):
            while not stopped.wait(0.001):
                anyio.from_thread.check_cancelled()
        stopped.set()

    async def call():
        seen.add(await client.call(method, False))

    async with client_of(service, pair) as client:
        seen = set()
        async with anyio.create_task_group() as tasks:
            for _ in range(6):
                tasks.start_soon(call)
        assert sorted(seen) == sorted(initialized) and len(seen) == 2
        while not started.is_set():  # a call that expires on the way never runs
            with pytest.raises(TimeoutError):
                await client.call(method, True, timeout=0.05)
        await until(stopped.is_set)
