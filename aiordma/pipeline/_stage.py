"""`Stage`: running the program's function on each item in a thread, and passing the output on."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from queue import SimpleQueue
from typing import Any, cast

import anyio

import aiordma

from .._base import services
from .._base.address import parse_peer_address
from .._base.config import config_or_default
from .._base.log import log
from .._connection import addons
from .._loop import Driver, run_all
from ._hop import (
    Downstream,
    Failure,
    Hello,
    Ready,
    control_queue,
    items_queue,
    outputs_queue,
)

_MAX_STAGES = 256


class Stage:
    """One stage. Pass it to `aiordma.serve`.

    Args:
        start: Called for each client. It returns the function from an input to an output, and so
            whatever state that holds ends with the client. Both run in one thread of their own, in
            order, and nothing is ever retried.
        input: The type of what this stage receives: any that a queue can carry.
        next: The next stage's address. Without one, outputs go back to the client.
        config: For dialling `next`.
    """

    def __init__(
        self,
        start: Callable[[], Callable[[Any], Any]],
        input: Any,
        *,
        next: str | None = None,
        config: aiordma.Config | None = None,
    ) -> None:
        if not callable(start):
            raise TypeError(f"start must be a function, not {type(start).__name__}")
        if next is not None:
            parse_peer_address(next)
            config_or_default(config)
        self._start = start
        self._input = input
        self._next = next
        self._config = config

    @services.provides(services.PIPELINE)
    async def __call__(self, conn: aiordma.Connection) -> None:
        """Work for one client, until it leaves or a stage fails."""
        control = control_queue(conn)
        hello = await control.recv()
        if not isinstance(hello, Hello):
            raise aiordma.MessageError("a pipeline must begin with its greeting")

        async def work() -> None:
            try:
                failure = await self._work(conn, hello)
            except Exception as error:
                failure = Failure.of(hello, error)
                if conn.is_connected:
                    log("warning", "a stage failed", stage=hello.stage, exc_info=error)
            with suppress(aiordma.Error):
                await outputs_queue(conn, Any).send_eof()
                await control.send(failure or Ready())

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work)
            await conn.wait_closed()
            tasks.cancel_scope.cancel()

    async def _work(self, conn: aiordma.Connection, hello: Hello) -> Failure | None:
        if hello.stage > _MAX_STAGES:
            raise ValueError(f"there are over {_MAX_STAGES} stages: does `next` form a loop?")
        items, outputs = items_queue(conn, self._input), outputs_queue(conn, Any)
        await control_queue(conn).send(Ready())
        async with AsyncExitStack() as stack:
            thread = _Thread(addons.driver_of(conn), self._start)
            stack.callback(thread.close)
            await thread.outcome()
            if self._next is None:
                await control_queue(conn).send(Ready())
                thread.outputs_go_to(conn)
                async for item in items:
                    await outputs.send(await thread.step(item))
                return None
            following = Hello(hello.stage + 1, self._next)
            try:
                onward = await aiordma.connect(self._next, config=self._config)
            except aiordma.ConnectError as error:
                return Failure.of(following, error, lost=True)
            stack.callback(onward.abort)  # whatever is still on its way has nobody to go to
            downstream = Downstream(onward, following, Any)
            if failure := await downstream.greet():
                return failure
            await control_queue(conn).send(Ready())
            thread.outputs_go_to(onward)
            return await _pass_on(items, thread.step, downstream, outputs)


async def _pass_on(
    items: aiordma.Queue[Any],
    step: Callable[[Any], Awaitable[Any]],
    downstream: Downstream,
    outputs: aiordma.Queue[Any],
) -> Failure | None:
    """If `step` raises, the items before it still get their outputs."""
    errors: list[Exception] = []
    verdicts: list[Failure | None] = []
    forwarding = anyio.CancelScope()

    async def forward() -> None:
        with forwarding:
            try:
                async for item in items:
                    await downstream.items.send(await step(item))
            except Exception as error:
                errors.append(error)
            await downstream.items.send_eof()

    async def relay() -> None:
        while True:
            try:
                output = await downstream.outputs.recv()
            except (aiordma.EndOfQueue, aiordma.BrokenError):
                break
            await outputs.send(output)
        verdicts.append(await downstream.verdict())
        forwarding.cancel()

    await run_all(forward, relay)
    if errors and verdicts[0] is None:
        raise errors.pop()
    return verdicts[0]


class _Thread:
    """Runs one client's `start`, and then its step for each item, in a thread of their own.

    So what `start` sets up for its thread holds for each step, and the client's state ends with the
    thread. A `ThreadPoolExecutor` would be slower to hand each item over.
    """

    def __init__(self, driver: Driver, start: Callable[[], Callable[[Any], Any]]) -> None:
        self._driver = driver
        self._items: SimpleQueue[Any] = SimpleQueue()
        self._done = self._driver.signal()
        self._outputs: list[Any] = []
        self._errors: list[Exception] = []
        threading.Thread(target=self._work, args=(start,), name="aiordma-stage").start()

    def _work(self, start: Callable[[], Callable[[Any], Any]]) -> None:
        try:
            function = start()
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise TypeError(f"start must return a plain function, not {function!r}")
            self._outputs.append(None)
            while True:
                self._driver.call_from_thread(self._done.set)
                if (item := self._items.get()) is self:
                    return
                # Taken in this thread, which has the step's CUDA stream, and at once, since the
                # steps of other clients may share the memory.
                self._outputs.append(self._snapshots(function(item)))
                self._outputs[-1].freeze()
        except BaseException as error:
            # SystemExit would end the server, and StopIteration cannot cross a coroutine.
            unfit = isinstance(error, StopIteration) or not isinstance(error, Exception)
            self._errors.append(RuntimeError(repr(error)) if unfit else cast(Exception, error))
            self._driver.call_from_thread(self._done.set)

    def outputs_go_to(self, conn: aiordma.Connection) -> None:
        self._snapshots = addons.snapshots(conn, Any)

    async def outcome(self) -> Any:
        await self._done.wait()
        if self._errors:
            raise self._errors.pop()
        return self._outputs.pop()

    def step(self, item: Any) -> Awaitable[Any]:
        self._done = self._driver.signal()
        self._items.put(item)
        return self.outcome()

    def close(self) -> None:
        self._items.put(self)
