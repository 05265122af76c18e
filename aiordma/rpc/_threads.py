"""The threads of a plain handler.

They are anyio's rather than `off_loop`'s, since a handler may use `anyio.from_thread`.
"""

import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from .._loop import OwnThread, run_all
from ._backlog import Backlog

Work = Callable[[], Any]

# What makes `anyio.from_thread` work in a thread of anyio's. These are private, but the public way
# is to stay in such a thread, and that would pass a generator's state on to the thread's next user.
_THREAD_LOCALS = ("anyio._core._eventloop", "threadlocals"), ("trio._threads", "PARENT_TASK_DATA")


async def _in_anyios_thread(work: Work, limiter: anyio.CapacityLimiter) -> Any:
    results = []

    async def in_a_thread() -> None:
        results.append(await anyio.to_thread.run_sync(work, limiter=limiter))

    await run_all(in_a_thread)  # so that a cancelled call keeps its place until it returns
    if not results:  # a task group takes the function's own CancelledError for a quiet end
        raise asyncio.CancelledError
    return results.pop()


def _keeping_grad_mode(work: Work) -> Any:
    """Undo a bare `torch.set_grad_enabled`, which would hold for the thread's later work too."""
    was_enabled = _is_grad_enabled()
    try:
        return work()
    finally:
        _set_grad_enabled(was_enabled)


def _set_grad_enabled(enabled: bool) -> None:
    if _is_grad_enabled() != enabled:
        sys.modules["torch"].set_grad_enabled(enabled)


def _is_grad_enabled() -> bool:
    ask = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return ask is None or bool(ask())


class _HandlerThread:
    """A thread that runs one call or generator at a time, and ends when it is dropped.

    One of anyio's threads waits for each piece of work, and lends it the means to notice
    cancellation.
    """

    def __init__(self, initializer: Callable[[], object] | None) -> None:
        self._initializer = initializer
        self._settings: dict[contextvars.ContextVar[Any], Any] = {}  # that the initializer made
        self._grad_mode = True
        self._context: contextvars.Context | None = None  # of the present call or generator
        self._thread = OwnThread("aiordma-rpc")
        self.close = self._thread.close

    def run(self, work: Work) -> Any:
        """Call it in one of anyio's threads. All work until `forget` has the same context."""
        holders = [getattr(sys.modules.get(module), name, None) for module, name in _THREAD_LOCALS]
        lent = [(holder, dict(vars(holder))) for holder in holders if holder is not None]
        inherited = contextvars.copy_context()
        outcome: Future[Any] = Future()

        def job() -> None:
            for holder, values in lent:
                vars(holder).update(values)
            try:
                if self._context is None:
                    inherited.run(self._begin)
                    self._context = inherited
                outcome.set_result(self._context.run(work))
            except BaseException as error:
                outcome.set_exception(error)
            for holder, _ in lent:
                vars(holder).clear()

        self._thread.run(job)
        return outcome.result()

    def forget(self) -> None:
        self._context = None

    def _begin(self) -> None:
        """Give a call or generator the state that the initializer left."""
        if self._initializer is not None:
            before = contextvars.copy_context()
            self._initializer()  # if it raises, that call fails and the next tries again
            self._initializer, self._grad_mode = None, _is_grad_enabled()
            for variable, value in contextvars.copy_context().items():
                if variable not in before or before[variable] is not value:
                    self._settings[variable] = value
        for variable, value in self._settings.items():
            variable.set(value)
        _set_grad_enabled(self._grad_mode)


class Threads:
    """The threads of one handler, of which `count` run at a time on each loop that serves it.

    Much state is a thread's, such as torch's `no_grad` and `autocast`, and a generator may be
    inside those at a `yield`. So each generator has a thread to itself, from start to end. A
    function shares anyio's threads. With an `initializer`, which may be costly, both use threads
    that are kept for this handler.
    """

    def __init__(self, count: int, initializer: Callable[[], object] | None) -> None:
        self._count = count
        self._initializer = initializer
        self._state: RunVar[tuple[anyio.CapacityLimiter, list[_HandlerThread]]] = RunVar("threads")
        self._backlog: RunVar[Backlog] = RunVar("backlog")

    @property
    def backlog(self) -> Backlog:
        if self._backlog.get(None) is None:
            self._backlog.set(Backlog(self._count))
        return self._backlog.get()

    def _on_this_loop(self) -> tuple[anyio.CapacityLimiter, list[_HandlerThread]]:
        """What a thread holds while it runs, and the threads that are idle."""
        if self._state.get(None) is None:
            self._state.set((anyio.CapacityLimiter(self._count), []))
        return self._state.get()

    async def run(self, work: Work) -> Any:
        limiter, idle = self._on_this_loop()
        if self._initializer is None:
            return await _in_anyios_thread(partial(_keeping_grad_mode, work), limiter)
        return await _in_anyios_thread(partial(self._in_kept_thread, work, idle), limiter)

    def _in_kept_thread(self, work: Work, idle: list[_HandlerThread]) -> Any:
        thread = self._take(idle)
        try:
            return thread.run(work)
        finally:
            self._give_back(thread, idle)

    @contextmanager
    def for_generator(self) -> Iterator[Callable[[Work], Awaitable[Any]]]:
        """Gives a function that runs each of its steps."""
        limiter, idle = self._on_this_loop()
        own: list[_HandlerThread] = []

        def in_own_thread(work: Work) -> Any:
            if not own:  # only now, since one may have become idle during the wait
                own.append(self._take(idle))
            return own[0].run(work)

        try:
            yield lambda work: _in_anyios_thread(partial(in_own_thread, work), limiter)
        finally:
            if own:
                self._give_back(own.pop(), idle)

    def _take(self, idle: list[_HandlerThread]) -> _HandlerThread:
        try:
            return idle.pop()
        except IndexError:
            pass
        return _HandlerThread(self._initializer)

    def _give_back(self, thread: _HandlerThread, idle: list[_HandlerThread]) -> None:
        thread.forget()
        if self._initializer is not None and len(idle) < self._count:
            idle.append(thread)
        else:
            thread.close()
