"""Cancelling a call's handler, on the caller's request or at its deadline."""

import asyncio

import anyio

from .._loop import Driver


class Interrupter:
    """Cancels the task that makes it, in the way that code for its loop expects.

    On asyncio that is one `task.cancel()`, and on trio a cancelled scope. `scope` is the task's
    outermost. It is shielded here, so that no enclosing scope can cancel the task.
    """

    def __init__(self, driver: Driver, scope: anyio.CancelScope, deadline: float | None) -> None:
        scope.shield = True
        self._scope = scope
        self._task = None if driver.is_trio else asyncio.current_task()
        self._timer: asyncio.Handle | None = None
        self._fired = False
        self.caller_is_satisfied = False  # so the cancellation is no failure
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
