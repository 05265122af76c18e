cdef class Waitable:
    cdef readonly object loan, error
    cdef readonly bint is_idle, is_declined
    cdef public object on_idle
    cdef object _driver, _waiter

    cdef begin(self, driver, loan)
    cdef bint is_busy(self) noexcept
    cdef settle(self)
