"""Memory that a peer on this host can map, for as long as the system allows."""

import errno
import os
import resource
from functools import cache

from .._base.log import log
from .._base.raw import Memory, map_memory, map_shared, sealed_memfd

_NOT_SHARED = "new buffers are not shared with peers on this host, so transfers on shm are slower"


def map_shareable(nbytes: int) -> tuple[Memory, int]:
    """New memory, and the file descriptor by which to share it, which lives as long as it does.

    If there can be none, that is -1, and the memory is ordinary.
    """
    if (fd := _memfd(nbytes)) < 0:
        return map_memory(nbytes), -1
    try:
        return map_shared(nbytes, fd, keep_fd=True), fd
    except OSError:
        os.close(fd)
        raise


def _memfd(nbytes: int) -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        fd = sealed_memfd(nbytes)
    except OSError as error:
        if error.errno != errno.EMFILE:  # as under a seccomp filter, or `ulimit -f`
            _note_refusal(error.strerror)
            return -1
    else:
        # The kernel gives the lowest free number. The last eighth is left for sockets and files.
        if not 0 < limit - limit // 8 <= fd:
            return fd
        os.close(fd)
    _warn_of_few_fds(limit)
    return -1


@cache  # so that each is logged once
def _note_refusal(cause: str) -> None:
    log("info", _NOT_SHARED, cause=f"the system refuses a memfd: {cause}")


@cache
def _warn_of_few_fds(limit: int) -> None:
    log(
        "warning",
        _NOT_SHARED,
        cause=f"each shared buffer holds a file descriptor, and most of the {limit} are in use",
        remedy="allocate fewer, larger buffers and use slices of them, or raise the limit "
        "(ulimit -n; systemd: LimitNOFILE; Docker: --ulimit nofile)",
    )
