"""`Pipeline`: sending items to the first stage, and matching outputs to them by their order."""

from collections import deque
from contextlib import AsyncExitStack, suppress
from typing import Any, Generic, Self, SupportsIndex, TypeVar, overload

import anyio

import aiordma

from .._base.address import parse_peer_address
from .._base.config import config_or_default
from .._connection import addons
from .._loop import Driver, Semaphore, Signal, public_call
from ._hop import Downstream, Hello

T = TypeVar("T")


class _Run:
    def __init__(self, done: Signal) -> None:
        self.done = done
        self.output: Any = None
        self.error: aiordma.Error | None = None


class Pipeline(Generic[T]):
    """The client of a chain of stages. Use it with `async with`.

    Entering connects all the stages. It waits for each `start`, and for a server whose loop is
    blocked. Leaving frees this client's state on every stage.

    Args:
        address: The first stage's.
        output: The type of what the last stage returns.
        in_flight: How many items may be in the stages at once. Further calls of `run` wait.

    Raises:
        ConnectError: on entering, if the first stage cannot be reached.
        StageError: on entering, if a later one cannot, a `start` raises, or a server starts no
            stage within `connect_timeout`.
    """

    @overload
    def __init__(
        self,
        address: str,
        output: type[T],
        *,
        in_flight: int = 4,
        config: aiordma.Config | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self, address: str, output: Any, *, in_flight: int = 4, config: aiordma.Config | None = None
    ) -> None: ...
    def __init__(
        self, address: str, output: Any, *, in_flight: int = 4, config: aiordma.Config | None = None
    ) -> None:
        if not isinstance(in_flight, SupportsIndex) or in_flight is True or in_flight < 1:
            raise ValueError(f"in_flight must be a whole number from 1 up, not {in_flight!r}")
        parse_peer_address(address)
        config_or_default(config)
        self._hello = Hello(1, address)
        self._output = output
        self._config = config
        self._places = Semaphore(int(in_flight))
        self._sending = Semaphore(1)
        self._runs: deque[_Run] = deque()
        self._driver: Driver | None = None
        self._first: Downstream | None = None
        self._ended: aiordma.Error | None = None

    @property
    def transport(self) -> str:
        """The transport of the connection to the first stage."""
        return self._entered().conn.transport

    @public_call
    async def run(self, item: Any) -> T:
        """Pass `item` through every stage. Items go through in the order of the calls.

        If cancelled after `item` was sent, the stages still run it, and its output is dropped.

        Raises:
            StageError: this and every later call fails.
            MessageError: `item` cannot be sent, or the output is not of its type.
        """
        first = self._entered()
        run = _Run(first.driver.signal())
        with first.driver.guard:  # a run whose item never left would get the next one's output
            async with self._sending:
                await self._places.acquire()
                await self._send(first.items, item, run)
        await run.done.wait()
        if run.error is not None:
            raise type(run.error)(*run.error.args)
        output: T = run.output
        return output

    async def _send(self, items: aiordma.Queue[Any], item: Any, run: _Run) -> None:
        def undo() -> None:
            if self._runs and self._runs[-1] is run and self._entered().conn.is_connected:
                self._runs.pop()
                self._places.release()

        self._runs.append(run)
        if self._ended is not None:
            return self._finish(None, self._ended)
        # If the connection has ended, the reader learns which stage it was, and tells this run.
        with suppress(aiordma.BrokenError, aiordma.ClosedError):
            await addons.send_or_undo(items, item, undo)

    async def _read(self) -> None:
        first = self._entered()
        ending: aiordma.Error = aiordma.ClosedError("the pipeline is closed")
        try:
            with suppress(aiordma.EndOfQueue, aiordma.BrokenError):
                while True:
                    try:
                        self._finish(await first.outputs.recv(), None)
                    except aiordma.MessageError as error:
                        self._finish(None, error)
            failure = await first.verdict()
            ending = failure.error() if failure else aiordma.BrokenError("the stages have ended")
            first.conn.abort()
        except aiordma.ClosedError:
            pass
        except BaseException as error:
            first.driver.guard.notice(error)
            raise
        finally:
            self._end(ending)

    def _interrupted(self, _: BaseException) -> None:
        self._end(self._entered().driver.failure or aiordma.BrokenError())

    def _end(self, error: aiordma.Error) -> None:
        self._ended = self._ended or error
        while self._runs:
            self._finish(None, self._ended)
        self._places.let_all_in()
        self._sending.let_all_in()

    def _finish(self, output: Any, error: aiordma.Error | None) -> None:
        if not self._runs:
            return self._entered().conn.abort()  # an output that nobody asked for
        run = self._runs[0]
        run.output, run.error = output, error
        run.done.set()
        self._runs.popleft()  # last, so that an interruption cannot strand its task
        self._places.release()

    def _entered(self) -> Downstream:
        if self._first is None:
            raise RuntimeError("a Pipeline works only inside `async with`")
        return self._first

    async def __aenter__(self) -> Self:
        if self._first is not None:
            raise RuntimeError("a Pipeline can be entered only once")
        conn = await aiordma.connect(self._hello.address, config=self._config)
        async with AsyncExitStack() as closing:
            closing.callback(conn.abort)
            first = Downstream(conn, self._hello, self._output)
            if failure := await first.greet(closing):
                raise failure.error()
            self._closing = closing.pop_all()
        self._first, self._driver = first, first.driver
        first.driver.on_interrupt.append(self._interrupted)
        first.driver.spawn(self._read)
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Running calls raise `ClosedError`, and every stage drops this client's state."""
        self._entered()
        await self._closing.aclose()
        await anyio.lowlevel.cancel_shielded_checkpoint()
