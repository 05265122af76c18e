"""The blocking twin of `aiordma.Queue`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, Self, TypeVar, overload

import aiordma

from .._base.interruptions import raise_if_from_signal
from .._connection import addons
from .._loop import Semaphore
from ._call import ALL_OR_NOTHING, CLOSE, Resource, Submission
from ._gate import Gate
from ._messages import QueueEnds, Receive, Send
from ._twin import Outcome, on_loop, twin

T = TypeVar("T")


class Queue(Resource, Generic[T]):
    """As `aiordma.Queue`. Get one from `Connection.queue`. Many threads may use it at once."""

    _inner: aiordma.Queue[T]

    def __init__(self, gate: Gate, queue: aiordma.Queue[T], transport: str) -> None:
        self._gate, self._inner = gate, queue
        self._ends = QueueEnds(gate, addons.parts_of(queue, transport))
        self._turn = Semaphore(1)  # keeps sends that wait in the order of their calls

    @property
    def capacity(self) -> int | None:
        return self._inner.capacity

    def send(self, item: T, *, stream: Any = None, timeout: float | None = None) -> None:
        """If it raises `TimeoutError` or `KeyboardInterrupt`, it has sent nothing.

        If Ctrl-C is too late to stop it, it returns, and `KeyboardInterrupt` is raised just after.
        """
        if stream is None:
            return Send(self._ends, item, timeout, self._send_later).result  # type: ignore[no-any-return]
        send = partial(self._send_later, item, False, stream)
        return on_loop(self._gate, send, timeout, ALL_OR_NOTHING).result

    def _send_later(self, item: Any, is_encoded: bool, stream: Any = None) -> Awaitable[None]:
        return self._in_turn(partial(self._send_whole, item, is_encoded, stream))

    async def _send_whole(self, item: Any, is_encoded: bool, stream: Any) -> None:
        unsent: list[None] = []
        undo = partial(unsent.append, None)
        try:
            if is_encoded:
                await addons.send_encoded(self._inner, [item], undo)
            else:
                await addons.send_or_undo(self._inner, item, undo, stream)
        except asyncio.CancelledError:
            if unsent:  # or else the cancellation came too late, and the caller must know
                raise

    def _in_turn(self, step: Callable[[], Awaitable[None]]) -> Awaitable[None]:
        async def run() -> None:
            try:
                async with self._turn:
                    await step()
            finally:
                self._ends.waiting_sends -= 1

        self._ends.waiting_sends += 1  # now, since its task starts only later
        return run()

    def send_nowait(self, item: T) -> None:
        send = partial(self._send_nowait, item)
        return on_loop(self._gate, send, mode=ALL_OR_NOTHING, uses_memory=True).result

    def _send_nowait(self, item: T) -> None:
        if self._ends.waiting_sends:
            raise aiordma.QueueFull("earlier sends are still waiting; `send` would wait too")
        self._inner.send_nowait(item)

    def send_many(self, items: Iterable[T], *, timeout: float | None = None) -> None:
        """`items` is iterated in this thread, and `timeout` does not count the time for that.

        `submit` is done with `items` when it returns, so it holds all their messages at once.
        """
        batches, left = addons.batches_for(self._inner, items), timeout
        messages: list[addons.Encoded] = []
        while True:
            messages += batches.step()
            if not batches.is_done and (not messages or isinstance(timeout, Submission)):
                continue
            send = partial(self._in_turn, partial(addons.send_encoded, self._inner, messages))
            began, messages = time.monotonic(), []
            try:
                result = on_loop(self._gate, send, left).result
            except TimeoutError as error:
                raise_if_from_signal(error)
                raise TimeoutError(
                    f"the call did not end within its timeout ({timeout} s)"
                ) from None
            if batches.is_done:
                return result
            left = left and max(left - (time.monotonic() - began), 0)

    @overload
    def recv(self, *, into: None = None, stream: Any = None, timeout: float | None = None) -> T: ...
    @overload
    def recv(self, *, into: object, stream: Any = None, timeout: float | None = None) -> Any: ...
    def recv(self, *, into: object = None, stream: Any = None, timeout: float | None = None) -> Any:
        """If it raises `TimeoutError` or `KeyboardInterrupt`, it has taken nothing.

        With `into`, `timeout` bounds the wait for the first byte. So a short one asks whether there
        is anything new, and leaves `into` as it was if not. After that byte, only a stall longer
        than both it and `peer_timeout` ends the call, and the error says that `into` is partly new.
        `Config.spin` has no effect on this call.
        """
        if into is not None:
            fill = partial(self._recv_into, into, stream)
            return on_loop(
                self._gate, fill, timeout, ALL_OR_NOTHING, uses_memory=True, passes_timeout=True
            ).result
        if stream is not None:
            addons.using_stream(stream)
        return Receive(self._ends, timeout).result

    receive = recv

    async def _recv_into(self, into: object, stream: Any, timeout: float | None) -> Any:
        if not (leftovers := self._ends.leftovers):
            return await addons.recv_into(self._inner, into, stream, timeout)
        leftover = leftovers.pop(0)
        try:
            return await addons.copy_into(self._inner, leftover[1], into, stream)
        except BaseException:
            leftovers.insert(0, leftover)
            raise

    def recv_nowait(self) -> T:
        receive: Outcome[T] = Receive(self._ends, None, False)
        return receive.result

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.recv()
        except aiordma.EndOfQueue:
            raise StopIteration from None

    def send_eof(self, *, timeout: float | None = None) -> None:
        """It waits for sends that are under way, as from `submit`."""
        send = partial(self._in_turn, self._inner.send_eof)
        return on_loop(self._gate, send, timeout, ALL_OR_NOTHING).result

    @twin(CLOSE, of="aclose")
    def close(self, *, timeout: float | None = None) -> None:
        """As `aiordma.Queue.aclose`."""

    def statistics(self) -> addons.QueueStatistics:
        return self._inner.statistics()
