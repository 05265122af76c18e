# cython: cdivision=True
"""The work done for every small message: credits, framing, parsing and the inbox.

Everything else, and every decision about waiting, is made in Python. See frames.py for the format.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE, PyByteArray_Resize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.list cimport PyList_GET_ITEM
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from aiordma._base.guard cimport Guard

from aiordma._base.errors import ProtocolError
from aiordma._protocol.frames import Scattered, Snapshot

cdef extern from "<endian.h>":
    uint32_t htole32(uint32_t)
    uint32_t le32toh(uint32_t)
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef extern from *:
    void prefetch "__builtin_prefetch"(const char *)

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


cdef inline Py_ssize_t length_of(payload) except -1:
    return PyBytes_GET_SIZE(payload) if type(payload) is bytes else len(payload)


cdef bytes header_of(int kind, int flag, uint32_t length, uint64_t id, uint64_t value):
    cdef Header header = Header(kind, flag, htole32(length), htole64(id), htole64(value))
    return PyBytes_FromStringAndSize(<char *>&header, sizeof(Header))


@cython.final
cdef class Gate:
    """What the queues of one connection share: the way to the link, the turn and the totals."""

    cdef object try_send, retract
    cdef Guard guard
    cdef bytearray spare_frame
    cdef Py_ssize_t largest_joined, largest
    cdef int calls
    cdef int64_t turn_began
    cdef public bint clear  # nothing waits in the outbox
    cdef public int64_t messages_sent, bytes_sent, messages_received, bytes_received

    def __init__(self, Guard guard not None, try_send, retract, largest_joined, largest):
        """Messages up to `largest` bytes are tried at once: joined into one frame, or in parts."""
        self.largest_joined = largest_joined
        self.try_send = try_send
        self.retract = retract
        self.largest = largest
        self.clear = True
        self.guard = guard

    cpdef bint turn_is_over(self) noexcept:
        self.calls += 1
        if self.calls < 4:
            return False  # a request and its reply never read the clock
        if self.calls == 4:
            self.turn_began = now()
        elif self.calls > TURN_CALLS:
            self.calls = TURN_CALLS
            return True
        # Calls that have proved to be quick cost not much more than the clock does.
        elif (self.calls < 16 or self.calls % 4 == 0) and now() - self.turn_began > TURN_TIME:
            self.calls = TURN_CALLS
            return True
        return False

    cpdef void new_turn(self) noexcept:
        self.calls = 0

    cdef bint sent(self, tuple parts) except -1:
        """Give the link all of one frame, or in effect none of it."""
        cdef int outcome
        try:
            outcome = self.try_send(*parts)
            if outcome == PARTLY:
                self.retract()
        except BaseException as error:
            self.guard.notice(error)  # nobody knows how much the link took
            raise
        return outcome == SENT


@cython.final
cdef class Flow:
    """One queue's credits, in both directions, and its inbox."""

    cdef Gate gate
    cdef int64_t window, max_message
    cdef public uint64_t id  # 0 until this side opens the queue

    cdef public int encoding  # of a message that is a plain bytes object
    cdef public object encode
    cdef public object plain_class, encode_into  # a shortcut for items that hold no arrays
    cdef public int64_t capacity
    cdef public bint unobstructed  # open for sending, and no sender waits
    cdef public bint peer_opened
    cdef readonly int64_t unacknowledged, unacknowledged_cost, messages_sent, bytes_sent

    cdef list inbox  # its last `unread` entries
    cdef public tuple decoders
    cdef public object explain  # turns a decoder's exception into a MessageError
    cdef public object report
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
        self.inbox = []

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

    cdef char *enclose(self, char *frame, Py_ssize_t size, int encoding) noexcept:
        """Write the two ends of a frame. Returns where its payload goes."""
        (<Header *>frame)[0] = Header(MESSAGE, encoding, htole32(size), htole64(self.id), 0)
        frame[sizeof(Header) + size] = 1
        return frame + sizeof(Header)

    cdef char *frame(self, char *out, bytes message, int encoding) noexcept:
        cdef Py_ssize_t size = PyBytes_GET_SIZE(message)
        memcpy(self.enclose(out, size, encoding), PyBytes_AS_STRING(message), size)
        return out + OVERHEAD + size

    def offer(self, item):
        """Encode and, if nothing at all stands in the way, send. Returns the message if unsent."""
        self.gate.guard.check_thread()
        if type(item) is bytes and self.encoding == RAW:
            message = item
        elif type(item) is self.plain_class:
            return self.offer_plain(item)
        elif type(item) is Snapshot:
            return None if self.send_if_easy(item.message) else item.freeze()
        else:
            message = self.encode(item)
        return None if self.send_if_easy(message) else message

    cdef offer_plain(self, item):
        """Encodes straight into a frame, which is used again and again."""
        cdef Gate gate = self.gate
        cdef bytearray frame = gate.spare_frame or bytearray(OVERHEAD)
        gate.spare_frame = None  # encoding can run the program's code, which may send too
        try:
            self.encode_into(item, frame, sizeof(Header))
        except Exception:
            message = self.encode(item)  # which copes, or says why not
            return None if self.send_if_easy(message) else message
        cdef Py_ssize_t size = PyByteArray_GET_SIZE(frame) - sizeof(Header)
        if size > gate.largest_joined:
            del frame[:sizeof(Header)]
            message = Scattered(self.encoding, size, [frame])
            return None if self.send_if_easy(message) else message
        PyByteArray_Resize(frame, size + OVERHEAD)
        cdef char *payload = self.enclose(PyByteArray_AS_STRING(frame), size, self.encoding)
        if self.is_easy(size) and gate.sent((frame,)):
            self.charge(1, size)
            gate.spare_frame = frame
            return None
        return PyBytes_FromStringAndSize(payload, size)

    cdef inline bint is_easy(self, Py_ssize_t size) noexcept:
        return (
            self.unobstructed
            and self.gate.clear
            and size <= min(self.gate.largest, self.max_message)
            and self.has_credit(size)
            and not self.gate.turn_is_over()
        )

    cpdef bint send_if_easy(self, message) except -1:
        cdef Gate gate = self.gate
        cdef int encoding = self.encoding
        cdef Py_ssize_t size
        if type(message) is bytes:
            size, parts = PyBytes_GET_SIZE(message), None
        else:
            encoding, size, parts, on_gpu = <tuple>message
            if on_gpu:
                return False
        if not self.is_easy(size):
            return False
        if size <= gate.largest_joined:
            frame = PyBytes_FromStringAndSize(NULL, size + OVERHEAD)
            payload = message if parts is None else b"".join(parts)
            self.frame(PyBytes_AS_STRING(frame), <bytes>payload, encoding)
            parts = (frame,)
        else:
            first = header_of(MESSAGE, encoding, size, self.id, 0)
            parts = (first, *(parts or (message,)), b"\x01")
        if not gate.sent(parts):
            return False
        self.charge(1, size)
        return True

    def send_easy_pieces(self, uint64_t offset, view, Py_ssize_t start, Py_ssize_t step):
        """Send `view` from `start` on, while the link takes whole pieces. Returns where it stopped.

        `view` belongs at `offset` in the large message.
        """
        cdef Gate gate = self.gate
        cdef Py_ssize_t size, end = len(view)
        while start < end and gate.clear and step <= gate.largest and not gate.turn_is_over():
            size = min(step, end - start)
            first = header_of(PIECE, 0, size, self.id, offset + start)
            if not gate.sent((first, view[start : start + size], b"\x01")):
                break
            start += size
        return start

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
        cdef int64_t size = length_of(payload)
        # Most messages need no tuple, and so make no work for the garbage collector.
        self.inbox.append(payload if encoding == self.encoding and self.id else (encoding, payload))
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
        self.gate.guard.check_thread()
        if not self.unread:
            if fairly:
                self.gate.new_turn()  # the caller is about to wait
            return EMPTY
        if fairly and self.gate.turn_is_over():
            return EMPTY
        cdef int encoding = self.encoding
        payload = self.pop_oldest()
        if type(payload) is tuple:
            encoding, payload = <tuple>payload
        cdef int64_t size = length_of(payload)
        self.unread_bytes -= size
        self.taken += 1
        self.taken_cost += size + BOOKKEEPING
        if (
            self.peer_blocked
            or self.taken >= self.report_every
            or self.taken_cost >= self.window // 8
        ):
            self.report()
        decode = self.decoders[encoding]
        if decode is type(payload):
            return payload
        try:
            return decode(payload)
        except Exception as error:
            raise self.explain(error) from None

    cdef inline pop_oldest(self):
        cdef Py_ssize_t oldest = len(self.inbox) - self.unread
        payload, self.inbox[oldest] = self.inbox[oldest], None
        self.unread -= 1
        if self.unread > 4:  # a long inbox has left the cache
            prefetch(<char *>PyList_GET_ITEM(self.inbox, oldest + 4))
            prefetch(<char *>PyList_GET_ITEM(self.inbox, oldest + 4) + 63)
        if oldest >= max(64, self.unread):
            del self.inbox[: oldest + 1]
        return payload

    def collect_credit(self):
        """The (messages, cost) taken since the last call, which the peer may now spend again."""
        credit = self.taken, self.taken_cost
        self.admitted_cost -= self.taken_cost
        self.taken = self.taken_cost = 0
        self.peer_blocked = False
        return credit

    def discard(self):
        self.discarding = True
        self.inbox = []
        self.unread = self.unread_bytes = 0


include "parser.pxi"
