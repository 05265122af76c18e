"""Dask's ``aiordma://`` address scheme. Dask finds it by its entry point; nobody need import it.

For a whole program, see docs/how-to/dask.md.

Settings come from ``AIORDMA_*``. Unless you set them, `queue_bytes` is 1 GiB, and `listener_bytes`,
`max_message` and `max_connections` are too high to matter. Where Dask's security settings require
encryption, it refuses to listen or connect.

As on ``tcp://``, Dask's connect timeout limits reaching the port, and the handshake then waits for
as long as either loop is blocked. For that, `connect_timeout` is Dask's
``distributed.comm.timeouts.connect``, and a handshake that outlasts it starts again while the port
is open. If you set ``AIORDMA_CONNECT_TIMEOUT``, it limits each attempt, and Dask's timeout limits
them all, handshakes included.

A lost peer is a `CommClosedError`, and a failed connect is an `OSError` that Dask retries. Closing
a comm waits for a write that is under way, unless no byte moves for `close_timeout`.

A Dask message begins with one message of ours, from `_pack`: a count, each frame's length, and the
small frames. Each large frame follows as a message of its own. The reader copies the small ones
out, so that every array is aligned and can be freed apart from the others. When a handshake is slow
and the port is open, Dask gets a `_Comm` whose first read or write waits for it.
"""

import asyncio
import os
import struct
import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import aiordma

from ._base.errors import VersionError
from ._connection import addons
from ._connection.stalls import when_stalled

try:
    import dask.config
    from dask.utils import parse_timedelta
    from distributed.comm.addressing import parse_host_port, unparse_host_port
    from distributed.comm.core import (
        BaseListener,
        Comm,
        CommClosedError,
        Connector,
        FatalCommClosedError,
    )
    from distributed.comm.tcp import BaseTCPBackend
    from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
    from distributed.utils import ensure_ip, ensure_memoryview
except ImportError as error:
    raise ImportError(f"{error}; for Dask, run: pip install 'aiordma[dask]'") from None

__all__ = ["Backend"]

_SCHEME = "aiordma://"
_JOIN_BELOW = 4096
_SLOW_HANDSHAKE_SECONDS = 0.1

# Dask expects a write not to wait for the peer to read, and bounds its own traffic.
_DEFAULTS = {
    "queue_bytes": 1 << 30,
    "listener_bytes": 1 << 50,
    "max_message": 1 << 40,
    "max_connections": 1 << 20,
}


def _is_set(setting: str) -> bool:
    return bool(os.environ.get(f"AIORDMA_{setting.upper()}", "").strip())


def _config(address: str, connection_args: dict[str, Any]) -> aiordma.Config:
    if connection_args.get("require_encryption"):
        raise RuntimeError(
            f"Dask's security settings require encryption, and {_SCHEME}{address} has none; "
            "use tls://"
        )
    timeout = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    # Finite, since verbs gives a share of it to testing paths before it falls back to TCP.
    defaults: dict[str, Any] = {**_DEFAULTS, "connect_timeout": min(max(timeout or 0, 1), 1e6)}
    return aiordma.Config(**{name: value for name, value in defaults.items() if not _is_set(name)})


def _address(host: str, port: int) -> str:
    return f"{_SCHEME}{unparse_host_port(host, port)}"


def _pack(frames: list[memoryview]) -> bytes:
    lengths = struct.pack(f"<{len(frames) + 1}Q", len(frames), *map(len, frames))
    return b"".join([lengths, *(frame for frame in frames if len(frame) < _JOIN_BELOW)])


def _abort_soon(loop: asyncio.AbstractEventLoop, abort: Callable[[], None]) -> None:
    """Not at once, since the garbage collector calls from any thread, between any two steps."""
    try:
        loop.call_soon_threadsafe(abort)
    except RuntimeError:  # the loop has closed, so nothing else is using the connection
        with suppress(RuntimeError):
            abort()


def _abandon(dialling: asyncio.Future[aiordma.Connection]) -> None:
    if dialling.cancel():
        dialling.add_done_callback(_abandon)  # it may finish before it notices
    elif not dialling.cancelled() and dialling.exception() is None:
        dialling.result().abort()


class _Comm(Comm):
    """Dask's `Comm` over one queue of a connection, which may still be being dialled.

    Failures are `CommClosedError`. A call that is cancelled part way through a message aborts the
    connection, as on ``tcp://``. Dropping the comm does too.
    """

    def __init__(
        self,
        conn: aiordma.Connection | asyncio.Future[aiordma.Connection],
        peer: str,
        deserialize: bool,
        local_host: str = "",
    ) -> None:
        super().__init__(deserialize=deserialize)
        self._peer_addr = _SCHEME + peer
        self._writing = asyncio.Lock()
        self._closing = self._write_failed = False
        self._dialling: asyncio.Future[aiordma.Connection] | None = None
        abort: Callable[[], None]
        if isinstance(conn, asyncio.Future):
            self._dialling, abort = conn, partial(_abandon, conn)
            self._local_addr = _address(local_host, 0)  # Dask compares hosts before it writes
        else:
            self._attach(conn)
            abort = conn.abort
        self._abort = weakref.finalize(self, _abort_soon, asyncio.get_running_loop(), abort)
        self._abort.atexit = False

    def _attach(self, conn: aiordma.Connection) -> None:
        self._conn = conn
        self._queue = conn.queue("aiordma.dask1", memoryview)
        self._local_addr = _address(*conn.local_address)
        self._dialling = None

    async def _finish_dialling(self, dialling: asyncio.Future[aiordma.Connection]) -> None:
        try:
            await asyncio.wait([dialling])
            self._check()
            self._attach(dialling.result())
        except CommClosedError:
            self.abort()
            raise
        except (aiordma.Error, OSError) as error:
            raise self._lost(error) from error
        except BaseException:
            self.abort()
            raise

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, Any]:
        return {} if self._dialling else {"transport": self._conn.transport}

    async def read(self, deserializers: Any = None) -> Any:
        self._check()
        if self._dialling is not None:
            await self._finish_dialling(self._dialling)
        try:
            frames = await self._receive_frames()
        except (aiordma.Error, struct.error) as error:
            raise self._lost(error) from error
        except BaseException:
            self.abort()  # as over TCP: part of a message may have been taken
            raise
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            raise self._lost(error) from error

    async def _receive_frames(self) -> list[memoryview]:
        head = await self._queue.recv()
        (count,) = struct.unpack_from("<Q", head)
        frames: list[memoryview] = []
        position = 8 * (count + 1)
        for length in struct.unpack_from(f"<{count}Q", head, 8):
            if length < _JOIN_BELOW:
                frame = head[position : (position := position + length)]
                # The first is msgpack, of which Dask keeps no view. Most messages have no other.
                frames.append(memoryview(bytearray(frame)) if frames else frame)
            else:
                frames.append(await self._queue.recv())
            if len(frames[-1]) != length:
                raise aiordma.MessageError("a frame is not as long as was announced")
        return frames

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        self._check()
        if self._dialling is not None:
            await self._finish_dialling(self._dialling)
        options = self.handshake_options
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **options},
            # Shards would have to be joined again. Only compression needs them.
            frame_split_size=None if options.get("compression") else 1 << 62,
        )
        frames = [ensure_memoryview(frame) for frame in frames]
        try:
            async with self._writing:
                await self._queue.send(_pack(frames))  # type: ignore[arg-type]
                for frame in frames:
                    if len(frame) >= _JOIN_BELOW:
                        await self._queue.send(frame)
        except aiordma.BrokenError as error:
            self._write_failed = True  # no abort, since what has arrived can still be read
            raise CommClosedError(f"in {self!r}: {error}") from error
        except aiordma.Error as error:
            raise self._lost(error) from error
        except BaseException:
            self.abort()
            raise
        return sum(map(len, frames))

    async def close(self) -> None:
        self._closing = True
        try:
            if self._abort.alive and self._dialling is None:
                await self._close_after_writes(self._conn)
        finally:
            self.abort()

    async def _close_after_writes(self, conn: aiordma.Connection) -> None:
        stop = when_stalled(conn, addons.config_of(conn).close_timeout, conn.abort)
        try:
            async with self._writing:
                stop()  # `aclose` has its own limit
                with suppress(aiordma.BrokenError):
                    await conn.aclose()
        finally:
            stop()

    def abort(self) -> None:
        self._abort()

    def closed(self) -> bool:
        if self._closing or self._write_failed or not self._abort.alive:
            return True
        if self._dialling is not None:
            return False
        return not (self._conn.is_connected or addons.unread_messages(self._queue))

    def _check(self) -> None:
        if self._closing or not self._abort.alive:
            raise CommClosedError(f"{self!r} was closed on this side")

    def _lost(self, cause: Exception) -> CommClosedError:
        self.abort()
        return CommClosedError(f"in {self!r}: {cause}")


async def _dial(host: str, port: int, config: aiordma.Config) -> aiordma.Connection:
    try:
        return await aiordma.connect(host, port, config=config)
    except (aiordma.AuthError, VersionError) as error:
        raise FatalCommClosedError(str(error)) from error  # trying again cannot help


async def _probe(host: str, port: int) -> str:
    """Reach the port, which needs nothing of the peer's loop. Returns this side's IP address."""
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    with closing(transport):
        return str(transport.get_extra_info("sockname")[0])


async def _dial_patiently(host: str, port: int, config: aiordma.Config) -> aiordma.Connection:
    """Start again whenever the handshake runs out of time, for as long as the port is open."""
    failed_early = False
    while True:
        began = time.monotonic()
        try:
            return await _dial(host, port, config)
        except aiordma.ConnectError:
            seconds = time.monotonic() - began
            early = seconds < 0.99 * config.connect_timeout  # a loop's clock may be coarse
            # One early failure is allowed, since the listener's limit may be the shorter.
            if seconds < _SLOW_HANDSHAKE_SECONDS or (early and failed_early):
                raise
            failed_early = early
        async with asyncio.timeout(config.connect_timeout):
            await _probe(host, port)


class _Connector(Connector):
    """Dials for Dask. If the handshake is slow and the port is open, it returns the comm early."""

    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> Comm:
        config = _config(address, connection_args)
        host, port = parse_host_port(address)
        if _is_set("connect_timeout"):
            conn = await _dial(host, port, config)
            return _Comm(conn, address, deserialize)
        dialling = asyncio.ensure_future(_dial_patiently(host, port, config))
        try:
            await asyncio.wait([dialling], timeout=_SLOW_HANDSHAKE_SECONDS)
            local_host = "" if dialling.done() else await _probe(host, port)
            made = dialling.result() if dialling.done() else dialling
            return _Comm(made, address, deserialize, local_host)
        except BaseException:
            _abandon(dialling)
            raise


class _Listener(BaseListener):
    """Accepts for Dask, and runs `handle_comm` in a task for each connection."""

    prefix = _SCHEME  # Dask's workers read this, though the base class does not declare it

    def __init__(
        self,
        address: str,
        handle_comm: Callable[[Comm], Awaitable[None]],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        self._config = _config(address, connection_args)
        self.ip, self.port = parse_host_port(address, default_port)
        self._handle_comm = handle_comm
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._default_host = default_host
        self._listener: aiordma.Listener | None = None

    async def start(self) -> None:
        self._listener = await aiordma.listen(self.ip, self.port, config=self._config)
        self.ip, self.port = ensure_ip(self.ip) if self.ip else "0.0.0.0", self._listener.port
        _keep(self._accept(self._listener))

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    async def _accept(self, listener: aiordma.Listener) -> None:
        async for conn in listener:
            peer = unparse_host_port(*conn.peer_address)
            comm = _Comm(conn, peer, self._deserialize)
            comm.allow_offload = self._allow_offload
            _keep(self._attend(comm))
            del comm

    async def _attend(self, comm: Comm) -> None:
        if self._listener is None:
            comm.abort()
            return
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return
        await self._handle_comm(comm)

    def get_host_port(self) -> tuple[str, int]:
        return self.ip, self.port

    @property
    def listen_address(self) -> str:
        return _address(self.ip, self.port)

    @property
    def contact_address(self) -> str:
        host = ensure_concrete_host(self.ip, default_host=self._default_host)
        return _address(host, self.port)


_tasks: set[asyncio.Future[None]] = set()  # the loop itself holds tasks only weakly


def _keep(work: Awaitable[None]) -> None:
    _tasks.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_tasks.discard)


class Backend(BaseTCPBackend):
    """Addresses are hosts and ports, as with ``tcp://``."""

    _connector_class = _Connector
    _listener_class = _Listener
