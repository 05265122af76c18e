"""Making calls: `Client`, and the `Caller` behind it."""

import itertools
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio

import aiordma

from .._base import services
from .._base.errors import cause_of
from .._base.log import address_text, printable
from .._connection import addons
from .._loop import Changes, Semaphore, Signal
from . import _wire
from ._errors import RemoteError, Unavailable
from ._method import Method, Reply, Request
from ._observe import observed, observers
from ._sending import MessageSender


class _Pending:
    __slots__ = ("abandoned", "answer", "answered", "retraction")

    def __init__(self, answered: Signal) -> None:
        self.answered = answered
        self.answer: Any = None  # a message, or an error
        self.retraction: Any = None  # why a reply that was announced will not come
        self.abandoned = False


class Caller:
    """The calling side of one connection, shared by every `Client` and `Pool` that uses it.

    A task of its own reads the answers, and gives each to the call with its number. A call holds
    one of 256 places until the worker has answered it, even if it was cancelled, which bounds the
    worker's load. When the connection ends, every call raises.
    """

    def __init__(self, conn: aiordma.Connection) -> None:
        self.pending: dict[int, _Pending] = {}
        self.status: _wire.Status | None = None
        self.ended: aiordma.Error | None = None
        self.on_change: Callable[[], object] = lambda: None
        self.driver = addons.driver_of(conn)
        self.driver.check_thread()
        self._conn = conn
        self._retractions = Changes()
        self._peer = f"the worker at {address_text(conn.peer_address)}"
        self._ids = itertools.count(1)
        self._places = Semaphore(_wire.MAX_CALLS)
        self._sender = MessageSender(conn, _wire.calls(conn))
        self._answers = _wire.answers(conn)
        self.driver.on_interrupt.append(self._interrupted)
        self.driver.spawn(self._read)
        if reason := addons.wrong_service(conn, services.RPC):
            self.ended = Unavailable(reason)

    @staticmethod
    def of(conn: aiordma.Connection) -> "Caller":
        if not isinstance(conn, aiordma.Connection):
            raise TypeError(f"expected a Connection, not {type(conn).__name__}")
        if (caller := _callers.get(conn)) is None:
            caller = _callers[conn] = Caller(conn)
        return caller

    @property
    def accepts_calls(self) -> bool:
        draining = self.status is not None and self.status.draining
        return not draining and self.ended is None and self._conn.is_connected

    def call(
        self, method: Method[Any, Any], request: Any, timeout: float | None, label: str | None
    ) -> Awaitable[Any]:
        call = _wire.Call(next(self._ids), b"", None, 0, method.name, None, label)
        if timeout is None:
            exchange = self._exchange(call, method, request, None)
        else:
            exchange = self._exchange_within(call, method, request, timeout)
        return self._observe(call, exchange) if observers else exchange

    async def _observe(self, call: _wire.Call, exchange: Awaitable[Any]) -> Any:
        call.trace = {}
        with observed("client", call.method, self._conn, call.trace):
            return await exchange

    async def _exchange_within(
        self, call: _wire.Call, method: Method[Any, Any], request: Any, timeout: float
    ) -> Any:
        if timeout > 0:
            with anyio.move_on_after(timeout) as scope:
                return await self._exchange(call, method, request, scope.deadline)
        raise self._late(method)

    async def _exchange(
        self, call: _wire.Call, method: Method[Any, Any], request: Any, deadline: float | None
    ) -> Any:
        self.driver.guard.check_thread()
        if not self._places.try_acquire():
            await self._places.acquire()
        sent: list[bool] = []
        self.pending[call.id] = pending = _Pending(self.driver.signal())
        try:
            if not self.accepts_calls:
                raise self._refusal()
            if deadline is not None:
                call.timeout = max(0.0, deadline - anyio.current_time())
            if self._sender.post_inline(call, request, method._request):
                sent.append(True)
            else:
                await self._sender.send_on_own_queue(
                    call, request, method._request, lambda: sent.append(True)
                )
            await pending.answered.wait()
        except BaseException as error:
            self.driver.guard.notice(error)
            await self._abandon(call.id, pending, bool(sent))
            raise
        try:
            answer = pending.answer
            if type(answer) is not _wire.Reply:
                raise self._failure(answer, method)
            if answer.queue:
                return await self._receive_on_own_queue(pending, method)
            return method._reply.decode_inline(answer.body, answer.attached and answer.attached[1])
        finally:
            self._forget(call.id)

    async def _receive_on_own_queue(self, pending: _Pending, method: Method[Any, Any]) -> Any:
        with self.driver.guard, suppress(aiordma.BrokenError, aiordma.EndOfQueue):
            return await _wire.receive_on_own_queue(self._conn, pending.answer.queue, method._reply)
        await self._retractions.until(lambda: pending.retraction or self.ended)
        if type(pending.retraction) in (_wire.Failed, _wire.Stopped):
            raise self._failure(pending.retraction, method)
        raise aiordma.BrokenError(f"the reply of {method.name!r} was cut off: {self.ended}")

    async def _abandon(self, id: int, pending: _Pending, sent: bool) -> None:
        """It never waits, so it also works in a task that is being cancelled."""
        if sent and pending.answer is None:
            pending.abandoned = True
            self._sender.post(_wire.Cancel(id))
            return
        self._forget(id)
        await self._drop(pending.answer)

    async def _drop(self, answer: object) -> None:
        if type(answer) is _wire.Reply and answer.queue:
            await _wire.refuse_own_queue(self._conn, answer.queue)

    def _forget(self, id: int) -> None:
        del self.pending[id]
        self._places.release()

    def _refusal(self) -> aiordma.Error:
        if reason := addons.wrong_service(self._conn, services.RPC):
            return Unavailable(reason)
        closed = addons.close_reason(self._conn)
        if isinstance(closed, aiordma.ClosedError):
            return closed
        if self.ended is None and closed is None:
            return Unavailable(f"{self._peer} is shutting down")
        return Unavailable(f"{self._peer} is gone: {self.ended or 'the connection has ended'}")

    def _late(self, method: Method[Any, Any]) -> TimeoutError:
        return TimeoutError(f"{self._peer} did not answer {method.name!r} in time")

    def _failure(self, answer: Any, method: Method[Any, Any]) -> Exception:
        match answer:
            case _wire.Failed(_, kind, text):
                return RemoteError(printable(kind, 200), printable(text))
            case _wire.Refused(_, reason):
                return Unavailable(f"{self._peer} did not run {method.name!r}: {printable(reason)}")
            case _wire.Stopped():
                return self._late(method)
        failure: Exception = type(answer)(*answer.args)
        return failure

    async def _read(self) -> None:
        try:
            try:
                while self.ended is None:
                    await self._take_answer()
            except aiordma.EndOfQueue:
                self._end(aiordma.BrokenError(f"{self._peer} closed the connection"))
            except aiordma.Error as error:
                self._end(error.with_traceback(None))
            await self._conn.wait_closed()
        except BaseException as error:
            self.driver.guard.notice(error)
            raise
        finally:
            self._end(aiordma.ClosedError("the event loop is ending"))
            _callers.pop(self._conn, None)

    def _interrupted(self, _: BaseException) -> None:
        self._end(self.driver.failure or aiordma.BrokenError())
        self._places.let_all_in()
        _callers.pop(self._conn, None)

    async def _take_answer(self) -> None:
        try:
            answer = await self._answers.recv()
        except aiordma.MessageError as error:
            if (id := _wire.unreadable_call()) not in self.pending:
                return self._give_up(f"broke the RPC protocol: {error}")
            answer = aiordma.MessageError(f"the reply cannot be decoded: {cause_of(error)}")
        else:
            if type(answer) in (_wire.Status, _wire.Goodbye):
                return self._take_notice(answer)
            id = answer.id
        pending = self.pending.get(id)
        if pending is None or pending.abandoned:
            if pending is not None:
                self._forget(id)
            await self._drop(answer)
        elif pending.answer is None:
            pending.answer = answer
            pending.answered.set()
        else:
            pending.retraction = answer
            self._retractions.announce()

    def _take_notice(self, notice: _wire.Status | _wire.Goodbye) -> None:
        if isinstance(notice, _wire.Goodbye):
            self._end(Unavailable(f"{self._peer} has shut down"))
        elif notice.version != _wire.VERSION:
            self._give_up(f"speaks RPC version {notice.version}, and this side {_wire.VERSION}")
        else:
            self.status = notice
            self.on_change()

    def _give_up(self, reason: str) -> None:
        self._end(aiordma.BrokenError(f"{self._peer} {reason}"))
        self._conn.abort()

    def _end(self, error: aiordma.Error) -> None:
        self.ended = self.ended or error
        for id, pending in list(self.pending.items()):
            if pending.abandoned:
                self._forget(id)
            else:
                pending.answer = pending.answer or self.ended
                pending.answered.set()
        self._retractions.announce()
        self.on_change()


_callers: dict[aiordma.Connection, Caller] = {}  # each until its connection ends


def checked_timeout(seconds: float | None, name: str = "timeout") -> float | None:
    if seconds is None or seconds == math.inf:
        return None
    if not isinstance(seconds, int | float) or math.isnan(seconds):
        raise TypeError(f"{name} is a number of seconds or None, not {seconds!r}")
    return seconds


def check_method(method: object) -> None:
    if not isinstance(method, Method):
        raise TypeError(f"expected an aiordma.rpc.Method, not {type(method).__name__}")


class Client:
    """Makes calls on a connection whose peer runs a `Service`. It needs no closing.

    Up to 256 calls are in flight on a connection, however many clients share it. Others wait.
    """

    def __init__(self, conn: aiordma.Connection) -> None:
        self._caller = Caller.of(conn)

    async def call(
        self, method: Method[Request, Reply], request: Request, *, timeout: float | None = None
    ) -> Reply:
        """Run `method` on the worker. Cancelling it, or `timeout` seconds, cancels the handler too.

        Raises:
            RemoteError: the handler raised, or the worker cannot serve this method or request.
            Unavailable: the call did not run, since the peer is shutting down, gone or no worker.
            TimeoutError: the call may have run.
            BrokenError: the connection failed, and the call may have run.
            ClosedError: this side closed the connection.
            MessageError: the request cannot be encoded, or the reply is not of its type.
        """
        try:  # as `public_call` does, without the cost of another coroutine
            if type(method) is not Method or timeout is not None:
                check_method(method)
                timeout = checked_timeout(timeout)
            reply: Reply = await self._caller.call(method, request, timeout, None)
            return reply
        except BaseException as error:
            del request
            await self._caller.driver.call_failed(error)
            raise
