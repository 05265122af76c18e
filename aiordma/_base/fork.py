"""Cut a forked child off from its parent's connections.

The child gets /dev/null in place of each file descriptor, rather than a closed number that it might
reuse while inherited objects still refer to it. With the real ones it would keep sockets open after
the parent's death, and its exit would destroy the parent's queue pairs.
"""

import os
import weakref
from typing import Protocol, TypeVar


class HasFileno(Protocol):
    def fileno(self) -> int:
        """The file descriptor, or -1 once closed."""


class Inheritable(Protocol):
    def _forked(self) -> None:
        """Become unusable, without touching the loop or anything the parent shares."""


D = TypeVar("D", bound=HasFileno)
N = TypeVar("N", bound=Inheritable)

_holders: "weakref.WeakSet[HasFileno]" = weakref.WeakSet()
_objects: "weakref.WeakSet[Inheritable]" = weakref.WeakSet()


def withhold(holder: D) -> D:
    """Keep `holder`'s file descriptor from forked children."""
    _holders.add(holder)
    return holder


def notify(inheritable: N) -> N:
    """Have `_forked` called in each child."""
    _objects.add(inheritable)
    return inheritable


class WithheldFd:
    """A bare file descriptor that children do not get. `owned` says whether to close it here."""

    def __init__(self, fd: int, *, owned: bool = True) -> None:
        self._fd = fd
        self._owned = owned
        withhold(self)

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0 and self._owned:
            os.close(fd)


def _in_child() -> None:
    if fds := [fd for holder in _holders if (fd := holder.fileno()) >= 0]:
        # Closing one first leaves room to open /dev/null, even at the file descriptor limit.
        os.close(fds[0])
        null = os.open(os.devnull, os.O_RDWR)
        for fd in fds:
            if fd != null:
                os.dup2(null, fd, inheritable=False)
        if null not in fds:
            os.close(null)
    for inheritable in list(_objects):
        inheritable._forked()
    _holders.clear()
    _objects.clear()


os.register_at_fork(after_in_child=_in_child)
