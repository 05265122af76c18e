"""The link over a shared ring, with direct copies for memory from `allocate`."""

import socket
import struct
import weakref

from ..._base import fork
from ..._base.errors import TransferError
from ..._base.raw import Memory
from ..._loop import Stop, nothing
from ..._memory import Loan
from ..._memory.spans import Spans
from ..._protocol.frames import Part
from ..handshake import Handshake
from ..link import Link, LinkStatistics, Sink, Target, revoked_error
from .mappings import Mappings
from .ring import GRANT_SLOTS, Board, Ring

_KEY = struct.Struct("<QQQQ")  # mapping, offset in it, slot on the board, serial
_LINK_ENDED = (1 << 64) - 1  # in a slot, in place of a serial
_COPY_PER_TURN = 4 << 20


class ShmLink(Link):
    max_piece = 1 << 19  # several fit in the ring, so that both sides copy at once
    max_whole = (1 << 20) + 4096  # an array of 1 MiB, with its header
    all_or_nothing = True

    def __init__(
        self,
        handshake: Handshake,
        sock: socket.socket,
        segment: Memory,
        own_bell: fork.Descriptor,
        peer_bell: fork.Descriptor,
    ) -> None:
        self._driver = handshake.driver
        self._stream = handshake.stream
        self._close_socket = weakref.finalize(self, sock.close)
        self._bells = own_bell, peer_bell
        self._ring = Ring(segment, handshake.initiator, own_bell.fileno(), peer_bell.fileno())
        self._board: Board | None = Board(segment, handshake.initiator)
        self._mappings = Mappings(self._driver, sock)
        self._slots: dict[int, int] = {}  # by serial
        self._free_slots: list[int] = []
        self._stop_watching: Stop = nothing
        self._closed = False
        self.try_send = self._ring.try_send  # type: ignore[method-assign]
        self.poll = self._ring.poll  # type: ignore[method-assign]

    def forked(self) -> None:
        self._closed = True
        self._board = None
        self._ring.close()
        self._mappings.unshare()

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._stop_watching = self._driver.watch(self._bells[0].fileno(), self._ring.bell_rang)
        self._stream.watch_for_end(self._stream_ended)
        self._mappings.start()
        self._ring.start(sink.parser.feed, sink.writable, sink.link_lost)

    def try_send(self, *parts: Part) -> int:
        """Each instance calls the ring's own method instead, to save this frame."""
        return self._ring.try_send(*parts)

    def _stream_ended(self, cause: Exception) -> None:
        self._ring.poll()
        if not self._closed:
            self._sink.link_lost(cause)

    def export(self, memory: Loan, serial: int) -> bytes:
        if self._closed or self._board is None or len(self._slots) >= GRANT_SLOTS:
            return b""
        number = self._mappings.share(memory.pins)
        if number is None:
            return b""
        slot = self._free_slots.pop() if self._free_slots else len(self._slots)
        self._slots[serial] = slot
        self._board.publish(slot, serial)
        return _KEY.pack(number, memory.address - memory.pins.address, slot, serial)

    def withdraw(self, serial: int, *, force: bool) -> bool:
        if self._board is None:
            return True
        if (slot := self._slots.get(serial)) is not None:
            self._board.publish(slot, 0)  # first, so that `abort` finds it if this is interrupted
            self._free_slots.append(self._slots.pop(serial))
        if self._closed:
            self._release_if_peer_is_out()
        return self._board is None or self._board.peer_touches() != serial

    async def transfer(self, target: Target, local: Loan, spans: Spans, *, write: bool) -> bool:
        if len(target.key) != _KEY.size or local.gpu:
            return False
        number, offset, slot, serial = _KEY.unpack(target.key)
        mapping = self._mappings.find(number)
        if mapping is None:
            return False
        remote = memoryview(mapping)[offset:]
        while True:
            if self._closed or self._board is None:
                raise TransferError("the connection ended")
            try:
                held = self._board.enter(slot, serial)
                if held == serial:
                    spans.copy(local.view, remote, write, _COPY_PER_TURN)
            except IndexError:
                raise TransferError("the peer granted more than it shared") from None
            finally:
                self._board.leave()
            if held == _LINK_ENDED:
                self._stream_ended(EOFError())
            if held != serial:
                raise revoked_error()
            if not spans.remaining:
                return True
            await self._driver.pause()

    def statistics(self) -> LinkStatistics:
        return LinkStatistics(wakeups=self._ring.wakeups)

    def abort(self) -> None:
        self._closed = True
        if self._board is not None:
            self._board.leave()  # in case a copy was interrupted
            for slot in self._slots.values():
                self._board.publish(slot, _LINK_ENDED)
        self._slots.clear()
        self._stop_watching()
        self._ring.close()
        for bell in self._bells:
            bell.close()
        self._mappings.stop()
        if self._board is not None:
            self._release_if_peer_is_out()
        self._stream.abort()

    def _release_if_peer_is_out(self) -> None:
        """A peer in the middle of a copy is waited for, unless its end of the socket has closed."""
        assert self._board is not None
        self._mappings.catch_up()
        if self._mappings.peer_closed or not self._board.peer_touches():
            self._close_socket()
            self._board = None
