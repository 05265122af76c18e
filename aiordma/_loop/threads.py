"""Running a call that would block the loop, such as pinning memory, in a thread."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .._base.workers import run_in_thread
from .driver import Driver
from .signals import Flag
from .waiting import despite_cancellation

T = TypeVar("T")


def call_off_loop(
    driver: Driver,
    job: Callable[[], T],
    done: Callable[[T | Exception], object],
    abandon: Callable[[T | Exception], object] | None = None,
) -> None:
    """Start `job`. `done` is called on the loop with its result, or with what it raised.

    If the loop has ended by then, `abandon` is given that instead, in any thread.
    """

    def run() -> None:
        outcome: T | Exception
        try:
            outcome = job()
        except Exception as error:
            outcome = error
        if abandon is None:
            driver.call_from_thread(partial(done, outcome))
        else:
            driver.call_from_thread_or(partial(done, outcome), partial(abandon, outcome))

    run_in_thread(run)


async def off_loop(
    driver: Driver,
    job: Callable[[], T],
    undo: Callable[[T], object] | None = None,
    *,
    to_the_end: bool = False,
) -> T:
    """Wait for `job`. If this is cancelled, the job goes on, and its result is given to `undo`.

    Args:
        to_the_end: Even if cancelled, wait for it, as when it uses the caller's files or buffers.
    """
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

    call_off_loop(driver, job, done, abandon if undo else None)
    try:
        await finished.wait()
    except BaseException:
        wanted = False
        if outcomes:
            done(outcomes.pop())
        elif to_the_end:
            await despite_cancellation(finished.wait)
        raise
    if isinstance(outcome := outcomes.pop(), Exception):
        raise outcome
    return outcome
