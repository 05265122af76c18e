"""Frames as bytes: writing those of small messages, and parsing all. frames.py has the format."""

import struct

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport (
    PyByteArray_AS_STRING, PyByteArray_FromStringAndSize, PyByteArray_Resize,
)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from aiordma._protocol.inflow cimport Inflow

from aiordma._base.errors import ProtocolError
from aiordma._base.raw import Memory, has_moved
from aiordma._protocol.frames import Frame, Kind

cdef extern from "<endian.h>":
    uint32_t htole32(uint32_t)
    uint32_t le32toh(uint32_t)
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef extern from "copy.h":
    const uint64_t LARGER_THAN_CACHE
    void copy_through_cache(char *, const char *, size_t)
    void copy_past_cache(char *, const char *, size_t)
    void finish_copying()

cdef packed struct Header:
    uint8_t kind
    uint8_t flag
    uint32_t length
    uint64_t id
    uint64_t value

cdef enum:
    MESSAGE = 0
    PIECE = 1
    LAST_DATA_KIND = 3
    OVERHEAD = 23  # a frame's header and end byte
    MAX_CONTROL_PAYLOAD = 32768
    MAX_WINDOWS = 512  # a system call takes 1,024


cdef inline Header message_header(Py_ssize_t size, int encoding, uint64_t id) noexcept:
    return Header(MESSAGE, encoding, htole32(size), htole64(id), 0)


cdef inline char *enclose(char *frame, Py_ssize_t size, int encoding, uint64_t id) noexcept:
    """Write a frame's header and end byte. Returns where its payload goes."""
    (<Header *>frame)[0] = message_header(size, encoding, id)
    frame[sizeof(Header) + size] = 1
    return frame + sizeof(Header)


cdef inline char *write_frame(char *out, bytes message, int encoding, uint64_t id) except NULL:
    cdef Py_ssize_t size = len(message)
    memcpy(enclose(out, size, encoding, id), PyBytes_AS_STRING(message), size)
    return out + OVERHEAD + size


cpdef bytes header_of(Py_ssize_t size, int encoding, uint64_t id):
    cdef Header header = message_header(size, encoding, id)
    return PyBytes_FromStringAndSize(<char *>&header, sizeof(Header))


cpdef bytes frame_of(bytes message, int encoding, uint64_t id):
    frame = PyBytes_FromStringAndSize(NULL, len(message) + OVERHEAD)
    write_frame(PyBytes_AS_STRING(frame), message, encoding, id)
    return frame


@cython.wraparound(False)
cpdef bytes frames_of(
    list messages, Py_ssize_t start, Py_ssize_t end, Py_ssize_t total, int encoding, uint64_t id
):
    """A frame for each of `messages[start:end]`, which must be `bytes` of that `total` length."""
    cdef Py_ssize_t index
    frames = PyBytes_FromStringAndSize(NULL, total + (end - start) * OVERHEAD)
    cdef char *out = PyBytes_AS_STRING(frames)
    for index in range(start, end):
        out = write_frame(out, <bytes>messages[index], encoding, id)
    return frames


cpdef int finish_frame(bytearray frame, int encoding, uint64_t id) except -1:
    """Make a frame of a message that was encoded behind room for a header."""
    cdef Py_ssize_t size = len(frame) - sizeof(Header)
    PyByteArray_Resize(frame, size + OVERHEAD)
    enclose(PyByteArray_AS_STRING(frame), size, encoding, id)
    return 0


cpdef bytes payload_of(bytearray frame):
    cdef Py_ssize_t size = len(frame) - OVERHEAD
    return PyBytes_FromStringAndSize(PyByteArray_AS_STRING(frame) + sizeof(Header), size)


@cython.final
cdef class Parser:
    """Turns a link's bytes, however they are cut up, into deliveries and calls.

    Each link feeds its connection's parser. A whole message goes to the inbox of its queue, which
    `flows` has by the peer's number for it. No length from the peer is used before it is checked.

    A data frame's payload goes straight to the view or list of views that
    `locators[kind](id, value, length)` gives, or nowhere if that is None. Any other `Frame` goes to
    `handlers[kind]`, and so does the header of a data frame whose destination was freed half way.
    """

    cdef dict flows, locators, handlers
    cdef Header header  # a private copy, since a peer can rewrite a shared ring at any time
    cdef size_t header_filled, remaining
    cdef char *cursor  # NULL while a payload is being skipped
    cdef size_t room  # at the cursor
    cdef object target  # keeps the memory under the cursor alive
    cdef list later_targets  # the last is next
    cdef Inflow flow  # of the last message
    cdef uint64_t flow_id
    cdef bint stopped
    cdef readonly uint64_t payload_bytes  # that have arrived

    def __init__(self, dict flows, dict locators, dict handlers):
        self.flows, self.locators, self.handlers = flows, locators, handlers

    def feed(self, data):
        cdef Py_buffer view
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            self.consume(<const char *>view.buf, view.len)
        finally:
            PyBuffer_Release(&view)

    cdef int consume(self, const char *data, size_t left) except -1:
        cdef size_t step
        while left and not self.stopped:
            if self.header_filled == 0 and left >= sizeof(Header):
                step = self.header_filled = sizeof(Header)
                memcpy(&self.header, data, sizeof(Header))
                self.begin()
            elif self.header_filled < sizeof(Header):
                step = min(left, sizeof(Header) - self.header_filled)
                memcpy(<char *>&self.header + self.header_filled, data, step)
                self.header_filled += step
                if self.header_filled == sizeof(Header):
                    self.begin()
            elif self.remaining:
                step = min(left, self.room if self.cursor else self.remaining)
                if self.cursor:
                    self.place(data, step)
                self.pass_over(step)
            else:
                step = 1
                self.finish(data[0])
            data += step
            left -= step
        return 0

    cdef inline void place(self, const char *data, size_t size) noexcept:
        if self.header.kind == PIECE and self.header.value >= LARGER_THAN_CACHE:
            copy_past_cache(self.cursor, data, size)
            finish_copying()
        else:
            copy_through_cache(self.cursor, data, size)

    cdef inline int pass_over(self, size_t size) except -1:
        self.remaining -= size
        self.payload_bytes += size
        if self.cursor:
            self.cursor, self.room = self.cursor + size, self.room - size
            if self.remaining and not self.room:
                self.aim_at(self.later_targets.pop() if self.later_targets else None)
        return 0

    cdef int aim_at(self, target) except -1:
        cdef Py_buffer view
        self.target, self.cursor, self.room = target, NULL, 0
        if target is not None:
            PyObject_GetBuffer(target, &view, PyBUF_WRITABLE)
            self.room = view.len
            if self.room == self.remaining or (self.later_targets and self.room < self.remaining):
                self.cursor = <char *>view.buf
            PyBuffer_Release(&view)
        if self.cursor == NULL and self.remaining:
            raise ProtocolError("it sent data past the end of its destination")
        return 0

    cdef int begin(self) except -1:
        cdef Header *header = &self.header
        header.length = le32toh(header.length)
        header.id = le64toh(header.id)
        header.value = le64toh(header.value)
        self.room = self.remaining = header.length
        if header.kind == MESSAGE:
            if self.flow is None or self.flow_id != header.id:
                self.flow, self.flow_id = self.flows.get(header.id), header.id
            if self.flow is None:
                raise ProtocolError("it sent on a queue that it has not opened")
            self.flow.admit(header.length, header.flag)
            if self.flow.needs_writable(header.flag):
                self.target = PyByteArray_FromStringAndSize(NULL, header.length)
                self.cursor = PyByteArray_AS_STRING(self.target)
                return 0
        elif header.kind <= LAST_DATA_KIND:
            target = self.locators[header.kind](header.id, header.value, header.length)
            if type(target) is list:
                self.later_targets = target[:0:-1]
                target = target[0] if target else None
            return 0 if target is None else self.aim_at(target)
        elif header.length > MAX_CONTROL_PAYLOAD:
            raise ProtocolError(f"it sent a control frame of {header.length} bytes")
        self.target = PyBytes_FromStringAndSize(NULL, header.length)
        self.cursor = PyBytes_AS_STRING(self.target)
        return 0

    cdef int finish(self, uint8_t counts) except -1:
        cdef Header header = self.header
        payload, self.target, self.later_targets = self.target, None, None
        self.cursor = NULL
        self.header_filled = 0
        if counts > 1:
            raise ProtocolError("a frame did not end where its header said")
        if counts and header.kind == MESSAGE:
            self.flow.deliver_small(header.flag, payload, header.length)
        elif counts and header.kind > LAST_DATA_KIND:
            self.flow = None  # this frame may close it
            self.handle(header, payload)
        return 0

    cdef int handle(self, Header header, payload) except -1:
        if (handler := self.handlers.get(header.kind)) is None:
            raise ProtocolError(f"it sent a frame of unknown kind {header.kind}")
        try:
            handler(Frame(header.kind, header.flag, header.id, header.value, payload))
        except (struct.error, UnicodeDecodeError) as error:
            name = Kind(header.kind).name
            raise ProtocolError(f"it sent a malformed {name} frame: {error}") from None
        return 0

    def recheck(self):
        """Before going on with a frame, if other tasks have run. One may have freed a tensor."""
        if self.cursor != NULL and self.remaining and PIECE <= self.header.kind <= LAST_DATA_KIND:
            if has_moved([self.target, *(self.later_targets or ())]):
                self.skip(self.header.kind, self.header.id)
                self.handle(self.header, b"")

    def window(self, size_t least):
        """Views of the rest of this payload's destination, if that long, for a socket to fill."""
        if self.cursor == NULL or self.remaining < least:
            return None
        views = [Memory(<uintptr_t>self.cursor, self.room, self.target)]
        return views + self.later_targets[:-MAX_WINDOWS:-1] if self.later_targets else views

    def advance(self, size_t filled):
        cdef size_t step
        while filled:
            assert self.cursor != NULL
            step = min(filled, self.room)
            self.pass_over(step)
            filled -= step

    def skip(self, int kind, uint64_t id):
        """If such a data frame is half way in, leave its destination alone from now on."""
        if self.header_filled == sizeof(Header) and self.header.kind == kind:
            if self.header.id == id:
                self.cursor = NULL
                self.target = self.later_targets = None

    def relocate(self, int kind, uint64_t id, locate):
        """As `skip`, but the rest of the frame goes to the view that `locate(value, length)` gives.

        The frame's value must be an offset.
        """
        cdef bint is_half_in = self.cursor != NULL and self.remaining
        self.skip(kind, id)
        if is_half_in and self.cursor == NULL:
            offset = self.header.value + self.header.length - self.remaining
            if (target := locate(offset, self.remaining)) is not None:
                self.aim_at(target)

    def stop(self):
        self.stopped = True
        self.cursor = NULL
        self.target = self.later_targets = self.flow = None
