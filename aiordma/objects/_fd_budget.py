"""Sharing the process's file descriptors between open objects and everything else.

A get or put holds one file descriptor until it ends (`held_open`), and a job in a thread needs a
few for a moment (`run_job`). They have separate wait queues, so that the jobs which end a put never
wait behind new puts. If none can be let in, clients that hold files and are frozen are dropped.
"""

import errno
import os
import resource
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

import aiordma

from .._base.log import address_text, log
from .._connection import addons
from .._loop import Stop, off_loop
from ._frozen import when_frozen

T = TypeVar("T")
Client = aiordma.Connection | None  # that an object is held open for

_PER_JOB = 3  # the most file descriptors that one call of a `Folder` has open at once
_MOST_JOBS = 32  # which leaves threads for the disk buffers, and for pinning
_RESERVE = 64  # file descriptors that open objects leave for connections, buffers and the program
_MIN_RESERVE = 24  # enough for the default disk buffers and one more connection
_STALL_SECONDS = 1.0
_RECHECK_SECONDS = 0.05  # nothing reports an fd that other code or another loop closes
_GIVE_UP_SECONDS = 5.0


def is_shortage(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


def _count_open() -> int:
    """Linux gives the count as the folder's size from 6.2 on."""
    return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))


class _Line:
    """One loop's tasks that wait for a place, and the clients of those that have one."""

    def __init__(self) -> None:
        self.waiters: OrderedDict[object, anyio.Event] = OrderedDict()
        self.holders: dict[object, Client] = {}
        self._watches: list[Stop] = []

    def wake_first(self) -> None:
        if self.waiters:
            next(iter(self.waiters.values())).set()
        else:
            self.stop_watching()

    def watch_holders(self) -> None:
        self._watches = self._watches or [
            when_frozen(conn, addons.config_of(conn).peer_timeout, partial(self._drop, conn))
            for conn in dict.fromkeys(self.holders.values())
            if conn is not None
        ]

    def stop_watching(self) -> None:
        while self._watches:
            self._watches.pop()()

    def _drop(self, conn: aiordma.Connection) -> None:
        self.stop_watching()  # one may be enough
        if conn in self.holders.values():
            peer = address_text(conn.peer_address)
            log("warning", "dropped a frozen client whose file descriptors others need", peer=peer)
            conn.abort()


class _WaitQueue:
    """Lets tasks in, in order, while `has_room`. Only the first waiter of each loop checks it."""

    def __init__(self, has_room: Callable[[], bool]) -> None:
        self.inside = 0
        self._has_room = has_room
        self._lock = threading.Lock()
        self._line: RunVar[_Line] = RunVar("line")

    @asynccontextmanager
    async def place(self, count: int = 1, client: Client = None) -> AsyncIterator[None]:
        if (line := self._line.get(None)) is None:
            self._line.set(line := _Line())
        if line.waiters or not self._try_enter(count):
            await self._wait(line, count)
        line.holders[me := object()] = client
        try:
            yield
        finally:
            with self._lock:
                self.inside -= count
            del line.holders[me]
            line.wake_first()

    def _try_enter(self, count: int) -> bool:
        if has_room := self._has_room():
            with self._lock:
                self.inside += count
        return has_room

    async def _wait(self, line: _Line, count: int) -> None:
        me = object()
        try:
            while True:
                line.waiters[me] = woken = anyio.Event()
                is_first = next(iter(line.waiters)) is me
                if is_first and self._try_enter(count):
                    return line.stop_watching()
                with anyio.move_on_after(_RECHECK_SECONDS if is_first else None) as scope:
                    await woken.wait()
                if scope.cancelled_caught:
                    line.watch_holders()
        finally:
            line.waiters.pop(me, None)
            line.wake_first()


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
        if not 0 < running < _MOST_JOBS:
            return not running
        return self._free() - _PER_JOB * (running + 1) >= _MIN_RESERVE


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
                result = await off_loop(job, to_the_end=True)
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
async def held_open(
    open: Callable[[ExitStack], T], client: Client, count: int = 1
) -> AsyncIterator[T]:
    """Wait for `count` free file descriptors, and hold what `open` makes until the block ends.

    `open` runs in a thread, and leaves on the stack what must be closed.
    """
    budget, opened = _budget, list[ExitStack]()

    def add(change: int) -> None:
        with budget.counting:
            budget.open_files += change

    def open_and_count() -> T:
        with ExitStack() as stack:
            file = open(stack)
            add(count)
            stack.callback(add, -count)
            opened.append(stack.pop_all())
            return file

    async with budget.files.place(count, client):
        try:
            yield await run_job(open_and_count)
        finally:
            if opened:  # in a thread, since the last close of a deleted file frees its blocks
                await off_loop(opened[0].close, to_the_end=True)
