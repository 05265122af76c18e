cimport cython
from libc.stdint cimport int64_t

from aiordma._base.guard cimport Guard
from aiordma._base.time_slice cimport TimeSlice
from aiordma._memory cimport loan
from aiordma._memory.loan cimport Loan
from aiordma._memory.spans cimport Spans
from aiordma._remote_memory.peer_grants cimport PeerGrant, PeerGrants, RemoteParts

cdef object _WRITE_END, _pack_header

# A coroutine's variables cannot be given types here, so `run` leaves its steps to these functions.


@cython.final
cdef class Transfers:
    cdef readonly PeerGrants grants
    cdef readonly object framed
    cdef readonly int64_t running, bytes_written, bytes_read
    cdef object _session, _direct, _start, _fast_path
    cdef Guard _guard
    cdef TimeSlice _time_slice

    cdef bint _would_pin_too_much(self, Loan local, Spans spans) except -1
    cdef _short_frame(self, PeerGrant grant, Loan local, Spans spans)
    cdef _close(self, Loan local)
    cdef bint _may_go_directly(self, PeerGrant grant) except -1
    cdef _direct_access(self, PeerGrant grant, bint may_try)
    cdef _in_frames(self, grant, local, spans, bint write)
    cdef _start_at_once(self, PeerGrant grant, Loan local, Spans spans, bint write)
    cdef _ended(self, PeerGrant grant, Spans spans, bint write, error)


cdef _checked_tag(notify)
cdef _only_grant(target)
cdef _add_ranges(Spans spans, runs, Loan local, int64_t base, int64_t nbytes, bint write)
cdef _begin(PeerGrant grant, Loan local, Spans spans, bint write, bint is_long, bint is_tagged)


@cython.final
cdef class _ShortWrite:
    cdef readonly object outcome
    cdef object _session, _signal

    cpdef send(self, serial, tuple frame)
    cpdef error(self)


@cython.final
cdef class _Carrier:
    cdef Transfers _transfers
    cdef PeerGrant _grant
    cdef bint _write, _may_try
