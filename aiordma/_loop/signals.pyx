"""The two ways to wait that each transfer and large message uses, compiled for their speed."""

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
