# Part of sender.pyx: beginning large messages before the program has sent them.

cdef enum:
    MOST_SPARES = 8
    PATIENCE = 3  # repeats before the first spare, for which the receiver must pin another block

cdef double SPARE_SECONDS = 0.1  # unused for this long, they are abandoned


@cython.final
cdef class Spares:
    """Large messages that have begun and have no bytes yet. They come after all others.

    The card cannot write a message until the receiver has answered its BEGIN with memory. Most
    programs send many of one size, so once a size keeps coming, the next ones are begun ahead, and each
    send saves that round trip. The receiver cannot tell a spare from any other open message.

    Spares stay within the queue's credit, but are charged for only when they are used or dropped.
    """

    cdef Sender sender
    cdef list begun
    cdef int64_t size, number  # of the last message that was written directly
    cdef int encoding
    cdef int64_t repeats
    cdef bint was_used
    cdef object stop_timer

    def __init__(self, Sender sender):
        self.sender, self.begun = sender, []

    cdef inline bint suit(self, int64_t size, int encoding) noexcept:
        return size == self.size and encoding == self.encoding

    cdef LargeMessage take(self, int64_t size, int encoding, list parts):
        """A spare, or else a message that begins now. Any spares must `suit`."""
        if size >= self.sender.direct_from:
            number = self.sender.flow.traffic.messages  # which counts those sent at once too
            self.repeats += self.suit(size, encoding) and number == self.number + 1
            self.size, self.encoding, self.number, self.was_used = size, encoding, number, True
        return self.begun.pop(0) if self.begun else begin_message(self.sender, size, encoding, parts)

    cdef top_up(self):
        if self.repeats <= PATIENCE and not self.begun:  # those that are left still need the timer
            return
        cdef Sender sender = self.sender
        cdef int64_t places = MOST_OPEN - len(sender.begun)
        cdef int64_t most = min(self.repeats - PATIENCE, MOST_SPARES, places)
        while len(self.begun) < most and sender.flow.has_room(len(self.begun) + 1, self.size):
            self.begun.append(begin_message(sender, self.size, self.encoding, None))
        if self.stop_timer is None:
            self.stop_timer = sender.driver.call_later(SPARE_SECONDS, self.expire)

    def expire(self):
        self.stop_timer = None
        if not self.was_used:
            self.drop()
        self.was_used = False
        self.sender.advance()

    cdef drop(self):
        """The sender's next `advance` abandons them, behind the messages that are open."""
        cdef LargeMessage spare
        self.size = self.repeats = 0
        while self.begun:
            spare = self.begun.pop(0)
            spare.cancel()
            self.sender.flow.charge(1, spare.size)
            self.sender.begun.append(spare)
        if self.stop_timer is not None:
            stop, self.stop_timer = self.stop_timer, None
            stop()
