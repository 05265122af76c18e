"""Direct access on shm: this process copies to or from the peer's memory.

It has mapped what is from `allocate`, and attaches to the rest if the kernel lets it.
"""

import itertools
import socket
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial

from ..._base.errors import TransferError, UnusableMemoryError
from ..._base.raw import Anchor
from ..._loop import Driver
from ..._memory import Loan, borrow
from ..._memory.pins import Pins
from ..._memory.spans import Layout, Spans
from ..._memory.steps import PARTS_PER_STEP
from ..._memory.views import Flat
from ..direct import DirectAccess, Target, revoked_error
from . import keys
from .attachment import Attachment
from .copier import SLICE_BYTES
from .holds import LINK_ENDED, Holds
from .mappings import Mappings
from .peer_memory import PeerMemory, attached_part
from .ring import GRANT_SLOTS, SharedGrants

_FIRST_OFFER = 1 << 62  # above the serials of grants
_LEAST_LENT = 16 << 20  # below this, the ring's two copies beat waiting for an answer
_COPY_PER_SLICE = 4 << 20

_Place = tuple[Pins, tuple[int, int], Anchor]  # of one part, with its address and length


class ShmAccess(DirectAccess):
    """The link's direct access.

    Before each copy of a few MiB, the copier checks the grant in the shared grant table and shows
    there that it is copying. So the owner can tell, without the copier's loop, that it has stopped.
    """

    sees_peers_transfers = True

    def __init__(
        self,
        driver: Driver,
        sock: socket.socket,
        table: SharedGrants,
        attachment: Attachment,
        peer_left: Callable[[], object],
    ) -> None:
        self._driver = driver
        self._holds = Holds(table, sock)
        self._close_socket = weakref.finalize(self, _close, self._holds, sock)
        self._table: SharedGrants | None = table  # None once the peer can copy no more
        self._attachment = attachment
        self._peer_left = peer_left
        self._mappings = Mappings(driver, sock)
        self._slots: dict[int, int] = {}  # by serial
        self._free_slots: list[int] = []
        self._offers = itertools.count(_FIRST_OFFER)
        self._closed = False
        self._last_moved_by_peer = 0, 0
        self.copied_bytes = 0

    def watch(self) -> None:
        self._mappings.start()

    async def prepare_export(
        self, memory: Loan, pause: Callable[[], Awaitable[object]]
    ) -> Callable[[int], bytes]:
        if memory.gpu is not None or len(memory.pins) <= PARTS_PER_STEP:
            return partial(self.export, memory)
        places, parts, attaches = _places_of(memory), [], False
        while some := list(itertools.islice(places, PARTS_PER_STEP)):
            if (described := self._describe(some, may_share=True)) is None:
                return lambda serial: b""
            parts.append(described[0])
            attaches |= described[1]
            await pause()
        return partial(self._key, memory, b"".join(parts), attaches)

    def export(self, memory: Loan, serial: int) -> bytes:
        if memory.gpu is not None or self._closed:
            return b""
        mappings, which = self._mappings, (memory.pins, memory.layout.ranges())
        if (last := mappings.last_described) and last[0] == which:
            return self._key(memory, last[1], False, serial)
        if (described := self._describe(_places_of(memory), may_share=True)) is None:
            return b""
        parts, attaches = described
        if not attaches:
            mappings.last_described = which, parts
        return self._key(memory, parts, attaches, serial)

    def _key(self, memory: Loan, parts: bytes, attaches: bool, serial: int) -> bytes:
        if not (parts and self._has_a_slot()):
            return b""
        return keys.pack(self._publish(serial, memory.anchors if attaches else None), serial, parts)

    def _has_a_slot(self) -> bool:
        return not self._closed and len(self._slots) < GRANT_SLOTS

    def _describe(self, places: Iterable[_Place], *, may_share: bool) -> tuple[bytes, bool] | None:
        """The parts of a key, and whether the peer attaches to any. None if it cannot reach all."""
        parts, attaches = [], False
        for pins, (address, nbytes), anchor in places:
            if (part := self._mappings.part(pins, address, nbytes, may_share)) is None:
                if self._attachment.peers_refusal:
                    return None
                if (part := attached_part(address, nbytes, anchor)) is None:
                    return None
                attaches = True
            parts.append(part)
        return b"".join(parts), attaches

    def moved_by_peer(self) -> tuple[int, int]:
        if (table := self._table) is not None:  # any thread may ask
            return table.copied_by_peer()
        return self._last_moved_by_peer

    def peer_may_have_written(self, serial: int) -> bool:
        return self._table is None or self._table.peer_may_have_written(serial)

    def _publish(self, serial: int, to_hold: list[Anchor] | None = None) -> int:
        assert self._table is not None
        slot = self._free_slots.pop() if self._free_slots else len(self._slots)
        self._slots[serial] = slot
        if to_hold:
            self._holds.add(serial, slot, to_hold)
        self._table.publish(slot, serial)
        return slot

    def _unpublish(self, serial: int) -> None:
        if self._table is not None and (slot := self._slots.get(serial)) is not None:
            self._table.publish(slot, 0)  # first, so `close` finds it if this is interrupted
            self._free_slots.append(self._slots.pop(serial))

    def withdraw(self, serial: int, *, force: bool) -> bool:
        self._unpublish(serial)
        if self._closed and self._table is not None:
            self._release_if_peer_is_out()
        if self._table is not None and self._table.peer_touches() == serial:
            return False
        self._holds.release(serial)
        return True

    async def transfer(self, target: Target, local: Loan, spans: Spans, *, write: bool) -> bool:
        if local.gpu is not None:
            return False
        remote = target.resolved = target.resolved or keys.resolve(target.key, self._mappings)
        if remote is None:
            return False
        slot, serial, memory = remote
        while True:
            if self._closed or (table := self._table) is None:
                raise TransferError("the connection ended")
            before, copied = spans.remaining, 0
            try:
                if (held := table.enter(slot, serial)) == serial:
                    if not memory.attaches:
                        spans.copy(local.layout, memory.layout, write, _COPY_PER_SLICE)
                        copied = before - spans.remaining
                        self.copied_bytes += copied
                    elif self._copy_slice(local.layout, memory, spans, write):
                        copied = before - spans.remaining
                if copied == before and not write:
                    # An owner that could not wait for this copy may have changed the bytes since.
                    held = table.enter(slot, serial)
            except IndexError:
                raise TransferError("the peer granted more than it shared") from None
            finally:
                table.leave(write, copied if target.serial else 0)  # a message is no grant
            if held != serial:
                if held == LINK_ENDED:
                    self._peer_left()
                raise revoked_error()
            if copied == before:
                return True
            if not copied:
                if not local.is_intact():  # the kernel said so, where frames would crash
                    raise UnusableMemoryError("the local memory was freed during the transfer")
                spans.rewind()  # moving the same bytes again does no harm
                return False
            await self._driver.pause()
            local.check_spans(spans, False, SLICE_BYTES)  # another task may have freed a tensor

    def _copy_slice(self, local: Layout, remote: PeerMemory, spans: Spans, write: bool) -> bool:
        before = spans.remaining
        if error := self._attachment.copier.copy(local, remote, spans, write):
            self._attachment.failed(error)
        self.copied_bytes += before - spans.remaining
        return not error

    def lend(self, parts: list[Flat], overlapping: int) -> Loan | None:
        if sum(map(len, parts)) < _LEAST_LENT or any(type(p) is not memoryview for p in parts):
            return None
        return borrow(parts[0] if len(parts) == 1 else parts, False)

    def offer(self, loan: Loan) -> bytes:
        # A mapping shows all of a buffer for good, and the program has only sent a part of it. A
        # process of the same user could open the memfd through /proc anyway.
        described = self._describe(_places_of(loan), may_share=self._attachment.is_same_user)
        if described is None:
            return b""
        return self._key(loan, described[0], False, next(self._offers))

    def take_back(self, key: bytes) -> None:
        self._unpublish(keys.serial_of(key))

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
                self._table.publish(slot, LINK_ENDED)
            self._slots.clear()
            self._holds.end()
            self._mappings.stop()
            self._release_if_peer_is_out()

    def _release_if_peer_is_out(self) -> None:
        """A peer in the middle of a copy is waited for, unless its end of the socket has closed."""
        assert self._table is not None
        self._mappings.catch_up()
        if self._mappings.peer_closed or not self._table.peer_touches():
            self._close_socket()
            self._last_moved_by_peer = self._table.copied_by_peer()
            self._table = None


def _places_of(memory: Loan) -> Iterator[_Place]:
    return zip(memory.pins, memory.layout.ranges(), memory.anchors, strict=True)


def _close(holds: Holds, sock: socket.socket) -> None:
    """Also for a link that was dropped without being closed, and when the interpreter exits."""
    holds.end()
    sock.close()
