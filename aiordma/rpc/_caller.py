"""`Caller`: sending calls on one connection, and matching answers to them."""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio

import aiordma

from .._base import services
from .._base.log import address_text, printable
from .._connection import addons
from .._loop import Changes, Semaphore, Signal, Stop
from . import _wire
from ._errors import NoService, RemoteError, Unavailable
from ._method import Method, Signature
from ._observe import observed, observers
from ._own_queues import OwnQueues
from ._payload import PayloadType
from ._sending import MessageSender, send_on_own_queue
from ._turns import Turns

_QUEUES_FOR_CALLS = 16  # that streams leave free


class Pending:
    __slots__ = ("abandoned", "answer", "answered", "is_sent", "places", "queues", "retraction")

    def __init__(self, answered: Signal | None, places: Semaphore) -> None:
        self.answered = answered  # a stream has none, and watches `Caller.changes`
        self.places = places
        self.is_sent = False
        self.answer: Any = None  # a message, or an error
        self.retraction: Any = None  # why a reply that was announced will not come
        self.abandoned = False
        self.queues: tuple[aiordma.Queue[Any], ...] = ()  # that the worker was asked to join


class _Search:
    """One wait for the peer's service to speak, which all the calls of that time share."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop
        self.failure: str | None = None


class Caller:
    """The calling side of one connection, shared by every `Client` and `Pool` that uses it.

    A task of its own reads the answers, and gives each to the call with its number. A call holds
    one of 256 places until the worker has answered it, even if it was cancelled, which bounds the
    worker's load. When the connection ends, every call raises.
    """

    def __init__(self, conn: aiordma.Connection, kind: str) -> None:
        self.pending: dict[int, Pending] = {}
        self.status: _wire.Status | None = None
        self.ended: aiordma.Error | None = None
        self.on_change: Callable[[], object] = lambda: None
        self.driver = addons.driver_of(conn)
        self.driver.check_thread()
        self.conn = conn
        self._kind = kind
        self._search: _Search | None = None
        self.changes = Changes()  # of the status, of a stream's answer, or of a retraction
        self.turns = Turns(self.driver)
        self._peer = f"the worker at {address_text(conn.peer_address)}"
        self._ids = itertools.count(1)
        self._places = Semaphore(_wire.MAX_CALLS)
        queues = addons.max_queues(conn)
        self._streams, self._most_streams = 0, max(queues - _QUEUES_FOR_CALLS, queues // 2)
        self._stream_places = Semaphore(self._most_streams)
        self._sender = MessageSender(conn, _wire.calls(conn, kind))
        self._codecs = self._sender.codecs
        self.own_queues = OwnQueues.of(conn)
        self._answers = _wire.answers(conn, kind)
        self.driver.on_interrupt.append(self._interrupted)
        self.driver.spawn(self._read)
        if reason := addons.wrong_service(conn, kind):
            self.ended = NoService(reason)

    @staticmethod
    def of(conn: aiordma.Connection, kind: str = services.RPC) -> "Caller":
        if not isinstance(conn, aiordma.Connection):
            raise TypeError(f"expected a Connection, not {type(conn).__name__}")
        if (caller := _callers.get((conn, kind))) is None:
            caller = _callers[conn, kind] = Caller(conn, kind)
        return caller

    @property
    def is_served(self) -> bool:
        return self.ended is None and self.conn.is_connected

    @property
    def accepts_calls(self) -> bool:
        draining = self.status is not None and self.status.draining
        return not draining and self.ended is None and self.conn.is_connected

    async def wait_for_service(self, deadline: float | None) -> None:
        """No call is sent before the service has spoken, so one that gives up can never run.

        A call with a deadline waits until then, since the service may be slow to start.
        """
        if deadline is None and self._search is None and self.ended is None:
            self._search = _Search(self.driver.spawn(self._give_up_on_service))
        search = self._search if deadline is None else None
        await self.changes.until(lambda: self.status or self.ended or (search and search.failure))
        if self.status is None:
            if search and search.failure and not self.ended:
                raise NoService(search.failure)
            raise self._refusal()

    async def _give_up_on_service(self) -> None:
        await addons.until_given_up(self.conn, self._kind)
        if self._search and self.conn.is_connected and not addons.unread_messages(self._answers):
            seconds = addons.config_of(self.conn).connect_timeout
            self._search.failure = (
                f"the peer at {address_text(self.conn.peer_address)} has not started "
                f"the service within connect_timeout ({seconds:g} s); is it the right server?"
            )
            self._search = None
            self.changes.announce()

    def new_call(self, method: Signature, label: str | None) -> _wire.Call:
        return _wire.Call(next(self._ids), b"", 0, 0, method.name, None, label)

    def call(
        self, method: Method[Any, Any], request: Any, timeout: float | None, label: str | None
    ) -> Awaitable[Any]:
        call = self.new_call(method, label)
        if timeout is None:
            exchange = self._exchange(call, method, request, None)
        else:
            exchange = self._exchange_within(call, method, request, timeout)
        return self._observe(call, exchange) if observers else exchange

    async def _observe(self, call: _wire.Call, exchange: Awaitable[Any]) -> Any:
        call.trace = {}
        with observed("client", call.method, self.conn, call.trace):
            return await exchange

    async def _exchange_within(
        self, call: _wire.Call, method: Method[Any, Any], request: Any, timeout: float
    ) -> Any:
        if timeout > 0:
            with anyio.move_on_after(timeout) as scope:
                return await self._exchange(call, method, request, scope.deadline)
        raise self.late(method)

    async def _exchange(
        self, call: _wire.Call, method: Method[Any, Any], request: Any, deadline: float | None
    ) -> Any:
        self.driver.guard.check_thread()
        message = None
        if self.status is None:
            message = self.encode(request, method)  # a mistake should not wait to be shown
            await self.wait_for_service(deadline)
        if not self._places.try_acquire():
            await self._places.acquire()
        answered = self.driver.signal()
        self.pending[call.id] = pending = Pending(answered, self._places)
        try:
            if message is None:
                message = self._codecs.encode(request, method._request)
            if not self._post(call, method, message, deadline, pending):
                await self._send_large(call, method, message, deadline, pending)
            del message
            await answered.wait()
        except BaseException as error:
            self.driver.guard.notice(error)
            self._abandon(call.id, pending)
            raise
        try:
            answer = pending.answer
            if type(answer) is not _wire.Reply:
                raise self.failure(answer, method)
            if answer.queue:
                return await self._receive_on_own_queue(pending, method)
            return self._codecs.decode(answer.encoding, answer.body, method._reply)
        finally:
            self._forget(call.id)

    async def _receive_on_own_queue(self, pending: Pending, method: Method[Any, Any]) -> Any:
        try:
            with self.driver.guard, suppress(aiordma.BrokenError, aiordma.EndOfQueue):
                return await self.own_queues.receive(pending.answer.queue, method._reply)
        except Unavailable as error:
            self._sender.post(_wire.Cancel(pending.answer.id))
            raise aiordma.Error(str(error)) from None  # since the call has run
        await self.changes.until(lambda: pending.retraction or self.ended)
        if type(pending.retraction) in (_wire.Failed, _wire.Stopped):
            raise self.failure(pending.retraction, method)
        raise aiordma.BrokenError(f"the reply of {method.name!r} was cut off: {self.ended}")

    def encode(self, request: Any, method: Signature) -> addons.Encoded:
        return self._codecs.encode(request, method._request)

    def _post(
        self,
        call: _wire.Call,
        method: Signature,
        message: addons.Encoded,
        deadline: float | None,
        pending: Pending,
    ) -> bool:
        """False if the request is too large for that."""
        if not self.accepts_calls and not (method._is_step and self.is_served):
            raise self._refusal()
        if deadline is not None:
            call.timeout = max(0.0, deadline - anyio.current_time())
        pending.is_sent = self._sender.post_inline(call, message, method._request)
        return pending.is_sent

    async def _send_large(
        self,
        call: _wire.Call,
        method: Signature,
        message: addons.Encoded,
        deadline: float | None,
        pending: Pending,
    ) -> None:
        call.queue, queue = await self.open_queue(method._request, pending)
        call.size = len(message) if isinstance(message, bytes) else message.size
        if deadline is not None:
            call.timeout = max(0.0, deadline - anyio.current_time())
        try:
            self._sender.post(call)
        except aiordma.MessageError as error:
            self._sender.post(_wire.Unused(call.queue))
            self.own_queues.close(queue)
            raise method._request.refusal(error) from None
        pending.is_sent = True
        asks_first = self.status is not None and self.status.is_limited
        await send_on_own_queue(queue, message, method._request, asks_first=asks_first)

    async def open_queue(
        self, payload: PayloadType, pending: Pending, *, is_stream: bool = False
    ) -> tuple[int, aiordma.Queue[Any]]:
        """A queue of the call's own, and its number."""
        try:
            token, queue = await self.own_queues.open(
                payload, lambda: self.ended, is_stream=is_stream
            )
        except aiordma.Error:
            if self.is_served:
                raise
            raise self._refusal() from None
        if not self.is_served:
            self.own_queues.close(queue)
            raise self._refusal()
        pending.queues += (queue,)
        return token, queue

    async def send(
        self,
        call: _wire.Call,
        method: Signature,
        message: addons.Encoded,
        deadline: float | None,
        pending: Pending,
    ) -> None:
        with self.driver.guard:
            if not self._post(call, method, message, deadline, pending):
                await self._send_large(call, method, message, deadline, pending)

    async def begin_stream(self, id: int, method: Signature) -> Pending:
        """Take a place. It waits only for streams that were left and have not been answered."""
        if not self.accepts_calls and not (method._is_step and self.is_served):
            raise self._refusal()
        if self._streams >= self._most_streams:
            raise Unavailable(
                f"{self._streams} streams are open on the connection, which is all that "
                f"max_queues ({addons.max_queues(self.conn)}) allows; raise it on both sides"
            )
        await self._stream_places.acquire()
        self._streams += 1
        self.pending[id] = Pending(None, self._stream_places)
        return self.pending[id]

    def end_stream(self, call: _wire.Call, pending: Pending, *, is_satisfied: bool) -> None:
        self._streams -= 1
        self._abandon(call.id, pending, is_satisfied)
        if call.items and not pending.is_sent:
            self._sender.post(_wire.Unused(call.items))
        for queue in pending.queues:
            self.own_queues.close(queue)
        self.changes.announce()

    def _abandon(self, id: int, pending: Pending, is_satisfied: bool = False) -> None:
        if pending.is_sent and pending.answer is None:
            pending.abandoned = True
            self._sender.post(_wire.Cancel(id, is_satisfied))
        else:
            self._forget(id)
            self._drop(pending.answer)

    def _drop(self, answer: object) -> None:
        if type(answer) is _wire.Reply and answer.queue:
            self.own_queues.refuse(answer.queue)

    def _forget(self, id: int) -> None:
        self.pending.pop(id).places.release()

    def _refusal(self) -> aiordma.Error:
        if reason := addons.wrong_service(self.conn, self._kind):
            return NoService(reason)
        closed = addons.close_reason(self.conn)
        if isinstance(closed, aiordma.ClosedError):
            return closed
        if self.ended is None and closed is None:
            return Unavailable(f"{self._peer} is shutting down")
        return Unavailable(f"{self._peer} is gone: {self.ended or 'the connection has ended'}")

    def late(self, method: Signature) -> TimeoutError:
        hint = "" if self.status else "; no service has spoken there yet"
        return TimeoutError(f"{self._peer} did not answer {method.name!r} in time{hint}")

    def failure(self, answer: Any, method: Signature) -> Exception:
        match answer:
            case _wire.Failed(_, kind, text):
                return RemoteError(printable(kind, 200), printable(text))
            case _wire.Refused(_, reason):
                return Unavailable(f"{self._peer} did not run {method.name!r}: {printable(reason)}")
            case _wire.Stopped():
                return self.late(method)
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
            await self.conn.wait_closed()
        except BaseException as error:
            self.driver.guard.notice(error)
            raise
        finally:
            self._end(aiordma.ClosedError("the event loop is ending"))
            _callers.pop((self.conn, self._kind), None)

    def _interrupted(self, _: BaseException) -> None:
        self._end(self.driver.failure or aiordma.BrokenError())
        self._places.let_all_in()
        self._stream_places.let_all_in()
        _callers.pop((self.conn, self._kind), None)

    async def _take_answer(self) -> None:
        try:
            answer = await self._answers.recv()
        except aiordma.MessageError as error:
            self._end(aiordma.BrokenError(f"{self._peer} broke the RPC protocol: {error}"))
            return self.conn.abort()
        if type(answer) in (_wire.Status, _wire.Goodbye):
            return self._take_notice(answer)
        pending = self.pending.get(id := answer.id)
        if pending is None or pending.abandoned:
            if pending is not None:
                self._forget(id)
            self._drop(answer)
        elif pending.answer is None:
            self._settle(pending, answer)
        else:
            pending.retraction = answer
            self.changes.announce()

    def _settle(self, pending: Pending, answer: object) -> None:
        pending.answer = answer
        if pending.queues and isinstance(answer, _wire.Refused | Unavailable):
            for queue in pending.queues:  # which the worker may never end
                self.own_queues.close(queue)
        if pending.answered is None:
            self.changes.announce()
        else:
            pending.answered.set()

    def _take_notice(self, notice: _wire.Status | _wire.Goodbye) -> None:
        if isinstance(notice, _wire.Goodbye):
            self._end(Unavailable(f"{self._peer} has shut down"))
        else:
            self.status = notice
            self._stop_search()
            self.changes.announce()
            self.on_change()

    def _stop_search(self) -> None:
        if self._search is not None:
            self._search.stop()
            self._search = None

    def _end(self, error: aiordma.Error) -> None:
        self.ended = self.ended or error
        self._stop_search()
        for id, pending in list(self.pending.items()):
            if pending.abandoned:
                self._forget(id)
            else:
                self._settle(pending, pending.answer or self.ended)
        self.own_queues.changes.announce()
        self.changes.announce()
        self.on_change()


_callers: dict[tuple[aiordma.Connection, str], Caller] = {}  # each until its connection ends
