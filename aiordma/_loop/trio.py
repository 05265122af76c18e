"""The driver for trio. Callbacks run in system tasks, out of which nothing may be raised."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

import trio

from .._base.catching import run_callback, run_task, within
from .._base.errors import fresh
from .._base.interruptions import is_cancellation
from .ctrl_c import protect_from_ctrl_c, unprotected
from .driver import Callback, Driver, Main, Stop, Waiters, nothing


class TrioWaiters(Waiters):
    """trio never cancels a task that it has woken, so no wake-up needs passing on."""

    __slots__ = ()
    parked: trio.lowlevel.ParkingLot

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        self.parked = trio.lowlevel.ParkingLot()

    async def wait(self) -> None:
        driver = self._driver
        if driver.failure is not None:
            raise fresh(driver.failure)
        driver.in_use.add(self)
        try:
            await self.parked.park()
        finally:
            if not self.parked:
                driver.in_use.discard(self)

    def wake(self) -> None:
        self.parked.unpark()


class TrioDriver(Driver):
    is_trio = True
    running_loop = staticmethod(trio.lowlevel.current_trio_token)
    signal = trio.Event

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        super().__init__(self._token)
        protect_from_ctrl_c()

    def _is_running(self) -> bool:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(nothing)
            return True
        return False

    def watch(self, fd: int, callback: Callback, *, writable: bool = False) -> Stop:
        ready = trio.lowlevel.wait_writable if writable else trio.lowlevel.wait_readable
        scope = trio.CancelScope()
        stop = self._remember_watch(scope.cancel)
        self._after(lambda: ready(fd), callback, scope, repeat=True)
        return stop

    def call_later(self, delay: float, callback: Callback) -> Stop:
        deadline = trio.current_time() + delay
        scope = trio.CancelScope()
        return self._after(lambda: trio.sleep_until(deadline), callback, scope, repeat=False)

    def _after(
        self,
        wait: Callable[[], Awaitable[None]],
        callback: Callback,
        scope: trio.CancelScope,
        repeat: bool,
    ) -> Stop:
        async def run() -> None:
            # Checked on both sides of the wait: once stopped, the file descriptor may be closed.
            while not scope.cancel_called:
                await wait()
                if not scope.cancel_called:
                    run_callback(callback, self._raised)
                if not repeat:
                    return

        return self._start(run, scope, None)

    def call_from_thread(self, callback: Callback) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(run_callback, callback, self._raised)

    def spawn(self, main: Main, context: Context | None = None) -> Stop:
        return self._start(main, trio.CancelScope(), context)

    def _start(self, main: Main, scope: trio.CancelScope, context: Context | None) -> Stop:
        run = partial(within, scope, main)
        trio.lowlevel.spawn_system_task(
            run_task, run, self._raised, name="aiordma", context=context
        )
        return scope.cancel

    def _raised(self, error: BaseException) -> None:
        if is_cancellation(error):
            return  # the run is ending
        self.interrupted(error)
        if (exit := _find(error, SystemExit)) is not None:
            _end_the_run(exit)
        elif _find(error, KeyboardInterrupt) is not None:
            trio.lowlevel.current_root_task()._runner.deliver_ki()  # type: ignore[union-attr]
        else:
            self._log_failure(error)

    def waiters(self) -> TrioWaiters:
        return TrioWaiters(self)

    def pause(self) -> Awaitable[None]:
        return trio.lowlevel.checkpoint()

    @staticmethod
    @unprotected
    async def call_program(function: Callable[[Any], Awaitable[Any]], argument: Any) -> Any:
        coroutine = function(argument)
        del argument  # which may be large, and is the function's to let go of
        return await coroutine


def _find(error: BaseException, kind: type[BaseException]) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, (_find(each, kind) for each in error.exceptions)), None)
    return error if isinstance(error, kind) else None


def _end_the_run(exit: BaseException) -> None:
    """Do as `asyncio.run` does: cancel the main task, and raise `exit` once that has ended.

    trio has no public way for a system task to do that, so this sets the runner's result.
    """
    import outcome

    runner: Any = trio.lowlevel.current_root_task()._runner  # type: ignore[union-attr]

    async def replace_the_result() -> None:
        try:
            await trio.sleep_forever()  # system tasks are cancelled when the main one has ended
        finally:
            runner.main_task_outcome = outcome.Error(exit)

    trio.lowlevel.spawn_system_task(replace_the_result)
    runner.main_task.parent_nursery.cancel_scope.cancel()
