"""One blocking call: starting it on the loop thread, waiting for it, and cancelling it.

It is compiled, with the types in `_call.pxd`, because a signal handler cannot raise in compiled
code. Handlers run only where this file asks for them, so Ctrl-C never finds a call half handed
over, and never loses its result.
"""

import math
from asyncio import CancelledError, Task, TimerHandle
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from functools import partial
from time import monotonic
from typing import Any, NoReturn, Self

from .._base.errors import ClosedError
from .._base.interruptions import forget_locals
from .._base.timeouts import checked_timeout
from .._connection.addons import keep_current_streams
from ._gate import Errand, Gate

# What a timeout or an interruption does to a call.
CANCEL = 0  # it is cancelled, and may have had some effect
ALL_OR_NOTHING = 1  # the same, but if it raises it has had none
CLOSE = 2  # it goes on. The caller stops waiting at its timeout, or at a second interruption
FINISH = 3  # it goes on, and the caller waits

_FOREVER = math.inf
_FIRST_WAIT = 0.01  # seconds; see `Call.wait`


class Submission:
    """Given as a call's `timeout`, it makes the call settle `future` rather than block."""

    def __init__(self, future: Any, timeout: float | None) -> None:
        self.future, self.timeout = future, timeout


class Call(Errand):
    """Calls `function` on the loop thread, and awaits what it returns if that can be awaited.

    A public method ends with `return ....result`. That is a property because Python looks for
    signals after each call of compiled code, and not after reading an attribute.

    Args:
        then: Turns the outcome into the result, on the loop thread.
        leftovers: For a call that takes something. What an interrupted one took is kept here, and
            is the next one's result.
        uses_memory: Its GPU memory is to wait for the calling thread's CUDA stream.
        passes_timeout: `function` takes the timeout, and keeps it by itself.
    """

    def __init__(
        self,
        gate: Gate,
        function: Callable[..., Any],
        timeout: float | Submission | None = None,
        mode: int = CANCEL,
        *,
        then: Callable[[Any], Any] | None = None,
        leftovers: list[Any] | None = None,
        uses_memory: bool = False,
        passes_timeout: bool = False,
    ) -> None:
        seconds = self.set_up(gate, function, timeout, mode)
        self.then, self.leftovers, self.uses_memory = then, leftovers, uses_memory
        if passes_timeout:
            self.function: Any = partial(function, timeout=seconds)
            self.timeout = _FOREVER

    def set_up(self, gate: Gate, function: Any, timeout: Any, mode: int) -> float | None:
        """What every kind of call begins with. Returns the timeout in seconds."""
        self.gate, self.mode = gate, mode
        self.function = function
        self.future: Any = None
        self.context: Context | None = None
        self.task: Task[None] | None = None
        self.timer: TimerHandle | None = None
        self.value: Any = None
        self.error: BaseException | None = None
        self.then = self.leftovers = None
        self.has_started = self.has_ended = self.is_cancelled = self.timed_out = False
        self.uses_memory = False
        if type(timeout) is Submission:
            submission = timeout
            self.future, timeout = submission.future, submission.timeout
        seconds = None if timeout is None else checked_timeout(timeout)
        self.timeout = _FOREVER if seconds is None or mode == FINISH else seconds
        return seconds

    # In the calling thread.

    @property
    def result(self) -> Any:
        gate = self.gate
        if gate.has_ended():
            if self.mode == CLOSE and self.future is None:
                return None
            raise ClosedError(
                "it belongs to the parent process; a forked child must open its own"
                if gate.inherited
                else "the interpreter is shutting down"
            )
        if (future := self.future) is not None:
            future._call = self
            self.hand_over()
            return future
        if not gate.holds_the_loop():
            return self.run()
        if not gate.in_main_thread():
            raise RuntimeError(
                "a blocking call cannot be made on aiordma's loop thread, as from an async "
                "handler, a hook or a future's callback; use sync.submit, or another thread"
            )
        gate.leave()  # a signal handler or a hook is calling, while a message is being encoded
        try:
            return self.run()
        finally:
            gate.enter(True)

    def run(self) -> Any:
        gets_signals = self.gate.in_main_thread()
        interruption = self.run_signal_handlers() if self.mode < CLOSE else None
        if interruption is not None:
            raise interruption
        self.try_here(gets_signals)
        if not self.has_ended:
            self.expect_to_sleep()
            if not self.has_started:
                self.hand_over()
            interruption = self.wait(gets_signals)
        if interruption is None and self.leftovers is not None:
            interruption = self.run_signal_handlers()
        value, error, self.value, self.error = self.value, self.error, None, None
        if interruption is None:
            if not self.has_ended:
                raise TimeoutError(f"it did not end within {self.timeout:g} s, and goes on")
            if error is not None:
                raise error
            return value
        if self.has_ended and error is None:
            if self.leftovers is not None:
                self.give_back(value)
            elif self.mode == ALL_OR_NOTHING:
                self.postpone(interruption)  # as if the signal had come a moment later
                return value
        raise interruption

    def try_here(self, gets_signals: bool) -> None:
        """Start or finish it without the loop thread, if that can be done."""

    def give_back(self, value: Any) -> None:
        assert self.leftovers is not None
        self.leftovers.insert(0, value)

    def hand_over(self) -> None:
        self.context = copy_context()
        if self.uses_memory:
            self.context.run(keep_current_streams)
        self.gate.post(self)

    def wait(self, gets_signals: bool) -> BaseException | None:
        """Wait for its end, cancelling it if need be. Returns what a signal handler raised."""
        deadline = _FOREVER if self.timeout == _FOREVER else monotonic() + self.timeout
        # A signal that came just before a wait does not end it, so the first is short. A call that
        # cannot be undone sits that one out: it usually ends, and the handler then runs after it.
        is_first, interruption = gets_signals, None
        can_be_undone = self.mode == CANCEL or self.leftovers is not None
        while not self.has_ended:
            seconds = deadline if deadline == _FOREVER else max(deadline - monotonic(), 0.0)
            seconds = min(seconds, _FIRST_WAIT) if is_first else seconds
            self.sleep(seconds, can_be_undone or not is_first)
            is_first = False
            if self.has_ended:
                break
            if (raised := self.run_signal_handlers()) is not None:
                if self.mode == CLOSE and interruption is not None:
                    break
                interruption = interruption or raised
                self.cancel()
            elif monotonic() >= deadline:
                if self.mode == CLOSE:
                    break
                deadline, is_first = _FOREVER, gets_signals
                self.expire()
        return interruption

    # In any thread.

    def cancel(self) -> bool:
        """Ask for it to be cancelled. Returns False for a call that goes on regardless."""
        if self.mode >= CLOSE or self.gate.has_ended():
            return False
        if not self.is_cancelled:
            self.is_cancelled = True
            self.gate.post(self)
        return not self.gate.holds_the_loop()

    def expire(self) -> None:
        self.timed_out = not self.is_cancelled
        self.cancel()

    # On the loop thread.

    def arrived(self) -> None:
        """The first time it is to start, and the second to be cancelled."""
        if not self.has_started:
            self.has_started = True
            if self.future is not None and self.timeout != _FOREVER:
                self.timer = self.gate.loop.call_later(self.timeout, self.expire)
            self.start()
        elif not self.has_ended:
            self.stop()

    def start(self) -> None:
        function, self.function = self.function, None
        if self.leftovers:
            return self.end(self.leftovers.pop(0), None)
        assert self.context is not None
        try:
            outcome = self.context.run(function)
        except BaseException as error:
            function = None
            return self.end(None, error)
        if hasattr(type(outcome), "__await__"):
            self.task = Task(self.attend([outcome]), loop=self.gate.loop, context=self.context)
            self.gate.tasks.add(self.task)
        else:
            self.succeed(outcome)

    async def attend(self, awaitable: list[Awaitable[Any]]) -> None:
        """`awaitable` holds the caller's memory, so nothing here may outlast it."""
        try:
            self.succeed(await awaitable.pop())
        except BaseException as error:
            self.end(None, error)

    def stop(self) -> None:
        assert self.task is not None
        # Behind the task's first step, so that even a timeout of 0 gives it one try.
        self.gate.loop.call_soon(self.task.cancel)

    def succeed(self, outcome: Any) -> None:
        self.end(outcome if self.then is None else self.then(outcome), None)

    def end(self, value: Any, error: BaseException | None) -> None:
        if error is not None:
            forget_locals(error)
            if self.timed_out and isinstance(error, CancelledError):
                error = TimeoutError(
                    f"the call did not end within its timeout ({self.timeout:g} s)"
                )
        if self.task is not None:
            self.gate.tasks.discard(self.task)
        self.task = self.context = self.then = None
        self.has_ended = True
        if self.future is not None:
            if self.timer is not None:
                self.timer.cancel()
            future, self.future, self.timer = self.future, None, None
            future._settle(value, error)
        else:
            self.value, self.error = value, error
            self.gate.wake_caller(self)


class Resource:
    """A twin that `with` closes. No signal handler can keep `__exit__` from starting."""

    _gate: Gate
    _inner: Any = None
    _exit_mode = CLOSE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        # The program's exception stays in its thread: the loop would take Ctrl-C for its own.
        cause = (None, None) if kind is None else (CancelledError, CancelledError())
        if not self._gate.has_ended():
            leave = partial(self._inner.__aexit__, *cause, None)
            Call(self._gate, leave, None, self._exit_mode).result  # noqa: B018

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled; share it instead")

    def __repr__(self) -> str:
        return f"<blocking {self._inner!r}>"
