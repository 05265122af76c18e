"""`Driver`: what aiordma needs from an event loop. `asyncio.py` and `trio.py` implement it.

anyio would do, but it registers a file descriptor anew for each wait, and its tasks belong to task
groups. A connection needs a standing watch, and must outlive the task that opened it.
"""

import asyncio
import operator
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sized
from contextvars import Context
from typing import Any, Protocol, cast

from .._base.errors import Error, WrongLoopError
from .._base.guard import Guard
from .._base.interruptions import forget_locals
from .._base.log import log
from .signals import Flag

Callback = Callable[[], object]
Stop = Callable[[], object]  # may be called more than once, and from the callback itself
Main = Callable[[], Coroutine[Any, Any, None]]


def nothing() -> None:
    """The `Stop` of something that has not started."""


class Signal(Protocol):
    """An event for one waiting task. It is the cheapest way to wait."""

    def set(self) -> object: ...
    def wait(self) -> Awaitable[object]: ...


class Waiters(ABC):
    """Parked tasks, woken in order. A woken task must check again what it waited for."""

    __slots__ = ("_driver", "parked")
    parked: Sized

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver

    @abstractmethod
    async def wait(self) -> None:
        """A task that is cancelled after being woken passes the wake-up on.

        It raises the driver's `failure`, and meanwhile keeps this in the driver's `in_use`.
        """

    @abstractmethod
    def wake(self) -> None: ...

    def wake_all(self) -> None:
        while self.parked:
            self.wake()


class Driver(ABC):
    """One owner's use of the running loop. Each connection, listener and server has its own.

    Its callbacks, its tasks and each `with driver.guard` report an interruption to `on_interrupt`.
    Nothing that they raise can crash the loop, and `SystemExit` ends the program on every loop.
    """

    is_trio = False
    running_loop: Callable[[], object]  # gives this thread's `identity`, or raises RuntimeError
    signal: Callable[[], Signal]

    # Calls an async function of the program's, with one argument, so that Ctrl-C can reach it.
    call_program: Callable[[Any, Any], Awaitable[Any]] = cast(Any, operator.call)

    def __init__(self, identity: object) -> None:
        self.identity = identity  # the same for all drivers of one loop
        self.on_interrupt: list[Callable[[BaseException], object]] = []
        self.was_interrupted = False
        self.guard = Guard(self)
        self.in_use: set[Waiters | Flag] = set()
        self._watches: set[Callback] = set()
        self.failure: Error | None = None
        self.inherited = False  # by a forked child, which must leave the loop alone

    def interrupted(self, error: BaseException) -> None:
        self.was_interrupted = True
        for callback in self.on_interrupt:
            callback(error)

    def fail(self, error: Error) -> None:
        """End all watches, and make all waits raise `error`, when the owner's state is in doubt."""
        self.failure = error
        while self._watches:
            self._watches.pop()()
        for waiters in list(self.in_use):
            waiters.wake_all()

    def is_current(self) -> bool:
        return _or_none(self.running_loop) is self.identity and not self.inherited

    def check_thread(self, *, waits: bool = True) -> None:
        """Refuse a call that would race with the loop or, if it `waits`, never be woken by it."""
        if _or_none(self.running_loop) is self.identity or self.inherited:
            return
        if self._is_running():
            raise WrongLoopError(
                "this object belongs to an event loop that is running in another thread; pass the "
                "call to that loop, by asyncio.run_coroutine_threadsafe, "
                "loop.call_soon_threadsafe or trio.from_thread.run"
            )
        if waits and (_or_none(asyncio.get_running_loop) or _or_none(_running_trio)):
            raise WrongLoopError(
                "this object belongs to another event loop, which is not running; use it on the "
                "loop that opened it, or connect again on this one"
            )

    async def call_failed(self, error: BaseException) -> None:
        """The end of each public call that raises: let go of its memory, and let others run.

        Without the pause, a loop that retries a call which fails at once would never yield.
        """
        forget_locals(error)
        if isinstance(error, Exception) and self.is_current():
            await self.pause()

    def call_in_loop(self, callback: Callback) -> None:
        """Call back at once if the loop is running in this thread, and else as soon as it can."""
        if self.is_current():
            callback()
        else:
            self.call_from_thread(callback)

    def call_from_thread_or(self, callback: Callback, instead: Callback) -> None:
        """If the loop ends before it has called back, `instead` is called, in any thread.

        No loop tells of its end, but each lets go of the callbacks that it has not run.
        """
        process = os.getpid()

        def deliver() -> None:
            undelivered.detach()
            callback()

        def dropped() -> None:
            if os.getpid() == process and not self._is_running():
                instead()

        undelivered = weakref.finalize(deliver, dropped)
        undelivered.atexit = False
        self.call_from_thread(deliver)

    def _remember_watch(self, end: Callback) -> Stop:
        self._watches.add(end)

        def stop() -> None:
            if end in self._watches:  # only once, since the number may have been reused
                end()
                self._watches.discard(end)

        return stop

    def _log_failure(self, error: BaseException) -> None:
        log("error", "a background task failed", exc_info=error)

    @abstractmethod
    def _is_running(self) -> bool: ...

    @abstractmethod
    def watch(self, fd: int, callback: Callback, *, writable: bool = False) -> Stop:
        """Call back for as long as `fd` is ready. Stop before closing it."""

    @abstractmethod
    def call_later(self, delay: float, callback: Callback) -> Stop: ...

    @abstractmethod
    def call_from_thread(self, callback: Callback) -> None:
        """Does nothing if the loop has ended."""

    @abstractmethod
    def spawn(self, main: Main, context: Context | None = None) -> Stop:
        """Start a task that belongs to the loop. Stopping cancels it at its next wait.

        Unless given one, it has none of the caller's context.
        """

    @abstractmethod
    def waiters(self) -> Waiters: ...

    @abstractmethod
    def pause(self) -> Awaitable[None]:
        """Let other tasks and I/O run once."""


def _or_none(running_loop: Callable[[], object]) -> object:
    try:
        return running_loop()
    except RuntimeError:
        return None


def _running_trio() -> object:
    lowlevel = getattr(sys.modules.get("trio"), "lowlevel", None)
    return lowlevel and lowlevel.current_trio_token()
