"""Memory for an object to arrive in."""

import mmap
from contextlib import suppress


def blank(nbytes: int) -> memoryview:
    """Private memory. Large sizes are not touched, since that would block the loop."""
    if nbytes < 1 << 20:
        return memoryview(bytearray(nbytes))
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)
