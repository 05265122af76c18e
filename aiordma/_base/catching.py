# cython: binding=True
"""Catching an exception that arrives between two statements of a callback, task or clean-up.

A signal handler, such as one that calls `sys.exit`, can raise at any line of Python code, even at
the `try` that was meant to catch it. It cannot raise in compiled code, so this file is compiled.
"""

import functools
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from .interruptions import is_expected

_OnError = Callable[[BaseException], object]
_CleanUp = TypeVar("_CleanUp", bound=Callable[..., Awaitable[None]])
_Exiting = Coroutine[Any, Any, None]


def run_callback(callback: Callable[[], object], on_error: _OnError) -> None:
    """Call `callback`. What it raises goes to `on_error`, which may raise it again."""
    try:
        callback()
    except BaseException as error:
        on_error(error)


async def run_task(main: Callable[[], Awaitable[object]], on_error: _OnError) -> None:
    """As `run_callback`, for an async function."""
    try:
        await main()
    except BaseException as error:
        on_error(error)


async def within(
    scope: AbstractContextManager[object],
    function: Callable[..., Awaitable[object]],
    *arguments: object,
) -> None:
    """Await `function` inside a cancel scope. One that was never left would corrupt its task."""
    with scope:
        await function(*arguments)


def repeated_if_interrupted(clean_up: _CleanUp) -> _CleanUp:
    """Decorate an async clean-up that may run twice: after an interruption it runs once more."""

    @functools.wraps(clean_up)
    async def run(*arguments: object) -> None:
        try:
            await clean_up(*arguments)
        except BaseException as error:
            if not is_expected(error):
                await clean_up(*arguments)
            raise

    return cast(_CleanUp, run)


def sure_exit(method: _CleanUp) -> _CleanUp:
    """Decorate an `__aexit__` that must take effect, whenever an interruption comes.

    Calling `__aexit__` only makes a coroutine, and Python may run a signal handler before it awaits
    that. If the coroutine is dropped unstarted, the object's `_exit_at_once()` is called instead.
    """
    repeated = cast(Callable[..., _Exiting], repeated_if_interrupted(method))

    @functools.wraps(method)
    def __aexit__(self: Any, *exception: object) -> "_Exit":
        return _Exit(self._exit_at_once, functools.partial(repeated, self, *exception))

    return cast(_CleanUp, __aexit__)


class _Exit:
    """A full coroutine, so that a program can hand it to another thread's loop."""

    def __init__(self, if_dropped: Callable[[], object], start: Callable[[], _Exiting]) -> None:
        self._if_dropped, self._start = if_dropped, start
        self._coroutine: _Exiting | None = None

    def _started(self) -> _Exiting:
        if self._coroutine is None:
            self._coroutine = self._start()
            self._start = None  # type: ignore[assignment]  # it holds the block's exception
        return self._coroutine

    def __await__(self) -> Generator[Any, None, None]:
        return self._started().__await__()

    def send(self, value: object) -> object:
        return self._started().send(value)

    def throw(self, *exception: Any) -> object:
        return self._started().throw(*exception)

    def close(self) -> None:
        if self._coroutine is not None:
            self._coroutine.close()

    def __del__(self) -> None:
        if self._coroutine is None:
            self._if_dropped()
