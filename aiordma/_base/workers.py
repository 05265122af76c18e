"""Threads for calls that would block a loop: shared workers, and `OwnThread`.

The standard pools take a lock to accept a job, so a finalizer that gave them one could deadlock.
anyio's shares its limit with the program's own threads. Workers start at need, and end when idle.
"""

import _thread
import os
import threading
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue

_MOST = 64  # each dead RDMA path that is being tested holds one for a second
_IDLE_SECONDS = 1.0

Job = Callable[[], object]


def _user() -> object:
    return os.getresuid(), os.getresgid()


class _Crew:
    """The threads that one process has started as one user, and their jobs."""

    def __init__(self) -> None:
        self.owner = _user()
        self.jobs: SimpleQueue[Job] = SimpleQueue()
        self.alive: set[object] = set()
        self.idle: set[object] = set()

    def work(self, me: object) -> None:
        while True:
            self.idle.add(me)
            try:
                job = self.jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                self.idle.discard(me)
                self.alive.discard(me)
                if self.jobs.empty():  # checked last, since `Workers.run` may have counted on us
                    return
                self.alive.add(me)
            else:
                self.idle.discard(me)
                job()
                del job


class Workers:
    """Up to `_MOST` threads. Jobs that may be many and long need a set of their own."""

    def __init__(self) -> None:
        self._crew = _Crew()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> _Crew:
        self._crew = _Crew()
        return self._crew

    def run(self, job: Job) -> None:
        """Start `job`, which must not raise. Any thread or finalizer may call this."""
        # `setuid` gives each thread credentials of its own, and the kernel then refuses the loop's
        # commands to a device that an older thread has opened. A new thread shares its creator's.
        crew = self._crew if self._crew.owner == _user() else self._start_afresh()
        crew.jobs.put(job)
        if len(crew.idle) < crew.jobs.qsize() and len(crew.alive) < _MOST:
            crew.alive.add(worker := object())
            try:
                _thread.start_new_thread(crew.work, (worker,))
            except RuntimeError:  # the process has too many threads, or is ending
                crew.alive.discard(worker)
                while not crew.alive and not crew.jobs.empty():
                    crew.jobs.get()()


run_in_thread = Workers().run


class OwnThread:
    """Runs jobs in order, for code of the program's that keeps state in its thread, or may block.

    It ends after its last job, once it has been closed or dropped.

    Args:
        daemon: If false, the process does not exit in the middle of a job.
    """

    def __init__(self, name: str, *, daemon: bool = True) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        threading.Thread(target=_run_each, args=[self._jobs], name=name, daemon=daemon).start()
        self.close = weakref.finalize(self, self._jobs.put, None)
        self.close.atexit = False

    def run(self, job: Job) -> None:
        """`job` must not raise."""
        self._jobs.put(job)


def _run_each(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job()
        del job  # which may hold the program's memory
