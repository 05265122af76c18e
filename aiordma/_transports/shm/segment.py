"""The file that holds a link's rings, and mapping a peer's files safely.

Touching a mapping past the end of its file kills the process, so files are sealed memfds. Where the
system refuses those to both sides, a nameless file in /dev/shm serves, if they run as one user.
"""

import os

from ..._base.raw import Memory, cannot_shrink, map_shared, sealed_memfd
from .ring import SEGMENT_BYTES


def map_sealed(fd: int) -> Memory:
    """Map a peer's memfd, provided that the peer can no longer shrink it under us."""
    if not cannot_shrink(fd):
        raise OSError("the memory is not sealed")
    return map_shared(os.fstat(fd).st_size, fd)


def new_segment() -> int:
    """The file descriptor of one."""
    try:
        return sealed_memfd(SEGMENT_BYTES)
    except OSError as refusal:
        try:
            return _nameless_file()
        except OSError as error:
            causes = f"memfd_create: {refusal.strerror}; /dev/shm: {error.strerror}"
            raise OSError(error.errno, causes) from None


def _nameless_file() -> int:
    fd = os.open("/dev/shm", os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.posix_fallocate(fd, 0, SEGMENT_BYTES)  # or a full /dev/shm would kill the process later
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_segment(fd: int) -> Memory:
    status = os.fstat(fd)
    if status.st_size != SEGMENT_BYTES:
        raise OSError("its segment has another layout")
    if not cannot_shrink(fd) and status.st_uid == os.geteuid() and not _can_make_memfds():
        return map_shared(SEGMENT_BYTES, fd)
    return map_sealed(fd)


def _can_make_memfds() -> bool:
    try:
        os.close(sealed_memfd(0))
    except OSError:
        return False
    return True
