cimport cython

from aiordma._queues.reference cimport Reference

cdef Py_ssize_t _MAX_PARTS, _SHORT_BODY, _IN_BEGIN
cdef object _BEGIN, _PIECE, _COMMIT, _pack_header


@cython.final
cdef class Outgoing:
    cdef readonly object size, state
    cdef object _session, _outbox, _queue_id, _ready, _on_change, _scope, _request, _in_outbox
    cdef object _sent_at_once
    cdef Reference _reference
    cdef list _parts, _begin
    cdef tuple _frames
    cdef Py_ssize_t _offset
    cdef bint _has_cut_commit

    @cython.locals(encoded=bytes, end=bytes)
    cdef _announce(self, message)

    @cython.locals(offset=Py_ssize_t, index=Py_ssize_t)
    cdef _leave_out(self, list ranges)

    cpdef bint try_to_end(self) except -1
    cdef bint _send_at_once(self) except -1

    @cython.locals(parts=list, payload=list, room=Py_ssize_t, most=Py_ssize_t)
    cdef bint _cut(self) except -1

    cpdef cancel(self)
    cpdef abandon(self, bint closing)


cdef bytes _shapes_of(message)
