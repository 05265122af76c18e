# cython: cdivision=True
"""The work done for every small message: credits, framing, parsing and the inbox.

Everything else, and every decision about waiting, is made in Python. See frames.py for the format.
"""

from collections import deque

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from aiordma._errors import ProtocolError
from aiordma._memory import Memory

cdef extern from "<endian.h>":
    uint32_t htole32(uint32_t)
    uint32_t le32toh(uint32_t)
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef packed struct Header:
    uint8_t kind
    uint8_t flag
    uint32_t length
    uint64_t id
    uint64_t value

cdef enum:
    MESSAGE = 0
    LAST_DATA_KIND = 3
    RAW = 0
    WITH_ARRAYS = 2
    SENT = 1
    PARTLY = 2
    OVERHEAD = 23
    MAX_CONTROL_PAYLOAD = 32768
    # What a message costs beyond its payload: about what the inbox spends to hold an empty one.
    BOOKKEEPING = 128
    # A task that never has to wait still yields, after this many calls or nanoseconds.
    TURN_CALLS = 256
    TURN_TIME = 1000000

EMPTY = object()


cdef inline int64_t now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * 1000000000 + time.tv_nsec


cdef class Gate:
    """What the queues of one connection share: the way to the link, the turn and the totals."""

    cdef object try_send, retract
    cdef Py_ssize_t largest_joined, largest
    cdef int calls
    cdef int64_t turn_began
    cdef public bint clear  # nothing waits in the outbox
    cdef public int64_t messages_sent, bytes_sent, messages_received, bytes_received

    def __init__(self, try_send, retract, largest_joined, largest):
        """Messages up to `largest` bytes are tried at once: joined into one frame, or in parts."""
        self.largest_joined = largest_joined
        self.try_send = try_send
        self.retract = retract
        self.largest = largest
        self.clear = True

    cpdef bint turn_is_over(self) noexcept:
        self.calls += 1
        if self.calls < 4:
            return False  # a request and its reply never read the clock
        if self.calls == 4:
            self.turn_began = now()
        elif self.calls > TURN_CALLS or now() - self.turn_began > TURN_TIME:
            self.calls = TURN_CALLS
            return True
        return False

    cpdef void new_turn(self) noexcept:
        self.calls = 0


cdef class Flow:
    """One queue's credits, in both directions, and its inbox."""

    cdef Gate gate
    cdef int64_t window, max_message
    cdef public uint64_t id  # 0 until this side opens the queue

    cdef public int encoding  # of a message that is a plain bytes object
    cdef public object encode
    cdef public object plain_class, encode_plain  # a shortcut for items that hold no arrays
    cdef public int64_t capacity
    cdef public bint unobstructed  # open for sending, and no sender waits
    cdef public bint peer_opened
    cdef readonly int64_t unacknowledged, unacknowledged_cost, messages_sent, bytes_sent

    cdef object inbox, enqueue, dequeue
    cdef public object decoders, report
    cdef public object parked, wake  # the receivers that wait, and the way to wake one
    cdef public bint discarding, peer_finished, peer_blocked, assembling, wants_views
    cdef public int64_t report_every
    cdef int64_t admitted_cost, taken_cost
    cdef readonly int64_t taken, unread, unread_bytes, messages_received, bytes_received

    def __init__(self, Gate gate, window, max_message):
        self.gate = gate
        self.window = window
        self.max_message = max_message
        self.capacity = self.report_every = 1 << 62
        self.inbox = deque()
        self.enqueue = self.inbox.append
        self.dequeue = self.inbox.popleft

    cpdef bint has_credit(self, int64_t size) noexcept:
        if self.unacknowledged >= self.capacity:
            return False
        if self.unacknowledged_cost + size + BOOKKEEPING <= self.window:
            return True
        return self.unacknowledged == 0 and (self.peer_opened or size <= self.window)

    cpdef void charge(self, int64_t count, int64_t size) noexcept:
        """Spend credit on `count` messages of `size` bytes in all. Negative values refund it."""
        self.unacknowledged += count
        self.unacknowledged_cost += size + count * BOOKKEEPING
        self.messages_sent += count
        self.bytes_sent += size
        self.gate.messages_sent += count
        self.gate.bytes_sent += size

    def credit(self, count, cost):
        if count > self.unacknowledged or cost > self.unacknowledged_cost:
            raise ProtocolError("it returned more credit than was spent")
        self.unacknowledged -= count
        self.unacknowledged_cost -= cost

    cdef char *frame(self, char *out, bytes message, int encoding) noexcept:
        cdef Py_ssize_t size = PyBytes_GET_SIZE(message)
        (<Header *>out)[0] = Header(MESSAGE, encoding, htole32(size), htole64(self.id), 0)
        memcpy(out + sizeof(Header), PyBytes_AS_STRING(message), size)
        out[sizeof(Header) + size] = 1
        return out + OVERHEAD + size

    def offer(self, item):
        """Encode and, if nothing at all stands in the way, send. Returns the message if unsent."""
        if type(item) is bytes and self.encoding == RAW:
            message = item
        elif type(item) is self.plain_class:
            try:
                message = self.encode_plain(item)
            except Exception:
                message = self.encode(item)  # which copes, or says why not
        else:
            message = self.encode(item)
        return None if self.send_if_easy(message) else message

    cdef bint send_if_easy(self, message) except -1:
        cdef Gate gate = self.gate
        cdef int encoding = self.encoding, outcome
        cdef Py_ssize_t size
        cdef Header header
        if not self.unobstructed or not gate.clear:
            return False
        if type(message) is bytes:
            size, parts = PyBytes_GET_SIZE(message), None
        else:
            encoding, size, parts, on_gpu = message
            if on_gpu:
                return False
        if size > gate.largest or size > self.max_message or not self.has_credit(size):
            return False
        if gate.turn_is_over():
            return False
        if size <= gate.largest_joined:
            frame = PyBytes_FromStringAndSize(NULL, size + OVERHEAD)
            payload = message if parts is None else b"".join(parts)
            self.frame(PyBytes_AS_STRING(frame), <bytes>payload, encoding)
            outcome = gate.try_send(frame)
        else:
            header = Header(MESSAGE, encoding, htole32(size), htole64(self.id), 0)
            first = PyBytes_FromStringAndSize(<char *>&header, sizeof(Header))
            outcome = gate.try_send(first, *(parts or (message,)), b"\x01")
        if outcome == SENT:
            self.charge(1, size)
        elif outcome == PARTLY:
            gate.retract()
        return outcome == SENT

    def pack(self, list messages, Py_ssize_t start, Py_ssize_t room):
        """Frame and charge as many as credit and `room` allow. Returns (frames, count, bytes)."""
        cdef Py_ssize_t end = start, total = 0, size, index
        while end < len(messages) and type(messages[end]) is bytes:
            size = PyBytes_GET_SIZE(messages[end])
            room -= size + OVERHEAD
            if room < 0 or not self.has_credit(size):
                break
            self.charge(1, size)
            total += size
            end += 1
        frames = PyBytes_FromStringAndSize(NULL, total + (end - start) * OVERHEAD)
        cdef char *out = PyBytes_AS_STRING(frames)
        for index in range(start, end):
            out = self.frame(out, <bytes>messages[index], self.encoding)
        return frames, end - start, total

    cpdef int admit(self, uint64_t size, int encoding) except -1:
        """Check that the peer may send such a message, before anything is allocated for it."""
        if self.peer_finished or self.assembling or encoding > WITH_ARRAYS:
            raise ProtocolError("it sent a message out of turn, or in an unknown encoding")
        if size > <uint64_t>self.max_message:
            raise ProtocolError(f"it sent {size} bytes, and max_message is {self.max_message}")
        if self.discarding or self.admitted_cost + <int64_t>size + BOOKKEEPING <= self.window:
            return 0
        if self.admitted_cost or (self.id == 0 and <int64_t>size > self.window):
            raise ProtocolError("it sent more than its credit")
        return 0

    cpdef deliver(self, int encoding, payload):
        if self.discarding:
            return
        cdef int64_t size = len(payload)
        # Most messages need no tuple, and so make no work for the garbage collector.
        self.enqueue(payload if encoding == self.encoding and self.id else (encoding, payload))
        self.admitted_cost += size + BOOKKEEPING
        self.unread += 1
        self.unread_bytes += size
        self.messages_received += 1
        self.bytes_received += size
        self.gate.messages_received += 1
        self.gate.bytes_received += size
        if self.parked:
            self.wake()

    def take(self, bint fairly):
        """The next message, decoded. EMPTY if there is none or, `fairly`, the turn is over."""
        if not self.unread:
            if fairly:
                self.gate.new_turn()  # the caller is about to wait
            return EMPTY
        if fairly and self.gate.turn_is_over():
            return EMPTY
        cdef int encoding = self.encoding
        payload = self.dequeue()
        if type(payload) is tuple:
            encoding, payload = <tuple>payload
        cdef int64_t size = len(payload)
        self.unread -= 1
        self.unread_bytes -= size
        self.taken += 1
        self.taken_cost += size + BOOKKEEPING
        if (
            self.peer_blocked
            or self.taken >= self.report_every
            or self.taken_cost >= self.window // 8
        ):
            self.report()
        decode = (<tuple>self.decoders)[encoding]
        return payload if decode is type(payload) else decode(payload)

    def collect_credit(self):
        """The (messages, cost) taken since the last call, which the peer may now spend again."""
        credit = self.taken, self.taken_cost
        self.admitted_cost -= self.taken_cost
        self.taken = self.taken_cost = 0
        self.peer_blocked = False
        return credit

    def discard(self):
        self.discarding = True
        self.inbox.clear()
        self.unread = self.unread_bytes = 0


cdef class Parser:
    """Turns a link's bytes, however they are cut up, into deliveries and calls.

    A data frame's payload goes straight to the view that `locate(kind, id, value, length)` gives,
    or nowhere if that is None. Other frames go to `handle(kind, flag, id, value, payload)`.
    """

    cdef dict flows
    cdef object locate, handle
    cdef Header header  # a private copy, since a peer can rewrite a shared ring at any time
    cdef size_t header_filled, remaining
    cdef char *cursor  # NULL while a payload is being skipped
    cdef object target  # keeps the memory under the cursor alive
    cdef Flow flow
    cdef bint stopped

    def __init__(self, dict flows, locate, handle):
        self.flows = flows
        self.locate = locate
        self.handle = handle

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
            if self.header_filled < sizeof(Header):
                step = min(left, sizeof(Header) - self.header_filled)
                memcpy(<char *>&self.header + self.header_filled, data, step)
                self.header_filled += step
                if self.header_filled == sizeof(Header):
                    self.begin()
            elif self.remaining:
                step = min(left, self.remaining)
                if self.cursor:
                    memcpy(self.cursor, data, step)
                    self.cursor += step
                self.remaining -= step
            else:
                step = 1
                self.finish(data[0])
            data += step
            left -= step
        return 0

    cdef int begin(self) except -1:
        cdef Header *header = &self.header
        cdef Py_buffer view
        header.length = le32toh(header.length)
        header.id = le64toh(header.id)
        header.value = le64toh(header.value)
        self.remaining = header.length
        if header.kind == MESSAGE:
            self.flow = self.flows.get(header.id)
            if self.flow is None:
                raise ProtocolError("it sent on a queue that it has not opened")
            self.flow.admit(header.length, header.flag)
            if header.flag == WITH_ARRAYS or (header.flag == RAW and self.flow.wants_views):
                self.target = PyByteArray_FromStringAndSize(NULL, header.length)
                self.cursor = PyByteArray_AS_STRING(self.target)
                return 0
        elif header.kind <= LAST_DATA_KIND:
            self.target = self.locate(header.kind, header.id, header.value, header.length)
            if self.target is not None:
                PyObject_GetBuffer(self.target, &view, PyBUF_WRITABLE)
                if view.len == header.length:
                    self.cursor = <char *>view.buf
                PyBuffer_Release(&view)
                if self.cursor == NULL and header.length:
                    raise ProtocolError("it sent data past the end of its destination")
            return 0
        elif header.length > MAX_CONTROL_PAYLOAD:
            raise ProtocolError(f"it sent a control frame of {header.length} bytes")
        self.target = PyBytes_FromStringAndSize(NULL, header.length)
        self.cursor = PyBytes_AS_STRING(self.target)
        return 0

    cdef int finish(self, uint8_t counts) except -1:
        cdef Header header = self.header
        payload, self.target = self.target, None
        self.cursor = NULL
        self.header_filled = 0
        if counts > 1:
            raise ProtocolError("a frame did not end where its header said")
        if counts and header.kind == MESSAGE:
            self.flow.deliver(header.flag, payload)
        elif counts and header.kind > LAST_DATA_KIND:
            self.handle(header.kind, header.flag, header.id, header.value, payload)
        self.flow = None
        return 0

    def window(self, size_t least):
        """The rest of this payload's destination, if that long, for a socket to fill directly."""
        if self.cursor == NULL or self.remaining < least:
            return None
        return Memory(<uintptr_t>self.cursor, self.remaining, self.target)

    def advance(self, size_t filled):
        assert self.cursor != NULL and filled <= self.remaining
        self.cursor += filled
        self.remaining -= filled

    def skip(self, int kind, uint64_t id):
        """If such a data frame is half way in, leave its destination alone from now on."""
        if self.header_filled == sizeof(Header) and self.header.kind == kind:
            if self.header.id == id:
                self.cursor = NULL
                self.target = None

    def stop(self):
        self.stopped = True
        self.cursor = NULL
        self.target = self.flow = None
