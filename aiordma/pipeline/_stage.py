"""`Stage`: running the program's function on each item in a thread, and passing the output on."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from typing import Any

import anyio

import aiordma
from aiordma import rpc

from .._base import services
from .._base.address import parse_peer_address
from .._base.config import config_or_default
from .._base.log import log
from .._connection import addons
from .._loop import Driver, OwnThread, off_loop, run_all
from ._hop import RUN, Downstream, Failure, Hello, items_queue, outputs_queue

_MAX_STAGES = 256


class Stage:
    """One stage. Pass it to `aiordma.serve`.

    Args:
        start: Called for each client, in that client's thread. It returns the *step*, which is the
            function from an input to an output. Whatever state the step holds ends with the client.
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
        await _Visit(self, conn)(conn)


class _Visit(rpc.Service):
    """A stage's work for one client, which that client asks for as the stream `RUN`."""

    _kind = services.PIPELINE

    def __init__(self, stage: Stage, conn: aiordma.Connection) -> None:
        super().__init__()
        self._stage, self._conn = stage, conn
        self._downstream: Downstream | None = None
        self._was_greeted = False
        self.handle(RUN)(self._run)

    def _awaits_steps(self, conn: aiordma.Connection) -> bool:
        """A client that was accepted before a shutdown is served within its grace."""
        return not self._was_greeted

    async def _run(self, hello: Hello) -> AsyncIterator[Failure | None]:
        self._hello, self._was_greeted = hello, True
        async with AsyncExitStack() as self._stack:
            if (failure := await self._failure_of(self._start)) is None:
                yield None
                failure = await self._failure_of(self._work)
        with suppress(aiordma.Error):
            await outputs_queue(self._conn, Any).send_eof()
        yield failure

    async def _failure_of(self, part: Callable[[], Awaitable[Failure | None]]) -> Failure | None:
        """This stage's own, if `part` raises, and else that of a later stage."""
        try:
            return await part()
        except Exception as error:
            if self._conn.is_connected:
                log("warning", "a stage failed", stage=self._hello.stage, exc_info=error)
            return Failure.of(self._hello, error)

    async def _start(self) -> Failure | None:
        """Start this stage, and then the next."""
        stage, conn = self._stage, self._conn
        if self._hello.stage > _MAX_STAGES:
            raise ValueError(f"there are over {_MAX_STAGES} stages: does `next` form a loop?")
        self._items, self._outputs = items_queue(conn, stage._input), outputs_queue(conn, Any)
        self._step = self._stack.enter_context(closing(_Step(addons.driver_of(conn))))
        await self._step.start(stage._start)
        if stage._next is None:
            return None
        following = Hello(self._hello.stage + 1, stage._next)
        try:
            onward = await aiordma.connect(stage._next, config=stage._config)
        except aiordma.ConnectError as error:
            return Failure.of(following, error, lost=True)
        self._stack.callback(onward.abort)  # whatever is still on its way has nobody to go to
        self._downstream = Downstream(onward, following, Any)
        return await self._downstream.greet(self._stack)

    async def _work(self) -> Failure | None:
        if self._downstream is not None:
            self._step.outputs_go_to(self._downstream.conn)
            return await _pass_on(self._items, self._step, self._downstream, self._outputs)
        self._step.outputs_go_to(self._conn)
        await run_all(self._answer)  # in a task of its own, where a wait costs less than here
        return None

    async def _answer(self) -> None:
        async for item in self._items:
            await self._outputs.send(await self._step(item))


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


class _Step:
    """Runs one client's `start`, and then its step for each item, in a thread of their own.

    So what `start` sets up for its thread holds for each step, and the client's state ends with the
    thread.
    """

    def __init__(self, driver: Driver) -> None:
        self._thread = OwnThread("aiordma-stage", daemon=False)
        self._in_thread = partial(off_loop, thread=self._thread, driver=driver)
        self._functions: list[Callable[[Any], Any]] = []

    async def start(self, start: Callable[[], Callable[[Any], Any]]) -> None:
        def make_function() -> None:
            self._functions.append(function := start())
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise TypeError(f"start must return a plain function, not {function!r}")

        await self._in_thread(make_function)

    def outputs_go_to(self, conn: aiordma.Connection) -> None:
        self._snapshots = addons.snapshots(conn, Any)

    def __call__(self, item: Any) -> Awaitable[addons.Snapshot]:
        return self._in_thread(partial(self._output_for, item))

    def _output_for(self, item: Any) -> addons.Snapshot:
        # Taken in this thread, which has the step's CUDA stream, and at once, since the steps of
        # other clients may share the memory.
        output = self._snapshots(self._functions[0](item))
        output.freeze()
        return output

    def close(self) -> None:
        self._thread.run(self._functions.clear)  # freeing a model may take long
        self._thread.close()
