"""Raw memory with the buffer protocol, which a Python class cannot offer before 3.12.

It also maps memory, and makes the sealed memfds that can be shared with a peer. A forked child
shares none of that with its parent.
"""

import os
import weakref

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_Check, PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject
from libc.errno cimport errno
from libc.stdint cimport uintptr_t
from posix.mman cimport (
    MADV_DOFORK, MADV_DONTNEED, MADV_HUGEPAGE, MADV_NOHUGEPAGE, MAP_ANONYMOUS, MAP_FAILED,
    MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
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

cdef extern from *:
    """
    #define touch(p) __atomic_fetch_or((volatile char *)(p), 0, __ATOMIC_RELAXED)
    """
    void touch(uintptr_t) nogil

cdef extern from "<float.h>":
    int LDBL_MANT_DIG

LONG_DOUBLE_DIGITS = LDBL_MANT_DIG  # 64 on x86-64 and 113 on aarch64, both in 16 bytes

cdef enum:
    _MFD_CLOEXEC = 1
    _MFD_ALLOW_SEALING = 2
    _F_ADD_SEALS = 1033
    _F_GET_SEALS = 1034
    _F_SEAL_SEAL = 1
    _F_SEAL_SHRINK = 2
    _F_SEAL_GROW = 4
    _MADV_FREE = 8  # old headers lack it
    _SMALLEST_PAGE = 4096
    _HUGE_PAGE = 2 << 20

cdef size_t _PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
cdef object _shared_mappings = weakref.WeakSet()


cdef class Memory:
    """`nbytes` at `address`, valid for as long as `owner` lives."""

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


cdef Memory new_memory(uintptr_t address, Py_ssize_t nbytes, owner, bint readonly):
    """`Memory(...)`, for a module that makes one for each array."""
    cdef Memory memory = Memory.__new__(Memory)
    memory._address, memory._nbytes = address, nbytes
    memory._owner, memory._readonly = owner, readonly
    return memory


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


@cython.final
cdef class Mapping:
    def __cinit__(self):
        self.kept_fd = -1

    def __dealloc__(self):
        if self.start != NULL:
            with nogil:
                munmap(self.start, self.nbytes)
                if self.kept_fd >= 0:
                    close(self.kept_fd)

    cdef void make_private(self) noexcept:
        """With a kept file it has that one's bytes, and else zeros. Nothing is copied."""
        cdef int fd = self.kept_fd
        cdef int flags = MAP_FIXED | MAP_PRIVATE | MAP_NORESERVE | (MAP_ANONYMOUS if fd < 0 else 0)
        if mmap(self.start, self.nbytes, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED:
            # Strict overcommit has no room for a writable copy. A crash harms only the child.
            mmap(self.start, self.nbytes, PROT_READ, flags, fd, 0)
        if fd >= 0:
            close(fd)
            self.kept_fd = -1


def _stop_sharing_with_parent():
    for mapping in _shared_mappings:
        (<Mapping>mapping).make_private()
    _shared_mappings.clear()


os.register_at_fork(after_in_child=_stop_sharing_with_parent)


cdef Memory _map(Py_ssize_t nbytes, int flags, int fd):
    cdef Mapping mapping = Mapping()
    cdef void *start = mmap(NULL, max(nbytes, 1), PROT_READ | PROT_WRITE, flags, fd, 0)
    cdef int failure = errno
    if start == MAP_FAILED:
        raise OSError(failure, f"cannot map {nbytes} bytes: {os.strerror(failure)}")
    mapping.start = start
    mapping.nbytes = max(nbytes, 1)
    if nbytes >= 4 << 20:
        madvise(start, nbytes, MADV_HUGEPAGE)  # only a hint
    return Memory(<uintptr_t>start, nbytes, mapping)


def map_memory(Py_ssize_t nbytes):
    """Fresh private pages."""
    return _map(nbytes, MAP_PRIVATE | MAP_ANONYMOUS, -1)


def map_huge(Py_ssize_t nbytes):
    """As `map_memory`, on as many huge pages as it fills. They are far quicker to fault and pin."""
    if nbytes < _HUGE_PAGE:
        return map_memory(nbytes)
    cdef Memory wider = map_memory(nbytes + _HUGE_PAGE)
    cdef uintptr_t base = wider._address, start = base + -base % _HUGE_PAGE
    madvise(<void *>base, wider._nbytes, MADV_NOHUGEPAGE)
    madvise(<void *>start, nbytes - nbytes % _HUGE_PAGE, MADV_HUGEPAGE)
    return Memory(start, nbytes, wider)


def free_lazily(Memory mapping not None):
    """Let the kernel drop each page until it is written to again. False if the kernel refuses."""
    return madvise(<void *>mapping._address, mapping._nbytes, _MADV_FREE) == 0


def free_tail(Memory mapping not None, Py_ssize_t offset):
    """Drop the pages from `offset` on. They read as zeros afterwards."""
    if 0 <= offset < mapping._nbytes:
        madvise(<void *>(mapping._address + offset), mapping._nbytes - offset, MADV_DONTNEED)


def reclaim(Memory mapping not None):
    """Undo `free_lazily`, by a write to each page that changes nothing. It blocks.

    A card's writes do not tell the kernel that a page is in use again.
    """
    cdef uintptr_t page = mapping._address, end = page + mapping._nbytes
    with nogil:
        while page < end:
            touch(page)
            page += _SMALLEST_PAGE


def map_shared(Py_ssize_t nbytes, int fd=-1, bint keep_fd=False):
    """A file, or fresh pages that a fork never makes copy-on-write. A forked child finds zeros.

    With `keep_fd` the memory takes over `fd`, and a child finds a private view of the file instead.
    """
    cdef Memory memory = _map(nbytes, MAP_SHARED | (MAP_ANONYMOUS if fd < 0 else 0), fd)
    _shared_mappings.add(memory._owner)
    (<Mapping>memory._owner).kept_fd = fd if keep_fd else -1
    return memory


def let_children_inherit(uintptr_t address, size_t nbytes):
    """Undo `MADV_DONTFORK` on the pages around that range."""
    cdef uintptr_t start = address - address % _PAGE_SIZE
    with nogil:
        madvise(<void *>start, address + nbytes - start, MADV_DOFORK)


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


cdef extern from "<frameobject.h>":
    ctypedef struct PyFrameObject
    PyObject *PyFrame_GetGenerator(PyFrameObject *)
    void Py_XDECREF(PyObject *)


def is_resumable(frame):
    """Whether the frame is that of a coroutine or generator which has not finished."""
    cdef PyObject *owner = PyFrame_GetGenerator(<PyFrameObject *>frame)
    Py_XDECREF(owner)
    return owner != NULL and owner != <PyObject *>None  # Python 3.14 says None
