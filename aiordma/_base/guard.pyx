# cython: binding=True
"""Catching an exception that arrives between two statements.

A signal handler, such as one that calls `sys.exit`, can raise at any line of Python code, even at
the `try` that was meant to catch it. It cannot raise in compiled code, so the catching is here.
"""

import functools

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject

from aiordma._base.interruptions import is_expected

cdef extern from *:
    """
    /* A thread's context changes each time that a loop resumes a task or runs a callback. */
    #define this_thread() (PyThreadState_Get()->id)
    #define this_step() (PyThreadState_Get()->context_ver)
    #define thread_dict() (PyThreadState_Get()->dict)
    """
    PyObject *thread_dict()
    uint64_t this_thread()
    uint64_t this_step()


cdef inline object asyncio_run():
    """An object that stands for asyncio's current run in this thread, if Python keeps one.

    Python 3.11 makes a system call to name the running loop, which would add a tenth to an RPC.
    """
    cdef PyObject *found = NULL
    if thread_dict() != NULL:
        found = PyDict_GetItem(<object>thread_dict(), "__asyncio_running_event_loop__")
    return None if found == NULL else <object>found


@cython.final
@cython.binding(False)
cdef class Guard:
    """Protects the state of a driver's owner from other threads, and from interruptions.

    As a `with` block, it reports an interruption that passes through it, and lets it go on.
    """

    def __init__(self, driver):
        self.driver, self.loop, self.running_loop = driver, driver.identity, driver.running_loop

    cpdef int check_thread(self) except -1:
        """`Driver.check_thread` for hot paths: it asks only once in each step of a task."""
        if this_step() == self.checked_step and this_thread() == self.checked_thread:
            return 0
        if self.checked_run is None or asyncio_run() is not self.checked_run:
            if self.running_loop() is not self.loop:
                self.driver.check_thread()
                return 0
            self.checked_run = None if self.driver.is_trio else asyncio_run()
        self.checked_thread, self.checked_step = this_thread(), this_step()
        return 0

    cpdef int notice(self, error) except -1:
        """What leaving the `with` does, for an `except` clause."""
        if not is_expected(error):
            self.driver.interrupted(error)
        return 0

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        if error is not None:
            self.notice(error)


def run_callback(callback, on_error):
    """Call `callback`. What it raises goes to `on_error`, which may raise it again."""
    try:
        callback()
    except BaseException as error:
        on_error(error)


async def run_task(main, on_error):
    """As `run_callback`, for an async function."""
    try:
        await main()
    except BaseException as error:
        on_error(error)


async def within(scope, function, *arguments):
    """Await `function` inside a cancel scope. One that was never left would corrupt its task."""
    with scope:
        await function(*arguments)


def repeated_if_interrupted(clean_up):
    """Decorate an async clean-up that may run twice: after an interruption it runs once more."""

    @functools.wraps(clean_up)
    async def run(*arguments):
        try:
            await clean_up(*arguments)
        except BaseException as error:
            if not is_expected(error):
                await clean_up(*arguments)
            raise

    return run


def sure_exit(method):
    """Decorate an `__aexit__` that must take effect, whenever an interruption comes.

    Calling `__aexit__` only makes a coroutine, and Python may run a signal handler before it awaits
    that. If the coroutine is dropped unstarted, the object's `_exit_at_once()` is called instead.
    """
    repeated = repeated_if_interrupted(method)

    @functools.wraps(method)
    def __aexit__(self, *exception):
        return _Exit(self._exit_at_once, functools.partial(repeated, self, *exception))

    return __aexit__


@cython.final
@cython.binding(False)
cdef class _Exit:
    """A full coroutine, so that a program can hand it to another thread's loop."""

    cdef object if_dropped, start, coroutine

    def __init__(self, if_dropped, start):
        self.if_dropped, self.start = if_dropped, start

    cdef started(self):
        if self.coroutine is None:
            self.coroutine, self.start = self.start(), None
        return self.coroutine

    def __await__(self):
        return self.started().__await__()

    def send(self, value):
        return self.started().send(value)

    def throw(self, *exception):
        return self.started().throw(*exception)

    def close(self):
        if self.coroutine is not None:
            self.coroutine.close()

    def __del__(self):
        if self.coroutine is None:
            self.if_dropped()
