"""Making a task yield to the event loop, even if none of its calls has to wait."""

cimport cython
from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef enum:
    MAX_CALLS = 256
    MAX_NANOSECONDS = 1000000


cdef inline int64_t now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * 1000000000 + time.tv_nsec


@cython.final
cdef class TimeSlice:
    """How long the calls on one connection may go on without yielding: 256 calls, or 1 ms.

    Each call that could return without waiting asks `is_over` or awaits `yield_if_over`. Yielding
    at every call instead would cost more than sending a small message does.
    """

    def __init__(self, pause):
        self.pause = pause

    cpdef bint is_over(self) noexcept:
        """Count one call. Once it is true, it stays so until `restart`."""
        self.calls += 1
        if self.calls < 4:
            return False  # a request and its reply never read the clock
        if self.calls == 4:
            self.began = now()
        elif self.calls > MAX_CALLS:
            self.calls = MAX_CALLS
            return True
        # Calls that have proved to be quick cost not much more than the clock does.
        elif (self.calls < 16 or self.calls % 4 == 0) and now() - self.began > MAX_NANOSECONDS:
            self.calls = MAX_CALLS
            return True
        return False

    cpdef void restart(self) noexcept:
        self.calls = 0

    async def yield_if_over(self):
        if self.is_over():
            await self.yield_now()

    async def yield_now(self):
        self.restart()  # so that a task which makes a call or two meanwhile need not yield too
        try:
            await self.pause()
        finally:
            self.restart()  # or a caller with a short timeout would never get past here
