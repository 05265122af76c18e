"""The event loop, behind one small interface."""

import sys
from asyncio import CancelledError
from collections.abc import Awaitable, Callable

import anyio

from .asyncio import AsyncioDriver
from .driver import Driver, Stop, Waiters, nothing

__all__ = [
    "Driver",
    "Flag",
    "Stop",
    "Waiters",
    "current_driver",
    "despite_cancellation",
    "nothing",
    "on_trio",
]


def on_trio() -> bool:
    return "trio" in sys.modules and anyio.get_cancelled_exc_class() is not CancelledError


def current_driver() -> Driver:
    if on_trio():
        from .trio import TrioDriver

        return TrioDriver()
    return AsyncioDriver()


class Flag:
    """An event that callbacks can set. Waiting on one that is set does not yield."""

    __slots__ = ("_driver", "_waiters", "is_set")

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._waiters: Waiters | None = None
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        if self._waiters is not None:
            self._waiters.wake_all()

    async def wait(self) -> None:
        while not self.is_set:
            if self._waiters is None:
                self._waiters = self._driver.waiters()
            await self._waiters.wait()


async def despite_cancellation(step: Callable[[], Awaitable[object]]) -> None:
    """Run `step` to its end, starting it again whenever it is cancelled.

    An anyio shield does not stop asyncio's own `task.cancel()`, which is raised afterwards instead.
    """
    cancelled = None
    with anyio.CancelScope(shield=True):
        while True:
            try:
                await step()
                break
            except CancelledError as error:
                cancelled = error
    if cancelled is not None:
        raise cancelled
