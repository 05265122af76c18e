"""A connection's queue as an anyio byte stream.

For a whole program, see docs/how-to/tls.md.
"""

from collections import deque
from collections.abc import Callable, Mapping
from itertools import accumulate, takewhile
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import ByteStream, SocketAttribute
from anyio.lowlevel import checkpoint

import aiordma

from ._connection import addons

__all__ = ["byte_stream"]

_SENDING, _RECEIVING = "sending on", "receiving from"


class _State:
    """Shared by every stream over one queue, so that asking for it again loses no bytes."""

    def __init__(self) -> None:
        self.unread = b"", 0  # a message, and how much of it has been returned
        self.chunk = 1 << 20
        # The latest coroutine in each direction, which is busy while that is suspended. A flag
        # would stay set if a signal handler raised just before the statement that clears it.
        self.calls: dict[str, Any] = {}

    def claim(self, action: str) -> None:
        if action in self.calls and self.calls[action].cr_await is not None:
            raise anyio.BusyResourceError(action)
        self.calls.pop(action, None)


_states: WeakKeyDictionary[aiordma.Queue[bytes], _State] = WeakKeyDictionary()


class _Stream(ByteStream):
    """What `byte_stream` returns. It sends bytes as messages, and reads them back in any sizes."""

    def __init__(self, conn: aiordma.Connection, queue: aiordma.Queue[bytes]) -> None:
        self._conn = conn
        self._queue = queue
        self._state = _states.setdefault(queue, _State())

    async def send(self, item: bytes) -> None:
        try:
            self._state.claim(_SENDING)
            await self._state.calls.setdefault(_SENDING, self._send(item))
        finally:
            del item  # a view in a traceback would keep the caller from resizing its memory

    async def _send(self, item: Any) -> None:
        state, size = self._state, self._state.chunk
        try:
            item = deque(_host_views(item))
            await checkpoint()
            while True:
                try:
                    await self._queue.send(_first(item, size))
                except aiordma.MessageError:
                    # Halve until it fits max_message. If one byte fails, size is not the cause.
                    if not (size := min(size, sum(map(len, item))) // 2):
                        raise
                    continue
                state.chunk = size
                _drop_first(item, size)
                if not item:
                    return
        finally:
            del item

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if max_bytes < 1:
            raise ValueError(f"max_bytes must be 1 or more, not {max_bytes}")
        state = self._state
        addons.driver_of(self._conn).guard.check_thread()
        state.claim(_RECEIVING)
        # One statement, so that nothing can be raised between taking the bytes and returning them.
        return await state.calls.setdefault(_RECEIVING, self._receive(max_bytes))  # type: ignore[no-any-return]

    async def _receive(self, max_bytes: int) -> bytes:
        state = self._state
        await checkpoint()  # first, so that a cancelled call has taken nothing
        while not state.unread[0]:
            await self._refill()
        message, start = state.unread
        end = start + max_bytes
        try:
            state.unread = (message, end) if end < len(message) else (b"", 0)
            return message[start:end]
        except BaseException:
            state.unread = message, start
            raise

    async def _refill(self) -> None:
        taken = addons.messages_taken(self._queue)
        try:
            self._state.unread = await self._queue.recv(), 0
        except aiordma.Error:
            raise
        except BaseException as error:
            # A signal handler may have raised inside `recv`, after that took a message.
            if addons.messages_taken(self._queue) != taken and not self._state.unread[0]:
                await self._close(type(error))
            raise

    async def send_eof(self) -> None:
        self._state.claim(_SENDING)
        await self._queue.send_eof()
        await checkpoint()

    async def aclose(self) -> None:
        await self._close(None)
        await checkpoint()  # last, so that a cancelled call still closes

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.aclose()
        else:
            await self._close(kind)  # no checkpoint, since a cancellation would hide the exception

    async def _close(self, kind: type[BaseException] | None) -> None:
        await self._queue.__aexit__(kind, None, None)
        self._state.unread = b"", 0

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        local, remote = self._conn.local_address, self._conn.peer_address
        return {
            SocketAttribute.local_address: lambda: local,
            SocketAttribute.local_port: lambda: local[1],
            SocketAttribute.remote_address: lambda: remote,
            SocketAttribute.remote_port: lambda: remote[1],
        }


def _host_views(item: Any) -> list[Any]:
    try:
        if not addons.is_in_parts(item):
            return [addons.flat_view(memoryview(item), copy=True)]
        item = addons.flat_views(item)
        for index in range(len(item)):
            if not isinstance(item[index], memoryview):
                raise TypeError(f"part {index} of the list is on a GPU; send it on a queue")
        return list(item)
    finally:
        del item


def _first(views: deque[memoryview], size: int) -> Any:
    if len(views) == 1:
        return views[0][:size]
    starts = takewhile(size.__gt__, accumulate(map(len, views), initial=0))
    return [view[: size - at] for view, at in zip(views, starts, strict=False)]


def _drop_first(views: deque[memoryview], size: int) -> None:
    while views and len(views[0]) <= size:
        size -= len(views.popleft())
    if views:
        views[0] = views[0][size:]


def byte_stream(conn: aiordma.Connection, name: str = "stream") -> ByteStream:
    """Open a two-way stream of bytes on `conn`. The peer opens it by the same name.

    A connection can have many streams beside its queues, and closing one leaves the connection
    open. A stream has `send_eof`, and raises anyio's errors. `send` takes any buffer, strided or
    not, and sends what `tobytes()` would give. It also takes a list of them, laid end to end.

    Every call is a checkpoint. A cancelled `receive` takes nothing, and a cancelled `send` may have
    sent the first part, as on a socket. `send_eof` and `aclose` take effect even if cancelled. An
    exception from a signal handler during `receive` never skips or repeats bytes, though it may
    close the stream.
    """
    if not isinstance(name, str):
        raise TypeError(f"a stream's name is a string, not {type(name).__name__}")
    return _Stream(conn, conn.queue(f"aiordma.stream.{name}", bytes))
