"""Memory that a peer on this host can map, for as long as file descriptors allow."""

import errno
import os
import resource

from .._base.log import log
from .._base.raw import Memory, map_memory, sealed_memfd

_REMEDY = (
    "allocate fewer, larger buffers and use slices of them, or raise the limit "
    "(ulimit -n; systemd: LimitNOFILE; Docker: --ulimit nofile)"
)

_warned = False


def map_shareable(nbytes: int) -> tuple[Memory, int]:
    """New memory, and the file descriptor by which to share it, or -1 if too few are left."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        fd = sealed_memfd(nbytes)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        cause = f"that takes a file descriptor, and all {limit} are in use"
        raise OSError(error.errno, f"cannot allocate {nbytes} bytes: {cause}; {_REMEDY}") from None
    try:
        memory = map_memory(nbytes, fd)
    except BaseException:
        os.close(fd)
        raise
    # The kernel gives out the lowest free number. The last eighth is left for sockets and files.
    if not 0 < limit - limit // 8 <= fd:
        return memory, fd
    os.close(fd)
    _warn_once(limit)
    return memory, -1


def _warn_once(limit: int) -> None:
    global _warned
    if not _warned:
        _warned = True
        log(
            "warning",
            "new buffers are not shared with peers on this host, so transfers on shm are slower",
            cause=f"each shared buffer holds a file descriptor, and most of the {limit} are in use",
            remedy=_REMEDY,
        )
