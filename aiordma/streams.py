"""A connection's queue as an anyio byte stream."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import ByteStream, SocketAttribute
from anyio.lowlevel import checkpoint_if_cancelled

import aiordma

from ._types import check_views

__all__ = ["byte_stream"]


class _State:
    """Shared by every stream over one queue, so that asking for it again loses no bytes."""

    def __init__(self) -> None:
        self.unread = memoryview(b"")
        self.chunk = 1 << 20
        self.sending = anyio.ResourceGuard("sending on")
        self.receiving = anyio.ResourceGuard("receiving from")


_states: WeakKeyDictionary[aiordma.Queue[bytes], _State] = WeakKeyDictionary()


class _Stream(ByteStream):
    def __init__(self, conn: aiordma.Connection, queue: aiordma.Queue[bytes]) -> None:
        self._conn = conn
        self._queue = queue
        self._state = _states.setdefault(queue, _State())

    async def send(self, item: bytes) -> None:
        state, data = self._state, memoryview(item).cast("B")
        with state.sending:
            await checkpoint_if_cancelled()
            while True:
                try:
                    await self._queue.send(data[: state.chunk])  # type: ignore[arg-type]
                except aiordma.MessageError:
                    check_views(data)  # raises if the memory is at fault, and not the size
                    state.chunk //= 2  # until it fits the connection's max_message
                    continue
                if not (data := data[state.chunk :]):
                    return

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if max_bytes < 1:
            raise ValueError(f"max_bytes must be 1 or more, not {max_bytes}")
        state = self._state
        with state.receiving:
            await checkpoint_if_cancelled()
            while not state.unread:
                if 0 < len(chunk := await self._queue.recv()) <= max_bytes:
                    return chunk
                state.unread = memoryview(chunk)
            taken, state.unread = state.unread[:max_bytes], state.unread[max_bytes:]
            return bytes(taken)

    async def send_eof(self) -> None:
        with self._state.sending:
            await self._queue.send_eof()

    async def aclose(self) -> None:
        await self.__aexit__(None)

    async def __aexit__(self, *exception: Any) -> None:
        self._state.unread = memoryview(b"")
        await self._queue.__aexit__(*exception)

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        local, remote = self._conn.local_address, self._conn.peer_address
        return {
            SocketAttribute.local_address: lambda: local,
            SocketAttribute.local_port: lambda: local[1],
            SocketAttribute.remote_address: lambda: remote,
            SocketAttribute.remote_port: lambda: remote[1],
        }


def byte_stream(conn: aiordma.Connection, name: str = "stream") -> ByteStream:
    """Open a two-way stream of bytes on `conn`. The peer opens it by the same name.

    It has half-close and anyio's errors. A cancelled `receive` takes nothing; a cancelled `send`
    may have sent the first part, as on a socket. Closing it leaves the connection open.
    """
    if not isinstance(name, str):
        raise TypeError(f"a stream's name is a string, not {type(name).__name__}")
    return _Stream(conn, conn.queue(f"aiordma.stream.{name}", bytes))
