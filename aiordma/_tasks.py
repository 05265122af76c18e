"""What the modules above the public API need of a loop, and anyio does not offer.

An object that held a task group open across its user's code would wrap that code's exceptions in
groups, and could not be closed from another task.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, Protocol

import anyio

_tasks: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly


class Signal(Protocol):
    """An event for one waiter."""

    def set(self) -> object: ...
    async def wait(self) -> object: ...


class _Future(asyncio.Future[None]):
    """A third of the cost of an `anyio.Event`."""

    def set(self) -> None:
        if not self.done():
            self.set_result(None)

    async def wait(self) -> None:
        await self


def is_cancellation(error: BaseException) -> bool:
    """trio's nurseries wrap it in a group."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    return isinstance(error, asyncio.CancelledError | anyio.get_cancelled_exc_class())


class Loop:
    """The loop that is running when this is made."""

    signal: Callable[[], Signal]

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self.is_trio = anyio.get_cancelled_exc_class() is not asyncio.CancelledError
        if not self.is_trio:
            self._asyncio = loop = asyncio.get_running_loop()
            self.signal = lambda: _Future(loop=loop)
        else:
            import trio

            self._trio, self._token = trio.lowlevel, trio.lowlevel.current_trio_token()
            self.signal = trio.Event

    def detach(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start a task that belongs to the loop, and has none of the caller's context."""
        if self.is_trio:
            self._trio.spawn_system_task(main)
        else:
            _tasks.add(task := asyncio.Task(main(), loop=self._asyncio, context=Context()))
            task.add_done_callback(_tasks.discard)

    def run_there(self, callback: Callable[[], object]) -> None:
        """Call back in the loop's thread: at once if this is it, and never if it has ended."""
        if threading.get_ident() == self._thread:
            callback()
            return
        with suppress(RuntimeError):
            (self._token.run_sync_soon if self.is_trio else self._asyncio.call_soon_threadsafe)(
                callback
            )


class Changes:
    """Waiting for a condition on state that callbacks change."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def announce(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._event = self._event or anyio.Event()
            await self._event.wait()


async def run_all(*steps: Callable[[], Awaitable[object]]) -> None:
    """Run `steps` side by side. The first error cancels the rest, and is raised bare.

    Only a scope ever cancels a step, so its shields hold even against asyncio's `task.cancel()`.
    """
    errors: list[Exception] = []

    async def run(step: Callable[[], Awaitable[object]]) -> None:
        try:
            await step()
        except Exception as error:
            errors.append(error)
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for step in steps:
            tasks.start_soon(run, step)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()
