"""The process's loop thread. It starts at first use, and again in a forked child."""

import _thread
import asyncio
import atexit
import os
import select
import selectors
import socket
import threading
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import Context
from typing import Any

from .._base import fork
from .._base.log import log
from ._call import Call, Gate, keep_for_good

_PAUSE_SECONDS = 5.0  # that a fork waits for the loop, which may be waiting for the forking thread


class LoopThread(Gate):
    """An asyncio loop that runs for as long as the process does."""

    def __init__(self) -> None:
        # A child shares an epoll with its parent, and must not change what that watches.
        selector = fork.withhold(selectors.EpollSelector())
        self._wakeup = fork.WithheldFd(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        loop = asyncio.SelectorEventLoop(selector)
        super().__init__(loop, selector, self._wakeup.fileno(), threading.main_thread().ident)
        vars(selector)["select"] = self.sleep
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself holds them only weakly

    def run(self) -> None:
        # anyio would believe the context that a call brings, which may be from under trio.
        with suppress(ImportError):
            import sniffio

            sniffio.thread_local.name = "asyncio"
        # anyio ends its worker threads with the loop's main task, so there must be one.
        main = self.loop.create_task(asyncio.Event().wait())
        while True:
            try:
                self.loop.run_until_complete(main)
            except (SystemExit, KeyboardInterrupt) as error:
                log("error", "a handler tried to stop the loop thread", exc_info=error)

    def start_task(
        self, call: "Call[Any]", awaitable: Awaitable[Any], context: Context
    ) -> asyncio.Task[None]:
        task = asyncio.Task(self._attend(call, [awaitable]), loop=self.loop, context=context)
        self._tasks.add(task)
        return task

    async def _attend(self, call: "Call[Any]", awaitable: list[Awaitable[Any]]) -> None:
        """`awaitable` holds the caller's memory, so nothing here may outlast it."""
        try:
            call.succeed(await awaitable.pop())
        except BaseException as error:
            call.end(None, error)
        self._tasks.discard(asyncio.current_task())

    def pause(self, resumed: threading.Event) -> None:
        """Return once the loop is between two callbacks, where it then stays until `resumed`."""
        paused = threading.Event()

        def wait() -> None:
            paused.set()
            resumed.wait(2 * _PAUSE_SECONDS)  # in case Ctrl-C keeps the other thread from saying so

        self.loop.call_soon_threadsafe(wait)
        paused.wait(_PAUSE_SECONDS)

    def keep_tasks(self) -> None:
        """They will never run again, and freeing one would run its clean-up with no loop."""
        keep_for_good((self, asyncio.all_tasks(self.loop)))


_running: list[LoopThread] = []
_starting = [threading.RLock()]
_forking: dict[int, threading.Event] = {}  # by thread


def loop_thread() -> LoopThread:
    for patched in (socket.socket, select.select, _thread.start_new_thread):
        if (library := str(patched.__module__).partition(".")[0]) in ("gevent", "eventlet"):
            raise RuntimeError(
                f"aiordma.sync needs real threads and sockets, which {library}'s monkey-patching "
                "has replaced; use it in a process that is not patched"
            )
    if not _running:
        with _starting[0]:
            if not _running:
                thread = LoopThread()
                # Not a `threading.Thread`, whose start waits, so that Ctrl-C could leave it in
                # doubt. Python does not wait for this kind at exit.
                _thread.start_new_thread(Context().run, (thread.run,))
                _running.append(thread)
    return _running[0]


@atexit.register
def _keep_tasks() -> None:
    for thread in _running:
        thread.keep_tasks()


def _before_fork() -> None:
    """A lock that the loop thread held, such as an import's, would stay held in the child."""
    for thread in _running:
        if not thread.holds_the_loop():
            thread.pause(_forking.setdefault(threading.get_ident(), threading.Event()))


def _in_parent() -> None:
    if resumed := _forking.pop(threading.get_ident(), None):
        resumed.set()


def _in_child() -> None:
    _forking.clear()
    _starting[0] = threading.RLock()
    while _running:
        thread = _running.pop()
        thread.inherited = True
        thread.keep_tasks()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
