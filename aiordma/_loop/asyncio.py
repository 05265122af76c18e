"""The driver for asyncio and uvloop."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import Context
from functools import partial

from .._base.catching import run_callback
from .._base.interruptions import forget_locals
from .driver import Callback, Driver, Main, Stop
from .signals import AsyncioSignal, AsyncioWaiters

_tasks: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly


class AsyncioDriver(Driver):
    running_loop = staticmethod(asyncio.get_running_loop)

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        super().__init__(self._loop)
        self.signal = partial(AsyncioSignal, self._loop.create_future)

    def _is_running(self) -> bool:
        return self._loop.is_running()

    def _callback_raised(self, error: BaseException) -> None:
        self.interrupted(error)
        raise error  # asyncio logs it or, for SystemExit and KeyboardInterrupt, stops

    def watch(self, fd: int, callback: Callback, *, writable: bool = False) -> Stop:
        loop = self._loop
        add = loop.add_writer if writable else loop.add_reader
        remove = loop.remove_writer if writable else loop.remove_reader
        stop = self._remember_watch(partial(remove, fd))
        # In an empty context, since the watch outlives the task that sets it up.
        Context().run(add, fd, run_callback, callback, self._callback_raised)
        return stop

    def call_later(self, delay: float, callback: Callback) -> Stop:
        return self._loop.call_later(delay, run_callback, callback, self._callback_raised).cancel

    def call_from_thread(self, callback: Callback) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(run_callback, callback, self._callback_raised)

    def spawn(self, main: Main, context: Context | None = None) -> Stop:
        started = stopped = False

        async def run() -> None:
            nonlocal started, main
            started = True
            if stopped:
                task.cancel()
            try:
                await main()
            except asyncio.CancelledError as error:
                forget_locals(error)
                raise error.with_traceback(None) from None  # even an ended frame keeps its closure
            except BaseException as error:
                self.guard.notice(error)  # other tasks run before `_task_ended` does
                forget_locals(error)  # the task keeps its exception, and `stop` keeps the task
                raise
            finally:
                del main  # which that exception's frames would keep too, with all that it holds

        def stop() -> None:
            # Once only, as asyncio code expects; and not before the start, which would skip `main`
            # and its clean-up altogether.
            nonlocal stopped
            if started and not stopped and not self._loop.is_closed():
                task.cancel()
            stopped = True

        # Not through the loop's task factory, which may start it eagerly, inside the caller.
        task: asyncio.Task[None]
        context = Context() if context is None else context
        task = asyncio.Task(run(), loop=self._loop, context=context, name="aiordma")
        _tasks.add(task)
        task.add_done_callback(self._task_ended)
        return stop

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self.interrupted(error)
            if not isinstance(error, SystemExit | KeyboardInterrupt):  # which have stopped the loop
                self._log_failure(error)

    def waiters(self) -> AsyncioWaiters:
        return AsyncioWaiters(self, self._loop.create_future)

    def pause(self) -> Awaitable[None]:
        return asyncio.sleep(0)
