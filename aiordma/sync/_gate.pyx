"""Where the program's threads meet the loop thread: their locks, its epoll, and signals."""

import os
import threading
from asyncio import SelectorEventLoop, _get_running_loop, _set_running_loop
from selectors import DefaultSelector
from sys import is_finalizing

cimport cython
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.math cimport INFINITY, ceil
from libc.stdint cimport uint64_t
from posix.unistd cimport write

from aiordma._base import fork

cdef extern from "Python.h":
    enum: PY_LOCK_ACQUIRED
    PyThread_type_lock PyThread_allocate_lock()
    void PyThread_free_lock(PyThread_type_lock)
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int intr) nogil
    void PyThread_release_lock(PyThread_type_lock) nogil
    unsigned long PyThread_get_thread_ident()
    int Py_AddPendingCall(int (*)(void *) except -1, void *)

cdef extern from "<sys/epoll.h>" nogil:
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        unsigned events
        epoll_data_t data
    enum: EPOLLIN, EPOLLOUT, EPOLLET, EPOLL_CTL_ADD
    int epoll_ctl(int, int, int, epoll_event *)
    int epoll_wait(int, epoll_event *, int, int)

cdef enum:
    MAX_EVENTS = 256
    MAX_LATE_WAKES = 16
    READ = 1  # these two are the `selectors` module's
    WRITE = 2
    PATIENCE = 200  # microseconds that a caller waits for the loop to fall asleep


cdef PyThread_type_lock new_held_lock() except NULL:
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if lock == NULL:
        raise MemoryError
    PyThread_acquire_lock_timed(lock, 0, 0)
    return lock


cdef int raise_postponed(void *pointer) except -1:
    error = <object>pointer
    Py_DECREF(error)
    raise error


def keep_for_good(thing):
    """Never free `thing`, even while the interpreter shuts down."""
    Py_INCREF(thing)


cdef class Errand:
    """What a thread hands to the loop, with the means for that thread to sleep until its end."""

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cpdef arrived(self):
        """Called on the loop after each `Gate.post`."""

    cpdef start(self):
        """Called on the loop once it has been put in `Gate.woken`."""

    cpdef expect_to_sleep(self):
        """Call it before the loop can see this, or `Gate.wake_caller` may do nothing."""
        if self.lock == NULL:
            self.lock = new_held_lock()

    cpdef sleep(self, double seconds, bint wakes_for_signals):
        """Until `Gate.wake_caller`, at the longest. It runs no signal handler."""
        cdef long long microseconds = -1
        if seconds != INFINITY:
            microseconds = <long long>ceil(min(seconds, 1e6) * 1e6)
        with nogil:
            PyThread_acquire_lock_timed(self.lock, microseconds, wakes_for_signals)

    cpdef run_signal_handlers(self):
        """Returns what one raised, if any did."""
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            return error

    cpdef postpone(self, error):
        """Have Python raise `error` where it would next run a signal handler."""
        Py_INCREF(error)
        if Py_AddPendingCall(raise_postponed, <void *>error):
            raise_postponed(<void *>error)


class _Selector(DefaultSelector):  # which is epoll's
    def select(self, timeout=None):
        return (<Gate?>self.gate).sleep(timeout)


cdef object call_soon = SelectorEventLoop.call_soon, call_at = SelectorEventLoop.call_at


class _Loop(SelectorEventLoop):
    """It tells its gate of each new callback and timer, which may have to end its sleep."""

    def call_soon(self, callback, *arguments, context=None):
        (<Gate?>self.gate).has_new_work = True
        if not arguments:  # as for each step of a task; it spares a tuple and a dict
            return call_soon(self, callback, context=context)
        if len(arguments) == 1:
            return call_soon(self, callback, arguments[0], context=context)
        return call_soon(self, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        (<Gate?>self.gate).has_new_work = True
        return call_at(self, when, callback, *arguments, context=context)


@cython.final
cdef class Gate:
    """An asyncio loop, and the way in to it from other threads.

    The loop thread holds `lock` except while it sleeps. A caller that gets the lock may act as the
    loop for a moment, which spares a small message two thread switches.

    Attributes:
        inbox: Errands that have been posted, and that the loop has yet to see.
        woken: Those to start again before the loop sleeps.
        tasks: Theirs, which the loop itself holds only weakly.
        inherited: By a forked child, in which the loop thread does not exist.
    """

    def __cinit__(self):
        # A child shares an epoll with its parent, and must not change what that watches.
        selector = fork.withhold(_Selector())
        self.wakeup = fork.WithheldFd(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self.loop, self.keys = _Loop(selector), selector.get_map()
        self.loop.gate = selector.gate = self
        self.epoll_fd, self.wakeup_fd = selector.fileno(), self.wakeup.fileno()
        self.main_thread = threading.main_thread().ident
        self.inbox, self.woken, self.ended, self.tasks = [], [], [], set()
        self.lock = new_held_lock()
        cdef epoll_event event
        event.events, event.data.fd = EPOLLIN | EPOLLET, self.wakeup_fd  # so it need never be read
        if epoll_ctl(self.epoll_fd, EPOLL_CTL_ADD, self.wakeup_fd, &event):
            PyErr_SetFromErrno(OSError)

    cdef list sleep(self, timeout):
        """As a selector's `select`."""
        cdef epoll_event events[MAX_EVENTS]
        cdef PyThread_type_lock waiting[MAX_LATE_WAKES]
        cdef int count = 0, index, wanted
        cdef int milliseconds = -1 if timeout is None else <int>ceil(max(timeout, 0) * 1e3)
        self.holder = PyThread_get_thread_ident()
        self.has_new_work = False  # since the loop chose `timeout`
        if self.woken:
            while self.woken:
                (<Errand?>self.woken.pop(0)).start()
            if self.has_new_work or self.ended:
                milliseconds = 0
        ended, self.ended = self.ended, []
        for errand in ended:
            if count < MAX_LATE_WAKES:
                waiting[count] = (<Errand>errand).lock
                count += 1
            else:
                PyThread_release_lock((<Errand>errand).lock)
        if self.inbox:
            milliseconds = 0
        self.is_asleep, self.holder = milliseconds != 0, 0
        with nogil:  # callers are woken only now, so that they find the GIL and the lock free
            PyThread_release_lock(self.lock)
            for index in range(count):
                PyThread_release_lock(waiting[index])
            count = epoll_wait(self.epoll_fd, events, MAX_EVENTS, milliseconds)
            PyThread_acquire_lock_timed(self.lock, -1, 0)
        self.is_asleep, self.holder = False, PyThread_get_thread_ident()
        if self.inbox:
            inbox, self.inbox = self.inbox, []
            for errand in inbox:
                (<Errand>errand).arrived()
        ready = []
        for index in range(count):
            if events[index].data.fd == self.wakeup_fd:
                continue
            if (key := self.keys.get(events[index].data.fd)) is not None:
                wanted = READ if events[index].events & ~EPOLLOUT else 0
                wanted |= WRITE if events[index].events & ~EPOLLIN else 0
                ready.append((key, wanted & key.events))
        return ready

    cdef void wake(self) noexcept:
        cdef uint64_t one = 1
        if self.is_asleep:
            self.is_asleep = False
            write(self.wakeup_fd, &one, 8)

    cpdef post(self, Errand errand):
        self.inbox.append(errand)
        self.wake()

    cpdef wake_caller(self, Errand errand):
        """On the loop: end the errand's `sleep`, once the loop is about to sleep itself."""
        if errand.lock != NULL:
            self.ended.append(errand)

    cpdef bint enter(self, bint must=False) except -1:
        """Act as the loop until `leave`, if it falls asleep soon or this `must` wait for that."""
        cdef bint is_in = PyThread_acquire_lock_timed(self.lock, 0, 0) == PY_LOCK_ACQUIRED
        cdef long long patience = -1 if must else PATIENCE
        if not is_in:
            with nogil:
                is_in = PyThread_acquire_lock_timed(self.lock, patience, 0) == PY_LOCK_ACQUIRED
        if is_in:
            self.holder = PyThread_get_thread_ident()
            # asyncio exports these two for those who write loops. It has no public way to set one.
            self.outer_loop = _get_running_loop()  # a notebook's, say
            _set_running_loop(self.loop)
        return is_in

    cpdef leave(self):
        _set_running_loop(self.outer_loop)
        self.outer_loop, self.holder = None, 0
        if self.has_new_work or self.woken or self.ended:
            self.wake()
        PyThread_release_lock(self.lock)

    cpdef bint has_ended(self) except -1:
        return self.inherited or is_finalizing()

    cpdef bint holds_the_loop(self) noexcept:
        """Whether this thread is the loop's, or is acting as the loop."""
        return self.holder == PyThread_get_thread_ident()

    cpdef bint in_main_thread(self) noexcept:
        """Only that one runs signal handlers."""
        return self.main_thread == PyThread_get_thread_ident()
