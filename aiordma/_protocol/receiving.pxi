# Part of flow.pyx: the messages that have arrived on a queue, and the credit owed for them.

from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE, PyList_SET_ITEM
from cpython.ref cimport Py_DECREF, Py_INCREF

cdef extern from *:
    void prefetch "__builtin_prefetch"(const char *)

EMPTY = object()


cdef inline Py_ssize_t length_of(payload) except -1:
    return PyBytes_GET_SIZE(payload) if type(payload) is bytes else len(payload)


# Apart from the checks, so that those are small enough to be inlined.

cdef int refuse(str what) except -1:
    raise ProtocolError(f"it sent {what}")


cdef int refuse_size(uint64_t size, int64_t max_message) except -1:
    return refuse(f"{size} bytes, and max_message is {max_message}")


@cython.final
cdef class Inflow:
    """The receiving half of one queue: its inbox, and holding the peer to its credit.

    The `Parser` delivers whole messages here, and `Queue.recv` takes them in order. A message stays
    encoded until it is taken, so one that is malformed fails only that call.
    """

    cdef Guard guard
    cdef TimeSlice time_slice
    cdef int64_t window, max_message
    cdef object parked, wake  # the tasks that wait in `recv`, and the way to wake one
    cdef object send_credit  # takes a count of messages and their cost

    cdef bint is_open, wants_views
    cdef int encoding
    cdef tuple decoders
    cdef object explain  # turns a decoder's exception into a MessageError

    cdef list inbox  # only its last `unread` entries count
    cdef int64_t admitted_cost  # of all that the peer has sent and not been credited for
    cdef int64_t taken, taken_cost  # of those, what the program has read
    cdef int64_t credit_every
    cdef int64_t open_messages, open_cost  # of large ones that have begun and not ended
    cdef bint peer_is_blocked, peer_has_finished
    cdef readonly bint is_discarding
    cdef public bint is_held  # by a call that is putting the next message into its own memory
    cdef readonly int64_t unread, unread_bytes
    cdef readonly Traffic traffic
    cdef readonly Account account

    def __init__(
        self, Guard guard not None, TimeSlice time_slice not None, total, window, max_message,
        waiters, send_credit, balance,
    ):
        self.account = Account(balance, waiters.parked)
        self.guard = guard
        self.time_slice = time_slice
        self.traffic = Traffic(total)
        self.window = window
        self.max_message = max_message
        self.parked, self.wake = waiters.parked, waiters.wake
        self.send_credit = send_credit
        self.credit_every = 1 << 62
        self.inbox = []

    def open(self, id, codec):
        """Messages may have arrived before this, since each side opens a queue by itself."""
        self.encoding = codec.usual_encoding
        self.decoders, self.explain = codec.decoders, codec.explain
        self.wants_views = codec.wants_views
        self.is_open, self.account.id = True, id
        self.account.review(False)

    def expect(self):
        """The program wants the next message, so that must come however full the listener is."""
        self.account.review(True)

    def peer_opened(self, capacity):
        if capacity:
            # With a small capacity the sender must hear of each message taken, or `send_nowait`
            # would find the queue full when it is not.
            self.credit_every = max(1, capacity >> 5)

    def peer_blocked(self):
        """The peer is out of credit, so return all that is owed without waiting for a batch."""
        self.peer_is_blocked = True
        if self.taken and not self.is_discarding:
            self.give_credit()

    def peer_finished(self):
        if self.open_messages:
            raise ProtocolError("it ended a queue in the middle of a message")
        self.peer_has_finished = True

    cdef inline int check_turn(self, uint64_t size, int encoding, int may_be_open) except -1:
        if self.peer_has_finished or self.open_messages > may_be_open or encoding > WITH_ARRAYS:
            return refuse("a message out of turn, or in an unknown encoding")
        if size > <uint64_t>self.max_message:
            return refuse_size(size, self.max_message)
        return 0 if self.account.covers(size) else refuse("more than its credit with the listener")

    cdef inline bint fits(self, int64_t size, int64_t beside) noexcept:
        """One that is larger than the window fits alone, once this side has opened the queue."""
        cdef int64_t spent = self.open_cost + (0 if self.is_discarding else beside)
        if spent + size + BOOKKEEPING <= self.window:
            return True
        return not spent and (self.is_open or self.is_discarding or size <= self.window)

    cdef inline int admit(self, uint64_t size, int encoding) except -1:
        """Check that the peer may send such a message, before anything is allocated for it."""
        self.check_turn(size, encoding, 0)
        return 0 if self.fits(size, self.admitted_cost) else refuse("more than its credit")

    cpdef bint needs_writable(self, int encoding) noexcept:
        """Whether the program gets views of such a message, rather than a copy or a `bytes`."""
        return encoding == WITH_ARRAYS or (encoding == RAW and self.wants_views)

    def begin_large_message(self, uint64_t size, int encoding, bint by_reference):
        """One that comes by reference needs no credit for its bytes, but must `take_room`."""
        if by_reference:
            self.check_turn(size, encoding, MAX_OPEN_MESSAGES - 1)
        else:
            self.admit(size, encoding)
            self.open_cost += size + BOOKKEEPING
        self.open_messages += 1
        self.account.spend(size + BOOKKEEPING)

    def take_room(self, int64_t size):
        """Whether the window had room. If not, the next message that is taken returns credit."""
        if not self.fits(size, self.admitted_cost - self.taken_cost):
            self.peer_is_blocked = True
            return False
        self.open_cost += size + BOOKKEEPING
        return True

    def end_large_message(self, uint64_t size, bint had_room):
        self.open_messages -= 1
        if had_room:
            self.open_cost -= size + BOOKKEEPING

    def refund(self, int64_t size):
        """For a large message that was abandoned, as its sender does."""
        self.account.refund(size + BOOKKEEPING)
        if self.account.common.on_due is not None:
            self.account.common.on_due()
        self.account.review(False)

    cpdef deliver(self, int encoding, payload):
        cdef int64_t size = length_of(payload)
        if self.is_discarding:
            self.account.release(size + BOOKKEEPING)
            return
        # Most messages need no tuple, and so make no work for the garbage collector.
        cdef bint is_usual = encoding == self.encoding and self.is_open
        self.inbox.append(payload if is_usual else (encoding, payload))
        self.admitted_cost += size + BOOKKEEPING
        self.unread += 1
        self.unread_bytes += size
        self.traffic.add(1, size)
        if self.parked:
            self.wake()

    def take(self, bint can_wait):
        """The next message, decoded. EMPTY if there is none or, if `can_wait`, it must yield."""
        self.guard.check_thread()
        if not self.unread or self.is_held:
            if can_wait:
                self.time_slice.restart()  # the caller is about to wait
            self.account.review(True)
            return EMPTY
        if can_wait and self.time_slice.is_over():
            return EMPTY
        cdef int encoding = self.encoding
        payload = self.pop_oldest()
        if type(payload) is tuple:
            encoding, payload = <tuple>payload
        self.count_taken(length_of(payload))
        decode = self.decoders[encoding]
        if decode is type(payload):
            return payload
        try:
            return decode(payload)
        except Exception as error:
            raise_if_from_signal(error)
            raise self.explain(error) from None

    def take_quietly(self):
        """As `take`, but EMPTY unless it can be done with no Python code run after the taking.

        That is for the main thread, where a signal handler could raise in any.
        """
        cdef int64_t number = self.traffic.messages - self.unread
        if not self.is_next_quiet():
            return EMPTY
        payload, decode = self.inbox[len(self.inbox) - self.unread], self.decoders[self.encoding]
        try:
            item = payload if decode is type(payload) else decode(payload)
        except Exception as error:
            raise_if_from_signal(error)
            return EMPTY  # `take` explains it
        if number != self.traffic.messages - self.unread or not self.is_next_quiet():
            return EMPTY  # a signal handler has used the queue meanwhile
        self.count_taken(length_of(self.pop_oldest()))
        return item

    cdef bint is_next_quiet(self) except -1:
        if not self.unread or self.is_held:
            return False
        payload = self.inbox[len(self.inbox) - self.unread]
        if type(payload) is tuple or self.account.need:
            return False
        cdef int64_t size = length_of(payload)
        cdef Balance common = self.account.common
        return not self.owes_credit(1, size) and common.freed + size + BOOKKEEPING < common.due

    def oldest(self):
        """The encoding and payload of the next message, which stays."""
        entry = self.inbox[len(self.inbox) - self.unread]
        return entry if type(entry) is tuple else (self.encoding, entry)

    def replace_oldest(self, int encoding, payload):
        assert len(payload) == len(self.oldest()[1])
        self.inbox[len(self.inbox) - self.unread] = encoding, payload

    def drop_oldest(self):
        size = len(self.oldest()[1])
        self.pop_oldest()
        self.count_taken(size)

    cdef inline int count_taken(self, int64_t size) except -1:
        self.unread_bytes -= size
        self.taken += 1
        self.taken_cost += size + BOOKKEEPING
        if self.owes_credit(0, 0):
            self.give_credit()
        return self.account.release(size + BOOKKEEPING)

    cdef inline bint owes_credit(self, int64_t more, int64_t size) noexcept:
        """Whether it is time to return credit, once `more` messages of `size` bytes are taken."""
        return (
            self.peer_is_blocked
            or self.taken + more >= self.credit_every
            or self.taken_cost + more * (size + BOOKKEEPING) >= self.window // 4
        )

    cdef inline pop_oldest(self):
        """There must be one."""
        cdef Py_ssize_t oldest = PyList_GET_SIZE(self.inbox) - self.unread
        payload = <object>PyList_GET_ITEM(self.inbox, oldest)
        Py_INCREF(None)
        PyList_SET_ITEM(self.inbox, oldest, None)
        Py_DECREF(payload)
        self.unread -= 1
        if self.unread > 4:  # a long inbox has left the cache
            prefetch(<char *>PyList_GET_ITEM(self.inbox, oldest + 4))
            prefetch(<char *>PyList_GET_ITEM(self.inbox, oldest + 4) + 63)
        if oldest >= max(64, self.unread):
            del self.inbox[: oldest + 1]
        return payload

    cdef int give_credit(self) except -1:
        count, cost = self.taken, self.taken_cost
        self.admitted_cost -= self.taken_cost
        self.taken = self.taken_cost = 0
        self.peer_is_blocked = False
        self.send_credit(count, cost)
        return 0

    def discard(self):
        """Drop what is unread, and all that arrives from now on."""
        cost = self.unread_bytes + self.unread * BOOKKEEPING
        self.is_discarding = True
        self.inbox = []
        self.unread = self.unread_bytes = self.account.id = 0
        self.account.release(cost)
