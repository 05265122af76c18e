"""Spreading a host's connections over its cards, although its processes do not know each other.

A process with such connections holds the lowest free seat: the name of an abstract Unix socket,
which the kernel frees however the process ends. Nothing listens or connects there.
"""

import errno
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..._base import fork

_NAME = "\0aiordma-seat"
_SEATS = 256


class _Seat:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.socket: socket.socket | None = None
        self.number = 0
        self.turns: set[int] = set()  # of this process's connections, counted from the seat

    def take(self) -> None:
        self.number = os.getpid()  # if there is none to be had
        with suppress(OSError):
            self.socket = fork.withhold(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
            for number in range(_SEATS):
                try:
                    self.socket.bind(f"{_NAME}-{number}")
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                else:
                    self.number = number
                    return


_seat = _Seat()
os.register_at_fork(after_in_child=_seat.__init__)  # type: ignore[misc]


@contextmanager
def held() -> Iterator[int]:
    """A number that rises by one from process to process, and from connection to connection."""
    with _seat.lock:
        turns = _seat.turns
        if not turns:
            _seat.take()
        turns.add(turn := min(set(range(len(turns) + 1)) - turns))
    try:
        yield _seat.number + turn
    finally:
        with _seat.lock:
            turns.discard(turn)
            if not _seat.turns and _seat.socket is not None:
                _seat.socket.close()
