"""Publishing and receiving, with every end in this process."""

import gc
from functools import partial

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import rpc, weights
from aiordma.weights import _relay, _wire

from ..support import gpus
from ..support.helpers import KIB, background, noise, until
from .models import blank, model

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("small_chunks")]
on_one_transport = pytest.mark.transports("tcp")
with_relays = pytest.mark.transports("tcp", "strict", "verbs")


async def test_each_update_gets_the_newest_snapshot(publisher, subscribe):
    subscriber, state = await subscribe(), blank()
    async with background(subscriber.update, state) as updating:
        await publisher.publish(trained := model(1), 1)
        trained["w"][:] = 0  # training goes on
        assert await updating() == subscriber.version == 1
    np.testing.assert_equal(state, model(1))
    for version in (2, 3, 4):
        await publisher.publish(model(version), version)
    assert await subscriber.update({"b": state["b"]}, version=4) == 4
    np.testing.assert_equal(state, model(1) | {"b": model(4)["b"]})
    await until(lambda: [each.version for each in publisher.subscribers] == [4])
    with anyio.move_on_after(0.05) as waiting:
        await subscriber.update(state)
    assert waiting.cancelled_caught and subscriber.version == 4


async def test_fetching_and_iterating_give_new_memory(publisher, subscribe, monkeypatch):
    monkeypatch.setattr("aiordma.weights._parts._BATCH_BYTES", KIB)
    subscriber, like = await subscribe(), {"w": blank()["w"]}
    await publisher.publish(published := (state := model(1)) | {"tied": state["w"]}, 1)
    version, fetched = await subscriber.fetch()
    np.testing.assert_equal((version, fetched), (1, published))
    assert fetched["tied"] is fetched["w"] and subscriber.version is None
    np.testing.assert_equal(await subscriber.fetch(like, version=1), (1, {"w": state["w"]}))
    assert not like["w"].any()
    async with subscriber.tensors(version=0) as parts:
        assert parts.version == 1
        np.testing.assert_equal({name: array async for name, array in parts}, published)


@on_one_transport
async def test_ties_casts_and_strides(publisher, subscribe):
    tied = np.arange(200 * 300, dtype="f8").reshape(200, 300) % 1000
    await publisher.publish(
        {"a": tied, "b": tied, "t": tied.T, "i": np.arange(3)}, 1, dtype="float32"
    )
    state = {"a": np.zeros((300, 200), "f4").T, "b": np.zeros((200, 300), "f4")}
    state |= {"t": np.zeros((300, 400), "f4")[:, ::2], "i": np.zeros(3, int)}
    await (subscriber := await subscribe()).update(state)
    np.testing.assert_equal(state, {"a": tied, "b": tied, "t": tied.T, "i": np.arange(3)})
    assert (
        subscriber._publishers.links[0].contact.conn.statistics().bytes_read
        == 2 * tied.size * 4 + 24
    )
    assert len(publisher._snapshots[0].buffer) < 2 * tied.size * 4 + KIB


@on_one_transport
@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"model.w": np.zeros(1)}, weights.MismatchError, "'model.w' is not among.*such as 'w'"),
        ({"b": np.zeros(4, "f4")}, weights.MismatchError, r"'b' has the shape \(4,\).*\(3,\)"),
        ({"b": np.zeros(3, "f8")}, weights.MismatchError, "'b' has the dtype float64.*float32"),
        ({"b": np.frombuffer(bytes(12), "f4")}, aiordma.AccessError, "'b'.*read-only"),
        ({"b": None}, TypeError, "'b' must be a tensor or an array"),
    ],
)
async def test_a_misfit_is_named_before_a_byte_moves(publisher, subscribe, change, error, cause):
    await publisher.publish(model(1), 1)
    with pytest.raises(error, match=cause):
        await (subscriber := await subscribe()).update((state := blank()) | change)
    assert not state["w"].any() and await subscriber.update(state) == 1


@on_one_transport
async def test_mistakes_of_publishing_and_dialling_are_named(publisher, configure, opened):
    await publisher.publish(model(1), 5)
    for version, error, cause in (5, ValueError, "must rise"), (6.0, TypeError, "whole number"):
        with pytest.raises(error, match=cause):
            await publisher.publish(model(1), version)
    with pytest.raises(TypeError, match="floating-point"):
        await publisher.publish(model(1), 6, dtype=np.int8)
    other = await opened(aiordma.serve(rpc.Service(), port=0, config=configure()))
    for port, config, cause in (
        (other.port, configure(), "not a Publisher"),
        (publisher.port, configure(secret="x"), "secret"),
    ):
        async with weights.Subscriber(f"127.0.0.1:{port}", config=config) as subscriber:
            with pytest.raises(aiordma.ConnectError, match=cause):
                await subscriber.update(blank())


@with_relays
@pytest.mark.sample
async def test_those_that_update_together_cost_the_publisher_one_copy(
    publisher, subscribe, gate, monkeypatch
):
    monkeypatch.setattr("aiordma.weights._subscriber.linger_seconds", lambda _: 60)
    subscribers = [await subscribe(relay=relay) for relay in (True, False, "127.0.0.1:0")]
    states = [blank(), blank(), blank()]
    states[2]["w"] = np.zeros(states[2]["w"].shape[::-1], "u2").T  # relayed through stand-ins
    await publisher.publish(model(1), 1)
    async with anyio.create_task_group() as tasks:
        for subscriber, state in zip(subscribers, states, strict=True):
            tasks.start_soon(subscriber.update, state)
        await until(lambda: len(gate.held) == 3)
        await until(lambda: sum(bool(each._route.source) for each in gate.held) == 2)
        gate.open()
    np.testing.assert_equal(states, [model(1)] * 3)
    sent = sum(
        each._publishers.links[0].contact.conn.statistics().bytes_read for each in subscribers
    )
    assert sent < model(1)["w"].nbytes * 1.6  # each may have had two chunks before the others came


@on_one_transport
@pytest.mark.parametrize("settings", [{}, {"secret": "ours"}, {"insecure": True}], ids=str)
async def test_a_relay_lets_in_no_stranger_and_lends_nothing_after_its_update(
    opened, gate, configure, settings
):
    publisher = await opened(weights.Publisher(port=0, config=(config := configure(**settings))))
    subscriber = await opened(weights.Subscriber(f"127.0.0.1:{publisher.port}", config=config))
    await publisher.publish(model(1), 1)
    async with background(subscriber.update, blank()) as updating:
        await until(lambda: gate.held)
        (relay,) = (reader.want.relay for reader in publisher._readers.values())
        strangers = [configure(secret="theirs")] + [configure(insecure=True)] * (
            not config.insecure
        )
        with_the_key = [_relay.Relays(None, x)._config_for(relay.key) for x in strangers]
        for address, configs in (
            (f"127.0.0.1:{publisher.port}", strangers),
            (relay.address, [config, *strangers, *with_the_key]),
        ):
            for each in configs:
                with pytest.raises(aiordma.AuthError):
                    await aiordma.connect(address, config=each)
        conn = await subscriber._relays.reach(relay, subscriber._publishers.links[0].contact)
        async with rpc.Client(conn).stream(_wire.LEND, (relay.ticket, 0)) as remotes:
            remote = await anext(remotes)
            assert await conn.read(remote) == noise(32 * KIB, 1)
            gate.open()
            await updating()
            with pytest.raises(aiordma.AccessError):
                await conn.read(remote)


async def test_publishing_meanwhile_spares_the_snapshot_that_is_being_read(
    publisher, subscribe, gate
):
    subscriber, state = await subscribe(), blank()
    await publisher.publish(model(1), 1)
    async with background(subscriber.update, state) as updating:
        await until(lambda: gate.held)
        for version in (2, 3, 4):
            await publisher.publish(model(version), version)
        assert [each.version for each in publisher._snapshots] == [1, 4]
        gate.open()
        assert await updating() == 1
    np.testing.assert_equal(state, model(1))


async def test_a_reader_that_stalls_loses_its_snapshot_and_starts_again(
    publisher, subscribe, gate, monkeypatch
):
    monkeypatch.setattr(_wire, "HEARTBEAT_SECONDS", 1000)
    publisher._patience = 0.05
    subscriber, reader, state = await subscribe(relay=False), await subscribe(), blank()
    await publisher.publish(model(1), 1)
    async with background(subscriber.update, state) as updating, reader.tensors() as parts:
        await until(lambda: gate.held)
        assert subscriber.version is None
        await until(lambda: not any(each.reading for each in publisher._followers.values()))
        for version in (2, 3):
            await publisher.publish(model(version), version)
        gate.open()
        with pytest.raises(aiordma.TransferError, match="version 1 was replaced"):
            await anext(parts)
        version = await updating()
        assert version > 1
    np.testing.assert_equal(state, model(version))


async def test_a_trainer_that_is_late_dies_and_restarts(configure, port, opened, gate):
    start = partial(weights.Publisher, port=port, config=configure())
    subscriber = await opened(weights.Subscriber(f"127.0.0.1:{port}", config=configure()))
    async with background(subscriber.update, state := blank()) as updating:
        with pytest.raises(KeyError):
            async with start() as publisher:
                await publisher.publish(model(7), 7)
                await until(lambda: gate.held)
                raise KeyError
        gate.open()
        async with start() as publisher:
            await publisher.publish(model(5), 5)
            assert await updating() == 5
    np.testing.assert_equal(state, model(5))
    async with start() as publisher:
        await publisher.publish(model(1), 1)
        assert await subscriber.update(state) == 1


@on_one_transport
async def test_a_version_exists_once_every_publisher_has_it(configure, opened):
    ranks = [await opened(weights.Publisher(port=0, config=configure())) for _ in range(2)]
    addresses = [f"127.0.0.1:{rank.port}" for rank in ranks]
    async with weights.Subscriber(addresses, config=configure()) as subscriber:
        for rank, name, versions in zip(ranks, "wb", [(1, 2), (1,)], strict=True):
            for version in versions:
                await rank.publish({name: model(version)[name]}, version)
        for version in (1, 2):
            wanted = {name: model(version)[name] for name in "wb"}
            np.testing.assert_equal(await subscriber.fetch(), (version, wanted))
            await ranks[1].publish({"b": model(version + 1)["b"]}, version + 1)


@on_one_transport
async def test_a_cancelled_update_leaves_the_state_alone_and_says_so(publisher, subscribe, gate):
    subscriber, state = await subscribe(), blank()
    await publisher.publish(model(1), 1)
    async with background(subscriber.update, state):
        await until(lambda: gate.held)
    state["w"][:] = 0
    gate.open()
    await until(lambda: not publisher._readers)
    gc.collect()
    assert subscriber.version is None and not state["w"].any()
    assert await subscriber.update(state) == 1


@pytest.mark.parametrize("path", ["dma-buf", "staged", pytest.param(None, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_gpu_tensors_on_both_sides(monkeypatch, configure, opened, path):
    torch = pytest.importorskip("torch")
    gpu = gpus.StandIn(monkeypatch, path) if path else gpus.Real()
    values = torch.arange(40_000.0).reshape(200, 200)
    publisher = await opened(weights.Publisher(port=0, config=configure()))
    # By `.data`, since the simulated kernel counts as a change when it runs, and not when launched.
    await publisher.publish({"w": gpu.tensor(values).data}, 1, dtype=torch.bfloat16)
    async with weights.Subscriber(f"127.0.0.1:{publisher.port}", config=configure()) as subscriber:
        await subscriber.update(state := {"w": gpu.tensor(torch.ones(200, 200).bfloat16())})
    assert torch.equal(gpu.values(state["w"]), values.bfloat16())
