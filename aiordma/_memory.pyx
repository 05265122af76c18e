"""Raw memory with the buffer protocol, which a Python class cannot offer before 3.12."""

import os

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport errno
from libc.stdint cimport uintptr_t
from posix.mman cimport (
    MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE,
    madvise, mmap, munmap,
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

cdef enum:
    _MFD_CLOEXEC = 1
    _MFD_ALLOW_SEALING = 2
    _F_ADD_SEALS = 1033
    _F_GET_SEALS = 1034
    _F_SEAL_SEAL = 1
    _F_SEAL_SHRINK = 2
    _F_SEAL_GROW = 4


cdef class Memory:
    """`nbytes` at `address`, valid for as long as `owner` lives."""

    cdef readonly uintptr_t _address
    cdef readonly Py_ssize_t _nbytes
    cdef readonly bint _readonly
    cdef readonly Py_ssize_t _exports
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

    def __getbuffer__(self, Py_buffer *view, int flags):
        if self._owner is None:
            raise ValueError("the buffer is closed")
        if self._gpu is not None:
            raise BufferError("the buffer is on a GPU, so it has no host view")
        PyBuffer_FillInfo(view, self, <void *>self._address, self._nbytes, self._readonly, flags)
        self._exports += 1

    def __releasebuffer__(self, Py_buffer *view):
        self._exports -= 1


cdef class _Mapping:
    cdef void *start
    cdef size_t nbytes

    def __dealloc__(self):
        if self.start != NULL:
            with nogil:
                munmap(self.start, self.nbytes)


def map_memory(Py_ssize_t nbytes, int fd=-1):
    """Map a file shared, or fresh private pages. Unlike `mmap.mmap`, it keeps no descriptor."""
    cdef _Mapping mapping = _Mapping()
    cdef int flags = MAP_SHARED if fd >= 0 else MAP_PRIVATE | MAP_ANONYMOUS
    cdef void *start = mmap(NULL, max(nbytes, 1), PROT_READ | PROT_WRITE, flags, fd, 0)
    cdef int failure = errno
    if start == MAP_FAILED:
        raise OSError(failure, f"cannot map {nbytes} bytes: {os.strerror(failure)}")
    mapping.start = start
    mapping.nbytes = max(nbytes, 1)
    if nbytes >= 4 << 20:
        madvise(start, nbytes, MADV_HUGEPAGE)  # only a hint
    return Memory(<uintptr_t>start, nbytes, mapping)


def sealed_memfd(Py_ssize_t nbytes):
    """Shared memory that no holder can shrink, so that touching it never gives SIGBUS."""
    cdef int seals = _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL
    cdef const char *name = "aiordma"
    cdef int fd = syscall(SYS_memfd_create, name, <long>(_MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    if fd >= 0 and ftruncate(fd, nbytes) == 0 and fcntl(fd, _F_ADD_SEALS, seals) == 0:
        return fd
    cdef int failure = errno
    if fd >= 0:
        close(fd)
    raise OSError(failure, os.strerror(failure))


def cannot_shrink(int fd):
    """Whether the file is sealed against shrinking."""
    cdef int seals = fcntl(fd, _F_GET_SEALS)
    return seals >= 0 and (seals & _F_SEAL_SHRINK) != 0


def address_of(contiguous):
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
    PyBytes_FromStringAndSize(NULL, 8 << 20)
