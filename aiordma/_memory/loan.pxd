cimport cython
from libc.stdint cimport int64_t

from aiordma._base.raw.anchor cimport Anchor, Closable
from aiordma._memory.finding cimport Directory
from aiordma._memory.found cimport Found, Run
from aiordma._memory.spans cimport Layout, Spans

cdef Layout _NOTHING
cdef int64_t _ALL_BYTES
cdef Py_ssize_t _STEP, _LIGHT_STEP
cdef Directory _directory


@cython.final
cdef class Loan:
    cdef readonly Layout layout
    cdef readonly int64_t nbytes
    cdef readonly list pins, anchors, own_pins
    cdef readonly dict keys
    cdef readonly object gpu
    cdef readonly bint is_unchecked
    cdef object _id
    cdef bint _readonly, _has_other_items
    cdef list _buffers, _kept, _resize_blocks, _objections, _every, _item_tensors
    cdef Layout _items

    cdef _add(self, Found found)
    cdef _add_tensor(self, Found found)

    @cython.locals(loans=set)
    cdef Anchor _use(self, Closable buffer)

    cdef _lie_in(self, Found found, Closable buffer)
    cdef _pin_for_now(self, Found found, int64_t nbytes, access)

    @cython.locals(found=Found)
    cdef _pin_run(self, Run run, access, register)

    cdef _use_kept(self, kept, anchor)
    cdef _find_keys(self)

    @cython.locals(layout=Layout, done=Py_ssize_t, start=int64_t, end=int64_t)
    cdef _cut(self, Layout old, list pieces, list starts)

    cdef _take_one(self, memory, bint write, bint remote)
    cdef Found _find_item(self, item, bint write, bint keeps_tensor)

    @cython.locals(whole=Loan)
    cdef _take_registered(self, Closable buffer, bint write, bint checks_all)

    cpdef check_spans(self, Spans spans, bint write, int64_t most_bytes=*)

    @cython.locals(anchor=Anchor, part=Py_ssize_t, start=int64_t, end=int64_t)
    cdef _check(self, int64_t offset, int64_t length, bint write)

    @cython.locals(found=Found)
    cdef _check_each_item(self, bint write)

    cpdef bint is_intact(self, int64_t offset=*, length=*) except -1

    @cython.locals(part=Py_ssize_t, step=int64_t)
    cpdef list views(self, int64_t offset, int64_t length)

    cpdef list tensors_touched(self, Spans spans)
    cpdef list tensors_in(self, int64_t start, int64_t end)
    cdef _unpin_last(self, Py_ssize_t most)
    cpdef close(self)

    @cython.locals(buffer=Closable, loans=set)
    cdef _release_memory(self)


cpdef Loan borrow(memory, bint write, stream=*, bint remote=*, register=*, bint checks_all=*)

@cython.locals(found=Found)
cpdef Loan loan_to_peer(list parts)

@cython.locals(buffer=Closable)
cdef list _registered_parts(memory)
