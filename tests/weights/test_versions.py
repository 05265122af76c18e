"""Which version an update gives, and how long it waits for one."""

import threading
from contextlib import AsyncExitStack

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import weights
from aiordma._base.backoff import Backoff
from aiordma._loop import current_driver
from aiordma.weights import _publishers, _shards, _snapshots, _wire

from ..support.helpers import background, echo, until
from .models import blank, model

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("small_chunks")]
on_one_transport = pytest.mark.transports("tcp")


@on_one_transport
async def test_the_newest_stays_while_the_next_is_copied_or_cancelled(
    publisher, subscribe, copying
):
    slow, (held, began) = await subscribe(), copying
    await publisher.publish(model(1), 1)
    async with slow.tensors() as parts:
        await publisher.publish(model(4), 4)
        began.clear()
        held.acquire()
        async with background(publisher.publish, model(5), 5):
            try:
                await until(began.is_set)
                np.testing.assert_equal(await (await subscribe()).fetch(), (4, model(4)))
            finally:
                held.release()
        np.testing.assert_equal(await (await subscribe()).fetch(), (4, model(4)))
        await publisher.publish(model(6), 6)
        assert [each.version for each in publisher._snapshots] == [1, 6]
        np.testing.assert_equal({name: array async for name, array in parts}, model(1))


@on_one_transport
async def test_a_publish_that_is_cancelled_as_its_copy_ends_offers_nothing(
    publisher, subscribe, monkeypatch
):
    original, loop = _snapshots.Layout.fill, current_driver()

    def fill(layout, buffer):
        original(layout, buffer)
        loop.call_from_thread(scope.cancel)

    await publisher.publish(model(1), 1)
    monkeypatch.setattr(_snapshots.Layout, "fill", fill)
    with anyio.CancelScope() as scope:
        await publisher.publish(model(2), 2)
    assert scope.cancelled_caught
    np.testing.assert_equal(await (await subscribe()).fetch(), (1, model(1)))


@on_one_transport
async def test_a_cancelled_publish_copies_no_further_tensor(publisher, monkeypatch):
    loop, copied, has_noticed = current_driver(), [], threading.Event()
    give_up = _snapshots.Layout.give_up

    def assign(*pair):
        copied.append(pair)
        loop.call_from_thread(scope.cancel)
        assert has_noticed.wait(60)

    monkeypatch.setattr(_shards, "assign", assign)
    monkeypatch.setattr(_snapshots.Layout, "give_up", lambda x: (give_up(x), has_noticed.set()))
    with anyio.CancelScope() as scope:
        await publisher.publish({"a": np.ones(4), "b": np.ones(4)}, 1)
    assert scope.cancelled_caught and len(copied) == 1


@on_one_transport
async def test_an_update_does_not_rely_on_news_that_is_still_on_its_way(
    publisher, subscribe, monkeypatch
):
    subscriber, state = await subscribe(), blank()
    await publisher.publish(model(1), 1)
    await until(lambda: (x := subscriber._publishers.links[0].contact) and x.offer.held)
    with monkeypatch.context() as patch:
        patch.setattr(publisher._offers, "announce", lambda: None)
        await publisher.publish(model(2), 2)
    async with background(subscriber.update, state) as updating:
        await until(lambda: subscriber._publishers.links[0]._serial or updating.done())
        await anyio.wait_all_tasks_blocked()
        publisher._offers.announce()
        assert await updating() == 2


@on_one_transport
@pytest.mark.parametrize("sign", ["an earlier replica", "earlier versions", "the same process"])
async def test_a_new_replica_waits_after_one_rank_has_restarted(
    configure, opened, port, sign, monkeypatch, logs
):
    monkeypatch.setattr(_publishers, "QUIET_SECONDS", 0)
    other = await opened(weights.Publisher(port=0, config=configure()))
    addresses = f"127.0.0.1:{port}, 127.0.0.1:{other.port}"
    async with weights.Publisher(port=port, config=configure(close_timeout=0.001)) as rank:
        for version in (99, 100) if sign == "earlier versions" else (100,):
            await rank.publish({"a": np.array(1)}, version)
            await other.publish({"b": np.array(1)}, version)
        if sign == "an earlier replica":
            async with weights.Subscriber(addresses, config=configure()) as earlier:
                await earlier.fetch()
    if sign != "the same process":
        monkeypatch.setattr("aiordma.weights._publisher._predecessors", {})
    rank = await opened(weights.Publisher(port=port, config=configure()))
    await rank.publish({"a": np.array(2)}, 100)
    new = await opened(weights.Subscriber(addresses, config=configure()))
    state = {"a": np.array(0), "b": np.array(0)}
    assert await new.update(state, wait=False) is None
    await until(lambda: any("one rank has restarted" in each["event"] for each in logs()))
    await rank.publish({"a": np.array(3)}, 101)
    await other.publish({"b": np.array(3)}, 101)
    assert await new.update(state) == 101 and state == {"a": 3, "b": 3}


@on_one_transport
async def test_ranks_may_start_one_after_the_other_and_all_start_again(configure):
    ports = [0, 0]
    for run in (1, 2):
        async with AsyncExitStack() as stack:
            for rank, name in enumerate("ab"):
                publisher = weights.Publisher(port=ports[rank], config=configure())
                ports[rank] = (await stack.enter_async_context(publisher)).port
                await publisher.publish({name: np.array(run)}, 100)
            for _ in range(2):
                addresses = [f"127.0.0.1:{port}" for port in ports]
                async with weights.Subscriber(addresses, config=configure()) as subscriber:
                    assert await subscriber.fetch() == (100, {"a": run, "b": run})


async def test_an_update_that_does_not_wait_asks_once(configure, opened, port, monkeypatch):
    monkeypatch.setattr(Backoff, "next_delay", lambda *_, **__: 1000)
    subscriber = await opened(weights.Subscriber(f"127.0.0.1:{port}", config=configure()))
    state = blank()
    assert await subscriber.update(state, wait=False) is None
    async with weights.Publisher(port=port, config=configure()) as publisher:
        assert await subscriber.update(state, wait=False) is None
        for version in (1, 2):
            await publisher.publish(model(version), version)
            if version == 2:
                await subscriber.fetch()  # which leaves `state` old
            assert await subscriber.update(state, wait=False) == version
            np.testing.assert_equal(state, model(version))
        state["b"][:] = 0
        assert await subscriber.update(state, wait=False) == 2
        assert await subscriber.update(state, version=3, wait=False) == 2
    assert await subscriber.update(state, wait=False) == 2 and not state["b"].any()


@on_one_transport
async def test_an_update_that_does_not_wait_never_returns_a_mix(publisher, configure, opened, gate):
    address = f"127.0.0.1:{publisher.port}"
    subscriber = await opened(weights.Subscriber(address, config=configure()))
    subscriber._peer_timeout = 0.05
    await publisher.publish(model(1), 1)
    async with background(lambda: subscriber.update(blank(), wait=False)) as updating:
        await until(lambda: gate.held)
        await publisher.__aexit__(aiordma.ClosedError)
        gate.open()
        error = await updating()
    assert isinstance(error, aiordma.TransferError)
    assert "holds a mix" in str(error) and subscriber.version is None


@on_one_transport
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_leaving_waits_for_a_slow_reader_but_not_for_one_that_has_stalled(
    configure, opened, gate, monkeypatch
):
    monkeypatch.setattr(_wire, "HEARTBEAT_SECONDS", 0.01)
    publisher = await weights.Publisher(port=0, config=configure(close_timeout=0.2)).__aenter__()
    address = f"127.0.0.1:{publisher.port}"
    slow, idle = [await opened(weights.Subscriber(address, config=configure())) for _ in range(2)]
    await publisher.publish(model(1), 1)
    async with background(slow.update, state := blank()) as updating, idle.tensors():
        await until(lambda: gate.held)
        async with background(publisher.__aexit__, None) as leaving:
            await until(lambda: sum(bool(x.reading) for x in publisher._followers.values()) == 1)
            await anyio.sleep(0.1)  # to be well past `close_timeout`
            assert not leaving.done()
            gate.open()
            assert await updating() == 1 and await leaving() is None
    np.testing.assert_equal(state, model(1))


@on_one_transport
@pytest.mark.parametrize("handler", [echo, lambda conn: conn.aclose()])
async def test_a_plain_handler_is_not_taken_for_a_publisher(configure, opened, handler):
    async def handle(conn):
        await handler(conn)

    server = await opened(aiordma.serve(handle, port=0, config=configure()))
    async with weights.Subscriber(f"127.0.0.1:{server.port}", config=configure()) as subscriber:
        with pytest.raises(aiordma.ConnectError, match="not a Publisher"):
            await subscriber.update(blank(), wait=False)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("trainer0,trainer1", ["trainer0", "trainer1"]),
        (" a:1, b : 2,\n", ["a:1", "b:2"]),
        (["a b", "[::1]:3;::1 aiordma://c"], ["a", "b", "[::1]:3", "::1", "aiordma://c"]),
        ("a ::1", ["a", "::1"]),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, meant):
    assert [link.address for link in weights.Subscriber(typed)._publishers.links] == meant


@pytest.mark.parametrize("typed", ["", ",", "a,a:7471", []])
def test_no_address_or_one_twice_is_refused(typed):
    with pytest.raises(ValueError, match="each publisher once"):
        weights.Subscriber(typed)
