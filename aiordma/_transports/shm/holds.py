"""Keeping ordinary memory alive for as long as the peer could write to it by its address.

Memory from `allocate` needs none of this, since the peer has a mapping of its own. But a peer that
attaches would write over whatever came next at that address. So memory that it is copying outlives
its grant, its connection and even its loop, until that one copy has ended.
"""

import _thread
import os
import select
import socket

from ..._base import fork
from ..._base.raw import Anchor
from .ring import SharedGrants

LINK_ENDED = (1 << 64) - 1  # in a slot, in place of a serial

_held_for_good: list[object] = []  # where nothing can wait for the peer


class Holds:
    """The memory of one link's grants that the peer attaches to."""

    def __init__(self, table: SharedGrants, sock: socket.socket) -> None:
        self._table: SharedGrants | None = table
        self._socket = sock
        self._process = os.getpid()
        self._held: dict[int, tuple[int, list[Anchor]]] = {}  # by serial, with the slot

    def add(self, serial: int, slot: int, anchors: list[Anchor]) -> None:
        self._held[serial] = slot, anchors

    def release(self, serial: int) -> None:
        """The peer is certain not to touch it again."""
        self._held.pop(serial, None)

    def end(self) -> None:
        """End these grants, and let go of each as soon as that is safe. It can be repeated."""
        if (table := self._table) is None or os.getpid() != self._process:
            return
        for slot, _ in list(self._held.values()):
            table.publish(slot, LINK_ENDED)
        touched = table.peer_touches()
        self._held = {serial: each for serial, each in self._held.items() if serial == touched}
        if self._held:
            try:
                _thread.start_new_thread(self._outlast, (table, fork.withhold(self._socket.dup())))
            except (OSError, RuntimeError):  # no file descriptor or thread is to be had
                _held_for_good.append(self._held)
        self._table = None

    def _outlast(self, table: SharedGrants, sock: socket.socket) -> None:
        """A copy takes a millisecond, unless the peer is stopped. If it dies, its socket closes."""
        with sock:
            hang_up, milliseconds = select.poll(), 1
            hang_up.register(sock, 0)
            while table.peer_touches() in self._held and not hang_up.poll(milliseconds):
                milliseconds = min(2 * milliseconds, 60_000)
            self._held.clear()
