"""`Stage`: running the program's function on each item in a thread, and passing the output on."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, closing, suppress
from functools import partial
from typing import Any

import anyio

import aiordma

from .._base import services
from .._base.address import parse_peer_address
from .._base.config import config_or_default
from .._base.log import log
from .._connection import addons
from .._loop import Driver, OwnThread, off_loop, run_all
from ._hop import RUN, Downstream, Failure, Hello, StageService, items_queue, outputs_queue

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
        service = StageService()
        service.handle(RUN)(partial(self._run, conn))
        await service(conn)

    async def _run(self, conn: aiordma.Connection, hello: Hello) -> AsyncIterator[Failure | None]:
        """The two items of `RUN`, or only a failure to start."""
        try:
            async with AsyncExitStack() as stack:
                items, outputs = items_queue(conn, self._input), outputs_queue(conn, Any)
                step = stack.enter_context(closing(_Step(addons.driver_of(conn))))
                downstream, failure = await self._begin(step, hello, stack)
                if failure is None:
                    step.outputs_go_to(downstream.conn if downstream else conn)
                    yield None
                    if downstream is None:  # in a task of its own, where each wait costs less
                        await run_all(partial(_answer, items, step, outputs))
                    else:
                        failure = await _pass_on(items, step, downstream, outputs)
        except Exception as error:
            failure = Failure.of(hello, error)
            if conn.is_connected:
                log("warning", "a stage failed", stage=hello.stage, exc_info=error)
        with suppress(aiordma.Error):
            await outputs_queue(conn, Any).send_eof()
        yield failure

    async def _begin(
        self, step: "_Step", hello: Hello, stack: AsyncExitStack
    ) -> tuple[Downstream | None, Failure | None]:
        """Start this stage, and then the next."""
        if hello.stage > _MAX_STAGES:
            raise ValueError(f"there are over {_MAX_STAGES} stages: does `next` form a loop?")
        await step.start(self._start)
        if self._next is None:
            return None, None
        following = Hello(hello.stage + 1, self._next)
        try:
            onward = await aiordma.connect(self._next, config=self._config)
        except aiordma.ConnectError as error:
            return None, Failure.of(following, error, lost=True)
        stack.callback(onward.abort)
        downstream = await stack.enter_async_context(aclosing(Downstream(onward, following, Any)))
        return downstream, await downstream.greet()


async def _answer(
    items: aiordma.Queue[Any], step: Callable[[Any], Awaitable[Any]], outputs: aiordma.Queue[Any]
) -> None:
    async for item in items:
        await outputs.send(await step(item))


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
