"""Metrics from a real endpoint, and spans from the real SDK."""

import re
import subprocess
import sys
import urllib.request
from contextlib import suppress

import anyio
import numpy as np
import prometheus_client
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

import aiordma
from aiordma import rpc, telemetry
from aiordma.objects import MemoryStore, ObjectClient, ObjectService
from aiordma.weights import Publisher, Subscriber

from ..support.helpers import MIB, background, until
from ..support.programs import ROOT, run
from ..support.workers import BYTES, HOLD, Stall

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm", "tcp", "strict")]


@pytest.fixture
def scrape():
    registry = prometheus_client.CollectorRegistry()
    server, thread = prometheus_client.start_http_server(0, "127.0.0.1", registry)

    def scrape():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{server.server_port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            (sample.name.removeprefix("aiordma_"), *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }

    with telemetry.Collector() as collector:
        registry.register(collector)
        yield scrape
    server.shutdown()
    server.server_close()
    thread.join()


async def test_connection_metrics_outlive_their_connections(scrape, make_pair, transport):
    def growth():
        return {key[0]: n - before[key] for key, n in scrape().items() if key[1:] in kinds}

    before, kinds = scrape(), [(), (transport,)]
    near, far = await make_pair()
    await near.queue("q", bytes).send(bytes(100))
    await far.queue("q", bytes).recv()
    with aiordma.allocate(MIB) as buffer:
        async with far.expose(buffer, "rw") as grant:
            await near.write(grant.remote, bytes(7))
            await near.read(grant.remote[:5])
            await until(lambda: far.statistics().bytes_read_by_peer)  # on verbs, once reported
            during = growth()
    assert (during.pop("pinned_bytes") > MIB) == (transport == "verbs")
    assert during == {
        "connections": 2,
        "connections_opened_total": 2,
        "messages_sent_total": 1,
        "messages_received_total": 1,
        "bytes_sent_total": 100,
        "bytes_received_total": 100,
        "bytes_written_total": 7,
        "bytes_read_total": 5,
        "bytes_written_by_peer_total": 7,
        "bytes_read_by_peer_total": 5,
    }
    await near.aclose()
    await far.wait_closed()
    assert growth() == during | {"connections": 0, "pinned_bytes": 0}


async def test_call_metrics_take_no_names_from_a_peer(scrape, pair):
    (near, far), stall = pair, Stall()
    client = rpc.Client(near)
    async with background(stall.service, far):
        await client.call(BYTES, b"")
        for number in range(20):
            with pytest.raises(rpc.RemoteError):
                await client.call(rpc.Method(f'made "up" {number}', None, None), None)
        async with background(client.call, HOLD, "k"):
            await until(lambda: stall.started)
            assert scrape()["rpc_calls_in_flight", "hold", "server"] == 1
        await until(lambda: stall.cancelled)
        async with rpc.Pool() as pool:
            with pytest.raises(rpc.Unavailable):
                await pool.call(BYTES, b"")
        samples = scrape()
    assert samples["rpc_errors_total", "bytes", "client", "unavailable"] == 1
    served = {key[1:] for key in samples if key[0] == "rpc_calls_total" and "server" in key}
    assert served == {("(unknown)", "server"), ("bytes", "server"), ("hold", "server")}
    assert samples["rpc_errors_total", "(unknown)", "remote", "server"] == 20
    assert samples["rpc_errors_total", "cancelled", "client", "hold"] == 1
    assert samples["rpc_duration_seconds_bucket", "+Inf", "bytes", "client"] == 2
    assert samples["rpc_duration_seconds_sum", "bytes", "client"] > 0


async def test_spans_continue_across_a_call(pair):
    (near, far), service = pair, rpc.Service()
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer, method = provider.get_tracer("test"), rpc.Method("work", bool, None)

    @service.handle(method, threads=1)
    def work(fail):
        with tracer.start_as_current_span("inside"):
            if fail:
                raise KeyError("x")

    async with background(service, far):
        with telemetry.Tracing(provider), tracer.start_as_current_span("outside"):
            await rpc.Client(near).call(method, False)
            with pytest.raises(rpc.RemoteError):
                await rpc.Client(near).call(method, True)
        await rpc.Client(near).call(method, False)
        await anyio.lowlevel.checkpoint()
    inside, server, client, _, *failed, outside, untraced = exporter.get_finished_spans()
    for child, parent in ((inside, server), (server, client), (client, outside)):
        assert child.parent.span_id == parent.context.span_id
        assert child.context.trace_id == outside.context.trace_id
    assert server.parent.is_remote and untraced.parent is None
    assert (server.kind, client.kind) == (trace.SpanKind.SERVER, trace.SpanKind.CLIENT)
    assert client.attributes["rpc.method"] == client.name == "work"
    assert [(s.status.is_ok, s.attributes["error.type"]) for s in failed] == [
        (False, "KeyError")
    ] * 2


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with telemetry.Tracing(provider):
        yield exporter.get_finished_spans


async def test_spans_follow_the_stable_conventions(pair, spans):
    near, far = pair
    async with background(Stall().service, far):
        await rpc.Client(near).call(BYTES, b"")
        with pytest.raises(rpc.RemoteError):
            await rpc.Client(near).call(rpc.Method("made up", None, None), None)
    found = [span.attributes for span in spans()]
    for each in found:
        assert each["rpc.system.name"] == each["rpc.system"] == "aiordma"
        assert (each["server.address"], each["server.port"]) == far.local_address
    assert [each["rpc.method"] for each in found] == ["bytes", "bytes", "(unknown)", "made up"]
    assert [each["rpc.status_code"] for each in found] == ["OK"] * 2 + ["UnknownMethod"] * 2


@pytest.mark.parametrize("handler", ["waits", "blocks"])
async def test_a_server_span_that_reaches_its_deadline_is_an_error(pair, spans, handler):
    (near, far), service, method = pair, rpc.Service(), rpc.Method("late", None, None)

    @service.handle(method)
    async def late(_):
        if handler == "waits":
            await anyio.sleep_forever()
        while anyio.current_time() <= rpc.context().deadline:
            pass

    def served():
        return [span for span in spans() if span.kind == trace.SpanKind.SERVER]

    async with background(service, far):
        while not served():  # a call that expires on the way never runs
            with suppress(TimeoutError):
                await rpc.Client(near).call(method, None, timeout=0.05)
    assert served()[0].status.status_code == trace.StatusCode.ERROR
    assert served()[0].attributes["error.type"] == {"waits": "cancelled"}.get(handler, "timeout")


def test_the_advice_for_multiprocess_mode_works(tmp_path):
    page = (ROOT / "docs/how-to/telemetry.md").read_text()
    advice = re.search(r"multiprocess mode.*?```python\n(.*?)```", page, re.DOTALL)[1]
    program = f"""
import asyncio, os, urllib.request
import aiordma, prometheus_client.multiprocess
from aiordma import telemetry
{advice.replace("0.0.0.0", "127.0.0.1")}
async def connect():
    async with aiordma.listen(port=0) as listener:
        async with aiordma.connect("127.0.0.1", listener.port):
            pass
for _ in range(2):
    if not os.fork():
        port = serve_aiordma_metrics(0)
        asyncio.run(connect())
        direct = urllib.request.build_opener(urllib.request.ProxyHandler(dict()))
        print(direct.open(f"http://127.0.0.1:{{port}}").read().decode(), flush=True)
        os._exit(0)
    os.wait()
shared = prometheus_client.CollectorRegistry()
prometheus_client.multiprocess.MultiProcessCollector(shared)
assert b"aiordma" not in prometheus_client.generate_latest(shared)
"""
    output = run("-c", program, PROMETHEUS_MULTIPROC_DIR=str(tmp_path)).stdout
    assert output.count('aiordma_connections_opened_total{transport="shm"} 2.0') == 2


def test_unused_telemetry_imports_nothing_and_a_missing_package_is_named(monkeypatch):
    check = (
        "import sys, aiordma.telemetry as t;"
        "assert not {'prometheus_client', 'opentelemetry'} & set(sys.modules) and not t.observers"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
    monkeypatch.setitem(sys.modules, "prometheus_client.core", None)
    with pytest.raises(ImportError, match=r"pip install 'aiordma\[telemetry\]'"):
        telemetry.Collector()


def errors_in(samples):
    return {key: count for key, count in samples.items() if key[0] == "rpc_errors_total"}


async def test_a_stream_that_its_reader_leaves_is_no_error(scrape, spans, pair):
    service, endless, ended = rpc.Service(), rpc.Stream("endless", None, int), []

    @service.handle(endless)
    async def count(_):
        try:
            while True:
                yield 0
        finally:
            ended.append(None)

    async with background(service, pair[1]):
        async with rpc.Client(pair[0]).stream(endless, None) as items:
            await anext(items)
        await until(lambda: len(spans()) == 2)
    assert ended and errors_in(scrape()) == {}
    assert [span.attributes["rpc.status_code"] for span in spans()] == ["OK", "OK"]


@pytest.mark.transports("tcp")
async def test_healthy_add_ons_count_no_errors_and_all_their_bytes(scrape, configure):
    config, before = configure(), scrape()
    async with (
        Publisher("127.0.0.1", 0, config=config) as publisher,
        Subscriber(f"127.0.0.1:{publisher.port}", config=config) as subscriber,
    ):
        for version in range(5):
            await publisher.publish({"weight": np.full(MIB, version, "u1")}, version)
            await subscriber.update({"weight": np.empty(MIB, "u1")})
    key = "bytes_read_by_peer_total", "tcp"
    assert scrape()[key] - before[key] == 5 * MIB
    async with (
        aiordma.serve(ObjectService(MemoryStore()), port=0, config=config) as server,
        aiordma.connect("127.0.0.1", server.port, config=config) as conn,
    ):
        client = ObjectClient(conn)
        for size in (1, 5 * MIB):
            await client.put("key", bytes(size))
            assert len(await client.get("key")) == size
        with pytest.raises(KeyError):
            await client.stat("absent")
    assert errors_in(scrape()) == {}
