"""The stream that the handshake runs over: the handshake socket, or one given to `upgrade`.

It stays open after the handshake, since its end is how a link learns that the peer has gone.
"""

import asyncio
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import ByteStream, SocketAttribute

from .._base import fork
from .._base.address import Address
from .._base.errors import LoopEnded
from .._loop import Driver, Flag, Stop, is_cancellation, nothing
from . import sockets

_CHUNK = 1 << 18
_SHORT_READ = 1 << 14  # a handshake has only short records


class Stream(ABC):
    """A socket of ours, or a stream of asyncio's or anyio's, for `Handshake` and then the link.

    Failures are `OSError`. A forked child does not get its socket.
    """

    is_tls: bool

    def __init__(self, driver: Driver, raw: Any) -> None:
        self._driver = driver
        self._raw = raw  # the socket underneath, if there is one
        self.drain = sockets.Drain(raw)
        self._stop_reading: Stop = nothing
        self.closed = self._aborted = False
        self.local_address = _address(raw and raw.getsockname)
        self.peer_address = _address(raw and raw.getpeername)
        fork.withhold(self)

    def fileno(self) -> int:
        return -1 if self.closed or self._raw is None else int(self._raw.fileno())

    @abstractmethod
    async def receive(self, most: int = _CHUNK) -> bytes:
        """Some bytes, or none at the end of the stream."""

    @abstractmethod
    async def send(self, data: bytes) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    def notice_silence(self, timeout: float, *, idle: bool) -> None:
        if self._raw is not None:
            with suppress(OSError):  # not every stream is TCP
                sockets.notice_silence(self._raw, timeout, idle=idle)

    def count_silence_so_far(self, timeout: float) -> None:
        """Call it before sending on an idle stream, and `notice_silence` again when done."""
        if self._raw is not None:
            with suppress(OSError):
                sockets.count_silence_so_far(self._raw, timeout)

    def read_in_background(
        self, received: Callable[[bytes], object], ended: Callable[[Exception], object]
    ) -> None:
        async def read() -> None:
            try:
                while not self.closed and (data := await self.receive()):
                    received(data)
                    await self._driver.pause()
                raise EOFError
            except BaseException as error:
                if not self.closed and (isinstance(error, Exception) or is_cancellation(error)):
                    ended(error if isinstance(error, Exception) else LoopEnded())
                if not isinstance(error, Exception):
                    raise

        self._stop_reading = self._driver.spawn(read)

    def watch_for_end(self, ended: Callable[[Exception], object]) -> None:
        """Call `ended` when the stream ends. It must stay idle, so any byte counts as a failure."""
        self.read_in_background(lambda data: ended(OSError("unexpected bytes arrived")), ended)

    def abort(self) -> None:
        if self._aborted:
            return
        self.closed = True
        self._stop_reading()
        self._close()
        self._aborted = True  # last, so that an interrupted call can be made again


def _address(ask: Callable[[], Any] | None) -> Address:
    with suppress(OSError):
        if ask is not None and isinstance(name := ask(), tuple):
            host = str(name[0]).removeprefix("::ffff:")
            if len(name) == 4 and name[3] and "%" not in host:  # link-local, so it needs its zone
                host += f"%{socket.if_indextoname(name[3])}"
            return host, int(name[1])
    return "", 0


class SocketStream(Stream):
    """A socket of our own. It reads nothing ahead, so a link can go on with the socket itself."""

    is_tls = False

    def __init__(self, driver: Driver, sock: socket.socket) -> None:
        super().__init__(driver, sock)
        self.socket = sock
        self._waits: dict[Flag, Stop] = {}
        self._is_detached = False
        with suppress(OSError):  # the first call says that the peer has gone
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive(self, most: int = _CHUNK) -> bytes:
        while True:
            with suppress(BlockingIOError):
                return self.socket.recv(min(most, _SHORT_READ))
            await sockets.ready(self._driver, self.socket, self._waits, writable=False)

    async def send(self, data: bytes) -> None:
        while True:
            with suppress(BlockingIOError):
                data = data[self.socket.send(data, socket.MSG_NOSIGNAL) :]
            if not data:
                return
            await sockets.ready(self._driver, self.socket, self._waits, writable=True)

    def detach(self) -> socket.socket:
        """End the stream, but not its socket."""
        self._is_detached = True
        self.abort()
        return self.socket

    def _close(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            for flag, stop in self._waits.items():
                stop()
                flag.set()
        if not self._is_detached:
            with suppress(OSError):  # a process that is being spawned may hold it for a moment
                self.socket.shutdown(socket.SHUT_WR)
            self.socket.close()


class AsyncioStream(Stream):
    def __init__(
        self, driver: Driver, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        super().__init__(driver, writer.get_extra_info("socket"))
        self._reader, self._writer = reader, writer
        self.is_tls = writer.get_extra_info("ssl_object") is not None

    async def receive(self, most: int = _CHUNK) -> bytes:
        return await self._reader.read(most)

    async def send(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise BrokenPipeError("the stream is closed")
        self._writer.write(data)
        await self._writer.drain()

    def _close(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._writer.transport.abort()


class AnyioStream(Stream):
    def __init__(self, driver: Driver, stream: ByteStream) -> None:
        super().__init__(driver, stream.extra(SocketAttribute.raw_socket, None))
        self._stream = stream
        tls = sys.modules.get("anyio.streams.tls")  # which a program with such a stream has loaded
        self.is_tls = bool(tls and stream.extra(tls.TLSAttribute.ssl_object, None))

    async def receive(self, most: int = _CHUNK) -> bytes:
        try:
            return await self._stream.receive(most)
        except anyio.EndOfStream:
            return b""
        except (anyio.BrokenResourceError, anyio.ClosedResourceError) as error:
            raise _os_error(error) from None

    async def send(self, data: bytes) -> None:
        try:
            await self._stream.send(data)
        except (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream) as error:
            raise _os_error(error) from None

    def _close(self) -> None:
        async def close() -> None:
            with suppress(Exception):
                await anyio.aclose_forcefully(self._stream)

        with suppress(RuntimeError):  # the loop is ending
            self._driver.spawn(close)


def _os_error(error: Exception) -> OSError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__
    return cause or ConnectionResetError("the stream was closed")


def adopt(driver: Driver, stream: Any) -> Stream:
    """Take over a stream that the program already has."""
    match stream:
        case (asyncio.StreamReader() as reader, asyncio.StreamWriter() as writer):
            return AsyncioStream(driver, reader, writer)
        case ByteStream():
            return AnyioStream(driver, stream)
    raise TypeError(
        "upgrade takes an asyncio (reader, writer) pair or an anyio ByteStream, "
        f"not {type(stream).__name__}"
    )
