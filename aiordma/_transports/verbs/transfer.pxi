# Part of engine.pyx: one read or write, from its start until the card has let go of its memory.

from aiordma._memory.spans cimport Cursor, Layout, Piece, Spans, next_piece

from aiordma._base.errors import Error, fresh
from aiordma._loop import despite_cancellation


@cython.final
cdef class Keys:
    """A card's key for each part of some memory, on each rail.

    `by_part` has a list for each part, with a key or None for each rail.
    """

    cdef uint32_t *table
    cdef Py_ssize_t parts, width
    cdef readonly uint64_t rails  # a bit for each rail on which every part has a key

    def __cinit__(self, list by_part not None, Py_ssize_t width):
        cdef Py_ssize_t part, rail
        assert 0 < width <= 64
        self.parts, self.width, self.rails = len(by_part), width, ~<uint64_t>0 >> (64 - width)
        self.table = <uint32_t *>PyMem_Malloc(self.parts * width * sizeof(uint32_t) + 1)
        if self.table == NULL:
            raise MemoryError
        for part in range(self.parts):
            row = <list?>by_part[part]
            for rail in range(width):
                if rail < len(row) and row[rail] is not None:
                    self.table[part * width + rail] = row[rail]
                else:
                    self.rails &= ~(<uint64_t>1 << rail)

    def __dealloc__(self):
        PyMem_Free(self.table)


@cython.final
@cython.freelist(64)
cdef class Batch:
    """Part of one transfer, posted as a chain of work requests. Only the last is signalled."""

    cdef Transfer transfer  # while it is on a lane
    cdef Cursor start
    cdef int64_t nbytes
    cdef int slots


@cython.final
@cython.freelist(64)
cdef class Transfer:
    """The progress of one read or write. The `Scheduler` does the work.

    It becomes idle only when no batch is in flight and none will follow, even after `stop`.
    """

    cdef object driver, waiter
    cdef Spans spans
    cdef Layout local, remote
    cdef Keys lkeys, rkeys
    cdef list again  # batches from a failed lane
    cdef bint write, is_queued, is_for_grant
    cdef int in_flight
    cdef readonly object target, error
    cdef readonly object loan  # of the local memory, until it is idle
    cdef readonly uint64_t rails  # those that it can use
    cdef readonly bint is_idle, is_declined
    cdef public int faults  # since the last batch that succeeded
    cdef public int detours  # times that it has lost all of its rails
    cdef public object on_idle

    def __cinit__(self, driver, target, Layout local not None, Spans spans not None, bint write):
        self.driver, self.target = driver, target
        self.local, self.spans, self.write = local, spans, write

    cdef inline bint has_more(self) noexcept:
        if self.error is not None or self.is_declined:
            return False
        return self.spans.remaining or (self.again is not None and len(self.again))

    cdef int settle(self) except -1:
        if self.is_idle or self.in_flight or self.has_more():
            return 0
        self.is_idle, self.loan = True, None
        signal, on_idle, self.on_idle = self.waiter, self.on_idle, None
        if signal is not None:
            try:
                signal.set()
            except BaseException:
                signal.set()  # or an interruption would strand its task
                raise
        if on_idle is not None:
            on_idle()
        return 0

    def stop(self, error=None):
        """Start nothing more. What is in flight is waited out."""
        if self.error is None and not self.is_idle:
            self.error = error or Error("cancelled")
        self.settle()

    def signal(self):
        """Something to await until it is idle. If that raises, await `give_up`."""
        self.waiter = self.driver.signal()
        if self.is_idle:
            self.waiter.set()
        return self.waiter.wait()

    async def until_idle(self):
        while not self.is_idle:
            await self.signal()

    async def give_up(self, error):
        self.driver.guard.notice(error)
        with self.driver.guard:
            self.stop()
            if not self.is_idle and not isinstance(error, GeneratorExit):
                await despite_cancellation(self.until_idle)

    async def wait(self):
        """Whether it moved the bytes, or declined. If cancelled, it stops and waits to be idle."""
        try:
            await self.signal()
        except BaseException as error:
            await self.give_up(error)
            raise
        if self.error is not None:
            raise fresh(self.error)
        return not self.is_declined
