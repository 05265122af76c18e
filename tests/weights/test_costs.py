"""Work and memory grow no faster than the tensors, the ranks and the replicas. Nothing is timed."""

import gc
import os
import sys
import tracemalloc
import weakref
from contextlib import AsyncExitStack, contextmanager
from functools import partial

import anyio
import numpy as np
import pytest

from aiordma import telemetry, weights
from aiordma._base.workers import run_in_thread
from aiordma._loop import threads

from ..support.helpers import until
from .models import blank, model

pytestmark = [pytest.mark.anyio, pytest.mark.transports("tcp")]


@contextmanager
def counting_lines():
    """Of the weights' own code, in this thread and in those that it hands work to."""
    count, folder = [0], os.path.dirname(weights.__file__)

    def on_line(frame, event, argument):
        count[0] += 1
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename.startswith(folder) else None

    @contextmanager
    def tracing():
        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    with pytest.MonkeyPatch.context() as patch, tracing():
        patch.setattr(threads, "run_in_thread", lambda job: run_in_thread(tracing()(job)))
        yield count


async def publish_and_update(config, tensors=10, ranks=1, replicas=1):
    """Each rank has `tensors` of its own, and one that they all have."""
    async with AsyncExitStack() as stack, anyio.create_task_group() as tasks:
        addresses = []
        for rank in range(ranks):
            publisher = await stack.enter_async_context(weights.Publisher(port=0, config=config))
            state = {f"{rank}.{index}": np.ones(4) for index in range(tensors)}
            await publisher.publish(state | {"shared": np.ones(4)}, 1)
            addresses.append(f"127.0.0.1:{publisher.port}")
        for _ in range(replicas):
            subscriber = weights.Subscriber(addresses, config=config)
            tasks.start_soon((await stack.enter_async_context(subscriber)).fetch)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("what", "usual"), [("tensors", 100), ("ranks", 2), ("replicas", 2)])
async def test_ten_times_as_many_cost_ten_times_as_much(configure, monkeypatch, what, usual):
    # Heartbeats and dials that are overdue would count the time.
    monkeypatch.setattr("aiordma.weights._wire.HEARTBEAT_SECONDS", 1000)
    monkeypatch.setattr("aiordma.weights._publisher.SILENT_SECONDS", 1000)
    monkeypatch.setattr("aiordma.weights._publisher.TICK_SECONDS", 1000)
    await publish_and_update(configure(), replicas=2)  # so that imports do not count
    costs = []
    for count in (usual, 10 * usual):
        tracemalloc.start()
        try:
            with counting_lines() as lines:
                await publish_and_update(configure(), **{what: count})
            costs.append((lines[0], tracemalloc.get_traced_memory()[1]))
        finally:
            tracemalloc.stop()
    assert all(more < 13 * less for less, more in zip(*costs, strict=True)), costs


@pytest.mark.transports("shm", "tcp", "strict")
async def test_nothing_holds_a_state_or_a_replaced_snapshot(publisher, subscribe):
    subscriber = await subscribe()
    gc.disable()
    try:
        await publisher.publish(trained := model(1), 1)
        await subscriber.update(served := blank())
        arrays = [weakref.ref(state["w"]) for state in (trained, served)]
        del trained, served
        await until(lambda: not any(each() is not None for each in arrays), 5)
        async with subscriber.tensors(version=1):
            await publisher.publish(model(2), 2)
            replaced = weakref.ref(publisher._snapshots[1].buffer)
            await publisher.publish(model(3), 3)
            await until(lambda: replaced() is None, 5)
    finally:
        gc.enable()


@pytest.mark.usefixtures("small_chunks")
async def test_healthy_updates_count_as_bytes_and_no_errors(configure, monkeypatch):
    monkeypatch.setattr("aiordma.weights._publisher._SECONDS_TO_HANG_UP", 60)
    pytest.importorskip("prometheus_client")

    def total(*names):
        samples = [sample for family in collector.collect() for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name in names)

    with telemetry.Collector() as collector:
        served = total("aiordma_bytes_read_by_peer_total")
        async with AsyncExitStack() as stack:
            async with weights.Publisher(port=0, config=configure()) as publisher:
                make = partial(
                    weights.Subscriber, f"127.0.0.1:{publisher.port}", config=configure()
                )
                staying = await stack.enter_async_context(make())
                async with make() as leaving:
                    for version in range(5):
                        await publisher.publish(model(version), version)
                        async with anyio.create_task_group() as tasks:
                            for subscriber in (staying, leaving):
                                tasks.start_soon(subscriber.update, blank())
            await until(lambda: staying._publishers.links[0].contact is None)
        await until(lambda: not total("aiordma_rpc_calls_in_flight"))
        assert total("aiordma_rpc_calls_total") > 20 and total("aiordma_rpc_errors_total") == 0
        assert total("aiordma_bytes_read_by_peer_total") - served >= 10 * blank()["w"].nbytes
