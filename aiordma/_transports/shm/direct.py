"""Direct access on shm: this process copies to or from the peer's memory, which it has mapped."""

import socket
import struct
import weakref
from collections.abc import Callable
from typing import NamedTuple

from ..._base.errors import TransferError
from ..._base.raw import Memory
from ..._loop import Driver
from ..._memory import Loan
from ..._memory.spans import Layout, Spans
from ..direct import DirectAccess, Target, revoked_error
from .mappings import PART, Mappings, overreach
from .ring import GRANT_SLOTS, SharedGrants

_KEY = struct.Struct("<QQQQ")  # mapping, offset in it, slot in the shared grant table, serial
# The key of memory in several parts: the slot and serial, and then each part.
_GRANT = struct.Struct("<QQ")
_LINK_ENDED = (1 << 64) - 1  # in a slot, in place of a serial
_COPY_PER_SLICE = 4 << 20


class _Mapped(NamedTuple):
    """A grant of the peer's, as this process sees it."""

    slot: int
    serial: int
    layout: Layout
    mappings: list[Memory]  # held, so that they stay mapped


class ShmAccess(DirectAccess):
    """Serves only memory from `allocate`, since only that has a memfd to pass to the peer.

    Before each copy of a few MiB, the copier checks the grant in the shared grant table and shows
    there that it is copying. So the owner can tell, without the copier's loop, that it has stopped.
    """

    def __init__(
        self,
        driver: Driver,
        sock: socket.socket,
        table: SharedGrants,
        peer_left: Callable[[], object],
    ) -> None:
        self._driver = driver
        self._close_socket = weakref.finalize(self, sock.close)
        self._table: SharedGrants | None = table  # None once the peer can copy no more
        self._peer_left = peer_left
        self._mappings = Mappings(driver, sock)
        self._slots: dict[int, int] = {}  # by serial
        self._free_slots: list[int] = []
        self._closed = False

    def watch(self) -> None:
        self._mappings.start()

    def export(self, memory: Loan, serial: int) -> bytes:
        if self._closed or self._table is None or len(self._slots) >= GRANT_SLOTS:
            return b""
        if not (parts := self._mappings.describe(memory)):
            return b""
        slot = self._free_slots.pop() if self._free_slots else len(self._slots)
        self._slots[serial] = slot
        self._table.publish(slot, serial)
        if len(parts) == PART.size:
            return _KEY.pack(*PART.unpack(parts)[:2], slot, serial)
        return _GRANT.pack(slot, serial) + parts

    def _resolve(self, key: bytes) -> _Mapped | None:
        """None if the key makes no sense, or not all of the memory could be mapped."""
        if len(key) == _KEY.size:
            number, offset, slot, serial = _KEY.unpack(key)
            located = self._mappings.locate([(number, offset, None)])
        elif len(key) % PART.size == _GRANT.size:
            slot, serial = _GRANT.unpack_from(key)
            located = self._mappings.locate_parts(key[_GRANT.size :])
        else:
            return None
        return located and _Mapped(slot, serial, *located)

    def withdraw(self, serial: int, *, force: bool) -> bool:
        if self._table is None:
            return True
        if (slot := self._slots.get(serial)) is not None:
            self._table.publish(slot, 0)  # first, so that `close` finds it if this is interrupted
            self._free_slots.append(self._slots.pop(serial))
        if self._closed:
            self._release_if_peer_is_out()
        return self._table is None or self._table.peer_touches() != serial

    async def transfer(self, target: Target, local: Loan, spans: Spans, *, write: bool) -> bool:
        if local.gpu is not None:
            return False
        mapped = target.resolved = target.resolved or self._resolve(target.key)
        if mapped is None:
            return False
        slot, serial, remote, _ = mapped
        while True:
            if self._closed or self._table is None:
                raise TransferError("the connection ended")
            try:
                held = self._table.enter(slot, serial)
                if held == serial:
                    spans.copy(local.layout, remote, write, _COPY_PER_SLICE)
            except IndexError:
                raise overreach() from None
            finally:
                self._table.leave()
            if held == _LINK_ENDED:
                self._peer_left()
            if held != serial:
                raise revoked_error()
            if not spans.remaining:
                return True
            await self._driver.pause()

    def forked(self) -> None:
        self._closed = True
        self._table = None
        self._mappings.unshare()

    def close(self) -> None:
        """End every grant. It can be repeated."""
        self._closed = True
        if self._table is not None:
            self._table.leave()  # in case a copy was interrupted
            for slot in self._slots.values():
                self._table.publish(slot, _LINK_ENDED)
            self._slots.clear()
            self._mappings.stop()
            self._release_if_peer_is_out()

    def _release_if_peer_is_out(self) -> None:
        """A peer in the middle of a copy is waited for, unless its end of the socket has closed."""
        assert self._table is not None
        self._mappings.catch_up()
        if self._mappings.peer_closed or not self._table.peer_touches():
            self._close_socket()
            self._table = None
