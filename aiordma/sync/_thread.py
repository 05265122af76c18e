"""The process's loop thread. It starts at first use, and again in a forked child."""

import _thread
import asyncio
import atexit
import os
import select
import socket
import threading
from contextlib import suppress
from contextvars import Context

from .._base.log import log
from ._gate import Gate, keep_for_good

_PAUSE_SECONDS = 5.0  # that a fork waits for the loop, which may be waiting for the forking thread


def _run(loop: asyncio.AbstractEventLoop) -> None:
    # anyio would believe the context that a call brings, which may be from under trio.
    with suppress(ImportError):
        import sniffio

        sniffio.thread_local.name = "asyncio"
    # anyio ends its worker threads with the loop's main task, so there must be one.
    main = loop.create_task(asyncio.Event().wait())
    while True:
        try:
            loop.run_until_complete(main)
        except (SystemExit, KeyboardInterrupt) as error:
            log("error", "a handler tried to stop the loop thread", exc_info=error)


def _pause(gate: Gate, resumed: threading.Event) -> None:
    """Return once the loop is between two callbacks, where it then stays until `resumed`."""
    paused = threading.Event()

    def wait() -> None:
        paused.set()
        resumed.wait(2 * _PAUSE_SECONDS)  # in case Ctrl-C keeps the other thread from saying so

    gate.loop.call_soon_threadsafe(wait)
    paused.wait(_PAUSE_SECONDS)


_running: list[Gate] = []
_starting = [threading.RLock()]
_forking: dict[int, threading.Event] = {}  # by thread


def loop_thread() -> Gate:
    for patched in (socket.socket, select.select, _thread.start_new_thread):
        if (library := str(patched.__module__).partition(".")[0]) in ("gevent", "eventlet"):
            raise RuntimeError(
                f"aiordma.sync needs real threads and sockets, which {library}'s monkey-patching "
                "has replaced; use it in a process that is not patched"
            )
    if not _running:
        with _starting[0]:
            if not _running:
                gate = Gate()
                # Not a `threading.Thread`, whose start waits, so that Ctrl-C could leave it in
                # doubt. Python does not wait for this kind at exit.
                _thread.start_new_thread(Context().run, (_run, gate.loop))
                _running.append(gate)
    return _running[0]


@atexit.register
def _keep_tasks() -> None:
    """They will never run again, and freeing one would run its clean-up with no loop."""
    for gate in _running:
        keep_for_good((gate, asyncio.all_tasks(gate.loop)))


def _before_fork() -> None:
    """A lock that the loop thread held, such as an import's, would stay held in the child."""
    for gate in _running:
        if not gate.holds_the_loop():
            _pause(gate, _forking.setdefault(threading.get_ident(), threading.Event()))


def _in_parent() -> None:
    if resumed := _forking.pop(threading.get_ident(), None):
        resumed.set()


def _in_child() -> None:
    _forking.clear()
    _starting[0] = threading.RLock()
    _keep_tasks()
    while _running:
        _running.pop().inherited = True


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
