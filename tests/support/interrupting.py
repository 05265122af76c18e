"""Cancelling a call at exactly its n-th await."""

import asyncio
import types
from contextlib import suppress

import anyio

CANCELLED = object()


def ways(loop_name):
    return ["scope"] if loop_name == "trio" else ["scope", "task", "timeout"]


class Interruption:
    """`late` cancels after the wait has been satisfied, but before the task has resumed.

    `prepare` runs just before the call's first step.
    """

    def __init__(self, way="scope", at=None, late=False, prepare=lambda: None):
        self.way, self.at, self.late, self._prepare = way, at, late, prepare
        self.waits = 0
        self.fired = False
        self._cancel = None

    def fire(self, *_):
        if not self.fired:
            self.fired = True
            if self._cancel is not None:
                self._cancel()

    async def run(self, call):
        """The call's result, or CANCELLED."""
        if self.fired:
            return CANCELLED
        if self.way == "scope":
            with anyio.CancelScope() as scope:
                return await self._counted(call(), scope.cancel)
        elif self.way == "timeout":
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    return await self._counted(call(), lambda: timeout.reschedule(0))
        else:

            async def own_task():
                return await self._counted(call(), task.cancel)

            await asyncio.wait([task := asyncio.ensure_future(own_task())])
            if not task.cancelled():
                return task.result()
        return CANCELLED

    @types.coroutine
    def _counted(self, awaitable, cancel):
        steps, self._cancel = awaitable.__await__(), cancel
        resume, outcome = steps.send, None
        if self.fired:
            cancel()
        self._prepare()
        try:
            while True:
                waits_for = resume(outcome)
                if self.waits == self.at:
                    if self.late and isinstance(waits_for, asyncio.Future):
                        waits_for.add_done_callback(self.fire)  # ahead of the task's own
                    else:
                        self.fire()
                self.waits += 1
                try:
                    resume, outcome = steps.send, (yield waits_for)
                except BaseException as error:
                    resume, outcome = steps.throw, error
        except StopIteration as stop:
            return stop.value
        finally:
            self._cancel = None
