"""The driver for trio. Callbacks run in system tasks."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

import trio

from .driver import Callback, Stop


class TrioWaiters:
    """trio never cancels a task that it has woken, so no wake-up needs passing on."""

    __slots__ = ("parked",)

    def __init__(self) -> None:
        self.parked = trio.lowlevel.ParkingLot()

    def wait(self) -> Awaitable[None]:
        return self.parked.park()

    def wake(self) -> None:
        self.parked.unpark()

    def wake_all(self) -> None:
        self.parked.unpark_all()


class TrioDriver:
    def __init__(self) -> None:
        self.identity = self._token = trio.lowlevel.current_trio_token()

    def watch(self, fd: int, callback: Callback, *, writable: bool = False) -> Stop:
        ready = trio.lowlevel.wait_writable if writable else trio.lowlevel.wait_readable
        return self._after(lambda: ready(fd), callback, repeat=True)

    def call_later(self, delay: float, callback: Callback) -> Stop:
        deadline = trio.current_time() + delay
        return self._after(lambda: trio.sleep_until(deadline), callback, repeat=False)

    def _after(self, wait: Callable[[], Awaitable[None]], callback: Callback, repeat: bool) -> Stop:
        scope = trio.CancelScope()

        async def run() -> None:
            with scope:
                # Checked on both sides of the wait: once stopped, the descriptor may be closed.
                while not scope.cancel_called:
                    await wait()
                    if not scope.cancel_called:
                        callback()
                    if not repeat:
                        return

        self._start(run, None)
        return scope.cancel

    def call_from_thread(self, callback: Callback) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def spawn(
        self, main: Callable[[], Coroutine[Any, Any, None]], context: Context | None = None
    ) -> Stop:
        scope = trio.CancelScope()

        async def run() -> None:
            with scope:
                await main()

        self._start(run, context)
        return scope.cancel

    def _start(self, run: Callable[[], Awaitable[None]], context: Context | None) -> None:
        trio.lowlevel.spawn_system_task(run, name="aiordma", context=context)

    def waiters(self) -> TrioWaiters:
        return TrioWaiters()

    def pause(self) -> Awaitable[None]:
        return trio.lowlevel.checkpoint()
