"""Telling the exceptions that a call is written for from those that interrupt it.

An *interruption* is an exception that a signal handler raises between two statements. It can leave
any state half changed, so the connection that it hits is broken rather than trusted.
"""

import asyncio
import sys
import traceback
from contextlib import suppress
from types import FrameType

from .errors import Error, WrongLoopError


def is_cancellation(error: BaseException) -> bool:
    """Whether it is asyncio's or trio's cancellation, or a group of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    trio_cancelled = getattr(sys.modules.get("trio"), "Cancelled", ())
    return isinstance(error, (asyncio.CancelledError, trio_cancelled))


def is_expected(error: BaseException) -> bool:
    """Whether aiordma raised it, or it arrived at an `await`, where all state is consistent."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_expected, error.exceptions))
    if isinstance(error, KeyboardInterrupt):
        # trio keeps Ctrl-C out of the library, and raises it at the next `await` itself.
        return bool(frames := _frames(error)) and _is_in(frames[-1], "trio")
    return isinstance(error, Error | WrongLoopError | GeneratorExit) or is_cancellation(error)


def forget_locals(error: BaseException) -> None:
    """Clear the variables of the library's frames in a traceback.

    They hold views of the caller's memory, which could not be closed or resized for as long as
    the exception lived.
    """
    ours: set[FrameType] = set()
    link: BaseException | None = error
    # An earlier exception belongs to this call if it was caught in one of this call's frames.
    while link is not None and (frames := _frames(link)) and (link is error or frames[0] in ours):
        ours.update(frame for frame in frames if _is_in(frame, "aiordma"))
        link = link.__context__
    for frame in ours:
        with suppress(RuntimeError):  # the outermost is still running
            frame.clear()


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_in(frame: FrameType, package: str) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == package
