"""The driver for asyncio and uvloop."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

from .driver import Callback, Stop

_tasks: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly


class AsyncioWaiters:
    __slots__ = ("_new_future", "parked")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._new_future = loop.create_future
        self.parked: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        future = self._new_future()
        self.parked.append(future)
        try:
            await future
        except asyncio.CancelledError:
            if future.cancelled():
                with suppress(ValueError):
                    self.parked.remove(future)
            else:
                self.wake()
            raise

    def wake(self) -> None:
        while self.parked:
            future = self.parked.popleft()
            if not future.done():
                future.set_result(None)
                return

    def wake_all(self) -> None:
        while self.parked:
            self.wake()


class AsyncioDriver:
    def __init__(self) -> None:
        self.identity = self._loop = asyncio.get_running_loop()

    def watch(self, fd: int, callback: Callback, *, writable: bool = False) -> Stop:
        loop = self._loop
        # In an empty context, since the watch outlives the task that sets it up.
        Context().run(loop.add_writer if writable else loop.add_reader, fd, callback)
        watching = True

        def stop() -> None:
            nonlocal watching
            if watching:
                watching = False
                (loop.remove_writer if writable else loop.remove_reader)(fd)

        return stop

    def call_later(self, delay: float, callback: Callback) -> Stop:
        return self._loop.call_later(delay, callback).cancel

    def call_from_thread(self, callback: Callback) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def spawn(
        self, main: Callable[[], Coroutine[Any, Any, None]], context: Context | None = None
    ) -> Stop:
        started = stopped = False

        async def run() -> None:
            nonlocal started
            started = True
            if stopped:
                task.cancel()
            await main()

        def stop() -> None:
            # Once only, as asyncio code expects; and not before the start, which would skip `main`
            # and its clean-up altogether.
            nonlocal stopped
            if started and not stopped and not self._loop.is_closed():
                task.cancel()
            stopped = True

        # Not through the loop's task factory, which may start it eagerly, inside the caller.
        task: asyncio.Task[None]
        task = asyncio.Task(run(), loop=self._loop, context=context, name="aiordma")
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        return stop

    def waiters(self) -> AsyncioWaiters:
        return AsyncioWaiters(self._loop)

    def pause(self) -> Awaitable[None]:
        return asyncio.sleep(0)
