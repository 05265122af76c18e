"""`Queue`, the public face of a `Sender` and a `Receiver`."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Generic, Self, TypeVar, overload

import msgspec
from anyio.abc import ObjectStream

from .._base.errors import ClosedError, EndOfQueue, MessageError, QueueEmpty
from .._loop import forget_locals, is_expected, public_call
from .._memory.gpu import using_stream
from .._protocol.inflow import EMPTY
from .._session.session import Session
from .batches import Batches
from .codec import Codec
from .into import Into
from .into_call import IntoCall, Timeout
from .receiver import Receiver
from .sender import Sender

T = TypeVar("T")


class QueueStatistics(msgspec.Struct, frozen=True, kw_only=True):
    """A frozen record of one queue's figures. Sizes are of encoded messages.

    Attributes:
        unacknowledged_messages: Those sent and not known to be taken. The peer reports in batches.
    """

    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    unread_messages: int
    unread_bytes: int
    unacknowledged_messages: int
    tasks_waiting_send: int
    tasks_waiting_receive: int


class Queue(ObjectStream[T], Generic[T]):
    """A named, ordered, two-way queue of messages. Get one from `Connection.queue`.

    Many tasks may send and receive on it. It is an anyio `ObjectStream`, so `receive` is another
    name for `recv`. `async for` receives until `EndOfQueue`. Leaving `async with` is `aclose`, but
    after an exception the peer gets `BrokenError`.
    """

    def __init__(
        self,
        name: str,
        kind: Any,
        capacity: int | None,
        codec: Codec,
        session: Session,
        sender: Sender,
        receiver: Receiver,
        on_close: Callable[[], None],
    ) -> None:
        self._name = name
        self._kind = kind
        self._capacity = capacity
        self._codec = codec
        self._session = session
        self._driver = session.driver
        self._outflow = sender.flow
        self._inflow = receiver.flow
        self._sender = sender
        self._receiver = receiver
        self._on_close = on_close
        self._spins = session.config.spin > 0

    @property
    def capacity(self) -> int | None:
        """The `capacity` that the queue was opened with."""
        return self._capacity

    async def send(self, item: T, *, stream: Any = None) -> None:
        """Send `item`, waiting for room if need be.

        When it returns, the whole message is with the kernel, ring or card. If cancelled, it
        delivers the whole message or none of it.

        Args:
            item: On a `bytes` or `memoryview` queue it is any contiguous buffer. A list of buffers,
                arrays or tensors is there one message, of their bytes end to end.
            stream: As for `Connection.expose`.

        Raises:
            MessageError: `item` is too large or not of the queue's type. The queue goes on.
            ClosedError: this side closed the queue or called `send_eof`.
            BrokenError: the peer no longer reads, or the connection failed.
        """
        try:  # as `public_call` does, without the cost of another coroutine
            if stream is None:
                message = self._outflow.offer(item)
            else:
                with using_stream(stream):
                    message = self._outflow.offer(item)
            if message is not None:
                await self._sender.send([message])
        except BaseException as error:
            item = message = None  # type: ignore[assignment]
            await self._driver.call_failed(error)
            raise

    def send_nowait(self, item: T) -> None:
        """As `send`, but it raises `QueueFull` rather than wait.

        The transport too must have room for the whole message now. An idle connection takes 32 KiB
        on verbs, just under 2 MiB on shm, and the socket's buffer on TCP. So use `send` for large
        messages. For GPU memory, it blocks until the current CUDA stream's work has ended.
        """
        try:
            if (message := self._outflow.offer_nowait(item)) is not None:
                self._sender.send_nowait(message)
        except BaseException as error:
            item = message = None  # type: ignore[assignment]
            forget_locals(error)
            raise

    @public_call
    async def send_many(self, items: Iterable[T]) -> None:
        """Send `items` in order, with as few system calls or work requests as they fit in.

        If an item of a list, tuple or deque is unfit, none is sent. Any other iterable is read at
        most about 4 MiB ahead of what has gone. So it may be of any length, but some first items
        may have been sent when an unfit one is found. If cancelled, it delivers some first ones,
        each whole.
        """
        batches = Batches(items, self._codec, self._session.limits.queue_bytes)
        while not batches.is_done:
            if (messages := batches.step()) or batches.is_done:
                await self._sender.send(messages)
            else:
                await self._session.time_slice.yield_if_over()

    @overload
    async def recv(self, *, into: None = None, stream: Any = None) -> T: ...
    @overload
    async def recv(self, *, into: object, stream: Any = None) -> Any: ...
    async def recv(self, *, into: object = None, stream: Any = None) -> Any:
        """Wait for the next message and return it.

        If cancelled, it takes nothing, so no message is lost if you put a timeout around it.

        Args:
            into: Memory for the message's bytes, on the host or a GPU. On a `bytes` or `memoryview`
                queue it is any memory that is long enough, and the result is a view of the part
                that was filled. Otherwise it has the shape of the message: an array, a tensor, or a
                dict or list of them. It is partly new if the call is cancelled, or the connection
                breaks, while a large message is arriving. The next `recv` goes on with that
                message.
            stream: As for `Connection.expose`.

        Raises:
            MessageError: the next message was not of the queue's type, and the queue goes on. Or it
                does not fit `into` at the place that the error names, and stays in the queue.
            AccessError: `into` is read-only, not contiguous, or has no memory.
            EndOfQueue: the peer finished, and all its messages were read.
            ClosedError: this side closed the queue.
            BrokenError: the connection failed, and all that had arrived whole was read.
        """
        if into is not None:
            try:
                return await self._recv_into(into, stream)
            except BaseException as error:
                into = None
                forget_locals(error)
                raise
        if stream is not None:
            using_stream(stream)
        try:
            while (item := self._inflow.take(True)) is EMPTY:
                receiver = self._receiver
                if self._inflow.unread or self._spins or receiver.error is not None:
                    await receiver.wait()
                else:
                    await receiver.waiters.wait()
            return item
        except MessageError:
            raise  # with no pause, in which a cancellation could hide that a message was taken
        except BaseException as error:
            if not is_expected(error):
                self._receiver.interrupted(error)
            await self._driver.call_failed(error)
            raise

    receive = recv

    async def _recv_into(self, memory: object, stream: Any, timeout: Timeout | None = None) -> Any:
        self._session.guard.check_thread()
        try:
            with nullcontext() if stream is None else using_stream(stream):
                into = Into(memory, self._codec)
        except Exception:
            await self._session.time_slice.yield_if_over()
            raise
        try:
            try:
                return await IntoCall(self._session, self._receiver, self._codec, into).run(timeout)
            finally:
                into.close()
        except MessageError:
            raise  # as in `recv`
        except BaseException as error:
            if not is_expected(error):
                self._receiver.interrupted(error)
            await self._driver.call_failed(error)
            raise

    def recv_nowait(self) -> T:
        """As `recv`, but it raises `QueueEmpty` rather than wait."""
        try:
            if (item := self._inflow.take(False)) is EMPTY:
                if self._receiver.error is None:
                    self._session.link.poll()
                self._receiver.check()
                if (item := self._inflow.take(False)) is EMPTY:
                    raise QueueEmpty("no message is waiting")
            return item  # type: ignore[no-any-return]
        except BaseException as error:
            if not is_expected(error):
                self._receiver.interrupted(error)
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.recv()
        except EndOfQueue:
            raise StopAsyncIteration from None

    async def send_eof(self) -> None:
        """Send no more. The peer gets `EndOfQueue` after the last message. Receiving goes on."""
        self._driver.check_thread()
        if self._sender.error is None:
            finished = ClosedError(f"send_eof was called on queue {self._name!r}")
            with self._session.guard:
                self._sender.send_eof(finished)
        elif self._driver.is_current():
            await self._session.time_slice.yield_if_over()

    async def aclose(self) -> None:
        """Close both directions, dropping unread messages. What was sent is still delivered.

        The name then opens a new queue, which pairs with the peer's next one of that name.
        """
        self._close(aborted=False)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception the peer gets `BrokenError`, since what it has read is incomplete."""
        self._close(aborted=kind is not None)

    def _close(self, *, aborted: bool) -> None:
        self._driver.check_thread(waits=False)
        if not self._inflow.is_discarding:
            closed = ClosedError(f"this side closed queue {self._name!r}")
            with self._session.guard:
                self._receiver.close(closed)
                self._sender.close(closed, aborted=aborted)
                self._on_close()

    def statistics(self) -> QueueStatistics:
        """Take this queue's figures as they are now."""
        outflow, inflow = self._outflow, self._inflow
        return QueueStatistics(
            messages_sent=outflow.traffic.messages,
            bytes_sent=outflow.traffic.bytes,
            messages_received=inflow.traffic.messages,
            bytes_received=inflow.traffic.bytes,
            unread_messages=inflow.unread,
            unread_bytes=inflow.unread_bytes,
            unacknowledged_messages=outflow.unacknowledged,
            tasks_waiting_send=len(self._sender.pending),
            tasks_waiting_receive=len(self._receiver.waiters.parked),
        )

    def __repr__(self) -> str:
        return f"<aiordma.Queue {self._name!r}>"
