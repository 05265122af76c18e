"""Choosing the driver for the event loop that is running, without importing trio needlessly."""

import sys
from asyncio import CancelledError

import anyio

from .asyncio import AsyncioDriver
from .driver import Driver


def current_driver() -> Driver:
    """A new driver for the running loop."""
    if "trio" in sys.modules and anyio.get_cancelled_exc_class() is not CancelledError:
        from .trio import TrioDriver

        return TrioDriver()
    return AsyncioDriver()
