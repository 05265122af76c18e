"""Slow links, relays that cannot be reached, and link-local addresses."""

import socket
import subprocess
from contextlib import AsyncExitStack

import anyio
import msgspec
import numpy as np
import pytest

from aiordma import weights
from aiordma.weights import _relay

from ..support.helpers import KIB, MIB, reserved_port, until
from ..support.slow_link import carried, run_on_slow_link
from .models import blank, model


async def update_beside_a_busy_trainer(nbytes, replicas, interval, apart=0):
    """Gives the copies that the link carried for each replica, and whether all are whole."""

    async def train():
        for version in range(2, 10_000):
            await anyio.sleep(interval)
            await publisher.publish({"w": np.full(nbytes, version % 256, "u1")}, version)

    async def update(delay):
        await anyio.sleep(delay)
        async with weights.Subscriber(f"127.0.0.1:{publisher.port}") as subscriber:
            version = await subscriber.update(state := {"w": np.zeros(nbytes, "u1")})
        whole.append(bool((state["w"] == version % 256).all()))

    whole = []
    async with weights.Publisher(port=0) as publisher, anyio.create_task_group() as training:
        await publisher.publish({"w": np.ones(nbytes, "u1")}, 1)
        training.start_soon(train)
        with anyio.fail_after(200):
            async with anyio.create_task_group() as tasks:
                for index in range(replicas):
                    tasks.start_soon(update, index * apart)
        training.cancel_scope.cancel()
    return carried() / nbytes / replicas, whole


@pytest.mark.parametrize(
    ("nbytes", "replicas", "apart", "most"),
    [
        (1536 * KIB, 1, 0, 1.2),
        pytest.param(6 * MIB, 1, 0, 1.2, marks=pytest.mark.long),
        pytest.param(6 * MIB, 3, 0, 1.2, marks=pytest.mark.long),
        pytest.param(6 * MIB, 2, 3, 1.5, marks=pytest.mark.long),  # the second must start again
    ],
)
def test_a_slow_link_carries_the_weights_about_once(nbytes, replicas, apart, most):
    result = run_on_slow_link(update_beside_a_busy_trainer, nbytes, replicas, 0.5, apart)
    copies, whole = result.value
    assert whole == [True] * replicas and copies < most


@pytest.mark.anyio
@pytest.mark.transports("tcp")
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("firewall", ["refuses", "drops"])
async def test_replicas_that_cannot_reach_each_other_read_from_the_publisher(
    publisher, subscribe, gate, monkeypatch, logs, firewall
):
    async def describe(*arguments):
        return msgspec.structs.replace(await original(*arguments), address=f"127.0.0.1:{port}")

    original = _relay.Relays.describe
    monkeypatch.setattr(_relay.Relays, "describe", describe)
    monkeypatch.setattr(_relay, "_DIAL_SECONDS", 0.05)
    monkeypatch.setattr("aiordma.weights._download._SECONDS_TO_ASK", 0)
    monkeypatch.setattr("aiordma.weights._subscriber.linger_seconds", lambda _: 1000)
    monkeypatch.setenv("AIORDMA_CONNECT_TIMEOUT", "1000")
    subscribers, states = [await subscribe() for _ in range(3)], [blank() for _ in range(3)]
    with reserved_port() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        port = closed if firewall == "refuses" else silent.getsockname()[1]
        for version in (1, 2, 3):
            await publisher.publish(model(version), version)
            with anyio.fail_after(60):
                async with anyio.create_task_group() as tasks:
                    for subscriber, state in zip(subscribers, states, strict=True):
                        tasks.start_soon(subscriber.update, state)
                    await until(lambda: len(gate.held) >= 3)
                    await until(lambda: any(each._relays._has_warned for each in subscribers))
                    gate.open()
            np.testing.assert_equal(states, [model(version)] * 3)
    warnings = [each["event"] for each in logs()]
    assert len(warnings) == sum(each._relays._has_warned for each in subscribers)
    assert all("cannot reach another replica" in event for event in warnings)


async def relay_over_link_local_addresses():
    """Gives the chunks that came through a relay, and the addresses that relays gave."""
    subprocess.run(["ip", "address", "add", "fe80::a/64", "dev", "lo", "nodad"], check=True)
    state, relays = {"w": np.ones(4 * MIB, "u1")}, []
    async with AsyncExitStack() as stack:
        publisher = await stack.enter_async_context(weights.Publisher("::", 0))
        address = f"[fe80::a%lo]:{publisher.port}"
        replicas = [await stack.enter_async_context(weights.Subscriber(address)) for _ in range(2)]
        await publisher.publish(state, 1)
        async with anyio.create_task_group() as tasks:
            for replica in replicas:
                tasks.start_soon(replica.fetch)
            await until(lambda: len(publisher._readers) == 2)
            relays = [each.want.relay.address for each in publisher._readers.values()]
    return sum(each._publishers.links[0].chunks_relayed for each in replicas), relays


def test_each_host_gives_a_relays_address_its_own_zone():
    relayed, addresses = run_on_slow_link(relay_over_link_local_addresses, rate="200mbit").value
    assert relayed and all(address.startswith("[fe80::a]:") for address in addresses)
