"""`submit`: starting a blocking call without waiting for it."""

import asyncio
import concurrent.futures
import inspect
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from ._call import Call, Submission
from ._thread import loop_thread

P = ParamSpec("P")
T = TypeVar("T")


class _Future(concurrent.futures.Future[Any]):
    """It counts as pending until its call has ended, so that it can be cancelled until then."""

    _call: Call | None = None

    def cancel(self) -> bool:
        """Cancel the call, and wait until it is done with its memory. False if it ended first."""
        if (call := self._call) is not None and call.cancel():
            concurrent.futures.wait([self])
        return self.cancelled()

    def _settle(self, value: object, error: BaseException | None) -> None:
        self._call = None
        if error is None:
            self.set_result(value)
        elif isinstance(error, asyncio.CancelledError):
            super().cancel()
            self.set_running_or_notify_cancel()
        else:
            self.set_exception(error)


@overload
def submit(
    call: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
) -> concurrent.futures.Future[T]: ...
@overload
def submit(
    call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> concurrent.futures.Future[T]: ...
def submit(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Start `call(*args, **kwargs)` on the loop thread, and return at once.

    The call's memory is the caller's again once the future is done. `cancel` cancels the call, and
    waits for that. Sends on one queue go in the order in which they were submitted. The future's
    callbacks run on the loop thread, so they must not block.

    Args:
        call: Any call of `aiordma.sync` that can wait, or an async function such as `Buffer.pin`.
    """
    while isinstance(call, partial):
        call, args, kwargs = call.func, call.args + args, call.keywords | kwargs
    future = _Future()
    if inspect.iscoroutinefunction(call):
        submission: Any = Submission(future, None)
        call = partial(call, *args, **kwargs)
        Call(loop_thread(), call, submission, uses_memory=True).result  # noqa: B018
        return future
    is_ours = str(getattr(call, "__module__", "")).startswith(f"{__package__}.")
    if (
        is_ours
        and "timeout" in (getattr(call, "__kwdefaults__", None) or ())
        and not inspect.isgeneratorfunction(call)
    ):
        kwargs["timeout"] = Submission(future, kwargs.get("timeout"))
        if call(*args, **kwargs) is future:
            return future
    raise TypeError(
        "submit takes a call of aiordma.sync that can wait, such as conn.write, or an async "
        f"function, not {call!r}; other work needs a thread of its own"
    )
