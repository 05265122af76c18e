# Part of flow.pyx: sending a message at once, and the credit that allows it.

import sys

from cpython.bytearray cimport PyByteArray_GET_SIZE, PyByteArray_Resize

from aiordma._protocol.frames import Scattered, Snapshot

cdef enum:
    REFUSED = 0  # these three are from `Link.try_send`
    SENT = 1
    PARTLY = 2
    OVERHEAD = 23  # a frame's header and end byte
    MAX_PARTS = 500  # in one frame: sendmsg takes 1,024
    # On a link that may take only part of a frame, which then has to be retracted.
    WORTH_TRYING = 1 << 14
    # Copying a message this small into its frame is quicker than passing three parts.
    JOIN_UP_TO = 2048


cdef bytes header_of(int kind, int flag, uint32_t length, uint64_t id, uint64_t value):
    cdef Header header = Header(kind, flag, htole32(length), htole64(id), htole64(value))
    return PyBytes_FromStringAndSize(<char *>&header, sizeof(Header))


@cython.final
cdef class FastPath:
    """The way straight to a connection's link, past its outbox. All its queues share it.

    The outbox keeps it closed while any frame waits there, so nothing overtakes.
    """

    cdef Guard guard
    cdef object try_send, retract, could_take
    cdef bytearray spare_frame
    cdef Py_ssize_t largest_joined, largest_tried
    cdef bint deferred, all_or_nothing
    cdef readonly bint is_open

    def __init__(self, Guard guard not None, link):
        self.guard = guard
        self.try_send, self.retract, self.could_take = link.try_send, link.retract, link.could_take
        self.deferred, self.all_or_nothing = link.deferred, link.all_or_nothing
        self.largest_joined = JOIN_UP_TO if link.all_or_nothing else WORTH_TRYING
        self.is_open = True
        self.take_sizes_of(link)

    def take_sizes_of(self, link):
        # A link that sends only on a later loop iteration would let `send` return too early.
        self.largest_tried = (
            link.max_whole if link.all_or_nothing else -1 if link.deferred else WORTH_TRYING
        )

    def set_open(self, bint is_open):
        self.is_open = is_open

    def sent_at_once(self, *parts):
        """Whether the link has taken all these frames. If not, it has none."""
        return self.is_open and self.all_or_nothing and self.send(parts)

    def offer(self, bytes frames):
        """What the link's `try_send` makes of them, unless others wait."""
        return self.attempt((frames,), False) if self.is_open else REFUSED

    cdef bint send(self, tuple parts) except -1:
        """Give the link all of one frame, or in effect none of it."""
        cdef int outcome = self.attempt(parts, not self.deferred)
        return outcome == SENT or (outcome == PARTLY and self.deferred)

    cdef inline int attempt(self, tuple parts, bint retracts) except -1:
        cdef int outcome
        cdef bint has_raised = True
        try:
            outcome = self.try_send(*parts)
            if outcome == PARTLY and retracts:
                self.retract()
            has_raised = False
        finally:  # compiled, an `except` costs time even when nothing is raised
            if has_raised:
                self.guard.notice(sys.exception())  # nobody knows how much the link took
        return outcome


@cython.final
cdef class Outflow:
    """The sending half of one queue: its credit, and sending a message at once.

    `Queue` offers every item here first. What cannot go at once goes to the queue's `Sender`, to
    wait. `may_send` is the one test for going at once, and `has_credit` the one test of credit.
    """

    cdef FastPath path
    cdef TimeSlice time_slice
    cdef int64_t window, max_message, capacity
    cdef int encoding  # of a message that is a plain `bytes`
    cdef object encode, plain_class, encode_into
    cdef Rule rule
    cdef bint takes_any_class, is_flat
    cdef bint is_blocked  # messages wait ahead of a new one, or the queue takes no more
    cdef int64_t unacknowledged_cost
    cdef public int64_t waits_from  # a message of this size is not tried at once if it can wait
    cdef readonly uint64_t id  # 0 until this side opens the queue
    cdef readonly bint is_open_at_peer
    cdef readonly int64_t unacknowledged
    cdef readonly Traffic traffic
    cdef readonly Account account

    def __init__(
        self, FastPath path not None, TimeSlice time_slice not None, total, window, max_message,
        balance,
    ):
        self.account = Account(balance)
        self.path = path
        self.time_slice = time_slice
        self.traffic = Traffic(total)
        self.window = window
        self.max_message = max_message
        self.is_blocked, self.waits_from = True, 1 << 62

    def open(self, id, codec, capacity):
        self.id = self.account.id = id
        self.capacity = capacity or 1 << 62
        self.encoding, self.encode = codec.encoding, codec.encode
        self.plain_class, self.encode_into = codec.plain_class, codec.encode_into
        self.rule, self.is_flat = codec.rule, codec.is_flat
        self.takes_any_class = codec.takes_any_class

    def peer_opened(self):
        self.is_open_at_peer = True

    def set_blocked(self, bint is_blocked):
        self.is_blocked = is_blocked

    cpdef bint has_place(self) noexcept:
        """Whether `capacity` allows another message."""
        return self.unacknowledged < self.capacity

    cpdef bint has_credit(self, int64_t size) noexcept:
        return self.has_room(size) and self.account.covers(size)

    cpdef bint has_room(self, int64_t size) noexcept:
        """In the queue's window."""
        if self.has_place() and self.unacknowledged_cost + size + BOOKKEEPING <= self.window:
            return True
        # One larger than the window may go alone, once the peer has shown that it wants the queue.
        return self.unacknowledged == 0 and (self.is_open_at_peer or size <= self.window)

    def charge(self, int64_t count, int64_t size):
        """Spend credit on `count` messages of `size` bytes in all. Negative values refund it."""
        self.spend(count, size)

    cdef inline void spend(self, int64_t count, int64_t size) noexcept:
        self.unacknowledged += count
        self.unacknowledged_cost += size + count * BOOKKEEPING
        self.traffic.add(count, size)
        if count > 0:
            self.account.spend(size + count * BOOKKEEPING)
        else:
            self.account.refund(-size - count * BOOKKEEPING)

    def credit(self, count, cost):
        """The peer reports having read `count` messages."""
        if count > self.unacknowledged or cost > self.unacknowledged_cost:
            raise ProtocolError("it returned more credit than was spent")
        self.unacknowledged -= count
        self.unacknowledged_cost -= cost

    cpdef bint may_send(self, Py_ssize_t size, bint can_wait) except -1:
        """Whether to try the link now. One that `can_wait` leaves doubtful cases to waiting."""
        cdef FastPath path = self.path
        if self.is_blocked or not path.is_open or size > self.max_message:
            return False
        if not self.has_credit(size):
            return False
        if can_wait:
            is_small = size <= path.largest_tried and size < self.waits_from
            return is_small and not self.time_slice.is_over()
        return size <= path.largest_tried or (size >> 31 == 0 and path.could_take(size))

    # Two methods, since Python calls one of a single argument fastest.

    def offer(self, item):
        """Encode `item`, and send it at once if that may be. Returns the message if it was not."""
        return self.offer_item(item, True)

    def offer_nowait(self, item):
        """As `offer`, for a caller that cannot wait."""
        return self.offer_item(item, False)

    cdef inline offer_item(self, item, bint can_wait):
        self.path.guard.check_thread()
        if type(item) is bytes and self.encoding == RAW:
            message = item
        elif type(item) is not self.plain_class and type(item) is Snapshot:
            return None if self.send_at_once(item.message, can_wait) else item.freeze()
        elif type(item) is self.plain_class or self.takes_any_class:
            message = self.encode_in_frame(item)
            if type(message) is bytearray:
                return self.offer_frame(message, can_wait)
        else:
            message = self.encode(item)
        return None if self.send_at_once(message, can_wait) else message

    cpdef bint send_at_once(self, message, bint can_wait) except -1:
        cdef Py_ssize_t size
        if type(message) is bytes:
            size = PyBytes_GET_SIZE(message)
        else:
            _, size, _, on_gpu = <tuple>message
            if on_gpu:
                return False
        if not (self.may_send(size, can_wait) and self.path.send(self.frame(message))):
            return False
        self.spend(1, size)
        return True

    cdef encode_in_frame(self, item):
        """Encode an item with no arrays behind room for a header, to save a copy and a buffer.

        Returns that frame as a `bytearray` if it is small, and else an ordinary message.
        """
        cdef bytearray frame = None
        try:
            if self.is_flat or is_plain(item, self.rule, self.max_message):
                frame = self.path.spare_frame or bytearray(OVERHEAD)
                self.path.spare_frame = None  # encoding can run the program's code, which may send
                self.encode_into(item, frame, sizeof(Header))
        except Exception as error:
            raise_if_from_signal(error)
            frame = None
        if frame is None:
            return self.encode(item)  # which copes, or says why not
        cdef Py_ssize_t size = PyByteArray_GET_SIZE(frame) - sizeof(Header)
        if size > self.path.largest_joined:
            del frame[:sizeof(Header)]
            return Scattered(self.encoding, size, [frame])
        PyByteArray_Resize(frame, size + OVERHEAD)
        self.enclose(PyByteArray_AS_STRING(frame), size, self.encoding)
        return frame

    cdef offer_frame(self, bytearray frame, bint can_wait):
        cdef Py_ssize_t size = PyByteArray_GET_SIZE(frame) - OVERHEAD
        if not (self.may_send(size, can_wait) and self.path.send((frame,))):
            return PyBytes_FromStringAndSize(PyByteArray_AS_STRING(frame) + sizeof(Header), size)
        self.spend(1, size)
        self.path.spare_frame = frame
        return None

    cpdef tuple frame(self, message):
        """The parts of the one frame that carries all of `message`."""
        cdef int encoding = self.encoding
        cdef Py_ssize_t size
        if type(message) is bytes:
            size, parts = PyBytes_GET_SIZE(message), None
        else:
            encoding, size, parts, _ = <tuple>message
            if size <= self.path.largest_joined or len(parts) > MAX_PARTS:
                message, parts = b"".join(parts), None
        if size > self.path.largest_joined:
            return header_of(MESSAGE, encoding, size, self.id, 0), *(parts or (message,)), b"\x01"
        joined = PyBytes_FromStringAndSize(NULL, size + OVERHEAD)
        self.write_frame(PyBytes_AS_STRING(joined), <bytes>message, encoding)
        return (joined,)

    def frame_and_charge(self, list messages, Py_ssize_t start, Py_ssize_t room):
        """Frame as many from `start` as credit and `room` allow. Returns (frames, count, bytes)."""
        cdef Py_ssize_t end = start, total = 0, size, index
        while end < len(messages) and type(messages[end]) is bytes:
            size = PyBytes_GET_SIZE(messages[end])
            room -= size + OVERHEAD
            if room < 0 or not self.has_credit(size):
                break
            self.spend(1, size)
            total += size
            end += 1
        frames = PyBytes_FromStringAndSize(NULL, total + (end - start) * OVERHEAD)
        cdef char *out = PyBytes_AS_STRING(frames)
        for index in range(start, end):
            out = self.write_frame(out, <bytes>messages[index], self.encoding)
        return frames, end - start, total

    cdef char *enclose(self, char *frame, Py_ssize_t size, int encoding) noexcept:
        """Write a frame's header and end byte. Returns where its payload goes."""
        (<Header *>frame)[0] = Header(MESSAGE, encoding, htole32(size), htole64(self.id), 0)
        frame[sizeof(Header) + size] = 1
        return frame + sizeof(Header)

    cdef char *write_frame(self, char *out, bytes message, int encoding) noexcept:
        cdef Py_ssize_t size = PyBytes_GET_SIZE(message)
        memcpy(self.enclose(out, size, encoding), PyBytes_AS_STRING(message), size)
        return out + OVERHEAD + size
