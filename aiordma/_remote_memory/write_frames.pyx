"""Cutting a write into WRITE_DATA frames. Compiled, since each scattered page is a frame."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from aiordma._protocol import frames

cdef extern from "<endian.h>":
    uint32_t htole32(uint32_t)
    uint64_t htole64(uint64_t)

# The end byte of one frame and the header of the next, as in `_protocol/frames.py`.
cdef packed struct Seam:
    uint8_t counts
    uint8_t kind
    uint8_t flag
    uint32_t length
    uint64_t id
    uint64_t value

cdef uint8_t WRITE_DATA = frames.Kind.WRITE_DATA
cdef object COUNTS = frames.COUNTS


def write_frames(uint64_t serial, local, list ranges not None):
    """The parts of a frame for each (local offset, remote offset, length), with no payload copied.

    There must be a range, and each must lie in one part of the loan `local`.
    """
    cdef list parts = []
    cdef Seam seam = Seam(1, WRITE_DATA, 0, 0, htole64(serial), 0)
    cdef Py_ssize_t skipped = 1  # no frame ends before the first
    views = local.views
    for here, there, length in ranges:
        seam.length, seam.value = htole32(length), htole64(there)
        parts.append(PyBytes_FromStringAndSize(<char *>&seam + skipped, sizeof(Seam) - skipped))
        parts += views(here, length)
        skipped = 0
    parts.append(COUNTS)
    return parts
