"""Cancelling a handler."""

import asyncio

import anyio

from .._loop import Driver


class Interrupter:
    """Cancels the task that makes it as code for its loop expects: on asyncio, only once.

    `scope` is the task's outermost. From now on nothing else reaches the task through it.
    """

    def __init__(self, driver: Driver, scope: anyio.CancelScope, deadline: float | None) -> None:
        scope.shield = True
        self._scope = scope
        self._task = None if driver.is_trio else asyncio.current_task()
        self._timer: asyncio.Handle | None = None
        self._fired = False
        if deadline is not None and self._task is not None:
            self._timer = self._task.get_loop().call_at(deadline, self.fire)
        elif deadline is not None:
            scope.deadline = deadline

    @property
    def fired(self) -> bool:
        return self._fired or self._scope.cancel_called

    def fire(self) -> None:
        if not self._fired:
            self._fired = True
            (self._task or self._scope).cancel()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
