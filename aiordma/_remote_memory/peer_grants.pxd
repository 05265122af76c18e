cimport cython
from libc.stdint cimport int64_t

from aiordma._memory.spans cimport Layout, Spans


@cython.final
cdef class PeerGrant:
    cdef readonly object serial
    cdef readonly bytes key
    cdef readonly int rights
    cdef readonly bint revoked
    cdef public object resolved
    cdef readonly Py_ssize_t preface_bytes
    cdef int64_t nbytes
    cdef bytes secret
    cdef object _session, _mask, _tag_credit, _revoke_request
    cdef int64_t _unread_tags, _direct_transfers
    cdef bint _has_tensors, _was_written
    cdef int64_t _announced_start, _announced_end, _written_start, _written_end

    cpdef check_mask(self, Spans spans)

    @cython.locals(start=int64_t, end=int64_t)
    cpdef begin_write(self, Spans spans, bint is_tagged)

    @cython.locals(start=int64_t, end=int64_t)
    cdef end_write(self, Spans spans)

    cdef bytes _take_written(self, total)
    cdef direct_began(self)
    cpdef direct_ended(self)


@cython.final
cdef class RemoteParts:
    cdef readonly Layout layout
    cdef readonly list grants
    cdef public PeerGrant only_grant


@cython.final
cdef class PeerGrants:
    cdef object _session, _connection_id, _last_serial, _grant_arrived
    cdef dict _grants
    cdef int64_t _key_bytes

    @cython.locals(grant=PeerGrant)
    cdef PeerGrant find(self, remote, int right)
