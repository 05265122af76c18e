"""What aiordma needs from an event loop.

anyio would do, but it registers a descriptor anew for each wait, and its tasks belong to task
groups. A connection needs a standing watch, and must outlive the task that opened it.
"""

from collections.abc import Awaitable, Callable, Coroutine, Sized
from contextvars import Context
from typing import Any, Protocol

Callback = Callable[[], object]
Stop = Callable[[], object]  # may be called more than once, and from the callback itself


def nothing() -> None:
    """The `Stop` of something that has not started."""


class Waiters(Protocol):
    """Parked tasks, woken in order. A woken task must check again what it waited for."""

    def wait(self) -> Awaitable[None]:
        """A task that is cancelled after being woken passes the wake-up on."""

    def wake(self) -> object: ...
    def wake_all(self) -> object: ...

    @property
    def parked(self) -> Sized: ...


class Driver(Protocol):
    @property
    def identity(self) -> object:
        """The same for all drivers of one loop."""

    def watch(self, fd: int, callback: Callback, *, writable: bool = False) -> Stop:
        """Call back for as long as `fd` is ready. Stop before closing it."""

    def call_later(self, delay: float, callback: Callback) -> Stop: ...
    def call_from_thread(self, callback: Callback) -> None:
        """Does nothing if the loop has ended."""

    def spawn(
        self, main: Callable[[], Coroutine[Any, Any, None]], context: Context | None = None
    ) -> Stop:
        """Start a task that belongs to the loop. Stopping cancels it at its next wait."""

    def waiters(self) -> Waiters: ...
    def pause(self) -> Awaitable[None]:
        """Let other tasks and I/O run once."""
