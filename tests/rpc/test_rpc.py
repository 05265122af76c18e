"""One client and one service."""

import asyncio
import contextvars
import gc
import itertools
import signal
import sys
import threading
import uuid
import weakref
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Annotated

import anyio
import numpy as np
import pytest
import trio

import aiordma
from aiordma import rpc

from ..support import workers
from ..support.helpers import KIB, LARGE, SLOW, background, cancellers, filled, noise, scaled, until
from ..support.workers import ANYTHING, BYTES, ECHO, HOLD, WHO, Job, Stall

pytestmark = pytest.mark.anyio


@pytest.fixture
def served(configure):
    @asynccontextmanager
    async def served(service, **settings):
        config = configure(**settings)
        async with (
            aiordma.serve(service, port=0, config=config) as server,
            aiordma.connect("127.0.0.1", server.port, config=config) as conn,
        ):
            client = rpc.Client(conn)
            client.conn, client.server = conn, server
            yield client

    return served


def service_of(method, handler, **options):
    service = Stall().service
    service.handle(method, **options)(handler)
    return service


async def despite(wait):
    """Ignore a cancellation, of either kind."""
    with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
        return await wait()
    await wait()


async def settled(client):
    """Every call has been answered, and every queue of a large payload is freed at both ends."""
    ends = client.conn, *client.server.connections.values()
    await until(lambda: not client._caller.pending)
    await until(lambda: all(conn.statistics().queues == 2 for conn in ends))


@pytest.mark.sample
async def test_requests_and_replies_of_every_size_come_back_whole(served):
    async with served(Stall().service) as client:
        for size in (0, 1, 63 * KIB, 64 * KIB, 65 * KIB, LARGE):
            data = noise(size, size)
            assert await client.call(BYTES, data) == data
            reply = await client.call(ECHO, Job("é", np.frombuffer(data, "u1"), data[:9]))
            assert (reply.name, reply.data.tobytes(), reply.blob) == ("é", data, data[:9])
            assert reply.data.flags.writeable
            assert (await client.call(ECHO, Job("", blob=data))).blob == data
        for buffer in (np.arange(3), memoryview(b"strided")[::2]):
            assert await client.call(BYTES, buffer) == buffer.tobytes()
        assert await client.call(BYTES, filled(b"a Buffer")) == b"a Buffer"
        assert await client.call(ANYTHING, {"x": np.float32(0.5)}) == {"x": 0.5}
        await settled(client)


@pytest.mark.transports("shm", "tcp")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_200_mb_each_way(served):
    data = np.frombuffer(noise(200_000_000), "u1")
    async with served(Stall().service) as client:
        assert np.array_equal((await client.call(ECHO, Job("", data))).data, data)


async def test_types_are_those_of_a_queue(served):
    method = rpc.Method("typed", tuple[uuid.UUID, frozenset[int]], aiordma.RemoteBuffer)
    memory, request = bytearray(b"granted"), (uuid.UUID(int=7), frozenset({1}))

    async def grant(got):
        assert got == request
        return (await rpc.context().connection.expose(memory, "r")).remote

    async with served(service_of(method, grant)) as client:
        assert await client.conn.read(await client.call(method, request)) == b"granted"


async def test_a_wrong_type_is_refused_at_any_size(served):
    with pytest.raises(TypeError, match="Lock is not a Struct"):
        rpc.Method("nested", list[asyncio.Lock | None], None)
    async with served(Stall().service) as client:
        for size in (1, 100 * KIB):
            with pytest.raises(aiordma.MessageError, match="expected Job, got dict"):
                await client.call(ECHO, {"name": "x" * size})


async def test_calls_answer_in_any_order_and_their_number_is_bounded(served):
    stall, done = Stall(), []

    async def call(key):
        await client.call(HOLD, key)
        done.append(key)

    async with served(stall.service) as client, anyio.create_task_group() as tasks:
        for number in range(260):
            tasks.start_soon(call, str(number))
        await until(lambda: len(stall.started) >= 256)
        stall.release(last := stall.started[255])
        await until(lambda: len(stall.started) > 256)
        assert (done, len(stall.started)) == ([last], 257)
        for number in range(260):
            stall.release(str(number))
    assert len(set(done)) == 260


async def test_concurrent_arrays_are_not_mixed_up(served):
    async def call(number):
        data = np.full(number * 997 % (80 * KIB), number, "u1")
        assert np.array_equal((await client.call(ECHO, Job("", data))).data, data)

    async with served(Stall().service) as client:
        async with anyio.create_task_group() as tasks:
            for number in range(scaled(250)):
                tasks.start_soon(call, number)
        await settled(client)


async def test_a_large_call_does_not_hold_up_small_ones(served):
    async with served(Stall().service) as client:
        async with background(client.call, BYTES, noise(2 * LARGE)) as large:
            await client.call(WHO, None)
            assert not large.done()
            assert len(await large()) == 2 * LARGE


async def test_a_deadline_reaches_the_handler(served):
    stall = Stall()
    async with served(stall.service) as client:
        began = anyio.current_time()
        while not stall.started:  # a call that expires on the way never runs
            with pytest.raises(TimeoutError, match="did not answer 'hold'"):
                await client.call(HOLD, "late", timeout=0.05)
        await until(lambda: stall.cancelled)
        assert began < stall.deadlines[0] <= anyio.current_time() + 0.05
        with pytest.raises(TimeoutError):
            await client.call(HOLD, "never sent", timeout=0)
        stall.release("free")
        await client.call(HOLD, "free")
        assert (set(stall.started), stall.deadlines[-1]) == ({"late", "free"}, None)


async def test_a_deadline_holds_when_the_client_is_silent(served):
    stall = Stall()
    async with served(stall.service) as client:
        for id in itertools.count(99):  # a call that expires on the way never runs
            client._caller._sender.post(rpc._wire.Call(id, b"\xa1k", method="hold", timeout=0.01))
            await client.call(WHO, None)
            if stall.started:
                break
        await until(lambda: stall.cancelled == stall.started)


async def test_cancelling_at_any_point_reaches_the_handler_and_leaks_nothing(served, loop_name):
    stall, large = Stall(), noise(LARGE // 4)
    async with served(stall.service) as client:
        for cancel in cancellers(loop_name):
            for iterations in range(0, scaled(40), 2):
                assert await cancel(partial(client.call, HOLD, "k"), iterations) == []
                assert await cancel(partial(client.call, BYTES, large), iterations) in ([], [large])
        await settled(client)
        assert len(stall.cancelled) == len(stall.started) > 0
        assert await client.call(BYTES, b"goes on") == b"goes on"


@pytest.mark.parametrize("size", [1, LARGE])
async def test_a_late_reply_is_dropped(served, size):
    method, started, go = rpc.Method("stubborn", None, bytes), anyio.Event(), anyio.Event()

    async def stubborn(_):
        started.set()
        await despite(go.wait)
        return bytes(size)

    async with served(service_of(method, stubborn)) as client:
        async with background(client.call, method, None):
            await started.wait()
        go.set()
        assert await client.call(BYTES, b"mine") == b"mine"
        await settled(client)


async def test_each_bad_call_fails_alone_with_its_cause(served):
    faulty, stall = rpc.Method("faulty", str, Job), Stall()

    @stall.service.handle(faulty)
    async def handler(how):
        large = np.zeros(100 * KIB, "u1")
        if how == "raise":
            raise KeyError("no\x1b[2J expert")
        if how == "unavailable":
            raise rpc.Unavailable("downstream")
        return {
            "object": Job("", blob=object()),
            "pointers": Job("", np.array([None])),
            "large object": Job("", large, object()),
            "wrong": Job(5),
            "large wrong": Job(5, large),
        }[how]

    remote, local = rpc.RemoteError, aiordma.MessageError
    cases = [
        (faulty, "raise", remote, r"KeyError: .*no\\+x1b"),
        (faulty, "unavailable", remote, "Unavailable: downstream"),
        (faulty, "object", remote, "MessageError: cannot encode the reply of 'faulty': object"),
        (faulty, "pointers", remote, "MessageError: cannot encode the reply.*pointers"),
        (faulty, "large object", remote, "MessageError: cannot encode the reply.*: object"),
        (faulty, "wrong", local, "the reply of 'faulty' is not of its type: Expected `str`"),
        (faulty, "large wrong", local, "the reply of 'faulty' is not of its type: Expected `str`"),
        (faulty, 5, local, "cannot encode the request of 'faulty': expected str, got int"),
        (rpc.Method("faulty", int, Job), 5, remote, "MessageError: .* Expected `str`, got `int`"),
        (ECHO, Job(5, np.zeros(LARGE, "u1")), remote, "MessageError: .*Expected `str`"),
        (ECHO, Job("", blob=np.zeros(3)), remote, "MessageError: .*Expected `bytes`"),
        (ECHO, object(), local, "cannot encode the request of 'echo': expected Job, got object"),
        (ECHO, bytes(LARGE), local, "cannot encode the request of 'echo'"),
        (rpc.Method("gone", bytes, int), b"", remote, "UnknownMethod: .*'gone'"),
        (rpc.Method("gone", bytes, int), bytes(LARGE), remote, "UnknownMethod: .*'gone'"),
    ]
    async with served(stall.service) as client, background(client.call, HOLD, "k") as bystander:
        for method, request, error, text in cases:
            with pytest.raises(error, match=text) as caught:
                await client.call(method, request)
            assert "aiordma.rpc." not in str(caught.value)
            assert error is local or text.startswith(caught.value.kind)
        stall.release("k")
        assert await bystander() == ""
        await settled(client)


async def test_an_array_that_the_other_side_cannot_build_fails_its_call_alone(served, monkeypatch):
    def lacking(*_):
        raise ValueError("the message needs numpy")

    method = rpc.Method("make", None, np.ndarray)

    async def make(_):
        return np.zeros(1)

    monkeypatch.setattr("aiordma._queues.decoder.Received", lacking)
    async with served(service_of(method, make)) as client:
        with pytest.raises(rpc.RemoteError, match="needs numpy"):
            await client.call(ECHO, Job("", np.zeros(1)))
        with pytest.raises(aiordma.MessageError, match="needs numpy"):
            await client.call(method, None)
        assert await client.call(BYTES, b"on") == b"on"


async def test_past_max_message_only_that_call_fails(served):
    async with served(Stall().service, max_message=16 * KIB) as client:
        for size in (20 * KIB, 200 * KIB):
            with pytest.raises(aiordma.MessageError, match="max_message"):
                await client.call(BYTES, bytes(size))
        async with anyio.create_task_group() as tasks:  # and behind others that wait for the link
            for _ in range(scaled(200)):
                tasks.start_soon(client.call, BYTES, bytes(15 * KIB))
            await anyio.lowlevel.checkpoint()
            with pytest.raises(aiordma.MessageError, match="max_message"):
                await client.call(BYTES, bytes(20 * KIB))
        await settled(client)


async def test_plain_handlers_run_in_up_to_their_threads(served):
    method, go, inside = rpc.Method("plain", int, int), threading.Event(), []

    def plain(number):
        inside.append(rpc.context().connection.id)
        go.wait()
        return -number

    async def call(number):
        assert await client.call(method, number) == -number

    async with served(service_of(method, plain, threads=3)) as client:
        async with anyio.create_task_group() as tasks:
            for number in range(6):
                tasks.start_soon(call, number)
            try:
                await until(lambda: len(inside) >= 3)
                await client.call(WHO, None)
                assert inside == [client.conn.id] * 3
            finally:
                go.set()


async def test_a_thread_can_notice_that_its_call_was_cancelled(served):
    method, events = rpc.Method("plain", None, None), []

    def plain(_):
        events.append("started")
        try:
            while True:
                anyio.from_thread.run(anyio.sleep, 0.001)
                anyio.from_thread.check_cancelled()
        finally:
            events.append("ended")

    async with served(service_of(method, plain, threads=1)) as client:
        async with background(client.call, method, None):
            await until(lambda: events)
        await until(lambda: events == ["started", "ended"])


async def test_a_handler_has_its_own_context_task_and_scopes(served):
    method, variable = rpc.Method("own", bool, bool), contextvars.ContextVar("v", default=False)

    async def handler(wait):
        leaked, task = variable.get(), anyio.get_current_task()
        variable.set(True)
        if wait:
            with anyio.move_on_after(0.001):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(anyio.sleep_forever)
        return not leaked and variable.get() and anyio.get_current_task() == task

    async with served(service_of(method, handler)) as client:
        for wait in (False, False, True, False, True, True):
            assert await client.call(method, wait)
    with pytest.raises(RuntimeError, match="inside an RPC handler"):
        rpc.context()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_handler_that_awaits_a_cancelled_task_fails_alone(served):
    method = rpc.Method("stray", None, None)

    async def stray(_):
        (task := asyncio.ensure_future(asyncio.sleep(9))).cancel()
        await task

    async with served(service_of(method, stray)) as client:
        with pytest.raises(rpc.RemoteError, match="CancelledError"):
            await client.call(method, None)
        await client.call(WHO, None)


async def test_a_cancelled_handler_cleans_up_as_its_loop_expects(served, loop_name):
    method, events = rpc.Method("native", None, None), []

    async def native(_):
        events.append("started")
        if loop_name == "trio":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                events.append("cleaned")
        try:
            await asyncio.sleep(999)
        finally:
            await asyncio.sleep(0.001)
            events.append("cleaned")

    async with served(service_of(method, native)) as client:
        async with background(client.call, method, None):
            await until(lambda: events)
        await settled(client)
        assert (events, await client.call(WHO, None)) == (["started", "cleaned"], "")


async def test_calls_that_expire_behind_a_busy_handler_are_not_started(served):
    method, started = rpc.Method("busy", None, None), []

    async def busy(_):
        started.append(rpc.context().deadline)
        while anyio.current_time() <= started[0]:
            pass

    async with served(service_of(method, busy)) as client:
        await client.call(WHO, None)
        calls = [rpc._wire.Call(-n, b"\xc0", method="busy", timeout=0.2) for n in range(1, 9)]
        await rpc._wire.calls(client.conn).send_many(calls)
        await client.call(WHO, None)
        assert len(started) == 1


async def test_retrying_in_a_loop_lets_other_tasks_run(served):
    async with served(Stall().service) as client, rpc.Pool() as pool:
        await client.call(WHO, None)
        await client.server.shutdown(200)
        for caller in (client, pool):
            async with background(anyio.sleep, 0.001) as other:
                while not other.done():
                    with pytest.raises(rpc.Unavailable):
                        await caller.call(WHO, None)


async def test_a_handler_can_shut_its_service_down(served):
    method, service = rpc.Method("stop", None, None), rpc.Service()
    service.handle(method)(partial(_shut_down, service))
    async with served(service) as client:
        assert await client.call(method, None) is None
        await client.conn.wait_closed()


async def _shut_down(service, _):
    await service.shutdown(200)


async def test_a_handler_can_call_its_caller(served):
    method = rpc.Method("ask back", bytes, bytes)

    async def ask_back(data):
        return await rpc.Client(rpc.context().connection).call(BYTES, data)

    async with served(service_of(method, ask_back)) as client:
        async with background(Stall().service, client.conn):
            assert await client.call(method, noise(LARGE)) == noise(LARGE)


async def test_shutdown_finishes_running_calls_and_refuses_new_ones(served):
    stall = Stall("worker")
    async with served(stall.service) as client, background(client.call, HOLD, "k") as running:
        await until(lambda: stall.started)
        async with background(client.server.shutdown, 200) as shutdown:
            await client.server.wait_closing()
            await until(lambda: not client._caller.accepts_calls)
            with pytest.raises(rpc.Unavailable, match="shutting down"):
                await client.call(WHO, None)
            stall.release("k")
            assert await running() == "worker"
            await shutdown()
        with pytest.raises(rpc.Unavailable):
            await client.call(WHO, None)


@pytest.mark.parametrize("by", ["server", "service"])
async def test_a_call_that_outlasts_the_grace_is_not_said_to_be_unrun(served, by):
    stall = Stall()
    async with served(stall.service) as client, background(client.call, HOLD, "k") as running:
        await until(lambda: stall.started)
        await (client.server if by == "server" else stall.service).shutdown(0.01)
        assert type(await running()) is aiordma.BrokenError
        await until(lambda: stall.cancelled)


async def test_closing_wakes_calls_and_cancels_their_handlers(served):
    stall = Stall()
    async with served(stall.service) as client, background(client.call, HOLD, "k") as running:
        await until(lambda: stall.started)
        await client.conn.aclose()
        await client.conn.aclose()
        assert type(await running()) is aiordma.ClosedError
        await until(lambda: stall.cancelled)
        with pytest.raises(aiordma.ClosedError):
            await client.call(WHO, None)
    gone = weakref.ref(client._caller)
    del client, running
    await until(lambda: gc.collect() < 0 or gone() is None)


async def test_a_killed_worker_breaks_its_calls(spawn):
    peer = await spawn(workers.work)
    client = rpc.Client(peer.conn)
    async with background(client.call, HOLD, "k") as running:
        await peer.said()
        peer.signal(signal.SIGKILL)
        assert type(await running()) is aiordma.BrokenError
    with pytest.raises(rpc.Unavailable, match="is gone"):
        await client.call(WHO, None)


async def test_a_stopped_worker_cannot_hold_a_call_past_its_timeout(spawn):
    peer = await spawn(workers.work)
    client = rpc.Client(peer.conn)
    await client.call(WHO, None)
    await peer.stop()
    for size in (2 * LARGE, *[60 * KIB] * (3 if SLOW else 60)):
        with pytest.raises(TimeoutError):
            await client.call(BYTES, bytes(size), timeout=0.002)
    peer.signal(signal.SIGCONT)
    assert await client.call(WHO, None) == str(peer.process.pid)


def test_mistakes_in_a_definition_are_named():
    service = rpc.Service()
    for make, error, text in [
        (lambda: rpc.Method("", int, int), ValueError, "1 to 256"),
        (lambda: rpc.Method("m", list[int] | tuple[int], int), TypeError, "the request of 'm'"),
        (lambda: rpc.Method("m", int, Stall), TypeError, "not a Struct"),
        (lambda: rpc.Service("gpu"), TypeError, "collection of strings"),
        (lambda: rpc.Service([3]), TypeError, "collection of strings"),
        (lambda: service.handle(WHO)(str), TypeError, "threads=1 or more"),
        (lambda: service.handle(WHO, threads=2)(anyio.sleep), TypeError, "threads=0"),
        (lambda: service.handle(WHO, threads=-1), ValueError, "whole number"),
        (lambda: Stall().service.handle(WHO)(anyio.sleep), ValueError, "already has"),
        (lambda: rpc.Pool("host:1"), TypeError, "collection"),
        (lambda: rpc.Pool(["host:port"]), ValueError, "port"),
        (lambda: rpc.Pool(attempt_timeout=0), ValueError, "above 0"),
    ]:
        with pytest.raises(error, match=text):
            make()


async def test_a_type_may_be_unhashable_or_named_before_numpy_is_imported(served, monkeypatch):
    async def halve(number):
        return np.float32(number / 2)

    with monkeypatch.context() as earlier:
        earlier.delitem(sys.modules, "numpy")
        method = rpc.Method("halve", Annotated[int, {"unit": "m"}], float)
    async with served(service_of(method, halve)) as client:
        assert await client.call(method, 3) == 1.5
