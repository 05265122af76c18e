"""The ways to wait that each message and transfer uses, compiled for their speed."""

from asyncio import Future
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from .._base.errors import fresh

if TYPE_CHECKING:
    from .driver import Driver, Signal, Waiters


class AsyncioSignal:
    """A `Signal` that is a bare future, which is what an asyncio task awaits fastest."""

    def __init__(self, new_future: Callable[[], Future[None]]) -> None:
        self._future = new_future()

    def set(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    def wait(self) -> Awaitable[None]:
        return self._future


class _AsyncioWaiters:
    """The `Waiters` of asyncio and uvloop."""

    def __init__(self, driver: "Driver", new_future: Callable[[], Future[None]]) -> None:
        self._in_use: Any = driver.in_use
        self._owner, self._new_future = driver, new_future
        self.parked: Any = OrderedDict()  # futures, any of which can leave in constant time

    async def wait(self) -> None:
        driver, parked = self._owner, self.parked
        if driver.failure is not None:
            raise fresh(driver.failure)
        self._in_use.add(self)
        future = self._new_future()
        parked[future] = None
        try:
            await future
        except BaseException:
            parked.pop(future, None)
            if future.done() and not future.cancelled():
                self.wake()
            raise
        finally:
            if not parked:
                self._in_use.discard(self)

    def wake(self) -> None:
        parked = self.parked
        while parked:
            future = next(iter(parked))
            if is_waiting := not future.done():
                future.set_result(None)
            del parked[future]  # last, so that an interruption cannot strand its task
            if is_waiting:
                return

    def wake_all(self) -> None:
        while self.parked:
            self.wake()


if TYPE_CHECKING:  # a compiled class cannot have a Python class as its base

    class AsyncioWaiters(_AsyncioWaiters, Waiters): ...

else:
    AsyncioWaiters = _AsyncioWaiters


class Flag:
    """An event that stays set. Waiting raises the driver's `failure`, if it has one."""

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self._parked: dict[Signal, None] | None = None  # an ordered set
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        self.wake_all()

    def wake_all(self) -> None:
        for signal in list(self._parked) if self._parked else ():
            signal.set()

    async def wait(self) -> None:
        driver = self._driver
        while not self.is_set:
            if driver.failure is not None:
                raise fresh(driver.failure)
            if self._parked is None:
                self._parked = {}
            signal = driver.signal()
            self._parked[signal] = None
            driver.in_use.add(self)
            try:
                await signal.wait()
            finally:
                del self._parked[signal]
                if not self._parked:
                    driver.in_use.discard(self)
