"""Keeping other threads, and exceptions from signal handlers, from harming a connection's state.

A handler can raise at any line of Python code, even at the `try` that was meant to catch it. It
cannot raise in compiled code.

Two private parts of CPython make the check of the thread cheap. Without `context_ver`, a small
message takes nearly twice as long on trio. Without asyncio's entry in the thread's dict, an RPC
takes over a tenth longer on Python 3.11. tests/base/test_private_parts.py fails if either changes.
"""

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject

from aiordma._base.interruptions import is_expected

cdef extern from *:
    """
    /* A thread's context changes each time that a loop resumes a task or runs a callback. */
    #define step_of(thread) ((thread)->context_ver)
    """
    ctypedef struct PyThreadState
    PyThreadState *PyThreadState_Get()
    PyObject *PyThreadState_GetDict()
    uint64_t PyThreadState_GetID(PyThreadState *)
    uint64_t step_of(PyThreadState *)


cdef inline object asyncio_run():
    """An object that stands for asyncio's current run in this thread, if Python keeps one.

    Python 3.11 makes a system call to name the running loop.
    """
    cdef PyObject *found = PyThreadState_GetDict()
    if found != NULL:
        found = PyDict_GetItem(<object>found, "__asyncio_running_event_loop__")
    return None if found == NULL else <object>found


@cython.final
cdef class Guard:
    """Protects the state of a driver's owner from other threads, and from interruptions.

    As a `with` block, it reports an interruption that passes through it, and lets it go on.
    """

    def __init__(self, driver):
        self.driver, self.loop, self.running_loop = driver, driver.identity, driver.running_loop

    cpdef int check_thread(self) except -1:
        """`Driver.check_thread` for hot paths: it asks only once in each step of a task."""
        cdef PyThreadState *thread = PyThreadState_Get()
        cdef uint64_t thread_id = PyThreadState_GetID(thread)
        if step_of(thread) == self.checked_step and thread_id == self.checked_thread:
            return 0
        if self.checked_run is None or asyncio_run() is not self.checked_run:
            try:
                running = self.running_loop()
            except RuntimeError:
                running = None
            if running is not self.loop:
                self.driver.check_thread()
                return 0
            self.checked_run = None if self.driver.is_trio else asyncio_run()
        self.checked_thread, self.checked_step = thread_id, step_of(thread)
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
