"""Getting a driver."""

import sys
from asyncio import CancelledError
from typing import Protocol

import anyio

from .asyncio import AsyncioDriver
from .ctrl_c import protect_library
from .driver import Driver


def current_driver() -> Driver:
    """A new driver for the running loop."""
    if "trio" in sys.modules and anyio.get_cancelled_exc_class() is not CancelledError:
        from .trio import TrioDriver

        return TrioDriver()
    return AsyncioDriver()


class _Driven(Protocol):
    _driver: Driver


def driver_of(connection: _Driven) -> Driver:
    """A connection's own driver, for what is built on it. An interruption then breaks both."""
    if connection._driver.is_trio:
        protect_library(sys.modules["trio"])  # the caller's module may be newer than the driver
    return connection._driver
