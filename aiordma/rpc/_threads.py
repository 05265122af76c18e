"""The threads of a plain handler."""

import asyncio
import contextvars
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from .._loop import run_all

Work = Callable[[], Any]

# What makes `anyio.from_thread` work in a thread of anyio's.
_THREAD_LOCALS = ("anyio._core._eventloop", "threadlocals"), ("trio._threads", "PARENT_TASK_DATA")


async def _in_anyios_thread(work: Work, limiter: anyio.CapacityLimiter) -> Any:
    results = []

    async def in_a_thread() -> None:
        results.append(await anyio.to_thread.run_sync(work, limiter=limiter))

    await run_all(in_a_thread)  # so that a cancelled call keeps its place until it returns
    if not results:  # a task group takes the function's own CancelledError for a quiet end
        raise asyncio.CancelledError
    return results.pop()


class OwnThread:
    """A thread that runs one handler's work, one piece at a time, and ends when it is dropped.

    One of anyio's threads waits for each piece, and lends it the means to notice cancellation.
    """

    def __init__(self, initializer: Callable[[], object] | None) -> None:
        self.users = 0
        self._initializer = initializer
        self._limiter = anyio.CapacityLimiter(1)
        self._jobs: SimpleQueue[tuple[Work, Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=_work, args=[self._jobs], name="aiordma-rpc", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def run(self, work: Work) -> Awaitable[Any]:
        return _in_anyios_thread(partial(self._hand_over, work), self._limiter)

    def _hand_over(self, work: Work) -> Any:
        holders = [getattr(sys.modules.get(module), name, None) for module, name in _THREAD_LOCALS]
        lent = [(holder, dict(vars(holder))) for holder in holders if holder is not None]

        def job() -> Any:
            for holder, values in lent:
                vars(holder).update(values)
            try:
                if self._initializer is not None:
                    self._initializer()  # if it raises, that call fails and the next tries again
                    self._initializer = None
                return work()
            finally:
                for holder, _ in lent:
                    vars(holder).clear()

        outcome: Future[Any] = Future()
        self._jobs.put((partial(contextvars.copy_context().run, job), outcome))
        return outcome.result()


def _work(jobs: SimpleQueue[tuple[Work, Future[Any]] | None]) -> None:
    while job := jobs.get():
        try:
            job[1].set_result(job[0]())
        except BaseException as error:
            job[1].set_exception(error)
        del job  # which holds the request


class Threads:
    """Up to `count` threads for one handler, on each loop that serves it.

    A function shares anyio's threads, unless it has an `initializer`. A generator stays on one of
    its own, since much state is a thread's, such as torch's `no_grad`.
    """

    def __init__(self, count: int, initializer: Callable[[], object] | None) -> None:
        self._count = count
        self._initializer = initializer
        self._state: RunVar[tuple[anyio.CapacityLimiter, list[OwnThread]]] = RunVar("threads")

    def _on_this_loop(self) -> tuple[anyio.CapacityLimiter, list[OwnThread]]:
        if self._state.get(None) is None:
            self._state.set((anyio.CapacityLimiter(self._count), []))
        return self._state.get()

    async def run(self, work: Work) -> Any:
        limiter, _ = self._on_this_loop()
        if self._initializer is None:
            return await _in_anyios_thread(work, limiter)
        async with limiter:
            with self.least_used() as thread:
                return await thread.run(work)

    @contextmanager
    def least_used(self) -> Iterator[OwnThread]:
        _, threads = self._on_this_loop()
        if len(threads) < self._count and all(thread.users for thread in threads):
            threads.append(OwnThread(self._initializer))
        thread = min(threads, key=lambda thread: thread.users)
        thread.users += 1
        try:
            yield thread
        finally:
            thread.users -= 1
