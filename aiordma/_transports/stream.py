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
from anyio.abc import ByteStream, SocketAttribute, SocketStream

from .._base import fork
from .._base.address import Address
from .._base.errors import LoopEnded
from .._loop import Driver, Stop, is_cancellation, nothing
from . import sockets

_CHUNK = 1 << 18


class Stream(ABC):
    """One interface to asyncio's and anyio's streams, for `Handshake` and then the link.

    Failures are `OSError`. A forked child does not get its socket.
    """

    is_tls: bool

    def __init__(self, driver: Driver, raw: Any, *, ours: bool) -> None:
        self._driver = driver
        self._raw = raw  # the socket underneath, if there is one
        self._ours = ours
        self.drain = sockets.Drain(raw)
        self._stop_reading: Stop = nothing
        self.closed = self._aborted = False
        self.local_address = _address(raw and raw.getsockname)
        self.peer_address = _address(raw and raw.getpeername)
        fork.withhold(self)

    def fileno(self) -> int:
        return -1 if self.closed or self._raw is None else int(self._raw.fileno())

    @abstractmethod
    async def receive(self) -> bytes:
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

    def detach_socket(self) -> socket.socket:
        """Close the stream, and go on with its socket. Nothing may be on its way in."""
        sock: socket.socket = fork.withhold(self._raw.dup())
        sock.setblocking(False)
        self._ours = False
        self.abort()
        return sock

    def abort(self) -> None:
        if self._aborted:
            return
        self.closed = True
        self._stop_reading()
        if self._ours:
            with suppress(OSError):  # tells the peer now, whereas closing takes a loop iteration
                self._raw.shutdown(socket.SHUT_WR)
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


class AsyncioStream(Stream):
    def __init__(
        self,
        driver: Driver,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        own_socket: socket.socket | None = None,
    ) -> None:
        raw = own_socket or writer.get_extra_info("socket")
        super().__init__(driver, raw, ours=own_socket is not None)
        self._reader, self._writer = reader, writer
        self.is_tls = writer.get_extra_info("ssl_object") is not None

    async def receive(self) -> bytes:
        return await self._reader.read(_CHUNK)

    async def send(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise BrokenPipeError("the stream is closed")
        self._writer.write(data)
        await self._writer.drain()

    def _close(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._writer.transport.abort()


class AnyioStream(Stream):
    def __init__(self, driver: Driver, stream: ByteStream, *, ours: bool = False) -> None:
        super().__init__(driver, stream.extra(SocketAttribute.raw_socket, None), ours=ours)
        self._stream = stream
        self._closes_socket = ours
        tls = sys.modules.get("anyio.streams.tls")  # which a program with such a stream has loaded
        self.is_tls = bool(tls and stream.extra(tls.TLSAttribute.ssl_object, None))

    async def receive(self) -> bytes:
        try:
            return await self._stream.receive(_CHUNK)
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

        if self._closes_socket:
            self._raw.close()
        else:
            with suppress(RuntimeError):  # the loop is ending
                self._driver.spawn(close)


def _os_error(error: Exception) -> OSError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__
    return cause or ConnectionResetError("the stream was closed")


async def over_socket(driver: Driver, sock: socket.socket) -> Stream:
    """Take over a connected socket."""
    try:
        if driver.is_trio:
            return AnyioStream(driver, await SocketStream.from_socket(sock), ours=True)
        reader, writer = await asyncio.open_connection(sock=sock)
    except BaseException:
        sock.close()
        raise
    return AsyncioStream(driver, reader, writer, sock)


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
