# cython: cdivision=True
"""Describing memory to the peer, and how the peer resolves that to addresses for `copier.pyx`.

A part is either in a memfd that the peer has mapped, or is ordinary memory that it attaches to.

torch and numpy free the memory behind a tensor or array on request, whoever refers to it. The
owner's loop would notice that by the anchor, but a peer that attaches does not involve that loop.
So such a part has a *witness*: the few bytes in which its library keeps the address and size. The
peer reads them around each copy. If they have changed, it leaves the copy to the owner's loop.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from aiordma._memory.spans cimport Layout

cdef struct ArrayFields:  # what follows the object's header in numpy's stable ABI
    uint64_t data
    int dimensions
    uint64_t shape

KEY_PART_BYTES = sizeof(KeyPart)


cdef uint64_t digest_of(const unsigned char *data, size_t size, uint64_t digest) noexcept nogil:
    """FNV-1a, which goes on from `digest`."""
    cdef size_t index
    for index in range(size):
        digest = (digest ^ data[index]) * 0x100000001b3ULL
    return digest


cdef bint find_witness(anchor, Witness *witness) except -1:
    """False if the memory could be freed and the library's fields are not where they should be."""
    cdef uint64_t *words
    cdef ArrayFields *fields
    cdef uint64_t start, size
    cdef int index
    if (storage := anchor.storage) is not None:
        words = <uint64_t *><uintptr_t>storage._cdata + 2  # past its class and reference counts
        start, size = anchor.start, storage.nbytes()
        if words[0] != start or size not in (words[1], words[2], words[3], words[4]):
            return False
        witness.address[0], witness.nbytes[0] = <uintptr_t>words, 5 * sizeof(uint64_t)
    elif (array := anchor.array) is not None:
        fields = <ArrayFields *>(<PyObject *>array + 1)
        if fields.data != anchor.start or fields.dimensions * sizeof(size_t) > WITNESS_BYTES:
            return False
        witness.address[0], witness.nbytes[0] = <uintptr_t>fields, sizeof(ArrayFields)
        witness.address[1], witness.nbytes[1] = fields.shape, fields.dimensions * sizeof(size_t)
    for index in range(2):
        witness.digest = digest_of(
            <unsigned char *>witness.address[index], witness.nbytes[index], witness.digest
        )
    return not anchor.has_moved()  # last, so that the digest is not of a later state


def mapped_part(uint64_t mapping, uint64_t offset, int64_t nbytes):
    cdef KeyPart part
    memset(&part, 0, sizeof(part))
    part.mapping, part.address, part.nbytes = mapping, offset, nbytes
    return (<char *>&part)[: sizeof(part)]


def attached_part(uint64_t address, int64_t nbytes, anchor):
    """For a part of a `Loan`. None if the peer could not tell that it has been freed."""
    cdef KeyPart part
    memset(&part, 0, sizeof(part))
    part.address, part.nbytes = address, nbytes
    return (<char *>&part)[: sizeof(part)] if find_witness(anchor, &part.witness) else None


@cython.final
cdef class PeerMemory:
    """The peer's `mapped_part`s and `attached_part`s, laid end to end.

    Raises:
        LookupError: `find_mapping` lacks one of the mappings.
        ValueError: a part makes no sense.
    """

    def __cinit__(self, bytes parts not None, find_mapping):
        cdef Py_ssize_t index, count = len(parts) // sizeof(KeyPart)
        cdef KeyPart *part
        cdef uint64_t base, room
        self.layout, self.mappings = Layout(), []
        self.parts = <KeyPart *>PyMem_Malloc(len(parts) + 1)
        if self.parts == NULL:
            raise MemoryError
        memcpy(self.parts, <char *>parts, len(parts))
        for index in range(count):
            part, base = self.parts + index, 0
            if max(part.witness.nbytes[0], part.witness.nbytes[1]) > WITNESS_BYTES:
                raise ValueError("a witness is too long")
            if part.mapping:
                if (mapping := find_mapping(part.mapping)) is None:
                    raise LookupError
                base, room = mapping._address, len(mapping)
                if part.address > room or <uint64_t>part.nbytes > room - part.address:
                    raise ValueError("a part lies outside its mapping")
                self.mappings.append(mapping)
            self.attaches |= not part.mapping
            self.layout.append(base + part.address, part.nbytes)

    def __dealloc__(self):
        PyMem_Free(self.parts)
