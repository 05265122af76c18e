# Part of raw.pyx: mapping memory, and making the sealed memfds that can be shared with a peer.
# A forked child shares none of it with its parent.

cdef enum:
    _MFD_CLOEXEC = 1
    _MFD_ALLOW_SEALING = 2
    _F_ADD_SEALS = 1033
    _F_GET_SEALS = 1034
    _F_SEAL_SEAL = 1
    _F_SEAL_SHRINK = 2
    _F_SEAL_GROW = 4

cdef object _shared_mappings = weakref.WeakSet()


cdef class _Mapping:
    cdef void *start
    cdef size_t nbytes
    cdef int kept_fd
    cdef object __weakref__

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
        (<_Mapping>mapping).make_private()
    _shared_mappings.clear()


os.register_at_fork(after_in_child=_stop_sharing_with_parent)


cdef Memory _map(Py_ssize_t nbytes, int flags, int fd):
    cdef _Mapping mapping = _Mapping()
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


def map_shared(Py_ssize_t nbytes, int fd=-1, bint keep_fd=False):
    """A file, or fresh pages that a fork never makes copy-on-write. A forked child finds zeros.

    With `keep_fd` the memory takes over `fd`, and a child finds a private view of the file instead.
    """
    cdef Memory memory = _map(nbytes, MAP_SHARED | (MAP_ANONYMOUS if fd < 0 else 0), fd)
    _shared_mappings.add(memory._owner)
    (<_Mapping>memory._owner).kept_fd = fd if keep_fd else -1
    return memory


def let_children_inherit(uintptr_t address, size_t nbytes):
    """Undo `MADV_DONTFORK` on the pages around that range."""
    cdef uintptr_t start = address - address % <size_t>mmap_module.PAGESIZE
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
