"""Sharing the loop between a connection's busy streams and everything else."""

from .._loop import Driver, Semaphore

ITEMS_PER_TURN = 64
_AT_ONCE = 4


class Turns:
    """Lets only a few streams go on in each iteration of the loop, in order.

    If a thousand that never had to wait merely yielded, one iteration would take a tenth of a
    second, and a call beside them several times that.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._places = Semaphore(_AT_ONCE)

    async def next(self) -> None:
        async with self._places:
            await self._driver.pause()
