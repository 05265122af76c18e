"""How a transfer on a card ends, and waiting until the card has let go of its memory.

It is compiled so that no signal handler raises between a cancellation and stopping the transfer.
"""

from collections.abc import Awaitable, Callable

from ..._base.errors import Error, fresh
from ..._loop import Driver, Signal, despite_cancellation
from ..._memory import Loan


class Waitable:
    """The side of the scheduler's `Transfer` that its caller sees.

    It becomes idle only when no batch is in flight and none will follow, even after `stop`.
    """

    def begin(self, driver: Driver, loan: Loan) -> None:
        """In place of `__init__`, which is slower to call."""
        self.loan = loan  # of the local memory, until it is idle
        self.error: Error | None = None
        self.is_idle = self.is_declined = False
        self.on_idle: Callable[[], object] | None = None
        self._driver = driver
        self._waiter: Signal | None = None

    def is_busy(self) -> bool:
        """Whether a batch is in flight, or will follow."""
        return False

    def settle(self) -> None:
        if self.is_idle or self.is_busy():
            return
        self.is_idle, self.loan = True, None  # type: ignore[assignment]
        signal, on_idle, self.on_idle = self._waiter, self.on_idle, None
        if signal is not None:
            try:
                signal.set()
            except BaseException:
                signal.set()  # or an interruption would strand its task
                raise
        if on_idle is not None:
            on_idle()

    def stop(self, error: Error | None = None) -> None:
        """Start nothing more. What is in flight is waited out."""
        if self.error is None and not self.is_idle:
            self.error = error or Error("cancelled")
        self.settle()

    def signal(self) -> Awaitable[object]:
        """Something to await until it is idle. If that raises, await `give_up`."""
        self._waiter = self._driver.signal()
        if self.is_idle:
            self._waiter.set()
        return self._waiter.wait()

    async def until_idle(self) -> None:
        while not self.is_idle:
            await self.signal()

    async def give_up(self, error: BaseException) -> None:
        self._driver.guard.notice(error)
        with self._driver.guard:
            self.stop()
            if not self.is_idle and not isinstance(error, GeneratorExit):
                await despite_cancellation(self.until_idle)

    async def wait(self) -> bool:
        """Whether it moved the bytes, or declined. If cancelled, it stops and waits to be idle."""
        try:
            await self.signal()
        except BaseException as error:
            await self.give_up(error)
            raise
        if self.error is not None:
            raise fresh(self.error)
        return not self.is_declined
