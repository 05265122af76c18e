import threading
from contextlib import AsyncExitStack

import anyio
import pytest

import aiordma
from aiordma import weights
from aiordma.weights import _download, _plan, _relay, _snapshots

from ..support.helpers import KIB


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_plan, "chunk_bytes", lambda transport, total: 32 * KIB)
    # So that no relay is passed over because the machine is busy.
    monkeypatch.setattr(_relay, "_DIAL_SECONDS", 60)
    monkeypatch.setattr(_download, "_SECONDS_TO_ASK", 60)


@pytest.fixture
async def opened():
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
async def publisher(configure):
    publisher = await weights.Publisher(port=0, config=configure()).__aenter__()
    yield publisher
    await publisher.__aexit__(aiordma.ClosedError)


@pytest.fixture
def subscribe(publisher, opened, configure):
    address = f"127.0.0.1:{publisher.port}"
    return lambda **options: opened(weights.Subscriber(address, config=configure(), **options))


@pytest.fixture
def gate(monkeypatch):
    """Holds every download before its third chunk, until it is opened."""
    original, gate = _download.Download._read_chunk, anyio.Event()
    held = set()

    async def read_chunk(self, index, *rest):
        if index >= 2:
            held.add(self)
            await gate.wait()
        await original(self, index, *rest)

    monkeypatch.setattr(_download.Download, "_read_chunk", read_chunk)
    return type("Gate", (), {"held": held, "open": gate.set})


@pytest.fixture
def ranks(configure, opened):
    """Gives that many publishers, and a subscriber to them all."""

    async def ranks(count):
        config = configure(close_timeout=0.001)
        publishers = [await opened(weights.Publisher(port=0, config=config)) for _ in range(count)]
        addresses = [f"127.0.0.1:{each.port}" for each in publishers]
        return publishers, await opened(weights.Subscriber(addresses, config=configure()))

    return ranks


@pytest.fixture
def copying(monkeypatch):
    """Gives a lock that keeps `publish` in the middle of its copy, and an event for its start."""
    original, held, began = _snapshots.Layout.fill, threading.Lock(), threading.Event()

    def fill(layout, buffer):
        began.set()
        with held:
            original(layout, buffer)

    monkeypatch.setattr(_snapshots.Layout, "fill", fill)
    return held, began
