cimport cython

cdef extern from "Python.h":
    ctypedef void *PyThread_type_lock


cdef class Errand:
    cdef PyThread_type_lock lock

    cpdef arrived(self)
    cpdef start(self)
    cpdef expect_to_sleep(self)
    cpdef sleep(self, double seconds, bint wakes_for_signals)
    cpdef run_signal_handlers(self)
    cpdef postpone(self, error)


@cython.final
cdef class Gate:
    cdef PyThread_type_lock lock
    cdef object keys, outer_loop, wakeup
    cdef list ended
    cdef int epoll_fd, wakeup_fd
    cdef unsigned long main_thread, holder
    cdef bint is_asleep, has_new_work
    cdef readonly object loop
    cdef readonly list inbox, woken
    cdef readonly set tasks
    cdef public bint inherited

    cdef list sleep(self, timeout)
    cdef void wake(self) noexcept
    cpdef post(self, Errand errand)
    cpdef wake_caller(self, Errand errand)
    cpdef bint enter(self, bint must=*) except -1
    cpdef leave(self)
    cpdef bint has_ended(self) except -1
    cpdef bint holds_the_loop(self) noexcept
    cpdef bint in_main_thread(self) noexcept
