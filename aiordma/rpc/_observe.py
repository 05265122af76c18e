"""The hook by which `aiordma.telemetry` sees calls. With no observer, a call only tests a list."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Literal

import aiordma

from .._loop import is_cancellation

Side = Literal["client", "server"]

# The method's name is always one that this program has defined, never a peer's word. The dict goes
# from client to server with the call. A call for which a pool has no worker has no connection.
Observer = Callable[
    [Side, str, aiordma.Connection | None, dict[str, str]], AbstractContextManager[object]
]

observers: list[Observer] = []


@contextmanager
def observed(
    side: Side,
    method: str,
    conn: aiordma.Connection | None,
    trace: dict[str, str],
    is_satisfied: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """A cancellation is no failure if the caller `is_satisfied`, or the method is an add-on's.

    The add-ons keep streams open for as long as they run, and end them by cancelling.
    """
    with ExitStack() as stack:
        for observer in tuple(observers):
            stack.enter_context(observer(side, method, conn, trace))
        try:
            yield
        except BaseException as error:
            if is_cancellation(error) and (method.startswith("aiordma.") or is_satisfied()):
                stack.close()
            raise
