"""How the add-ons keep a connection: for as long as they are open, or whenever one is needed."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

import anyio

from .._base.address import parse_peer_address
from .._base.backoff import Backoff
from .._base.config import Config, config_or_default
from .._base.errors import BrokenError, ClosedError, Error, fresh
from .._loop import Flag, current_driver
from .connect import connect
from .connection import Connection

T = TypeVar("T")


class Redialler:
    """A standing connection. Its owner calls `visit` and `pause` in turn, until `is_stopped`."""

    def __init__(self, address: str, config: Config | None, backoff: Backoff) -> None:
        self.is_stopped = False
        self._address, self._config, self._backoff = address, config, backoff
        self._was_connected = False
        self._between_connections = anyio.CancelScope()

    async def visit(self, use: Callable[[Connection], Awaitable[object]]) -> Error | None:
        """Dial, await `use`, and close. Returns the error that ended it, if any."""
        conn = None
        try:
            with anyio.CancelScope() as self._between_connections:
                conn = await connect(self._address, config=self._config)
            if conn is not None:
                async with conn:
                    await use(conn)
            return None
        except Error as error:
            return fresh(error)  # without its frames, which hold the connection
        except OSError as error:
            return BrokenError(str(error))
        finally:
            self._was_connected = conn is not None

    async def pause(self, until: Callable[[], Awaitable[object]] = anyio.sleep_forever) -> None:
        """Wait before the next visit, but no longer than `until` does."""
        if not self.is_stopped:
            delay = self._backoff.next_delay(was_connected=self._was_connected)
            with anyio.move_on_after(delay) as self._between_connections:
                await until()

    def stop(self) -> None:
        """End a dial or a pause at once. A connection that is in use stays."""
        self.is_stopped = True
        self._between_connections.cancel()


class Dial(Generic[T]):
    """A connection that callers share. Its owner makes another once it is no longer `is_usable`.

    It is dialled in a task of its own, so that any caller can give up, and all learn of one failure
    at once. It ends with its loop at the latest.

    Args:
        prepare: Makes what the callers get, such as a client.
    """

    def __init__(
        self,
        address: str,
        config: Config | None,
        prepare: Callable[[Connection], T],
        *,
        wait_for_ready: bool = False,
    ) -> None:
        parse_peer_address(address)  # so that a mistake is raised here
        driver, config = current_driver(), config_or_default(config)
        self.conn: Connection | None = None
        self.error: Error | None = None
        self._settled = Flag(driver)
        dial = partial(connect, address, config=config, wait_for_ready=wait_for_ready)
        self._stop = driver.spawn(partial(self._keep, dial, prepare))

    async def _keep(
        self, dial: Callable[[], Awaitable[Connection]], prepare: Callable[[Connection], T]
    ) -> None:
        try:
            self.conn = await dial()
            self._prepared = prepare(self.conn)
            self._settled.set()
            await self.conn.wait_closed()
        except Error as error:
            self._end(fresh(error))
        except BaseException:
            self._end(ClosedError("the connection is closed"))
            raise

    def _end(self, error: Error) -> None:
        self.error = self.error or error
        self._settled.set()
        if self.conn is not None:
            self.conn.abort()

    @property
    def is_usable(self) -> bool:
        return self.error is None and (self.conn is None or self.conn.is_connected)

    async def result(self) -> T:
        await self._settled.wait()
        if self.error is not None:
            raise fresh(self.error)
        return self._prepared

    def abort(self) -> None:
        self._end(ClosedError("the connection is closed"))
        self._stop()
