"""Random publishes, cancels, restarts of one rank and slow readers.

An update gives one whole version of one run, no older than the newest that had been published when
it began. AIORDMA_TEST_SEEDS=1000 tries more programs.
"""

import os
import random
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import weights
from aiordma.weights import _download, _link

from ..support.helpers import KIB, reserved_port

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("small_chunks")]

SEEDS = int(os.environ.get("AIORDMA_TEST_SEEDS", 1))
STEPS, REPLICAS, VALUES = 25, 3, 24 * KIB


class Trainer:
    """Every value is twice its version, plus one if a restarted rank has published that again."""

    def __init__(self, ports, config, chance, seen):
        self.ports, self.config, self.chance, self.seen = ports, config, chance, seen
        self.ranks = [None] * len(ports)
        self.version = self.newest_whole = 0

    async def start(self, rank):
        def announce_late():
            publisher._driver.call_later(self.chance.uniform(0, 0.04), announce)

        self.ranks[rank] = publisher = weights.Publisher(port=self.ports[rank], config=self.config)
        await publisher.__aenter__()
        publisher._patience = self.chance.choice([0.002, 10])
        announce, publisher._offers.announce = publisher._offers.announce, announce_late

    async def stop(self, rank):
        await self.ranks[rank].__aexit__(aiordma.ClosedError)

    async def publish(self, rank, is_again=False):
        values = np.full(VALUES, 2 * self.version + is_again, "i4")
        await self.ranks[rank].publish({f"w{rank}": values}, self.version)

    async def step(self, may_fail=True):
        async def publish(rank):
            await anyio.sleep(self.chance.uniform(0, 0.004))
            is_cut_short = may_fail and self.chance.random() < 0.15
            with anyio.move_on_after(self.chance.uniform(0, 0.001) if is_cut_short else None):
                await self.publish(rank)
                return have.append(rank)
            self.seen["cancelled publish"] += 1

        await anyio.sleep(self.chance.choice([0, 0, 0.04]))
        self.version, have = self.version + 1, []
        async with anyio.create_task_group() as tasks:
            for rank in range(len(self.ranks)):
                tasks.start_soon(publish, rank)
        if len(have) == len(self.ranks):
            self.newest_whole = self.version
            while may_fail and self.chance.random() < 0.2:
                await self.restart(self.chance.randrange(len(self.ranks)))

    async def restart(self, rank):
        await self.stop(rank)
        await self.start(rank)
        self.seen["restart"] += 1
        if self.chance.random() < 0.8:
            await self.publish(rank, is_again=True)
        await anyio.sleep(self.chance.uniform(0, 0.03))


def assert_whole(state, version):
    values = {int(value) for array in state.values() for value in np.unique(array)}
    assert values in ({2 * version}, {2 * version + 1}), (version, values)


async def follow(trainer, config, chance, seen):
    """One replica's place, in which a new one starts now and then."""

    async def by_update(wait=True):
        before = subscriber.version, state["w0"][0]
        version = await subscriber.update(state, wait=wait)
        if wait or (version, state["w0"][0]) != before:
            return version, state

    async def by_tensors():
        async with subscriber.tensors() as parts:
            await anyio.sleep(chance.uniform(0, 0.03))
            return parts.version, {name: array async for name, array in parts}

    addresses, has_last = [f"127.0.0.1:{port}" for port in trainer.ports], False
    while not has_last:
        state = {f"w{rank}": np.zeros(VALUES, "i4") for rank in range(len(addresses))}
        async with weights.Subscriber(addresses, config=config) as subscriber:
            calls = [by_update, by_update, partial(by_update, False), subscriber.fetch, by_tensors]
            for call in chance.choices(calls, k=chance.randrange(1, 8)):
                await anyio.sleep(chance.choice([0, chance.uniform(0, 0.08)]))  # it serves
                floor, got = trainer.newest_whole, None
                patience = chance.uniform(0, 0.02) if chance.random() < 0.2 else None
                with anyio.move_on_after(patience), suppress(aiordma.TransferError):
                    got = await call()
                if subscriber.version is not None:
                    assert_whole(state, subscriber.version)
                if got is not None:
                    assert got[0] >= floor and len(got[1]) == len(addresses)
                    assert_whole(got[1], got[0])
                    seen["update"] += 1
                    if has_last := got[0] == STEPS + 1:
                        break


async def run(seed, config, seen):
    chance = random.Random(seed)
    with ExitStack() as stack, anyio.fail_after(100):
        ports = [stack.enter_context(reserved_port()) for _ in range((seed + 1) % 3 + 1)]
        trainer = Trainer(ports, config, chance, seen)
        for rank in range(len(ports)):
            await trainer.start(rank)
        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(REPLICAS):
                    tasks.start_soon(follow, trainer, config, random.Random(chance.random()), seen)
                for _ in range(STEPS):
                    await trainer.step()
                await trainer.step(may_fail=False)
        finally:
            for rank in range(len(ports)):
                await trainer.stop(rank)


async def test_an_update_gives_one_whole_version_that_is_not_stale(configure, monkeypatch):
    original, seen = _download.Download._read_chunk, Counter()

    async def read_chunk(self, *arguments):
        if chance.random() < 0.15:
            await anyio.sleep(chance.uniform(0, 0.04))
        try:
            await original(self, *arguments)
        except _link.Lost:
            seen["lost snapshot"] += 1
            raise

    monkeypatch.setattr(_download.Download, "_read_chunk", read_chunk)
    seed = 0
    while seed < SEEDS or len(seen) < 4:
        assert seed < SEEDS + 50, f"only these have happened: {seen}"
        chance = random.Random(seed)
        try:
            await run(seed, configure(), seen)
        except BaseException as error:
            error.add_note(f"with the seed {seed}")
            raise
        seed += 1
