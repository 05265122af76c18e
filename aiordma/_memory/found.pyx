"""The records that `finding.py` makes for each item of a list.

They are hidden from the garbage collector, which a `.py` file cannot ask for. A long list would
otherwise start full collections, which hold up the loop.
"""

cimport cython
from libc.stdint cimport int64_t

from aiordma._base.raw.anchor cimport view_of


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Found:
    """One buffer, array or tensor that has been checked, and the `Buffer` that it lies in."""

    cpdef view(self, int64_t nbytes):
        """From its start. Its anchor follows the whole allocation, so it serves for more too."""
        if nbytes > self.nbytes:
            self.anchor.check_reach(self.address, nbytes)
        if self.gpu is None:
            return view_of(self.address, nbytes, self.anchor, self.readonly)
        return self.gpu if nbytes == self.nbytes else self.gpu.extended(nbytes)


@cython.final
@cython.no_gc
cdef class Run:
    """Parts that lie near each other in one allocation, in order. They are pinned together.

    A region costs a call to the kernel and an entry in the card's cache, whatever its size.
    """
