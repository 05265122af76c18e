# Part of _call.pyx: where the program's threads meet the loop thread.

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


cdef class Gate:
    """Passes calls to an asyncio loop, whose selector calls `sleep` to wait for events.

    The loop thread holds `lock` except while it sleeps. A caller that gets the lock may act as the
    loop for a moment, which spares a small message two thread switches.
    """

    cdef PyThread_type_lock lock
    cdef object keys, outer_loop
    cdef list inbox  # calls to start, and those to cancel, which appear a second time
    cdef list woken  # receives that should look at their queues again
    cdef list ended  # calls whose threads have yet to be woken
    cdef int epoll_fd, wakeup_fd
    cdef unsigned long main_thread, holder
    cdef Py_ssize_t timers
    cdef bint is_asleep
    cdef readonly object loop
    cdef public bint inherited  # by a forked child, in which the loop thread does not exist

    def __init__(self, loop, selector, int wakeup_fd, unsigned long main_thread):
        self.loop, self.keys = loop, selector.get_map()
        self.epoll_fd, self.wakeup_fd, self.main_thread = selector.fileno(), wakeup_fd, main_thread
        self.inbox, self.woken, self.ended = [], [], []
        self.lock = new_held_lock()
        cdef epoll_event event
        event.events, event.data.fd = EPOLLIN | EPOLLET, wakeup_fd  # so it need never be read
        if epoll_ctl(self.epoll_fd, EPOLL_CTL_ADD, wakeup_fd, &event):
            PyErr_SetFromErrno(OSError)

    def sleep(self, timeout):
        """As a selector's `select`."""
        cdef epoll_event events[MAX_EVENTS]
        cdef PyThread_type_lock waiting[MAX_LATE_WAKES]
        cdef int count = 0, index, wanted
        cdef int milliseconds = -1 if timeout is None else <int>ceil(max(timeout, 0) * 1e3)
        self.holder = PyThread_get_thread_ident()
        if self.woken:
            self.timers = len(self.loop._scheduled)
            while self.woken:
                (<Call>self.woken.pop(0)).start()
            if self.has_new_work():
                milliseconds = 0
        ended, self.ended = self.ended, []
        for call in ended:
            if count < MAX_LATE_WAKES:
                waiting[count] = (<Call>call).lock
                count += 1
            else:
                PyThread_release_lock((<Call>call).lock)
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
            for call in inbox:
                (<Call>call).arrived()
        ready = []
        for index in range(count):
            if events[index].data.fd == self.wakeup_fd:
                continue
            if (key := self.keys.get(events[index].data.fd)) is not None:
                wanted = READ if events[index].events & ~EPOLLOUT else 0
                wanted |= WRITE if events[index].events & ~EPOLLIN else 0
                ready.append((key, wanted & key.events))
        return ready

    cdef bint has_new_work(self) except -1:
        """Whether the loop has been given something to do since it chose how long to sleep."""
        if self.woken or self.ended or self.loop._ready:
            return True
        return len(self.loop._scheduled) != self.timers

    cdef void wake(self) noexcept:
        cdef uint64_t one = 1
        if self.is_asleep:
            self.is_asleep = False
            write(self.wakeup_fd, &one, 8)

    cdef post(self, Call call):
        self.inbox.append(call)
        self.wake()

    cdef bint enter(self, long long patience) except -1:
        """Act as the loop until `leave`, if it falls asleep in time."""
        cdef bint is_in = PyThread_acquire_lock_timed(self.lock, 0, 0) == PY_LOCK_ACQUIRED
        if not is_in:
            with nogil:
                is_in = PyThread_acquire_lock_timed(self.lock, patience, 0) == PY_LOCK_ACQUIRED
        if is_in:
            self.holder, self.timers = PyThread_get_thread_ident(), len(self.loop._scheduled)
            self.outer_loop = _get_running_loop()  # a notebook's, say
            _set_running_loop(self.loop)
        return is_in

    cdef leave(self):
        _set_running_loop(self.outer_loop)
        self.outer_loop, self.holder = None, 0
        if self.has_new_work():
            self.wake()
        PyThread_release_lock(self.lock)

    cdef bint has_ended(self) except -1:
        return self.inherited or is_finalizing()

    def holds_the_loop(self):
        """Whether this thread is the loop's, or is acting as the loop."""
        return self.holder == PyThread_get_thread_ident()
