cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiordma._base.raw.anchor cimport Anchor, Closable
from aiordma._base.raw.memory cimport Memory
from aiordma._memory.found cimport Found, Run

cdef int64_t _SMALL_GAP
cdef Py_ssize_t _LIGHT_STEP


@cython.final
cdef class Directory:
    cdef list _entries
    cdef Py_ssize_t _sweep_at, _dead_ends
    cdef object _lock

    @cython.locals(start=uint64_t, length=uint64_t, buffer=Closable, anchor=Anchor)
    cpdef containing(self, uint64_t address, int64_t nbytes)

    cdef _sweep(self)

    @cython.locals(found=Found, buffer=Closable)
    cdef Found find(self, memory, bint write, bint keeps_tensor)

    @cython.locals(found=Found, where=tuple)
    cdef Found find_in_allocated(self, memory, bint write)


@cython.locals(low=Py_ssize_t, high=Py_ssize_t, middle=Py_ssize_t, entry=tuple, start=uint64_t)
cdef Py_ssize_t _starting_by(list entries, uint64_t address) except -1

cdef bint _is_live(Closable buffer) except -1
cdef _describe_buffer(Found found, Closable buffer, bint write)

@cython.locals(memory=Memory)
cdef _describe_view(Found found, view)

@cython.locals(allocation=uint64_t, key=object)
cdef _file_under_allocation(Found found, dict by_allocation)

@cython.locals(found=Found, run=Run)
cdef _add_runs(group, list runs)
