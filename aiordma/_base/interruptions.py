"""Telling the exceptions that a call is written for from those that interrupt it.

An *interruption* is an exception that a signal handler raises between two statements. It can leave
any state half changed, so the connection that it hits is broken rather than trusted.
"""

import asyncio
import sys
import traceback
from contextlib import suppress
from inspect import CO_VARARGS
from types import FrameType

from .errors import Error, WrongLoopError
from .raw import is_resumable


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


def raise_if_from_signal(error: BaseException) -> None:
    """For an `except` that would take a handler's `TimeoutError`, say, for an error of its own.

    A signal handler is known by its arguments: it is given the frame from which it is called.
    """
    for raised in (error, error.__cause__):  # msgspec wraps what is raised in its hooks
        if raised is not None and any(map(_is_given_its_caller, _frames(raised))):
            raise raised


def _is_given_its_caller(frame: FrameType) -> bool:
    code, caller = frame.f_code, frame.f_back
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
    # Not this library's frames, whose variables `f_locals` would keep alive.
    if caller is None or not count or _is_in(frame, "aiordma"):
        return False
    given = [frame.f_locals.get(name) for name in code.co_varnames[:count]]
    rest = given[-1] if type(given[-1]) is tuple else ()
    return any(value is caller for value in (*given, *rest))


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
        # Clearing would close a coroutine, such as that of another call with the same exception.
        if not is_resumable(frame):
            with suppress(RuntimeError):  # the outermost may still be running
                frame.clear()


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_in(frame: FrameType, package: str) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == package
