"""One blocking call: starting it on the loop thread, waiting for it, and cancelling it.

It is compiled because a signal handler cannot raise in compiled code. Handlers run only where this
file asks for them, so Ctrl-C never finds a call half handed over, and never loses its result.
"""

from asyncio import CancelledError, _get_running_loop, _set_running_loop
from contextvars import copy_context
from functools import partial
from sys import is_finalizing

cimport cython
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.math cimport INFINITY, ceil
from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport write

from aiordma._base.errors import ClosedError, QueueEmpty
from aiordma._base.interruptions import forget_locals
from aiordma._base.timeouts import checked_timeout
from aiordma._connection.addons import EMPTY, keep_current_streams

cdef extern from "Python.h":
    ctypedef void *PyThread_type_lock
    enum: PY_LOCK_ACQUIRED
    PyThread_type_lock PyThread_allocate_lock()
    void PyThread_free_lock(PyThread_type_lock)
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int intr) nogil
    void PyThread_release_lock(PyThread_type_lock) nogil
    unsigned long PyThread_get_thread_ident()
    int Py_AddPendingCall(int (*)(void *) except -1, void *)

# What a timeout or an interruption does to a call.
cdef enum:
    _CANCEL
    _ALL_OR_NOTHING
    _CLOSE
    _FINISH

CANCEL = _CANCEL  # it is cancelled, and may have had some effect
ALL_OR_NOTHING = _ALL_OR_NOTHING  # the same, but if it raises it has had none
CLOSE = _CLOSE  # it goes on. The caller stops waiting at its timeout, or at a second interruption
FINISH = _FINISH  # it goes on, and the caller waits

cdef double FIRST_WAIT = 0.01  # seconds; see `Call.wait`


cdef PyThread_type_lock new_held_lock() except NULL:
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if lock == NULL:
        raise MemoryError
    PyThread_acquire_lock_timed(lock, 0, 0)
    return lock


cdef inline double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef int raise_postponed(void *pointer) except -1:
    error = <object>pointer
    Py_DECREF(error)
    raise error


cdef postpone(error):
    """Have Python raise `error` where it would next run a signal handler."""
    Py_INCREF(error)
    if Py_AddPendingCall(raise_postponed, <void *>error):
        raise_postponed(<void *>error)


def keep_for_good(thing):
    """Never free `thing`, even while the interpreter shuts down."""
    Py_INCREF(thing)


include "_gate.pxi"


@cython.final
cdef class Submission:
    """Given as a call's `timeout`, it makes the call settle `future` rather than block."""

    cdef object future, timeout

    def __init__(self, future, timeout):
        self.future, self.timeout = future, timeout


cdef class Call:
    """Calls `function` on the loop thread, and awaits what it returns if that can be awaited.

    A public method ends with `return Call(...).result`. That is a property because Python looks for
    signals after each call of compiled code, and not after reading an attribute.

    Args:
        then: Turns the outcome into the result, on the loop thread.
        leftovers: For a call that takes something. What an interrupted one took is kept here, and
            is the next one's result.
        uses_memory: Its GPU memory is to wait for the calling thread's CUDA stream.
        passes_timeout: `function` takes the timeout, and keeps it by itself.
    """

    cdef Gate gate
    cdef PyThread_type_lock lock  # released when it has ended
    cdef object function, then, context, future, task, timer, value, error
    cdef list leftovers
    cdef double timeout
    cdef int mode
    cdef bint uses_memory, has_started, has_ended, is_cancelled, timed_out

    def __init__(
        self, Gate gate not None, function, timeout=None, int mode=_CANCEL, *, then=None,
        list leftovers=None, bint uses_memory=False, bint passes_timeout=False,
    ):
        self.gate, self.function, self.mode, self.then = gate, function, mode, then
        self.leftovers, self.uses_memory = leftovers, uses_memory
        timeout = self.set_timeout(timeout)
        if passes_timeout:
            self.function, self.timeout = partial(function, timeout=timeout), INFINITY

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cdef set_timeout(self, timeout):
        """Returns it as a float or None."""
        if type(timeout) is Submission:
            self.future, timeout = (<Submission>timeout).future, (<Submission>timeout).timeout
        if timeout is not None:
            timeout = checked_timeout(timeout)
        self.timeout = INFINITY if timeout is None or self.mode == _FINISH else timeout
        return timeout

    # In the calling thread.

    @property
    def result(self):
        cdef Gate gate = self.gate
        if gate.has_ended():
            if self.mode == _CLOSE and self.future is None:
                return None
            raise ClosedError(
                "it belongs to the parent process; a forked child must open its own"
                if gate.inherited else "the interpreter is shutting down"
            )
        if self.future is not None:
            self.future._call = self
            self.hand_over()
            return self.future
        if gate.holder != PyThread_get_thread_ident():
            return self.run()
        if gate.holder != gate.main_thread:
            raise RuntimeError(
                "a blocking call cannot be made on aiordma's loop thread, as from an async "
                "handler, a hook or a future's callback; use sync.submit, or another thread"
            )
        gate.leave()  # a signal handler or a hook is calling, while a message is being encoded
        try:
            return self.run()
        finally:
            gate.enter(-1)

    cdef run(self):
        cdef bint gets_signals = PyThread_get_thread_ident() == self.gate.main_thread
        if self.mode <= _ALL_OR_NOTHING:
            PyErr_CheckSignals()
        self.try_here(gets_signals)
        interruption = None
        if not self.has_ended:
            self.lock = new_held_lock() if self.lock == NULL else self.lock
            if not self.has_started:
                self.hand_over()
            interruption = self.wait(gets_signals)
        if interruption is None and self.leftovers is not None:
            interruption = run_signal_handlers()
        value, error, self.value, self.error = self.value, self.error, None, None
        try:
            if interruption is None:
                if not self.has_ended:
                    raise TimeoutError(f"it did not end within {self.timeout:g} s, and goes on")
                if error is not None:
                    raise error
                return value
            if self.has_ended and error is None:
                if self.leftovers is not None:
                    self.give_back(value)
                elif self.mode == _ALL_OR_NOTHING:
                    postpone(interruption)  # as if the signal had come a moment later
                    return value
            raise interruption
        finally:
            error = interruption = None

    cdef try_here(self, bint gets_signals):
        """Start or finish it without the loop thread, if that can be done."""

    cdef give_back(self, value):
        self.leftovers.insert(0, value)

    cdef hand_over(self):
        self.context = copy_context()
        if self.uses_memory:
            self.context.run(keep_current_streams)
        self.gate.post(self)

    cdef wait(self, bint gets_signals):
        """Wait for its end, cancelling it if need be. Returns what a signal handler raised."""
        cdef double deadline = INFINITY if self.timeout == INFINITY else now() + self.timeout
        cdef double seconds
        cdef long long microseconds
        # A signal that came just before a wait does not end it, so the first is short. A call that
        # cannot be undone sits that one out: it usually ends, and the handler then runs after it.
        cdef bint is_first = gets_signals, wakes_for_signals
        interruption = None
        while not self.has_ended:
            seconds = deadline if deadline == INFINITY else max(deadline - now(), 0.0)
            seconds = min(seconds, FIRST_WAIT) if is_first else seconds
            microseconds = -1 if seconds == INFINITY else <long long>ceil(min(seconds, 1e6) * 1e6)
            wakes_for_signals = not is_first or self.mode == _CANCEL or self.leftovers is not None
            with nogil:
                PyThread_acquire_lock_timed(self.lock, microseconds, wakes_for_signals)
            is_first = False
            if self.has_ended:
                break
            if (raised := run_signal_handlers()) is not None:
                if self.mode == _CLOSE and interruption is not None:
                    break
                interruption = interruption or raised
                self.cancel()
            elif now() >= deadline:
                if self.mode == _CLOSE:
                    break
                deadline, is_first = INFINITY, gets_signals
                self.expire()
        return interruption

    # In any thread.

    cpdef bint cancel(self) except -1:
        """Ask for it to be cancelled. Returns False for a call that goes on regardless."""
        if self.mode >= _CLOSE or self.gate.has_ended():
            return False
        if not self.is_cancelled:
            self.is_cancelled = True
            self.gate.post(self)
        return not self.gate.holds_the_loop()

    cpdef expire(self):
        self.timed_out = not self.is_cancelled
        self.cancel()

    # On the loop thread.

    cdef arrived(self):
        if not self.has_started:
            self.has_started = True
            if self.future is not None and self.timeout != INFINITY:
                self.timer = self.gate.loop.call_later(self.timeout, self.expire)
            self.start()
        elif not self.has_ended:
            self.stop()

    cdef start(self):
        function, self.function = self.function, None
        if self.leftovers:
            return self.end(self.leftovers.pop(0), None)
        try:
            outcome = self.context.run(function)
        except BaseException as error:
            function = None
            return self.end(None, error)
        if hasattr(type(outcome), "__await__"):
            self.task = self.gate.start_task(self, outcome, self.context)
        else:
            self.succeed(outcome)

    cdef stop(self):
        # Behind the task's first step, so that even a timeout of 0 gives it one try.
        self.gate.loop.call_soon(self.task.cancel)

    cpdef succeed(self, outcome):
        self.end(outcome if self.then is None else self.then(outcome), None)

    cpdef end(self, value, error):
        if error is not None:
            forget_locals(error)
            if self.timed_out and isinstance(error, CancelledError):
                error = TimeoutError(f"the call did not end within its timeout ({self.timeout:g} s)")
        self.task = self.context = self.then = None
        self.has_ended = True
        if self.future is not None:
            if self.timer is not None:
                self.timer.cancel()
            future, self.future, self.timer = self.future, None, None
            future._settle(value, error)
        else:
            self.value, self.error = value, error
            if self.lock != NULL:
                self.gate.ended.append(self)


cdef run_signal_handlers():
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        return error


cdef class Resource:
    """The base of a twin that `with` closes. No signal handler can keep `__exit__` from starting."""

    cdef public object _gate, _inner
    _exit_mode = _CLOSE

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        # The program's exception stays in its thread: the loop would take Ctrl-C for its own.
        cause = (None, None) if kind is None else (CancelledError, CancelledError())
        if not (<Gate?>self._gate).has_ended():
            Call(self._gate, partial(self._inner.__aexit__, *cause, None), None, self._exit_mode).result

    def __reduce__(self):
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled; share it instead")

    def __repr__(self):
        return f"<blocking {self._inner!r}>"


include "_messages.pxi"
