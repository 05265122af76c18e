"""Ways for tasks to wait for each other.

Unlike anyio's, they can be signalled from callbacks, never yield when they need not wait, and let
a cancelled task leave in constant time.
"""

import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import anyio

from .._base.catching import within
from .._base.interruptions import is_expected
from .current import current_driver
from .driver import Signal, Waiters


class Changes:
    """Waiting for a condition on state that others change. It can be made outside a loop."""

    def __init__(self) -> None:
        self._waiters: Waiters | None = None

    def announce(self) -> None:
        if self._waiters is not None:
            self._waiters.wake_all()
            self._waiters = None

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._waiters is None or not self._waiters.parked:
                self._waiters = current_driver().waiters()
            await self._waiters.wait()


class Semaphore:
    """Lets `count` tasks in at once, strictly in order. It can be made outside a loop."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: OrderedDict[Signal, None] = OrderedDict()

    def try_acquire(self) -> bool:
        if not self._free:
            return False
        self._free -= 1
        return True

    async def acquire(self) -> None:
        if self.try_acquire():
            return
        admitted = current_driver().signal()
        self._waiting[admitted] = None
        try:
            await admitted.wait()
        except BaseException:
            if admitted in self._waiting:
                del self._waiting[admitted]
            else:
                self.release()
            raise

    def release(self) -> None:
        if self._waiting:
            first = next(iter(self._waiting))
            first.set()
            del self._waiting[first]  # last, so that an interruption cannot strand its task
        else:
            self._free += 1

    def let_all_in(self) -> None:
        """Admit every task from now on, so that each finds out that what was guarded has ended."""
        self._free = sys.maxsize
        while self._waiting:
            self.release()

    __aenter__ = acquire

    async def __aexit__(self, *exception: object) -> None:
        self.release()


async def despite_cancellation(step: Callable[[], Awaitable[object]]) -> None:
    """Run `step` to its end, starting it again whenever it is cancelled.

    A shield stops neither asyncio's own `task.cancel()` nor trio's `KeyboardInterrupt`. Those are
    raised afterwards instead.
    """
    postponed = None
    while True:
        try:
            await within(anyio.CancelScope(shield=True), step)
            break
        except BaseException as error:
            if isinstance(error, Exception | GeneratorExit) or not is_expected(error):
                raise
            postponed = error
    if postponed is not None:
        try:
            raise postponed
        finally:
            del postponed  # or this frame and the exception would keep each other alive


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
