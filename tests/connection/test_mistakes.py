"""A program's mistake is reported, promptly and with its cause."""

import asyncio
import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest
import structlog
import trio

import aiordma
from aiordma import objects, rpc
from aiordma.pipeline import Pipeline, Stage, StageError

from ..support.helpers import KIB, ask, echo, noise

pytestmark = pytest.mark.anyio

PING = rpc.Method("ping", None, None)


def ping_service():
    service = rpc.Service()
    service.handle(PING, threads=1)(lambda _: None)
    return service


@pytest.mark.transports("shm", "tcp", "strict")
async def test_a_call_from_another_thread_or_loop_is_refused(pair):
    near, far = pair
    queue, client, store = near.queue("q", bytes), rpc.Client(near), objects.ObjectClient(near)
    grant, remote = await near.expose(b"x", "r"), (await far.expose(bytearray(1), "rw")).remote
    await queue.send(b"so that a check of the thread has been remembered")
    plain = [partial(queue.send_nowait, b""), queue.recv_nowait, near.abort]
    plain += [partial(near.queue, "new", bytes)]
    awaited = [partial(queue.send, b""), partial(queue.send_many, [b""]), queue.recv]
    awaited += [queue.send_eof, queue.aclose, near.aclose, near.wait_closed]
    awaited += [partial(near.write, remote, b"x"), partial(near.read, remote)]
    awaited += [partial(near.expose, b"x", "r"), grant.notified, grant.revoke]
    awaited += [partial(client.call, PING, None), partial(store.stat, "key")]

    async def under_a_loop(call):
        await call()

    def elsewhere():
        for call in plain:
            with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
                call()
        for call in awaited:
            for backend in ("asyncio", "trio"):
                with pytest.raises(RuntimeError, match="another thread"):
                    anyio.run(under_a_loop, call, backend=backend)
        assert near.queue("q", bytes) is queue
        assert near.statistics().messages_sent == queue.statistics().messages_sent == 1
        anyio.from_thread.run(queue.send, b"through the loop")

    await anyio.to_thread.run_sync(elsewhere)
    await far.queue("q", bytes).recv()
    assert await far.queue("q", bytes).recv() == b"through the loop"
    assert near.statistics().grants == 1


async def _pair_of(transport):
    config = aiordma.Config(transports=transport)
    async with aiordma.listen(port=0, config=config) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port, config=config)
        return near, await listener.accept()


def test_a_loop_that_is_not_running_may_be_used_but_not_from_another():
    with asyncio.Runner() as runner:
        near, far = runner.run(_pair_of("shm"))
        near.queue("q", bytes).send_nowait(b"between runs")
        for run in (asyncio.run, lambda call: trio.run(lambda: call)):
            with (
                ThreadPoolExecutor(1) as thread,
                pytest.raises(RuntimeError, match="connect again"),
            ):
                thread.submit(run, far.queue("q", bytes).recv()).result()
        assert runner.run(far.queue("q", bytes).recv()) == b"between runs"
        near.abort()
        far.abort()


def test_loops_that_were_set_up_in_one_thread_can_run_in_others():
    async def exchange(near, far, seed):
        messages = [noise(size, seed) for size in range(1, 15 * KIB, 50)]
        for message in messages * 10:
            await near.queue("q", bytes).send(message)
            assert await far.queue("q", bytes).recv() == message
        await asyncio.gather(near.aclose(), far.aclose())

    loops = [asyncio.new_event_loop() for _ in range(2)]
    pairs = [loop.run_until_complete(_pair_of("tcp")) for loop in loops]
    with ThreadPoolExecutor(2) as threads:
        runs = [
            threads.submit(loop.run_until_complete, exchange(*pair, seed))
            for seed, (loop, pair) in enumerate(zip(loops, pairs, strict=True))
        ]
    for run, loop in zip(runs, loops, strict=True):
        loop.close()
        run.result()


@pytest.mark.parametrize("name", ["connect", "listen", "serve"])
def test_an_opening_that_is_never_awaited_warns(name):
    arguments = (echo,) if name == "serve" else ("127.0.0.1",)
    with pytest.warns(RuntimeWarning, match=f"aiordma.{name}.* never awaited") as caught:
        getattr(aiordma, name)(*arguments)
    assert len(caught) == 1


async def test_a_connection_that_is_dropped_unclosed_warns_and_its_queues_go_on():
    near, far = await _pair_of("shm")
    queue = near.queue("q", bytes)
    with pytest.warns(ResourceWarning, match="unclosed <aiordma.Connection"):
        del near
        gc.collect()
    await queue.send(b"still here")
    assert await far.queue("q", bytes).recv() == b"still here"
    await far.aclose()


@pytest.mark.transports("shm")
async def test_a_connection_or_grant_cannot_be_copied(pair):
    for original in (pair[0], await pair[0].expose(b"x", "r")):
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.copy(original)


async def call_a_service(address):
    async with aiordma.connect(address) as conn:
        await rpc.Client(conn).call(PING, None)


async def call_a_pool(address):
    async with rpc.Pool([address]) as pool:
        await pool.call(PING, None)


async def list_objects(address):
    async with aiordma.connect(address) as conn:
        await objects.ObjectClient(conn).list()


async def run_a_pipeline(address):
    async with Pipeline(address, int) as pipeline:
        await pipeline.run(1)


SERVICES = {
    "an RPC Service": ping_service,
    "an ObjectService": lambda: objects.ObjectService(objects.MemoryStore()),
    "a pipeline Stage": lambda: Stage(lambda: abs, int),
}
CLIENTS = {
    call_a_service: ("an RPC Service", rpc.Unavailable),
    call_a_pool: ("an RPC Service", rpc.Unavailable),
    list_objects: ("an ObjectService", aiordma.ConnectError),
    run_a_pipeline: ("a pipeline Stage", StageError),
}


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_client_of_another_kind_of_server_is_told_so(client, logs):
    wanted, error = CLIENTS[client]
    async with rpc.Pool() as pool:
        for name, make in (SERVICES | {"an RPC Pool": lambda: pool.admit}).items():
            if name != wanted:
                async with aiordma.serve(make(), port=0) as server:
                    with pytest.raises(error, match=f"runs {name}.*, not {wanted}"):
                        await client(f"127.0.0.1:{server.port}")


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_handler_of_the_programs_own_may_start_any_service(client):
    class Subclass(rpc.Service):
        async def __call__(self, conn):
            await SERVICES[CLIENTS[client][0]]()(conn)

    async with aiordma.serve(Subclass(), port=0) as server:
        await client(f"127.0.0.1:{server.port}")


async def test_upgrade_works_against_a_listener(configure):
    async with aiordma.serve(echo, port=0, config=configure()) as server:
        stream = await anyio.connect_tcp("127.0.0.1", server.port)
        async with aiordma.upgrade(stream, initiator=True, config=configure()) as conn:
            assert await ask(conn, "x" * 900_000) == "x" * 900_000


async def test_a_port_that_is_ignored_warns():
    for open in (aiordma.listen, partial(aiordma.serve, echo)):
        with pytest.warns(UserWarning, match="disagree, and 0 is used") as caught:
            opening = open("127.0.0.1:0", 7471)
        assert caught[0].filename == __file__
        async with opening as opened:
            assert opened.port != 7471


@pytest.mark.parametrize("threads", [0, 1])
def test_a_generator_is_refused_as_a_handler(threads):
    async def generate(_):
        yield

    for handler in (generate, lambda _: (yield)):
        with pytest.raises(TypeError, match="is a generator"):
            rpc.Service().handle(PING, threads=threads)(handler)


async def test_logs_appear_under_an_async_logger():
    before, capture = structlog.get_config(), structlog.testing.LogCapture()
    structlog.configure(processors=[capture], wrapper_class=structlog.stdlib.AsyncBoundLogger)
    try:
        async with aiordma.serve(echo, port=0) as server:
            async with aiordma.connect("127.0.0.1", server.port) as conn:
                with pytest.raises(aiordma.BrokenError):
                    await ask(conn, "fail")
    finally:
        structlog.configure(**before)
    assert {"connected", "a handler failed"} <= {entry["event"] for entry in capture.entries}
