"""Stages and their driver."""

import gc
import signal
import threading
import weakref
from contextlib import AsyncExitStack
from functools import partial

import anyio
import numpy as np
import pytest

import aiordma
from aiordma.pipeline import Pipeline, Stage, StageError
from aiordma.pipeline._hop import Downstream

from ..support import roles
from ..support.helpers import LARGE, background, cancellers, scaled, until
from ..support.workers import hurry

pytestmark = pytest.mark.anyio


@pytest.fixture
async def line(configure):
    """Serves a stage for each `start`, and gives their addresses."""
    async with AsyncExitStack() as stack:

        async def line(*starts, kind=int, then=None):
            addresses = [then]
            for start in reversed(starts):
                stage = Stage(start, kind, next=addresses[0], config=configure())
                server = await stack.enter_async_context(
                    aiordma.serve(stage, port=0, config=configure())
                )
                addresses.insert(0, f"127.0.0.1:{server.port}")
            return addresses

        yield line


@pytest.fixture
def drive(configure):
    return lambda address, output=int, **options: Pipeline(
        address, output, config=configure(), **options
    )


class RunningTotal:
    def __init__(self):
        self.total, self.thread = 0, threading.current_thread()

    def __call__(self, number):
        assert threading.current_thread() is self.thread is not threading.main_thread()
        self.total += number
        return self.total


def unchanged():
    return lambda item: item


@pytest.mark.parametrize("stages", [1, 3])
async def test_each_driver_has_its_own_state_until_it_leaves(line, drive, stages):
    states = weakref.WeakSet()

    def start():
        states.add(state := RunningTotal())
        return state

    first, *_ = await line(*[start] * stages)
    async with drive(first) as one, drive(first) as other:
        assert [await one.run(1), await other.run(5), await one.run(1)] == [1, 5, stages + 1]
        assert len(states) == 2 * stages
    await until(lambda: not states)
    with pytest.raises(aiordma.ClosedError):
        await one.run(1)


@pytest.mark.sample
async def test_items_overlap_up_to_in_flight_and_keep_their_order(line, drive):
    go, called, entered, outputs = threading.Event(), [], [], {}

    async def run(number):
        called.append(number)
        outputs[number] = await pipeline.run(number)

    first, *_ = await line(
        lambda: lambda n: entered.append(n) or n, lambda: lambda n: go.wait() and -n
    )
    async with drive(first, in_flight=3) as pipeline, anyio.create_task_group() as tasks:
        try:
            for number in range(scaled(50)):
                tasks.start_soon(run, number)
                await anyio.lowlevel.checkpoint()
            await until(lambda: len(entered) == 3)
            assert pipeline._first.items.statistics().messages_sent == 3
        finally:
            go.set()
    assert outputs == {number: -number for number in range(scaled(50))}
    assert entered == called


async def test_cancelled_runs_never_shift_the_outputs(line, drive, loop_name):
    first, *_ = await line(unchanged, unchanged, kind=np.ndarray)
    async with drive(first, np.ndarray, in_flight=2) as pipeline:
        for cancel in cancellers(loop_name):
            for iterations in range(0, scaled(30), 2):
                for size in (1, LARGE // 4):
                    await cancel(partial(pipeline.run, np.zeros(size, "u1")), iterations)
                assert (await pipeline.run(np.array([iterations, 1]))).tolist() == [iterations, 1]


@pytest.mark.parametrize("culprit", [1, 2, 3])
async def test_a_stage_that_raises_is_named_and_earlier_items_finish(line, drive, culprit, logs):
    states, starts = weakref.WeakSet(), [unchanged] * 3

    def start():
        states.add(state := lambda number: 12 // number)
        return state

    starts[culprit - 1] = start
    addresses = await line(*starts)
    async with drive(addresses[0]) as pipeline:
        async with (
            background(pipeline.run, 4) as before,
            background(pipeline.run, 0) as faulty,
            background(pipeline.run, 6) as after,
        ):
            assert await before() == 3
            for error in (await faulty(), await after()):
                assert (type(error), error.stage, error.kind) == (
                    StageError,
                    culprit,
                    "ZeroDivisionError",
                )
        with pytest.raises(StageError, match=f"stage {culprit} at {addresses[culprit - 1]} failed"):
            await pipeline.run(1)
        assert [entry["event"] for entry in logs()] == ["a stage failed"]
        await until(lambda: gc.collect() < 0 or not states)
    async with drive(addresses[0]) as pipeline:
        assert await pipeline.run(2) == 6


@pytest.mark.parametrize("before", [0, 2])
async def test_a_stage_that_dies_is_named(line, drive, spawn, configure, before):
    peer = await spawn(roles.be_a_stuck_stage, configure())
    address = f"127.0.0.1:{await peer.said()}"
    first, *_ = await line(*[unchanged] * before, then=address)
    async with drive(first) as pipeline, background(pipeline.run, 1) as running:
        await peer.said()
        peer.signal(signal.SIGKILL)
        error = await running()
    assert isinstance(error, StageError) and isinstance(error, aiordma.BrokenError)
    assert str(error).startswith(f"stage {before + 1} at {address} failed")


@pytest.mark.transports("tcp")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_frozen_stage_keeps_no_state_alive_in_the_others(line, drive, spawn, configure):
    peer, states = await spawn(roles.be_a_stuck_stage, configure()), weakref.WeakSet()

    def start():
        states.add(state := lambda _: bytes(LARGE))
        return state

    first, *_ = await line(start, then=f"127.0.0.1:{await peer.said()}")
    async with drive(first) as pipeline:
        await peer.stop()
        async with background(pipeline.run, 1), background(pipeline.run, 2):
            await until(lambda: pipeline._first.items.statistics().messages_sent == 2)
            assert states
    await until(lambda: gc.collect() < 0 or not states)


async def test_what_cannot_start_is_refused_on_entering(line, drive, port):
    nobody = f"127.0.0.1:{port}"
    for addresses, text in [
        (await line(unchanged, then=nobody), f"stage 2 at {nobody} failed: ConnectError.*refused"),
        (await line(unchanged, lambda: {}["weights"]), "stage 2 .* KeyError: 'weights'"),
    ]:
        with pytest.raises(StageError, match=text):
            await drive(addresses[0]).__aenter__()
    with pytest.raises(aiordma.ConnectError):
        await drive(nobody).__aenter__()


async def test_a_run_that_is_still_sending_also_names_the_stage(line, drive):
    async def run():
        with pytest.raises(StageError, match="stage 1"):
            await pipeline.run(bytes(LARGE))

    first, *_ = await line(lambda: lambda item: 1 // 0, kind=bytes)
    async with drive(first) as pipeline, anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(run)


async def test_a_server_that_is_no_stage_is_given_up_on(configure, monkeypatch):
    greet = Downstream.greet
    monkeypatch.setattr(Downstream, "greet", lambda self, x: hurry(self.conn) or greet(self, x))
    async with aiordma.serve(aiordma.Connection.wait_closed, port=0, config=configure()) as server:
        pipeline = Pipeline(f"127.0.0.1:{server.port}", int, config=configure())
        with pytest.raises(StageError, match="has not started the service"):
            await pipeline.__aenter__()


async def test_a_client_that_was_accepted_before_a_shutdown_is_served(drive, configure):
    async def late(conn):
        await server.wait_closing()
        await Stage(unchanged, int)(conn)

    async def run():
        async with drive(f"127.0.0.1:{server.port}") as pipeline:
            return await pipeline.run(7)

    async with (
        aiordma.serve(late, port=0, config=configure()) as server,
        background(run) as output,
    ):
        await until(lambda: server.connections)
        await server.shutdown(60)
        assert await output() == 7


async def test_wrong_types(line, drive):
    first, *_ = await line(lambda: lambda number: number or "nought")
    async with drive(first) as pipeline:
        for item in (object(), 0):
            with pytest.raises(aiordma.MessageError):
                await pipeline.run(item)
        assert await pipeline.run(5) == 5
        with pytest.raises(StageError, match=r"stage 1 .*Expected `int`, got `str`"):
            await pipeline.run("five")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_tensors_of_a_tiny_model_cross_intact(line, drive):
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(48, 48).requires_grad_(False) for _ in range(3)]
    first, *_ = await line(lambda: layers[1], lambda: layers[2], kind=torch.Tensor)
    async with drive(first, torch.Tensor) as pipeline:
        for tokens in (1, 7, 2000):
            batch = torch.randn(1, tokens, 48)
            expected = torch.nn.Sequential(*layers)(batch)
            assert torch.equal(await pipeline.run(layers[0](batch)), expected)


async def test_a_pipeline_that_could_not_connect_can_try_again(port):
    pipeline = Pipeline(f"127.0.0.1:{port}", int)
    for _ in range(2):
        with pytest.raises(aiordma.ConnectError):
            await pipeline.__aenter__()
