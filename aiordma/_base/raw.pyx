"""Raw memory with the buffer protocol, which a Python class cannot offer before 3.12.

This file has `Memory`, `Received`, and `Closable`, the base of `Buffer`. It includes five more,
which use those C types directly:

- `anchor.pxi`: checking that the memory behind an array, tensor or view is still there.
- `capsule.pxi`: the memory in a DLPack capsule.
- `tensor_view.pxi`: checking torch's tensors, and making them.
- `mapping.pxi`: mapping memory, and sealed memfds.
- `message_views.pxi`: checking the memoryviews inside a message.
"""

import os

cimport cython
from cpython.buffer cimport (
    PyBUF_FULL_RO, PyBUF_INDIRECT, PyBUF_SIMPLE, PyBUF_STRIDES, PyBUF_WRITABLE,
    PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_Clear, PyErr_Fetch, PyErr_Restore
from cpython.memoryview cimport PyMemoryView_Check, PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.errno cimport errno
from libc.stdint cimport uintptr_t
from posix.mman cimport (
    MADV_DOFORK, MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE,
    MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
)
from posix.unistd cimport close, ftruncate

# Asked of the kernel directly: an old glibc lacks these, and so does any Python that was built
# against one, such as conda-forge's.
cdef extern from *:
    """
    #include <fcntl.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #if !defined(SYS_memfd_create) && defined(__x86_64__)
    #define SYS_memfd_create 319
    #elif !defined(SYS_memfd_create) && defined(__aarch64__)
    #define SYS_memfd_create 279
    #endif
    """
    long SYS_memfd_create
    long syscall(long number, ...) nogil
    int fcntl(int fd, int command, ...) nogil

cdef extern from "<float.h>":
    int LDBL_MANT_DIG

LONG_DOUBLE_DIGITS = LDBL_MANT_DIG  # 64 on x86-64 and 113 on aarch64, both in 16 bytes

include "anchor.pxi"
include "capsule.pxi"
include "tensor_view.pxi"
include "mapping.pxi"
include "message_views.pxi"


cdef class Memory:
    """`nbytes` at `address`, valid for as long as `owner` lives."""

    cdef readonly uintptr_t _address
    cdef readonly Py_ssize_t _nbytes
    cdef readonly bint _readonly
    cdef public object _owner
    cdef public object _gpu  # if set, the address is not the CPU's to touch
    cdef object __weakref__

    def __init__(self, uintptr_t address, Py_ssize_t nbytes, owner, bint readonly=False):
        self._address = address
        self._nbytes = nbytes
        self._owner = owner
        self._readonly = readonly

    def __len__(self):
        return self._nbytes

    def __reduce__(self):
        raise TypeError(
            f"a {type(self).__name__} stands for memory in this process, so it cannot be copied or "
            "pickled; bytes(buffer) copies its contents"
        )

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, <void *>self._address, self._nbytes, self._readonly, flags)

    def __releasebuffer__(self, Py_buffer *view):
        pass  # numpy.frombuffer holds on to its view only if the exporter has this method


@cython.final
cdef class Received(Memory):
    """The first `nbytes` of a message, for arrays to lie in. Only this library can free them.

    An array would not keep the view itself, which is what stops a bytearray from being resized.
    """

    def __init__(self, view, Py_ssize_t nbytes):
        if not PyMemoryView_Check(view) or not 0 <= nbytes <= PyMemoryView_GET_BUFFER(view).len:
            raise ValueError("expected a memoryview of at least that size")
        self._address = <uintptr_t>PyMemoryView_GET_BUFFER(view).buf
        self._nbytes, self._owner = nbytes, view


cdef class Closable(Memory):
    """Memory that can be let go of early, but not from under an array or tensor made of it.

    Some consumers release their view at once and go on using the address. `torch.frombuffer` and
    `numpy.ndarray(buffer=memoryview(...))` keep the view's `obj`, so that is an `_Export`, which
    keeps the memory. `numpy.ndarray(buffer=...)` keeps only this object, so then this does.
    """

    cdef readonly Py_ssize_t _exports
    cdef public Anchor _anchor
    cdef public bint _closing  # call `_close_if_unused` whenever a view is released
    cdef readonly list _parts  # if set, it stands for these views, and has no address of its own
    cdef object kept

    def _stand_for(self, list parts, Py_ssize_t nbytes):
        self._parts, self._nbytes = parts, nbytes

    def __getbuffer__(self, Py_buffer *view, int flags):
        if self._owner is None:
            raise ValueError("the buffer is closed")
        if self._parts is not None:
            raise NoViewError("the buffer was made of a list, so it has no single view")
        if self._gpu is not None:
            raise BufferError("the buffer is on a GPU, so it has no host view")
        cdef bint write = (flags & PyBUF_WRITABLE) != 0 and not self._readonly
        self._anchor.check(self._address, self._nbytes, write)
        cdef _Export export = _Export.__new__(_Export)
        export._address, export._nbytes = self._address, self._nbytes
        export._owner, export._readonly, export.source = self._owner, self._readonly, self
        cdef Anchor anchor = self._anchor
        if write and not anchor.foreign and anchor.storage is None and anchor.array is None:
            _remember(export, self._address, self._nbytes)
        PyBuffer_FillInfo(view, export, <void *>self._address, self._nbytes, self._readonly, flags)
        view.internal = <void *>export  # marks the one view that counts
        self._exports += 1
        # These are how memoryview, files, sockets and torch ask. numpy asks for a contiguous view.
        if flags != PyBUF_FULL_RO and flags != PyBUF_SIMPLE and flags != PyBUF_WRITABLE:
            self.kept = self._owner

    cdef void view_released(self) noexcept:
        self._exports -= 1
        if self._closing:
            self._close_if_unused()


@cython.no_gc_clear  # a view in a garbage cycle still needs `source` when it is released
cdef class _Export(Memory):
    cdef Closable source

    def __releasebuffer__(self, Py_buffer *view):
        cdef PyObject *kind
        cdef PyObject *error
        cdef PyObject *traceback
        if view.internal != NULL:
            PyErr_Fetch(&kind, &error, &traceback)  # views are released during unwinding too
            self.source.view_released()
            PyErr_Restore(kind, error, traceback)


cpdef address_of(contiguous):
    cdef Py_buffer view
    PyObject_GetBuffer(contiguous, &view, PyBUF_SIMPLE)
    cdef uintptr_t address = <uintptr_t>view.buf
    PyBuffer_Release(&view)
    return address


def blank_bytes(Py_ssize_t nbytes):
    """An uninitialised `bytes`, and a view through which to fill all of it before it is used."""
    blank = PyBytes_FromStringAndSize(NULL, nbytes)
    return blank, memoryview(Memory(<uintptr_t>PyBytes_AS_STRING(blank), nbytes, blank))


def keep_freed_memory():
    """Have glibc keep a queue's worth of freed memory, rather than fault it in for each message.

    By default it returns all but 128 KiB to the kernel, which makes messages from 4 KiB several
    times slower. It raises that limit by itself whenever a large block is freed, so free one.
    """
    PyBytes_FromStringAndSize(NULL, 31 << 20)  # the most that glibc heeds is 32 MiB


cdef extern from "<frameobject.h>":
    ctypedef struct PyFrameObject
    PyObject *PyFrame_GetGenerator(PyFrameObject *)
    void Py_XDECREF(PyObject *)


def is_resumable(frame):
    """Whether the frame is that of a coroutine or generator which has not finished."""
    cdef PyObject *owner = PyFrame_GetGenerator(<PyFrameObject *>frame)
    Py_XDECREF(owner)
    return owner != NULL and owner != <PyObject *>None  # Python 3.14 says None
