"""A pytest plugin that makes a test which hangs fail alone, with its stack.

When its time is up, three things are tried in turn, a few seconds apart:

1. A coroutine is cancelled. Raising inside its loop would show only the loop's own stack, and leave
   the test running while its fixtures are torn down.
2. pytest-timeout raises in the main thread, which ends an ordinary test.
3. Compiled code, or a clean-up that hangs too, lets no exception out. So the process prints every
   thread's stack and exits, and pytest-xdist goes on in a new one.
"""

import faulthandler
import functools
import inspect
import os

import anyio
import pytest
import pytest_timeout

_GRACE_SECONDS = 3
_STDERR = pytest.StashKey[int]()
_SETTINGS = pytest.StashKey[pytest_timeout.Settings]()


def pytest_configure(config):
    config.stash[_STDERR] = fd = os.dup(2)  # the real one, which tests' capturing will hide
    config.add_cleanup(lambda: os.close(fd))


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item, settings):
    """Time each phase instead. To raise between them, as a report is written, would end the run."""
    item.stash[_SETTINGS] = settings
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if _SETTINGS not in item.stash:
        return (yield)
    settings, stderr = item.stash[_SETTINGS], item.config.stash[_STDERR]
    raise_after = settings.timeout + _GRACE_SECONDS
    pytest_timeout.pytest_timeout_set_timer(item, settings._replace(timeout=raise_after))
    faulthandler.dump_traceback_later(raise_after + _GRACE_SECONDS, exit=True, file=stderr)
    try:
        return (yield)
    finally:
        pytest_timeout.pytest_timeout_cancel_timer(item)
        faulthandler.cancel_dump_traceback_later()


pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test, settings = pyfuncitem.obj, pyfuncitem.stash.get(_SETTINGS, None)

    @functools.wraps(test)
    async def cancelled_if_late(**fixtures):
        with anyio.move_on_after(settings.timeout) as scope:
            try:
                await test(**fixtures)
            except BaseException as stack:  # from a task group of trio's, it is a group
                if scope.cancel_called:
                    raise TimeoutError(f"the test hung for {settings.timeout:g} s") from stack
                raise

    if settings and inspect.iscoroutinefunction(test):
        pyfuncitem.obj = cancelled_if_late
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test
