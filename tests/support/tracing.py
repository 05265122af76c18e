"""Raising at each line of the library in turn, as a signal handler can at any."""

import asyncio
import linecache
import os
import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import anyio
import structlog.testing

import aiordma
from aiordma._loop import current_driver

from . import strict_card
from .helpers import SLOW

LIBRARY = os.path.dirname(aiordma.__file__) + os.sep
VISITS = int(os.environ.get("AIORDMA_TEST_VISITS", 1))  # how many passes through each line to try


class Interruption(BaseException):
    """Like `SystemExit`, but it leaves the loop running, so that the damage can be seen."""


class Alarm(Interruption, TimeoutError):
    """One that an `except OSError` or `except Exception` would catch."""


def _interrupt():
    raise Alarm if os.environ.get("AIORDMA_TEST_ALARM") else Interruption


class Lines:
    """Each `with lines.next()` raises at one place that has not been tried, until none is left."""

    def __init__(self, past_exits, strike=_interrupt):
        self.strike = strike
        self.past_exits = past_exits
        self.tried = set()
        self.struck = self._spared = 0
        self.exhausted = False
        self.place = None
        self.earlier_places = []

    def _is_fair(self, frame):
        """At a `with` or `try`, a trace function can raise past an `__exit__`, as no signal can.

        The core survives even that, but neither a lock nor a task group does.
        """
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if "with " in text or text == "try:":
            return self.past_exits and "_lock" not in text and not _in_finalizer(frame)
        return not _in_finalizer(frame)

    def _is_in_our_share(self, line):
        """Runs share the lines out by number. That alone could leave a small share with none."""
        share, shares = _share()
        self._spared += 1
        return line[1] % shares == share or self._spared > shares + 10

    def check_that_enough_were_struck(self):
        assert len(self.tried) > 50
        assert self.struck >= len(self.tried) / 4 / _share()[1], (self.struck, len(self.tried))

    @contextmanager
    def next(self):
        visits, self.place = Counter(), None

        def on_line(frame, event, argument):
            if event == "line" and self.place is None:
                # With the instruction, since leaving a `with` comes back to its first line.
                line = frame.f_code.co_filename.removeprefix(LIBRARY), frame.f_lineno, frame.f_lasti
                visits[line] += 1
                if visits[line] <= VISITS and (line, visits[line]) not in self.tried:
                    self.tried.add((line, visits[line]))
                    if self._is_fair(frame) and self._is_in_our_share(line):
                        self.place, self._spared = (line, visits[line]), 0
                        self.struck += 1
                        self.strike()
            return on_line

        def on_call(frame, event, argument):
            return on_line if frame.f_code.co_filename.startswith(LIBRARY) else None

        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            with anyio.fail_after(100 if SLOW else 20):
                yield
        except BaseException as error:
            error.add_note(f"after an interruption at {self.place}")
            error.add_note(f"the connections before had theirs at {self.earlier_places[-5:]}")
            raise
        finally:
            sys.settrace(before)
        self.earlier_places.append(self.place)
        self.exhausted = self.place is None


def _share():
    """Where connecting is slow, a run takes only some lines: AIORDMA_TEST_LINES=1/3 is a third."""
    return tuple(map(int, os.environ.get("AIORDMA_TEST_LINES", "0/1").split("/")))


def _in_finalizer(frame):
    """Python itself drops what is raised there."""
    while frame is not None:
        if frame.f_code.co_name == "__del__" or frame.f_globals["__name__"] == "weakref":
            return True
        frame = frame.f_back
    return False


@contextmanager
def _stale_watches():
    """Gives a function that lists the closed file descriptors which the loop still watches.

    asyncio would never wake whoever next got such a number, in aiordma or in the program.
    """
    kind, standing = type(current_driver()), []
    watch = kind.watch

    def recorded(driver, fd, *arguments, **keywords):
        before = set(driver._watches)
        try:
            return watch(driver, fd, *arguments, **keywords)
        finally:
            standing.extend((driver, end, fd) for end in driver._watches - before)

    def stale():
        standing[:] = [(driver, end, fd) for driver, end, fd in standing if end in driver._watches]
        return [fd for _, _, fd in standing if not os.path.lexists(f"/proc/self/fd/{fd}")]

    with mock.patch.object(kind, "watch", recorded):
        yield stale


async def at_each_line(scenario, past_exits=True, **settings):
    """Run `scenario(near, far, lines)` on new connections, until every line has raised."""
    reported, lines, config = [], Lines(past_exits), aiordma.Config(**settings)
    if (loop := asyncio._get_running_loop()) is not None:
        loop.set_exception_handler(lambda _, context: reported.append(context.get("exception")))
    with structlog.testing.capture_logs() as logs, _stale_watches() as stale:
        async with aiordma.listen(port=0, config=config) as listener:
            while not lines.exhausted:
                near = await aiordma.connect("127.0.0.1", listener.port, config=config)
                far = await listener.accept()
                await scenario(near, far, lines)
                near.abort()
                far.abort()
                assert not stale(), f"after an interruption at {lines.place}"
    reported += [entry.get("exc_info") for entry in logs if entry["log_level"] == "error"]
    assert all(map(_is_interruption, reported)), [e for e in reported if not _is_interruption(e)]
    # What was being made or destroyed is leaked, and a card then refuses to free what it rests on.
    leaks = {"a CQ in use was destroyed", "a device in use was closed"}
    assert set(strict_card.violations) <= leaks, strict_card.violations
    lines.check_that_enough_were_struck()


def _is_interruption(error):
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_interruption, error.exceptions))
    return isinstance(error, Interruption)


async def despite_interruption(call, *arguments):
    """As a program that catches the exception, and tries again."""
    try:
        return await call(*arguments)
    except Interruption:
        return await call(*arguments)
