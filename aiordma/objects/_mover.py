"""Moving bytes between a disk and a client's memory, through the server's disk buffers."""

import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import aiordma

from .._connection.stalls import move_on_if_stalled
from .._loop import Semaphore, off_loop, run_all

_PER_CONNECTION = 4  # buffers: enough for the disk and the link to be busy at once
_PATIENCE = 2.0  # seconds that a stalled client keeps a buffer, doubled each time it does
_LEAST_CHUNK = 64 << 10
_CHUNK_SECONDS = 1.0

DiskStep = Callable[[memoryview, int], None] | None  # with the chunk's position in the transfer


class DiskBuffers:
    """At most `count` buffers, made at first use, which a service's `Mover`s borrow in order."""

    def __init__(self, count: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._count = count
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process, self._places = os.getpid(), Semaphore(self._count)
        self._free: list[memoryview] = []

    @asynccontextmanager
    async def lend(self, nbytes: int) -> AsyncIterator[memoryview]:
        if self._process != os.getpid():  # a forked child needs its own
            self._start_afresh()
        async with self._places:
            buffer = self._free.pop() if self._free else memoryview(aiordma.allocate(self.nbytes))
            try:
                yield buffer[:nbytes]
            finally:
                self._free.append(buffer)


class Mover:
    """Moves one connection's files, a chunk at a time. The stores call it.

    No client keeps the disk buffers from others. It holds at most `_PER_CONNECTION`, a slow one
    gets chunks that it can take in about `_CHUNK_SECONDS`, and one that stalls gives them back.
    """

    def __init__(self, conn: aiordma.Connection, disk_buffers: DiskBuffers) -> None:
        self.conn = conn
        self._disk_buffers = disk_buffers
        self._share = Semaphore(_PER_CONNECTION)
        self._chunk = self._least_chunk = min(_LEAST_CHUNK, disk_buffers.nbytes)

    async def move(
        self, remote: aiordma.RemoteBuffer, *, fill: DiskStep = None, drain: DiskStep = None
    ) -> None:
        """Write `remote` with what `fill` gives, or read it for `drain`, several chunks at once."""
        taken = 0

        async def attempt(chunk: aiordma.RemoteBuffer, position: int, patience: float) -> bool:
            async with self._disk_buffers.lend(len(chunk)) as buffer:
                if fill:
                    await off_loop(partial(fill, buffer, position), to_the_end=True)
                began = time.monotonic()
                with move_on_if_stalled(self.conn, patience) as stall:
                    await (self.conn.write if fill else self.conn.read)(chunk, buffer)
                self._adapt(len(chunk), time.monotonic() - began)
                if drain and not stall.cancelled_caught:
                    await off_loop(partial(drain, buffer, position), to_the_end=True)
            return not stall.cancelled_caught

        async def work() -> None:
            nonlocal taken
            while taken < len(remote):
                async with self._share:
                    position, taken, patience = taken, taken + self._chunk, _PATIENCE
                    chunk = remote[position:taken]
                    while len(chunk) and not await attempt(chunk, position, patience):
                        patience *= 2
                        # Wait for the client to go on, without a buffer.
                        await (self.conn.write if fill else self.conn.read)(chunk[:1], bytearray(1))

        await (work() if len(remote) <= self._chunk else run_all(*[work] * _PER_CONNECTION))

    def _adapt(self, nbytes: int, seconds: float) -> None:
        if seconds > _CHUNK_SECONDS:
            self._chunk = max(min(nbytes // 2, self._chunk), self._least_chunk)
        elif seconds < _CHUNK_SECONDS / 2:
            self._chunk = min(max(nbytes * 2, self._chunk), self._disk_buffers.nbytes)
