"""Moving bytes between a disk and a client's memory, through a bounded pool of buffers."""

import mmap
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

import aiordma

from .._tasks import run_all

_PER_CONNECTION = 4  # buffers: enough for the disk and the link to be busy at once
_PATIENCE = 2.0  # seconds that a client may keep a buffer from others, doubled each time it does

DiskStep = Callable[[memoryview, int], None]  # with the piece's position in the transfer


def blank(nbytes: int) -> memoryview:
    """Private memory. Large sizes are not touched, since that would block the loop."""
    if nbytes < 1 << 20:
        return memoryview(bytearray(nbytes))
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


class BufferPool:
    """Each buffer is made, and on verbs pinned, at its first use."""

    def __init__(self, count: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._free: list[memoryview] = []
        self._places = anyio.Semaphore(count, fast_acquire=True)

    @asynccontextmanager
    async def lend(self, nbytes: int) -> AsyncIterator[memoryview]:
        async with self._places:
            buffer = self._free.pop() if self._free else memoryview(aiordma.allocate(self.nbytes))
            try:
                yield buffer[:nbytes]
            finally:
                self._free.append(buffer)


class Mover:
    """One connection's use of the pool."""

    def __init__(self, conn: aiordma.Connection, pool: BufferPool) -> None:
        self.conn = conn
        self._pool = pool
        self._share = anyio.Semaphore(_PER_CONNECTION, fast_acquire=True)

    async def write_from_disk(self, remote: aiordma.RemoteBuffer, fill: DiskStep) -> None:
        async def attempt(piece: aiordma.RemoteBuffer, position: int, patience: float) -> bool:
            async with self._pool.lend(len(piece)) as buffer:
                await anyio.to_thread.run_sync(fill, buffer, position)
                with anyio.move_on_after(patience):
                    await self.conn.write(piece, buffer)
                    return True
            await self.conn.write(piece[:1], b"\0")
            return False

        await self._in_pieces(remote, attempt)

    async def read_to_disk(self, remote: aiordma.RemoteBuffer, drain: DiskStep) -> None:
        async def attempt(piece: aiordma.RemoteBuffer, position: int, patience: float) -> bool:
            async with self._pool.lend(len(piece)) as buffer:
                with anyio.move_on_after(patience) as scope:
                    await self.conn.read(piece, buffer)
                if not scope.cancelled_caught:
                    await anyio.to_thread.run_sync(drain, buffer, position)
                    return True
            await self.conn.read(piece[:1])
            return False

        await self._in_pieces(remote, attempt)

    async def _in_pieces(
        self,
        remote: aiordma.RemoteBuffer,
        attempt: Callable[[aiordma.RemoteBuffer, int, float], Awaitable[bool]],
    ) -> None:
        """An attempt that fails has given its buffer back, and waited for the client without it.

        Otherwise a few clients that had stopped would starve all the others.
        """
        step = self._pool.nbytes
        starts = range(0, len(remote), step)

        async def work(positions: Iterator[int]) -> None:
            for position in positions:
                async with self._share:
                    patience = _PATIENCE
                    while not await attempt(remote[position : position + step], position, patience):
                        patience *= 2

        await run_all(*[partial(work, iter(starts))] * len(starts[:_PER_CONNECTION]))
