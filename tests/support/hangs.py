"""A pytest plugin that makes a test which hangs fail alone, with its stack.

pytest-timeout raises in the main thread, which ends an ordinary test. Two kinds need more:

- A coroutine is cancelled a little earlier. Raising inside its loop would show only the loop's own
  stack, and leave the test running while its fixtures are torn down.
- Compiled code, or a clean-up that hangs too, lets no exception out. So a little later the process
  prints every thread's stack and exits, and pytest-xdist goes on in a new one.
"""

import faulthandler
import functools
import inspect
import os

import anyio
import pytest

_EARLIER, _LATER = 0.9, 1.25  # times the test's timeout
_STDERR = pytest.StashKey[int]()
_TIMEOUT = pytest.StashKey[float]()


def pytest_configure(config):
    config.stash[_STDERR] = fd = os.dup(2)  # the real one, which tests' capturing will hide
    config.add_cleanup(lambda: os.close(fd))


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item, settings):
    item.stash[_TIMEOUT] = settings.timeout
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if not (timeout := item.stash.get(_TIMEOUT, 0)):
        return (yield)
    faulthandler.dump_traceback_later(_LATER * timeout, exit=True, file=item.config.stash[_STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


# Each phase has its own time, since pytest stops every timer when one of them fails.
pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test, timeout = pyfuncitem.obj, pyfuncitem.stash.get(_TIMEOUT, 0)

    @functools.wraps(test)
    async def cancelled_if_late(**fixtures):
        with anyio.move_on_after(_EARLIER * timeout) as scope:
            try:
                await test(**fixtures)
            except BaseException as stack:  # from a task group of trio's, it is a group
                if scope.cancel_called:
                    raise TimeoutError(f"the test hung for {_EARLIER * timeout:g} s") from stack
                raise

    if timeout and inspect.iscoroutinefunction(test):
        pyfuncitem.obj = cancelled_if_late
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test
