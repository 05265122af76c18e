"""The answering side of a connection.

A task for each call would cost more than all the rest of it. So the task that reads a call also
runs it, and only if the call has to wait is another task started to go on reading. A handler still
spends its whole life in one task, in a context of its own.
"""

import contextvars
import types
from collections.abc import Callable, Coroutine, Generator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio

import aiordma

from .._base.log import log, printable
from .._connection import addons
from .._loop import Changes, is_cancellation
from . import _wire
from ._admission import Admission, PeerWatch, Waiting, unlimited
from ._backlog import Backlog
from ._errors import RemoteError, Unavailable
from ._interrupter import Interrupter
from ._method import Context, Signature, Stream, current
from ._observe import observed, observers
from ._own_queues import OwnQueues
from ._payload import PayloadType
from ._producing import Outlet, produce, produce_in_thread
from ._sending import MessageSender, send_on_own_queue
from ._threads import Threads
from ._torch_modes import present_modes, set_aside
from ._turns import Turns

UNKNOWN = "(unknown)"  # what observers are told, in place of a name that the peer made up
# A client counts a call as over a moment before we do, so an honest one can exceed its own limit.
_MAX_RUNNING = 2 * _wire.MAX_CALLS


class Registered(NamedTuple):
    method: Signature
    handler: Callable[[Any], Any]
    threads: Threads | None  # for a plain function or generator


class Responder:
    """Runs a `Service`'s handlers for one connection.

    `Service.__call__` makes one and runs it. Every call gets an answer, whether its handler
    returns, raises, is cancelled or never starts, unless the connection ends first.
    """

    def __init__(
        self,
        conn: aiordma.Connection,
        kind: str,
        methods: Mapping[str, Registered],
        admission: Admission | None,
        awaits_steps: Callable[[], bool],
    ) -> None:
        self.driver = addons.driver_of(conn)
        self.driver.check_thread()
        self._conn = conn
        self._methods = methods
        self._awaits_steps = awaits_steps
        self._watch = None if admission is None else PeerWatch(conn, admission)
        self._own_queues = OwnQueues.of(conn)
        self._streams = 0
        self._turns = Turns(self.driver)
        self._labels: frozenset[str] = frozenset()
        self._calls = _wire.calls(conn, kind)
        self._sender = MessageSender(conn, _wire.answers(conn, kind))
        self._running: dict[int, Interrupter] = {}
        self._changes = Changes()
        self._draining = False
        self._tasks = anyio.create_task_group()
        self._ended = False
        self._seen_unread = 0  # messages that had arrived by `_seen_at`
        self._seen_at = 0.0
        self._without_deadline = Context(conn, None)

    def set_labels(self, labels: frozenset[str]) -> None:
        self._labels = labels
        self._post_status()

    def drain(self) -> None:
        """Refuse new calls, and end `run` once the running ones have been answered."""
        self._draining = True
        self._post_status()
        self._changes.announce()

    def abort_if_busy(self) -> None:
        if self._running or self._sender.backlog:
            self._abort()

    def _abort(self) -> None:
        if self._conn.is_connected:  # a peer that is closing should still get the FAREWELL frame
            self._conn.abort()

    def _post_status(self) -> None:
        is_limited = self._watch is not None
        self._sender.post(_wire.Status(self._labels, self._draining, is_limited))

    async def run(self) -> None:
        """Serve until the connection ends, or until drained. `set_labels` comes first."""

        async def drain_with(server: aiordma.Server) -> None:
            await server.wait_closing()
            self.drain()

        async with self._tasks as tasks:
            tasks.start_soon(self._read)
            if (server := aiordma.Server.of(self._conn)) is not None:
                tasks.start_soon(drain_with, server)
            try:
                await self._changes.until(lambda: self._ended or self._is_drained())
                self._sender.post(_wire.Goodbye())
                await self._sender.flushed()
            finally:
                self._ended = True
                self.abort_if_busy()  # now, since a handler in a thread may be long in returning
                for call in self._running.values():
                    call.fire()
                tasks.cancel_scope.cancel()

    def _is_drained(self) -> bool:
        return self._draining and not self._running and not self._awaits_steps()

    async def _read(self) -> None:
        with anyio.CancelScope() as scope:
            while (call := await self._next_call()) is not None and not self._ended:
                deadline = None if call.timeout is None else self._arrival() + call.timeout
                if deadline is not None and deadline <= anyio.current_time():
                    self._refuse_queues(call)
                    self._sender.post(_wire.Stopped(call.id))
                elif await self._run_here(self._answer(call, deadline), call.id, scope, deadline):
                    return
                elif self._draining:  # that may have been the last step
                    self._changes.announce()
                del call
            self._ended = True
            self._changes.announce()

    def _arrival(self) -> float:
        """When this call was first seen waiting. Its timeout counts from then, as clocks differ.

        Calls that were in the inbox together share one time, and `_seen_unread` counts them down.
        """
        if self._seen_unread < 0:
            self._seen_unread = addons.unread_messages(self._calls)
            self._seen_at = anyio.current_time()
        return self._seen_at

    def _refuse_queues(self, call: _wire.Call) -> None:
        for token in filter(None, (call.queue, call.items)):
            self._own_queues.refuse(token)

    async def _next_call(self) -> _wire.Call | None:
        sender = self._sender
        while True:
            if len(sender.backlog) > _MAX_RUNNING:
                await sender.flushed()
            self._seen_unread -= 1
            try:
                message: _wire.Call | _wire.Cancel | _wire.Unused = await self._calls.recv()
            except aiordma.MessageError as error:
                log("warning", "dropped a peer that broke the RPC protocol", how=str(error))
                self._abort()
                return None
            except aiordma.Error:
                return None
            if isinstance(message, _wire.Call):
                return message
            if isinstance(message, _wire.Unused):
                self._own_queues.refuse(message.queue)
            elif (running := self._running.get(message.id)) is not None:
                running.caller_is_satisfied = message.is_satisfied
                running.fire()

    @types.coroutine
    def _run_here(
        self,
        answering: Coroutine[Any, Any, None],
        id: int,
        scope: anyio.CancelScope,
        deadline: float | None,
    ) -> Generator[Any, Any, bool]:
        """Await `answering`, stepping it by hand so that its context and torch modes are its own.

        At its first wait, a new task takes over reading calls. Returns whether that happened.
        """
        step, loops_modes = contextvars.copy_context().run, present_modes()
        try:
            waits_for = [step(answering.send, None)]  # until it has been passed to the loop
        except StopIteration:
            return False
        try:
            self._running[id] = Interrupter(self.driver, scope, deadline)
            self._tasks.start_soon(self._read)
            while True:
                own_modes = set_aside(loops_modes)
                try:
                    resume, outcome = answering.send, (yield waits_for.pop())
                except BaseException as error:
                    if waits_for:
                        raise
                    resume, outcome = answering.throw, error
                loops_modes = present_modes()
                if own_modes is not None:
                    own_modes.close()
                waits_for.append(step(resume, outcome))
        except StopIteration:
            return True
        except BaseException:
            if waits_for:  # the handler has asked the loop to wake this task, so it must wait
                scope.cancel()
                with suppress(BaseException):
                    yield waits_for.pop()
            raise
        finally:
            outcome = None
            if (running := self._running.pop(id, None)) is not None:
                running.close()
            self._changes.announce()

    async def _answer(self, call: _wire.Call, deadline: float | None) -> None:
        current.set(self._without_deadline if deadline is None else Context(self._conn, deadline))
        registered, id = self._methods.get(call.method), call.id
        try:
            if observers:
                name = UNKNOWN if registered is None else registered.method.name
                is_satisfied = partial(self._is_caller_satisfied, id)
                with observed("server", name, self._conn, call.trace or {}, is_satisfied):
                    await self._run_call(call, registered)
            else:
                await self._run_call(call, registered)
        except Unavailable as refusal:
            self._sender.post(_wire.Refused(id, str(refusal)))
        except RemoteError as failure:
            self._sender.post(_wire.Failed(id, *failure.args))
        except BaseException as error:
            if id in self._running and self._running[id].fired and not _is_exit(error):
                self._sender.post(_wire.Stopped(id))
            elif is_cancellation(error):
                # asyncio's way of saying that something the handler awaited was cancelled.
                self._sender.post(_wire.Failed(id, "CancelledError", "the handler was cancelled"))
            else:
                self._abort()  # a `Goodbye` would say that this call never ran
                raise

    def _is_caller_satisfied(self, id: int) -> bool:
        return id in self._running and self._running[id].caller_is_satisfied

    async def _run_call(self, call: _wire.Call, registered: Registered | None) -> None:
        try:
            if refusal := self._reason_to_refuse(call, registered):
                raise Unavailable(refusal)
            if registered is None or isinstance(registered.method, Stream) != bool(call.items):
                missing = f"{'stream' if call.items else 'method'} {call.method[:256]!r}"
                raise RemoteError("UnknownMethod", f"the worker has no {missing}")
            watch = self._watch
            place = watch and watch.admission.admit(watch, is_stream=bool(call.items))
        except (Unavailable, RemoteError):
            self._refuse_queues(call)
            raise
        try:
            run = self._stream if call.items else self._reply
            await run(call, place.waiting if place else unlimited, *registered)
        finally:
            if place:
                place.release()

    def _inline_request(self, call: _wire.Call, method: Signature) -> Any:
        body, call.body = call.body, b""  # or a call that waits would hold its request twice
        try:
            return self._sender.codecs.decode(call.encoding, body, method._request)
        except aiordma.MessageError as error:
            raise RemoteError(type(error).__name__, str(error)) from None

    async def _large_request(self, call: _wire.Call, method: Signature, waiting: Waiting) -> Any:
        try:
            with waiting(_request_stalled):
                return await self._own_queues.receive(
                    call.queue, method._request, was_asked=self._watch is not None
                )
        except (aiordma.MessageError, TypeError) as error:
            raise RemoteError(type(error).__name__, str(error)) from None
        except aiordma.Error as error:
            raise Unavailable(f"its request did not arrive: {error}") from None

    async def _request_in_turn(
        self, call: _wire.Call, method: Signature, waiting: Waiting, backlog: Backlog
    ) -> Any:
        try:
            await backlog.admit(id(call), call.size, self._conn)
        except BaseException:
            self._refuse_queues(call)
            raise
        try:
            with backlog.arriving(id(call), self._conn):
                return await self._large_request(call, method, waiting)
        except BaseException:
            backlog.release(id(call))
            raise

    async def _reply(
        self,
        call: _wire.Call,
        waiting: Waiting,
        method: Signature,
        handler: Any,
        threads: Threads | None,
    ) -> None:
        backlog = threads.backlog if call.queue and threads is not None else None
        if backlog is not None:
            request = await self._request_in_turn(call, method, waiting, backlog)
        elif call.queue:
            request = await self._large_request(call, method, waiting)
        else:
            request = self._inline_request(call, method)
        # A handler may reuse what it returns, so that is sent or copied before any runs again.
        sender, envelope, payload = self._sender, _wire.Reply(call.id), method._reply
        try:
            if threads is None:
                reply = await self.driver.call_program(handler, request)
                del request
                reply = sender.codecs.encode(reply, payload)
                if sender.post_inline(envelope, reply, payload):
                    return
                reply = addons.snapshot(reply)
            else:
                take = partial(sender.take_in_thread, partial(handler, request), payload)
                try:
                    reply = await threads.run(take)
                finally:
                    if backlog is not None:
                        backlog.release(id(call))
                del request, take
                if sender.post_inline(envelope, reply.message, payload):
                    return
            await self._send_large_reply(envelope, reply, payload, waiting)
        except Exception as error:
            raise _failure(method, error) from error

    async def _send_large_reply(
        self, envelope: _wire.Reply, reply: addons.Snapshot, payload: PayloadType, waiting: Waiting
    ) -> None:
        if not self._own_queues.has_room:
            reply.freeze()
        with waiting(None):  # the handler has run, so its reply is kept however long the peer takes
            envelope.queue, queue = await self._own_queues.open(payload, lambda: False)
            self._sender.post(envelope)
            await send_on_own_queue(queue, reply, payload)

    async def _stream(
        self,
        call: _wire.Call,
        waiting: Waiting,
        method: Signature,
        handler: Any,
        threads: Threads | None,
    ) -> None:
        queue = None
        self._streams += 1
        try:
            try:  # the request comes first, since its queue must not wait for another
                if call.queue:
                    request = await self._large_request(call, method, waiting)
                else:
                    request = self._inline_request(call, method)
            except BaseException:
                self._own_queues.refuse(call.items)
                raise
            try:
                with waiting(_request_stalled):
                    queue = await self._own_queues.join(
                        call.items, method._reply, stream_capacity=_wire.ITEMS_AHEAD
                    )
            except (aiordma.Error, TypeError, ValueError) as error:
                raise Unavailable(str(error)) from None
            try:
                items, outlet = handler(request), Outlet(queue, method._reply, waiting)
                del request
                if threads is None:
                    await produce(items, outlet, self._turns)
                else:
                    await produce_in_thread(items, outlet, threads, self._sender)
            except Exception as error:
                raise _failure(method, error) from error
        finally:
            self._streams -= 1
            if queue is not None:
                self._own_queues.close(queue)
        self._sender.post(_wire.Reply(call.id))

    def _reason_to_refuse(self, call: _wire.Call, registered: Registered | None) -> str | None:
        if self._draining and not (registered and registered.method._is_step):
            return "it is shutting down"
        if call.label is not None and call.label not in self._labels:
            return f"it does not have the label {call.label[:256]!r}"
        if len(self._running) - self._streams >= _MAX_RUNNING or call.id in self._running:
            return "too many calls are in flight, or one with the same number"
        return None


def _request_stalled() -> Exception:
    return aiordma.Error("no byte moved for peer_timeout, and another call needed its place")


def _failure(method: Signature, error: Exception) -> RemoteError:
    log("info", "a call failed", method=method.name, exc_info=error)
    return RemoteError(type(error).__name__, _text_of(error))


def _is_exit(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_exit, error.exceptions))
    return not isinstance(error, Exception) and not is_cancellation(error)


def _text_of(error: Exception) -> str:
    try:
        return printable(str(error))
    except Exception:
        return "(its text cannot be shown)"
