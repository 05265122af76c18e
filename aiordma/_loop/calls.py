"""What surrounds each public async method: a check of the thread, and clean-up after an error."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from .driver import Driver

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


def public_call(method: F) -> F:
    """Decorate an async method of an object that has a `_driver`, or will once it is entered.

    It is refused on the wrong thread or loop, and `Driver.call_failed` follows any exception.
    """

    @functools.wraps(method)
    async def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        driver: Driver | None = self._driver
        try:
            if driver is not None:
                driver.guard.check_thread()
            return await method(self, *arguments, **keywords)
        except BaseException as error:
            del arguments, keywords
            if driver is not None:
                await driver.call_failed(error)
            raise

    return cast(F, call)
