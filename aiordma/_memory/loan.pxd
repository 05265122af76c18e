cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiordma._memory.spans cimport Layout, Spans


@cython.final
cdef class Found:
    cdef readonly uint64_t address
    cdef int64_t nbytes
    cdef bint readonly
    cdef object gpu  # its `GpuMemory`, if it is on one
    cdef object anchor  # which keeps it alive
    cdef object buffer, pins
    cdef object tensor  # that autograd must be told of a write to

    cdef view(self, int64_t nbytes)


@cython.final
cdef class Loan:
    cdef readonly Layout layout
    cdef readonly int64_t nbytes
    cdef readonly list pins  # for each part
    cdef readonly dict keys  # what transports have worked out from the pins, kept for later loans
    cdef readonly object gpu
    cdef readonly bint is_unchecked  # see `borrow`
    cdef bint readonly
    cdef readonly list anchors  # for each part
    cdef list buffers  # which count this as a use
    cdef readonly list own_pins  # of memory that lies in no buffer
    cdef list kept  # the `reuse.Kept` whose pins it uses
    cdef list resize_blocks  # of the arrays among those
    cdef list objections  # the `objectors` of anchors that it is in
    cdef list every  # the `Found` of each item, if it is of a list
    cdef Layout items  # as the program gave them, up to the last tensor that may be written to
    cdef list item_tensors  # for each of those, its tensor or None
    cdef bint has_other_items  # among those

    cdef int add_found(self, Found found) except -1
    cdef int add(self, uint64_t address, int64_t nbytes, pins, anchor) except -1
    cdef use(self, buffer)
    cdef int lie_in(self, Found found, buffer) except -1
    cdef int pin_for_now(self, Found found, int64_t nbytes, access) except -1
    cdef int use_kept(self, kept, anchor) except -1
    cdef int take_one(self, memory, bint write, bint remote) except -1
    cdef int take_registered(self, buffer, bint write, bint checks_all) except -1
    cdef int check(self, int64_t offset, int64_t length, bint write) except -1
    cdef int check_each_item(self, bint write) except -1
    cdef list tensors_touched(self, Spans spans)
    cpdef list tensors_in(self, int64_t start, int64_t end)
    cdef int unpin_last(self, Py_ssize_t most) except -1
    cdef int release_memory(self) except -1
    cpdef close(self)


cpdef Loan borrow(memory, bint write, stream=*, bint remote=*, register=*, bint checks_all=*)
