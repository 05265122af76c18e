"""Reading a stream: its `Items`, and each `Attempt` at it on one connection."""

import contextvars
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, Generic, Self

import anyio

import aiordma

from .._connection import addons
from .._loop import Stop, forget_locals, nothing
from . import _wire
from ._caller import Caller, Pending
from ._method import Reply, Stream
from ._observe import observed, observers
from ._turns import ITEMS_PER_TURN


class Attempt:
    """One stream on one connection. Its items have a queue, and its end is a call's answer.

    So a stream counts as complete only if the worker says so, however its queue ends.
    """

    queue: aiordma.Queue[Any]

    def __init__(self, caller: Caller, method: Stream[Any, Any]) -> None:
        self.caller = caller
        self.method = method
        self.on_close = ExitStack()
        self._pending: Pending | None = None
        self._is_late = False
        self._stop_timer: Stop = nothing
        self.first_item_came: Stop = nothing
        self._context = contextvars.copy_context()  # another task may close it

    async def start(
        self, request: Any, timeout: float | None, label: str | None, deadline: float | None
    ) -> None:
        """`timeout` is for the first item, and `deadline` for all. If it raises, it has closed."""
        caller, self._deadline = self.caller, deadline
        caller.driver.guard.check_thread()
        self._call = call = caller.new_call(self.method, label)
        try:
            if observers:
                call.trace = {}
                watch = observed("client", call.method, caller.conn, call.trace)
                self._context.run(self.on_close.enter_context, watch)
            if timeout is None or timeout > 0:
                with anyio.move_on_after(timeout) as scope:
                    await self._send(request)
                    self._stop_timer = self._call_at(deadline, self._expire)
                    if timeout is not None:
                        self.first_item_came = self._call_at(scope.deadline, self._check_first)
                    return
            raise caller.late(self.method)
        except BaseException as error:
            self.close(error)
            raise

    async def _send(self, request: Any) -> None:
        caller, call = self.caller, self._call
        message = caller.encode(request, self.method)
        if caller.status is None:
            await caller.wait_for_service(self._deadline)
        self._pending = pending = await caller.begin_stream(call.id, self.method)
        call.items, self.queue = await caller.open_queue(
            self.method._reply, pending, is_stream=True
        )
        await caller.send(call, self.method, message, self._deadline, pending)

    def _call_at(self, deadline: float | None, callback: Callable[[], None]) -> Stop:
        if deadline is None:
            return nothing
        return self.caller.driver.call_later(max(0.0, deadline - anyio.current_time()), callback)

    def _check_first(self) -> None:
        """If it has come, only the reader is slow."""
        if not (addons.unread_messages(self.queue) or (self._pending and self._pending.answer)):
            self._expire()

    def _expire(self) -> None:
        self._is_late = True
        self.close(self.caller.late(self.method))

    async def ending(self, of_queue: aiordma.Error) -> Exception:
        """Why there are no more items: `StopAsyncIteration` if the stream is complete."""
        if self._pending is not None:
            await self.caller.changes.until(lambda: self._pending is None or self._pending.answer)
        if self._pending is None:
            left = aiordma.ClosedError("the stream's block has been left")
            return self.caller.late(self.method) if self._is_late else left
        if type(answer := self._pending.answer) is not _wire.Reply:
            return self.caller.failure(answer, self.method)
        return StopAsyncIteration() if isinstance(of_queue, aiordma.EndOfQueue) else of_queue

    def close(self, error: BaseException | None) -> None:
        """Cancel the handler, unless it has ended. It never waits, and may be repeated."""
        self._stop_timer()
        self.first_item_came()
        pending, self._pending = self._pending, None
        if pending is not None:
            with self.caller.driver.guard:
                self.caller.end_stream(self._call, pending, is_satisfied=error is None)
        details = (None, None, None) if error is None else (type(error), error, None)
        self._context.run(self.on_close.__exit__, *details)


class Items(Generic[Reply]):
    """A stream's items, for `async with` and then `async for`. Leaving cancels the handler."""

    def __init__(self, start: Callable[[Exception | None], Awaitable[Attempt]]) -> None:
        """`start` starts an attempt.

        It is given the failure of the one before, if that had no item, and raises it again if there
        is to be no other.
        """
        self._start: Callable[[Exception | None], Awaitable[Attempt]] | None = start
        self._attempt: Attempt | None = None
        self._failure: Exception | None = None  # of an attempt that another is to follow
        self._ended: Exception | None = None
        self._left = ITEMS_PER_TURN

    async def __aenter__(self) -> Self:
        if self._attempt is not None or self._start is None:
            raise RuntimeError("a stream can be entered only once")
        try:
            self._attempt = await self._start(None)
        except BaseException as error:
            self._start = None
            forget_locals(error)
            if isinstance(error, Exception):
                await anyio.lowlevel.checkpoint()  # or a loop of retries might never yield
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: Any, *_: object) -> None:
        self._start = None
        self._ended = self._ended or aiordma.ClosedError("the stream's block has been left")
        if self._attempt is not None and not self._attempt.caller.driver.inherited:
            self._attempt.close(None if isinstance(error, Exception) else error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Reply:
        """If cancelled, it takes nothing. An item that is not of its type ends the stream."""
        while self._ended is None:
            if (attempt := self._attempt) is None:
                raise RuntimeError("a stream works only inside `async with`")
            if self._failure is not None:
                await self._try_again(self._failure)
                continue
            if not self._left:
                await attempt.caller.turns.next()
                self._left = ITEMS_PER_TURN
            try:
                item: Reply = await attempt.queue.recv()
            except aiordma.MessageError as error:
                self._end(attempt, attempt.method._reply.misfit(error))
            except aiordma.Error as error:
                self._end(attempt, await attempt.ending(error))
            else:
                self._left -= 1
                if self._start is not None:
                    self._start = None  # which holds the request
                    attempt.first_item_came()
                return item
        raise type(self._ended)(*self._ended.args)

    def _end(self, attempt: Attempt, error: Exception) -> None:
        is_complete = isinstance(error, StopAsyncIteration)
        attempt.close(None if is_complete else error)
        if is_complete or self._start is None:
            self._start, self._ended = None, self._ended or error
        else:
            self._failure = error

    async def _try_again(self, failure: Exception) -> None:
        assert self._start is not None
        try:
            self._attempt = await self._start(failure)
        except Exception as error:
            forget_locals(error)
            self._start, self._ended = None, error
        else:
            if self._start is None:  # another task has left the block meanwhile
                self._attempt.close(None)
        self._failure = None
