"""The ways to wait that each message and transfer uses, compiled for their speed."""

from collections import OrderedDict

cimport cython

from aiordma._base.errors import fresh


@cython.final
@cython.freelist(64)
cdef class AsyncioSignal:
    """A `Signal` that is a bare future, which is what an asyncio task awaits fastest."""

    cdef object future

    def __cinit__(self, new_future):
        self.future = new_future()

    def set(self):
        if not self.future.done():
            self.future.set_result(None)

    def wait(self):
        return self.future


@cython.final
cdef class AsyncioWaiters:
    """The `Waiters` of asyncio and uvloop."""

    cdef object driver, new_future
    cdef readonly object parked  # futures, in a dict so that any one can leave in constant time

    def __cinit__(self, driver, new_future):
        self.driver, self.new_future, self.parked = driver, new_future, OrderedDict()

    async def wait(self):
        driver = self.driver
        if driver.failure is not None:
            raise fresh(driver.failure)
        (<set?>driver.in_use).add(self)
        future = self.new_future()
        self.parked[future] = None
        try:
            await future
        except BaseException:
            self.parked.pop(future, None)
            if future.done() and not future.cancelled():
                self.wake()
            raise
        finally:
            if not self.parked:
                (<set?>driver.in_use).discard(self)

    cpdef wake(self):
        while self.parked:
            future = next(iter(self.parked))
            if is_waiting := not future.done():
                future.set_result(None)
            del self.parked[future]  # last, so that an interruption cannot strand its task
            if is_waiting:
                return

    def wake_all(self):
        while self.parked:
            self.wake()


@cython.final
cdef class Flag:
    """An event that stays set. Waiting raises the driver's `failure`, if it has one."""

    cdef object driver
    cdef dict parked  # an ordered set of signals
    cdef public bint is_set

    def __cinit__(self, driver):
        self.driver = driver

    def set(self):
        self.is_set = True
        self.wake_all()

    cpdef wake_all(self):
        for signal in list(self.parked) if self.parked else ():
            signal.set()

    async def wait(self):
        driver = self.driver
        while not self.is_set:
            if driver.failure is not None:
                raise fresh(driver.failure)
            if self.parked is None:
                self.parked = {}
            signal = driver.signal()
            self.parked[signal] = None
            (<set?>driver.in_use).add(self)
            try:
                await signal.wait()
            finally:
                del self.parked[signal]
                if not self.parked:
                    (<set?>driver.in_use).discard(self)
