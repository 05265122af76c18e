"""Keeping pinned memory right in both processes after a fork.

From Linux 5.12 a fork copies pinned pages for the child. Before that it makes them copy-on-write,
so a parent that writes gets new pages while the card keeps the old. There, only shared mappings are
pinned, which a fork leaves alone.

`ibv_fork_init` cures the parent instead, by having libibverbs keep each registered page from the
child. That suits a driver's own queues, but a child that lacks pages of its heap crashes. NCCL
always calls it, and before release 51 libibverbs obeys on any kernel. So `regions.py` undoes that
after each registration.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

OLD_KERNEL = "before Linux 5.12, a fork would corrupt the program's memory while it is pinned"
FORK_REMEDY = "use memory from aiordma.allocate, or a newer kernel"

_FORK_UNNEEDED = 2  # from `ibv_is_fork_initialized`


def _library() -> Any:
    import ctypes  # which only an old kernel needs

    return ctypes.CDLL("libibverbs.so.1")


@cache
def fork_is_safe() -> bool:
    """Whether private pages may be pinned."""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 12):
        return True
    try:  # it asks the kernel, which knows of a distribution's backport
        return bool(_library().ibv_is_fork_initialized() == _FORK_UNNEEDED)
    except (OSError, AttributeError):
        return False


def protect_queues() -> None:
    """Call it before opening a device, whose driver pins private pages for its queues."""
    if not fork_is_safe() and _library().ibv_fork_init():
        raise OSError(
            "on this kernel a fork would corrupt the card's queues, since another library has "
            "used libibverbs without fork protection: set RDMAV_FORK_SAFE=1"
        )


_starting = threading.RLock()
_running: "set[threading.Lock]" = set()  # each is held until its block ends


@contextmanager
def no_fork() -> Iterator[None]:
    """A fork waits for this block, whose locks and withheld pages a child must not inherit."""
    running = threading.Lock()
    with running:
        try:
            with _starting:
                _running.add(running)
            yield
        finally:
            _running.discard(running)


def _wait_for_blocks() -> None:
    _starting.acquire()
    for running in list(_running):
        with running:
            pass


os.register_at_fork(
    before=_wait_for_blocks, after_in_parent=_starting.release, after_in_child=_starting.release
)
