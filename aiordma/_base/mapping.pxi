# Part of raw.pyx: mapping memory, and making the sealed memfds that can be shared with a peer.

cdef enum:
    _MFD_CLOEXEC = 1
    _MFD_ALLOW_SEALING = 2
    _F_ADD_SEALS = 1033
    _F_GET_SEALS = 1034
    _F_SEAL_SEAL = 1
    _F_SEAL_SHRINK = 2
    _F_SEAL_GROW = 4


cdef class _Mapping:
    cdef void *start
    cdef size_t nbytes

    def __dealloc__(self):
        if self.start != NULL:
            with nogil:
                munmap(self.start, self.nbytes)


def map_memory(Py_ssize_t nbytes, int fd=-1):
    """Map a file shared, or fresh private pages. Unlike `mmap.mmap`, it keeps no fd open."""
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
