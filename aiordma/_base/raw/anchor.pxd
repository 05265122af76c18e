cimport cython
from libc.stdint cimport uintptr_t

from aiordma._base.raw.memory cimport Memory

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(Py_ssize_t, Py_ssize_t, Py_ssize_t *)
    bint add_overflows "__builtin_add_overflow"(uintptr_t, Py_ssize_t, uintptr_t *)

cdef str OUTSIDE


cdef struct Extent:
    uintptr_t start
    uintptr_t end


@cython.final
cdef class _CountedResize:
    cdef object storage  # weakly, or its memory would wait for the garbage collector
    cdef size_t calls
    cdef dict objectors  # the process of each, since a forked child has no use for its parent's


@cython.final
cdef class Anchor:
    cdef object held
    cdef object export  # stops an mmap or a bytearray from being closed or resized
    cdef readonly object storage  # torch frees this on request, whoever refers to it
    cdef readonly object array  # and numpy this
    cdef public object tensor  # whose version counts the writes to this memory, if any may come
    cdef readonly uintptr_t allocation  # the id of the memory's owner, or 0 if that is unknown
    cdef Extent extent  # of that owner's memory, when it was first seen
    cdef bint foreign  # not known to be ordinary memory, so only the kernel can tell
    cdef bint gone
    cdef _CountedResize resize
    cdef size_t resizes_before

    cpdef bint has_moved(self) except -1
    cpdef check(self, uintptr_t address, Py_ssize_t nbytes, bint write)
    cdef int rest_on(self, owner, uintptr_t start, size_t nbytes, Extent used) except -1
    cdef int probe(self, Extent used, bint write) except -1
    cdef int rest_on_storage(self, storage, Extent used, bint on_host) except -1
    cdef int rest_on_owner(self, thing, Extent used) except -1


cdef class Closable(Memory):
    cdef readonly Py_ssize_t _exports
    cdef public Anchor _anchor
    cdef public bint _closing  # call `_close_if_unused` whenever a view is released
    cdef readonly list _parts  # if set, it stands for these views, and has no address of its own
    cdef object kept

    cdef void view_released(self) noexcept


cpdef bint is_tensor(thing) except -1
cdef int remember_as_ours(holder, uintptr_t start, Py_ssize_t nbytes) except -1
cpdef view_of(uintptr_t address, Py_ssize_t nbytes, Anchor anchor, bint readonly=*)
cpdef empty_view()
