"""Passing the memfds behind buffers, each once, so that the peer can copy straight into them."""

import array
import itertools
import os
import socket
import struct
from collections import deque
from contextlib import suppress

from ..._base.interruptions import raise_if_from_signal
from ..._base.raw import Memory
from ..._loop import Driver, Stop, nothing
from ..._memory.pins import Pins
from .peer_memory import PeerMemory, mapped_part
from .segment import map_sealed

_NUMBER = struct.Struct("<Q")  # with a file descriptor it means "map this"; alone, "unmap it"
_MAX_MAPPINGS = 4096


def receive_fds(sock: socket.socket, most: int) -> tuple[bytes, list[int]]:
    """As `socket.recv_fds`, which ignores its flags, and so leaks file descriptors into `exec`."""
    fds = array.array("i")
    room = socket.CMSG_LEN(most * fds.itemsize)
    data, ancillary, _, _ = sock.recvmsg(64, room, socket.MSG_CMSG_CLOEXEC)
    for level, kind, items in ancillary:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(items)
    return data, list(fds)


class Mappings:
    """The buffers that this side has shared with the peer, and those of the peer's it has mapped.

    `ShmAccess` uses it. Each buffer gets a number, which is sent with its memfd over a Unix socket.
    When the buffer closes, the peer is told to unmap it.
    """

    def __init__(self, driver: Driver, sock: socket.socket) -> None:
        self._driver = driver
        self._socket = sock
        self._numbers = itertools.count(1)
        self._shared: dict[Pins, int] = {}
        self._to_forget: deque[int] = deque()
        self._mapped: dict[int, Memory] = {}
        # A KV cache is granted anew for each request, so each way the last list is remembered.
        self.last_described: tuple[object, bytes] | None = None
        self._last_located: tuple[bytes, PeerMemory] | None = None
        self._stop_reading: Stop = nothing
        self._stop_writing: Stop = nothing
        self._closed = False
        self.peer_closed = False

    def start(self) -> None:
        self._stop_reading = self._driver.watch(self._socket.fileno(), self.catch_up)

    def part(self, pins: Pins, address: int, nbytes: int, may_share: bool) -> bytes | None:
        """A `mapped_part`, or None if the peer cannot map that memory."""
        number = self._share(pins) if may_share or pins in self._shared else None
        return None if number is None else mapped_part(number, address - pins.address, nbytes)

    def _share(self, pins: Pins) -> int | None:
        """The number by which the peer knows this memory, or None if it cannot be told now."""
        if pins not in self._shared:
            if pins.fd < 0 or len(self._shared) >= _MAX_MAPPINGS:
                return None
            number = next(self._numbers)
            try:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [pins.fd])
                self._socket.sendmsg([_NUMBER.pack(number)], [rights], socket.MSG_NOSIGNAL)
            except OSError:
                return None
            self._shared[pins] = number
            pins.on_close[self._buffer_closed] = None
        return self._shared[pins]

    def _buffer_closed(self, pins: Pins) -> None:
        self.last_described = None
        if (number := self._shared.pop(pins, None)) is not None:
            self._to_forget.append(number)
            self._driver.call_from_thread(self._send_forgets)

    def _send_forgets(self) -> None:
        self._stop_writing()
        try:
            while self._to_forget and not self._closed:
                self._socket.send(_NUMBER.pack(self._to_forget[0]), socket.MSG_NOSIGNAL)
                self._to_forget.popleft()
        except BlockingIOError:
            fd = self._socket.fileno()
            self._stop_writing = self._driver.watch(fd, self._send_forgets, writable=True)
        except OSError:
            self._to_forget.clear()

    def locate(self, parts: bytes) -> PeerMemory | None:
        """Where the parts of a peer's key are. None unless all of them can be reached."""
        if self._last_located and self._last_located[0] == parts:
            return self._last_located[1]
        try:
            memory = PeerMemory(parts, self.find)
        except (LookupError, ValueError) as error:
            raise_if_from_signal(error)
            return None
        self._last_located = parts, memory
        return memory

    def find(self, number: int) -> Memory | None:
        if number not in self._mapped:
            self.catch_up()
        return self._mapped.get(number)

    def catch_up(self) -> None:
        """Map and unmap as the peer has asked so far, and notice if it has closed the socket."""
        for _ in range(1024):
            try:
                data, fds = receive_fds(self._socket, 1)
            except BlockingIOError:
                return
            except OSError:
                data, fds = b"", []
            number = int.from_bytes(data, "little")
            self._last_located = None
            self._mapped.pop(number, None)
            for fd in fds:
                if not self._closed and len(self._mapped) < _MAX_MAPPINGS:
                    with suppress(OSError):  # frames will serve instead
                        self._mapped[number] = map_sealed(fd)
                os.close(fd)
            if not data:
                self.peer_closed = True
                self._stop_reading()
                return

    def stop(self) -> None:
        """Let go of everything but the socket, whose end still tells that the peer has stopped."""
        self._closed = True
        self._stop_reading()
        self._stop_writing()
        self._last_located = None
        self._mapped.clear()
        self.unshare()

    def unshare(self) -> None:
        for pins in list(self._shared):
            pins.on_close.pop(self._buffer_closed, None)
        self.last_described = None
        self._shared.clear()
