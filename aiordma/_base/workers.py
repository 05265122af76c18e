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


class _Workers:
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
                if self.jobs.empty():  # checked last, since `run_in_thread` may have counted on us
                    return
                self.alive.add(me)
            else:
                self.idle.discard(me)
                job()
                del job


_workers = _Workers()


def _start_afresh() -> _Workers:
    global _workers
    _workers = _Workers()
    return _workers


os.register_at_fork(after_in_child=_start_afresh)


def run_in_thread(job: Job) -> None:
    """Start `job`, which must not raise. Any thread or finalizer may call this."""
    # `setuid` gives each thread credentials of its own, and the kernel then refuses the loop's
    # commands to a device that an older thread has opened. A new thread shares its creator's.
    workers = _workers if _workers.owner == _user() else _start_afresh()
    workers.jobs.put(job)
    if len(workers.idle) < workers.jobs.qsize() and len(workers.alive) < _MOST:
        workers.alive.add(worker := object())
        try:
            _thread.start_new_thread(workers.work, (worker,))
        except RuntimeError:  # the process has too many threads, or is ending
            workers.alive.discard(worker)
            while not workers.alive and not workers.jobs.empty():
                workers.jobs.get()()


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
