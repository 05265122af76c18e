"""The server's disk buffers: the memory that files pass through, with a thread for each buffer."""

import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from queue import SimpleQueue

import aiordma

from .._loop import Semaphore
from ._blank import blank
from ._fd_budget import is_shortage

_Job = tuple[Callable[[], None], Future[None]]


class DiskBuffers:
    """At most `count` buffers of one `ObjectService`, which its `Mover`s borrow in order.

    Each buffer and its thread are made at first use.

    A `ThreadPoolExecutor` would not do: it stops when the main thread ends, and a server may
    outlive that.
    """

    def __init__(self, count: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._count = count
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._places = Semaphore(self._count)
        self._free: list[memoryview] = []
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    @asynccontextmanager
    async def lend(self, nbytes: int) -> AsyncIterator[memoryview]:
        if self._process != os.getpid():  # a forked child shares the buffers, and has no threads
            self._start_afresh()
        async with self._places:
            buffer = self._free.pop() if self._free else self._grow()
            try:
                yield buffer[:nbytes]
            finally:
                self._free.append(buffer)

    def _grow(self) -> memoryview:
        try:
            buffer = memoryview(aiordma.allocate(self.nbytes))
        except OSError as error:
            if not is_shortage(error):
                raise
            buffer = blank(self.nbytes)  # needs no file descriptor, but is pinned at each use
        threading.Thread(target=_work, args=(self._jobs,), name="aiordma-disk", daemon=True).start()
        return buffer

    def submit(self, step: Callable[[], None]) -> Future[None]:
        """Run `step` in a thread. The caller holds a buffer, so one is free."""
        outcome: Future[None] = Future()
        self._jobs.put((step, outcome))
        return outcome


def _work(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # or it would keep the buffer alive
    jobs.put(None)  # for the next thread


def _run(step: Callable[[], None], outcome: Future[None]) -> None:
    try:
        step()
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)
