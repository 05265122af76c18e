"""The blocking twins, with both ends in this process."""

import concurrent.futures
import copy
import inspect
import itertools
import threading
from contextlib import suppress

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import objects, rpc, sync, weights

from ..support import gpus
from ..support.helpers import KIB, LARGE, noise, scaled

on_one_transport = pytest.mark.transports("shm")


def queues(ends, kind, **options):
    return ends[0].queue("q", kind, **options), ends[1].queue("q", kind)


def test_messages_and_the_end_of_a_queue(ends):
    out, back = queues(ends, bytes)
    out.send(noise(LARGE))
    assert back.recv(into=(into := bytearray(LARGE))) == into == noise(LARGE)
    with pytest.raises(aiordma.QueueEmpty):
        back.recv_nowait()
    out.send_nowait(b"a")
    out.send_many(bytes([n]) for n in b"bc")
    out.send_eof()
    assert list(back) == [b"a", b"b", b"c"]
    ends[0].close()
    ends[1].wait_closed(timeout=60)
    with pytest.raises(aiordma.ClosedError):
        out.send(b"")


@on_one_transport
def test_a_message_of_another_type_costs_only_itself(ends):
    ends[0].queue("q", int | str).send_many([1, "two", 3])
    back = ends[1].queue("q", int)
    assert back.recv() == 1
    with pytest.raises(aiordma.MessageError, match="int"):
        back.recv()
    assert back.recv() == 3


@on_one_transport
@pytest.mark.parametrize("timeout", ["1", float("nan")])
def test_a_timeout_that_is_no_number_is_refused_and_sends_nothing(ends, timeout):
    out, back = queues(ends, bytes)
    with pytest.raises(TypeError, match="timeout is a number of seconds"):
        out.send(b"refused", timeout=timeout)
    out.send(b"next")
    assert back.recv() == b"next"


@on_one_transport
def test_a_twin_shows_its_original_and_cannot_be_copied(ends):
    assert repr(ends[0]).startswith("<blocking <") and ends[0].transport in repr(ends[0])
    with pytest.raises(TypeError, match="a Connection cannot be copied or pickled"):
        copy.copy(ends[0])


@pytest.mark.sample
def test_transfers_tags_and_revoking(ends):
    near, far = ends
    with far.expose(memory := np.zeros(64 * KIB, "u1"), "rw") as grant:
        with pytest.raises(TimeoutError):
            grant.notified(timeout=0)
        assert sync.submit(near.write, grant.remote, noise(64 * KIB), notify=7).result(60) is None
        assert grant.notified() == 7 and near.read(grant.remote) == noise(64 * KIB)
        near.write_pages(grant.remote, b"abcd", [(1, 0)], 2)
        assert (
            near.read_pages(grant.remote, bytearray(2), [(0, 0)], 2) == b"cd" == bytes(memory[:2])
        )
    with pytest.raises(aiordma.AccessError):
        near.write(grant.remote, b"late")


@pytest.mark.parametrize("size", [8, 300 * KIB])
@pytest.mark.sample
def test_timeouts_of_microseconds_lose_and_double_nothing(ends, size):
    out, back = queues(ends, np.ndarray, capacity=2)
    count, timeouts = scaled(300 if size == 8 else 40), [0, 1e-6, 2e-5, 1e-4, 5e-4, 0.02, 0.5]

    def insistently(call, *arguments, **options):
        for timeout in itertools.chain(timeouts, [60]):
            with suppress(TimeoutError):
                return call(*arguments, **options, timeout=timeout)

    def send_all():
        for number in range(count):
            insistently(out.send, np.full(size // 8, number))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        sending, into = pool.submit(send_all), np.empty(size // 8, int)
        for number in range(count):
            assert set(insistently(back.recv, into=into if number % 3 else None)) == {number}
        sending.result()
    with pytest.raises(TimeoutError):
        back.recv(timeout=0.01)


def test_many_threads_share_one_queue(ends):
    out, back = queues(ends, tuple[int, int], capacity=8)
    count = scaled(200)

    def send_all(thread):
        for number in range(count):
            out.send((thread, number))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        readers = [pool.submit(list, back) for _ in range(4)]
        list(pool.map(send_all, range(4)))
        out.send_eof()
        shares = [reader.result() for reader in readers]
    assert sorted(itertools.chain(*shares)) == list(itertools.product(range(4), range(count)))
    for share, thread in itertools.product(shares, range(4)):
        assert (numbers := [n for sender, n in share if sender == thread]) == sorted(numbers)


@on_one_transport
def test_a_cancelled_future_has_had_no_effect(ends):
    out, back = queues(ends, int, capacity=1)
    receiving = sync.submit(back.recv)
    assert receiving.cancel() and receiving.cancelled()
    first, second, third = (sync.submit(out.send, number) for number in range(3))
    assert first.result(60) is None and second.cancel() and not first.cancel()
    assert [back.recv(), back.recv(), third.result(60)] == [0, 2, None]
    assert isinstance(sync.submit(back.recv, timeout=0.01).exception(60), TimeoutError)
    with pytest.raises(TypeError, match="that can wait"):
        sync.submit(print)


@on_one_transport
@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_it_works_under_a_running_loop(ends, loop):
    async def cell():
        out, back = queues(ends, bytes)
        out.send(noise(LARGE))
        await anyio.lowlevel.checkpoint()
        return back.recv()

    assert anyio.run(cell, backend=loop) == noise(LARGE)


@on_one_transport
def test_blocking_on_the_loop_thread_is_refused(ends):
    async def handler():
        ends[0].queue("q", int)

    with pytest.raises(RuntimeError, match="cannot be made on aiordma's loop thread"):
        sync.submit(handler).result(60)


def test_a_plain_handler_gets_a_thread_for_each_connection(configure, logs):
    together = threading.Barrier(2)

    def handler(conn):
        together.wait(60)
        for text in (queue := conn.queue("q", str)):
            queue.send(text.upper())

    with sync.serve(handler, port=0, config=configure()) as server:
        with (
            sync.connect("127.0.0.1", server.port, config=configure()) as one,
            sync.connect("127.0.0.1", server.port, config=configure()) as other,
        ):
            for conn in (one, other):
                conn.queue("q", str).send("hi")
                assert conn.queue("q", str).recv() == "HI"
            assert set(server.connections) == {one.id, other.id}
            server.shutdown()
            with pytest.raises(aiordma.BrokenError):
                one.queue("q", str).recv()
            other.abort()


@on_one_transport
def test_calls_and_streams(configure):
    double, count = rpc.Method("double", int, int), rpc.Stream("count", int, int)
    service, ended = rpc.Service(), threading.Semaphore(0)
    service.handle(double, threads=1)(lambda number: 2 * number)

    @service.handle(count)
    async def counting(start):
        try:
            for number in itertools.count(start):
                yield number
        finally:
            if start:  # or the stream that times out would answer for the next one
                ended.release()

    with sync.serve(service, port=0, config=configure()) as server:
        address = f"127.0.0.1:{server.port}"
        with sync.connect(address) as conn, sync.Pool([address]) as pool:
            for caller in (sync.Client(conn), pool):
                assert caller.call(double, 2) == sync.submit(caller.call, double, 2).result() == 4
                with caller.stream(count, 5) as numbers:
                    assert list(itertools.islice(numbers, 3)) == [5, 6, 7]
                assert ended.acquire(timeout=60)
                with pytest.raises(TimeoutError), caller.stream(count, 0, timeout=0.2) as numbers:
                    list(numbers)
            assert pool.workers[0].state == "ready"


@on_one_transport
def test_objects(configure):
    with sync.serve(objects.ObjectService(objects.MemoryStore()), port=0) as server:
        with sync.connect("127.0.0.1", server.port, config=configure()) as conn:
            client = sync.ObjectClient(conn)
            client.put("a", b"0123")
            client.put("b", iter([b"45", b"67"]))
            assert (client.get("a", offset=1), client.stat("b").size) == (b"123", 4)
            with client.open("b") as reader:
                assert reader.readinto(into := bytearray(3)) == 3 and into == b"456"
            client.delete("a")
            assert client.list() == ["b"]


@pytest.mark.parametrize(
    ("twin", "original"),
    [
        (sync.Connection, aiordma.Connection),
        (sync.Queue, aiordma.Queue),
        (sync.Grant, aiordma.Grant),
        (sync.Listener, aiordma.Listener),
        (sync.Server, aiordma.Server),
        (sync.Client, rpc.Client),
        (sync.Pool, rpc.Pool),
        (sync.Publisher, weights.Publisher),
        (sync.Subscriber, weights.Subscriber),
        (sync.ObjectClient, objects.ObjectClient),
    ],
)
def test_each_twin_has_its_originals_calls_and_arguments(twin, original):
    for name, method in vars(original).items():
        if inspect.isfunction(method) and not name.startswith("_") and name != "admit":
            blocking = inspect.signature(getattr(twin, name.replace("aclose", "close"))).parameters
            wanted = {*inspect.signature(method).parameters}
            wanted |= {"timeout"} if inspect.iscoroutinefunction(method) else set()
            assert wanted <= set(blocking) or "options" in blocking, name


@on_one_transport
def test_wrong_arguments_are_refused_at_once_and_by_the_twins_name(ends):
    with pytest.raises(TypeError, match=r"Connection.write\(\) missing 2"):
        sync.submit(ends[0].write)
    with pytest.raises(TypeError, match=r"Connection.close\(\) takes 1"):
        ends[0].close(5)


@on_one_transport
def test_tensors_wait_for_the_calling_threads_stream(monkeypatch, ends):
    torch = pytest.importorskip("torch")
    gpu, ours = gpus.StandIn(monkeypatch, "staged"), gpus.Stream()
    streams = {threading.get_ident(): ours}
    gpu.current_stream = lambda device: streams.get(threading.get_ident()) or gpus.Stream()
    with ends[1].expose(memory := bytearray(3), "w") as grant:
        ends[0].write(grant.remote, gpu.tensor(torch.tensor([1, 2, 3], dtype=torch.uint8), ours))
    assert memory == b"\1\2\3"
