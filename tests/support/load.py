"""Endless checked traffic of every kind, for tests that break something underneath it."""

import itertools
import random
from contextlib import asynccontextmanager

import anyio

import aiordma

from .helpers import KIB, SLOW, noise, until

SIZES = [0, 1, 100, 100, 100, 5000, 20 * KIB, 31 * KIB, 70 * KIB, 300 * KIB]
BLOCK = 64 * KIB if SLOW else 1200 * KIB
LAST_TAG = 2**32 - 1


class Load:
    """One end's half. The other end must run one too, with the same seed.

    Each sends numbered messages of all sizes, and writes and reads back grants that the other
    makes and revokes. So a message or tag that is lost, doubled or early fails an assertion.
    """

    def __init__(self, conn, seed=0):
        self.conn, self.seed = conn, seed
        self.received = self.written = 0
        self.ending = False

    async def run(self):
        """Until both ends have set `ending`."""
        async with anyio.create_task_group() as tasks:
            for job in (self._send, self._receive, self._own, self._write):
                tasks.start_soon(job)

    async def advances(self):
        """Wait until a message and a transfer have each gone from start to end."""
        received, written = self.received, self.written
        await until(lambda: self.received > received + 1 and self.written > written + 1)

    def _numbers(self):
        return itertools.takewhile(lambda _: not self.ending, itertools.count())

    def _message(self, number):
        size = random.Random(self.seed * 1_000_003 + number).choice(SIZES)
        return number.to_bytes(4) + noise(size, number)

    async def _send(self):
        queue, sent = self.conn.queue("load", bytes), 0
        for number in self._numbers():
            await queue.send(self._message(number))
            sent += 1
        await queue.send(b"end" + sent.to_bytes(4))

    async def _receive(self):
        queue = self.conn.queue("load", bytes)
        while (message := await queue.recv()) != b"end" + self.received.to_bytes(4):
            assert message == self._message(self.received)
            self.received += 1

    async def _own(self):
        offers, memory = self.conn.queue("offers", aiordma.RemoteBuffer), aiordma.allocate(BLOCK)
        for number in itertools.count():
            async with self.conn.expose(memory, "rw") as grant:
                await offers.send(grant.remote)
                if (tag := await grant.notified()) == LAST_TAG:
                    return
                assert tag == 2 * number and bytes(memory) == noise(BLOCK, number)
                assert await grant.notified() == 2 * number + 1

    async def _write(self):
        offers = self.conn.queue("offers", aiordma.RemoteBuffer)
        for number in self._numbers():
            remote, data = await offers.recv(), noise(BLOCK, number)
            await self.conn.write(remote, data, notify=2 * number)
            assert await self.conn.read(remote, notify=2 * number + 1) == data
            self.written += 1
        await self.conn.write(await offers.recv(), b"end", notify=LAST_TAG)


@asynccontextmanager
async def under_load(*conns, seed=0):
    """Load those ends from before the block until after it. It gives a way to wait for progress."""
    loads = [Load(conn, seed) for conn in conns]

    async def advances():
        for load in loads:
            await load.advances()

    with anyio.fail_after(240):
        async with anyio.create_task_group() as tasks:
            for load in loads:
                tasks.start_soon(load.run)
            await advances()
            yield advances
            await advances()
            for load in loads:
                load.ending = True
