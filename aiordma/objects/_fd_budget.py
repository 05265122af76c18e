"""Sharing the process's file descriptors between open objects and everything else.

A get or put holds one file descriptor until it ends (`held_open`), and a job in a thread needs a
few for a moment (`run_job`). They have separate wait queues, so that the jobs which end a put never
wait behind new puts.
"""

import errno
import os
import resource
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar
from anyio.to_thread import run_sync

T = TypeVar("T")

_PER_JOB = 3  # the most file descriptors that one call of a `Folder` has open at once
_RESERVE = 64  # file descriptors that open objects leave for connections, buffers and the program
_MIN_RESERVE = 24  # enough for the default disk buffers and one more connection
_STALL_SECONDS = 1.0
_RECHECK_SECONDS = 0.05  # nothing reports an fd that other code or another loop closes
_GIVE_UP_SECONDS = 5.0

_Waiters = OrderedDict[object, anyio.Event]


def is_shortage(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


def _count_open() -> int:
    """Linux gives the count as the folder's size from 6.2 on."""
    return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))


class _WaitQueue:
    """Lets tasks in, in order, while `has_room`. Only the first waiter of each loop checks it."""

    def __init__(self, has_room: Callable[[], bool]) -> None:
        self.inside = 0
        self._has_room = has_room
        self._lock = threading.Lock()
        self._waiters: RunVar[_Waiters] = RunVar("waiters")

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        if (waiters := self._waiters.get(None)) is None:
            self._waiters.set(waiters := OrderedDict())
        if waiters or not self._try_enter():
            await self._wait(waiters)
        try:
            yield
        finally:
            with self._lock:
                self.inside -= 1
            _wake_first(waiters)

    def _try_enter(self) -> bool:
        if has_room := self._has_room():
            with self._lock:
                self.inside += 1
        return has_room

    async def _wait(self, waiters: _Waiters) -> None:
        me = object()
        try:
            while True:
                waiters[me] = woken = anyio.Event()
                is_first = next(iter(waiters)) is me
                if is_first and self._try_enter():
                    return
                with anyio.move_on_after(_RECHECK_SECONDS if is_first else None):
                    await woken.wait()
        finally:
            waiters.pop(me, None)
            _wake_first(waiters)


def _wake_first(waiters: _Waiters) -> None:
    if waiters:
        next(iter(waiters.values())).set()


class _Budget:
    """Decides when a file may open or a job start. All stores share one, as they do the limit."""

    def __init__(self) -> None:
        self.files = _WaitQueue(self._has_room_for_file)
        self.jobs = _WaitQueue(self._has_room_for_job)
        self.open_files = 0  # `files.inside` also counts those that are yet to be opened
        self.counting = threading.Lock()
        self.failing_since: float | None = None
        self._short_since: float | None = None
        self._available = 0
        self._recount_at = 0.0

    def _free(self) -> int:
        """File descriptors that are left once every admitted file is open."""
        if (now := time.monotonic()) >= self._recount_at:
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            try:
                self._available = limit - _count_open() + self.open_files
            except OSError as error:
                self._available = self.open_files if is_shortage(error) else limit
            # Counting may be slow, so it gets a fiftieth of the time at most.
            self._recount_at = now + max(_RECHECK_SECONDS, 50 * (time.monotonic() - now))
        return self._available - self.files.inside

    def _has_room_for_file(self) -> bool:
        # A store that holds few files is not the cause of a shortage, and leaves less.
        free, reserve = self._free(), min(_RESERVE, self.files.inside // 4)
        if free > reserve or not self.files.inside:
            self._short_since = None
            return True
        self._short_since = since = self._short_since or time.monotonic()
        # Files that stay open may belong to clients that are waiting for this one.
        return time.monotonic() - since > _STALL_SECONDS and free > min(reserve, _MIN_RESERVE)

    def _has_room_for_job(self) -> bool:
        running = self.jobs.inside
        return not running or self._free() - _PER_JOB * (running + 1) >= _MIN_RESERVE


def _start_afresh() -> None:
    global _budget
    _budget = _Budget()


_budget = _Budget()
os.register_at_fork(after_in_child=_start_afresh)


async def run_job(job: Callable[[], T]) -> T:
    """Run `job` in a thread when file descriptors allow, and again if it finds none free."""
    budget = _budget
    async with budget.jobs.place():
        while True:
            try:
                result = await run_sync(job)
            except OSError as error:
                if not is_shortage(error):
                    budget.failing_since = None
                    raise
                budget.failing_since = since = budget.failing_since or time.monotonic()
                if time.monotonic() - since > _GIVE_UP_SECONDS:
                    remedy = "the server has no file descriptor left; raise its `ulimit -n`"
                    raise OSError(error.errno, remedy) from error
            else:
                budget.failing_since = None
                return result
            await anyio.sleep(_RECHECK_SECONDS)


@asynccontextmanager
async def held_open(open: Callable[[], T], close: Callable[[T], None]) -> AsyncIterator[T]:
    """Wait for a free file descriptor, and keep the file that `open` makes until the block ends."""
    budget = _budget

    def count(change: int) -> None:
        with budget.counting:
            budget.open_files += change

    def open_and_count() -> T:
        file = open()
        count(1)
        return file

    def close_and_count(file: T) -> None:
        count(-1)
        close(file)

    async with budget.files.place():
        file = await run_job(open_and_count)
        try:
            yield file
        finally:
            # In a thread, since the last close of a deleted file frees its blocks.
            with anyio.CancelScope(shield=True):
                await run_sync(close_and_count, file)
