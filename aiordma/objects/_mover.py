"""Moving bytes between a disk and a client's memory, through the server's disk buffers."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import anyio

import aiordma

from .._connection import addons
from .._loop import Semaphore, despite_cancellation, run_all
from ._buffers import DiskBuffers

_PER_CONNECTION = 4  # buffers: enough for the disk and the link to be busy at once
_PATIENCE = 2.0  # seconds that a client may keep a buffer from others, doubled each time it does

DiskStep = Callable[[memoryview, int], None]  # with the chunk's position in the transfer


class Mover:
    """Moves one connection's files, a buffer's worth (a chunk) at a time. The stores call it.

    It holds at most `_PER_CONNECTION` disk buffers, and gives one back if its client stalls.
    """

    def __init__(self, conn: aiordma.Connection, disk_buffers: DiskBuffers) -> None:
        self.conn = conn
        self._disk_buffers = disk_buffers
        self._driver = addons.driver_of(conn)
        self._share = Semaphore(_PER_CONNECTION)

    async def write_from_disk(self, remote: aiordma.RemoteBuffer, fill: DiskStep) -> None:
        async def attempt(chunk: aiordma.RemoteBuffer, position: int, patience: float) -> bool:
            async with self._disk_buffers.lend(len(chunk)) as buffer:
                await self._in_thread(fill, buffer, position)
                with anyio.move_on_after(patience):
                    await self.conn.write(chunk, buffer)
                    return True
            await self.conn.write(chunk[:1], b"\0")
            return False

        await self._in_chunks(remote, attempt)

    async def read_to_disk(self, remote: aiordma.RemoteBuffer, drain: DiskStep) -> None:
        async def attempt(chunk: aiordma.RemoteBuffer, position: int, patience: float) -> bool:
            async with self._disk_buffers.lend(len(chunk)) as buffer:
                with anyio.move_on_after(patience) as scope:
                    await self.conn.read(chunk, buffer)
                if not scope.cancelled_caught:
                    await self._in_thread(drain, buffer, position)
                    return True
            await self.conn.read(chunk[:1])
            return False

        await self._in_chunks(remote, attempt)

    async def _in_thread(self, step: DiskStep, buffer: memoryview, position: int) -> None:
        """Run `step` in a disk thread, and wait for it even if cancelled.

        It starts at once. anyio would yield first, and leave the disk idle during others' copies.
        """
        driver, outcome = self._driver, self._disk_buffers.submit(partial(step, buffer, position))

        async def ended() -> None:
            done = driver.signal()
            outcome.add_done_callback(lambda _: driver.call_in_loop(done.set))
            await done.wait()

        try:
            await ended()
        except BaseException:
            await despite_cancellation(ended)  # the thread still has the buffer and the file
            raise
        outcome.result()

    async def _in_chunks(
        self,
        remote: aiordma.RemoteBuffer,
        attempt: Callable[[aiordma.RemoteBuffer, int, float], Awaitable[bool]],
    ) -> None:
        """Call `attempt` for each chunk of `remote`, several at once, until each has succeeded.

        An attempt that fails has given its buffer back, and waited for the client without it.
        Otherwise a few clients that had stopped would starve all the others.
        """
        step = self._disk_buffers.nbytes
        starts = range(0, len(remote), step)

        async def work(positions: Iterator[int]) -> None:
            for position in positions:
                async with self._share:
                    patience = _PATIENCE
                    while not await attempt(remote[position : position + step], position, patience):
                        patience *= 2

        await run_all(*[partial(work, iter(starts))] * len(starts[:_PER_CONNECTION]))
