"""Running a call that would block the loop in a thread, and getting its outcome back."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from .._base.workers import OwnThread, Workers, run_in_thread
from .current import current_driver
from .driver import Driver, nothing
from .signals import Flag
from .waiting import despite_cancellation

T = TypeVar("T")


def call_off_loop(
    driver: Driver,
    job: Callable[[], T],
    done: Callable[[T | Exception], object],
    abandon: Callable[[T | Exception], object] | None = None,
    thread: OwnThread | Workers | None = None,
) -> None:
    """Start `job`. `done` is called on the loop with its result, or with what it raised.

    Args:
        abandon: Is given that instead, in any thread, if the loop has ended by then.
        thread: Where it runs. By default, in any shared worker, with the caller's context.
    """

    def run() -> None:
        outcome: T | Exception
        try:
            outcome = job()
        except BaseException as error:
            # SystemExit would end the loop, and StopIteration cannot cross a coroutine.
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                outcome = error
            else:
                outcome = RuntimeError(repr(error))
        if abandon is None:
            driver.call_from_thread(partial(done, outcome))
        else:
            driver.call_from_thread_or(partial(done, outcome), partial(abandon, outcome))

    if thread is None:
        run_in_thread(partial(copy_context().run, run))
    else:
        thread.run(run)


async def off_loop(
    job: Callable[[], T],
    undo: Callable[[T], object] | None = None,
    *,
    to_the_end: bool = False,
    cut_short: Callable[[], object] = nothing,
    thread: OwnThread | Workers | None = None,
    driver: Driver | None = None,
) -> T:
    """Wait for `job`. If this is cancelled, the job goes on, and its result is given to `undo`.

    Args:
        to_the_end: Even if cancelled, wait for it, as when it uses the caller's files or memory.
        cut_short: Is called first in that case, to have a long job end early.
        driver: That of the connection which the job is for, whose failure then ends the wait.
    """
    driver = driver or current_driver()
    outcomes: list[T | Exception] = []
    finished, wanted = Flag(driver), True

    def abandon(outcome: T | Exception) -> None:
        if undo is not None and not isinstance(outcome, Exception):
            undo(outcome)

    def done(outcome: T | Exception) -> None:
        if wanted:
            outcomes.append(outcome)
        else:
            abandon(outcome)
        finished.set()

    call_off_loop(driver, job, done, abandon if undo else None, thread)
    try:
        await finished.wait()
    except BaseException:
        wanted = False
        if outcomes:
            done(outcomes.pop())
        elif to_the_end:
            cut_short()
            await despite_cancellation(finished.wait)
        raise
    if isinstance(outcome := outcomes.pop(), Exception):
        raise outcome
    return outcome
