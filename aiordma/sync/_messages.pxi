# Part of _call.pyx: `send` and `recv`, which need no task unless they must wait for room.
#
# The main thread acts as the loop only for steps that are compiled from their first change of state
# to their last, since a signal handler could raise in any other. Other threads get no signals.


@cython.final
cdef class QueueEnds:
    """What the blocking calls on one queue share. `parts` is an `addons.QueueParts`."""

    cdef Gate gate
    cdef object parts, inflow, receiver, parked, offer, restart_time_slice
    cdef bint sends_compiled
    cdef readonly list leftovers  # that Ctrl-C kept from a `recv`: each decoded, and as it came
    cdef public Py_ssize_t waiting_sends  # that a new one must not overtake

    def __init__(self, Gate gate not None, parts):
        self.gate, self.parts, self.leftovers = gate, parts, []
        self.receiver, self.inflow = parts.receiver, parts.receiver.flow
        self.parked, self.offer = parts.receiver.waiters.parked, parts.offer
        self.restart_time_slice, self.sends_compiled = parts.restart_time_slice, parts.sends_compiled


@cython.final
cdef class Send(Call):
    """`send_later(item, is_encoded)` runs on the loop thread if the item cannot go at once."""

    cdef QueueEnds ends
    cdef object item
    cdef bint is_encoded

    def __init__(self, QueueEnds ends not None, item, timeout, send_later):
        self.gate, self.ends, self.item, self.function = ends.gate, ends, item, send_later
        self.mode, self.uses_memory = _ALL_OR_NOTHING, True
        self.set_timeout(timeout)

    cdef try_here(self, bint gets_signals):
        cdef QueueEnds ends = self.ends
        if (gets_signals and not ends.sends_compiled) or not self.gate.enter(PATIENCE):
            return
        try:
            if not (ends.waiting_sends or self.gate.inbox):
                ends.restart_time_slice()  # the loop gets its turn between any two calls
                self.item, self.is_encoded = ends.offer(self.item), True
                self.has_ended = self.item is None
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            self.gate.leave()

    cdef start(self):
        self.function, self.item = partial(self.function, self.item, self.is_encoded), None
        Call.start(self)


@cython.final
cdef class Receive(Call):
    """It waits among the queue's tasks, where it stands in for an asyncio future."""

    cdef QueueEnds ends
    cdef object encoded  # the message that it has taken
    cdef bint may_wait, was_woken

    def __init__(self, QueueEnds ends not None, timeout, bint may_wait=True):
        self.gate, self.ends, self.leftovers = ends.gate, ends, ends.leftovers
        self.may_wait = may_wait
        self.set_timeout(timeout)

    cdef try_here(self, bint gets_signals):
        if not self.gate.enter(PATIENCE):
            return
        try:
            if self.gate.inbox or (gets_signals and self.ends.inflow.account.need):
                return
            if self.leftovers or not gets_signals or self.must_wait():
                self.has_started = True
                self.start()
            elif (item := self.ends.inflow.take_quietly()) is not EMPTY:
                self.leftovers = None  # it is returned before any signal handler can run
                self.end(item, None)
        finally:
            self.gate.leave()

    cdef bint must_wait(self) except -1:
        inflow = self.ends.inflow
        return self.may_wait and (inflow.is_held if inflow.unread else not self.ends.receiver.error)

    cdef start(self):
        cdef QueueEnds ends = self.ends
        if self.has_ended:
            return
        ends.inflow.expect()
        if self.leftovers:
            item, self.encoded = self.leftovers.pop(0)
            self.end(item, None)
            if self.was_woken and ends.inflow.unread:
                ends.receiver.waiters.wake()
        elif self.must_wait():
            if ends.inflow.unread:
                ends.receiver.turn_away(self.was_woken)
            if self.future is None and self.lock == NULL:
                self.lock = new_held_lock()
            ends.parked[self] = None
        else:
            try:
                if not ends.inflow.unread and ends.receiver.error is None:
                    ends.parts.poll()
                if not ends.inflow.unread or ends.inflow.is_held:
                    ends.receiver.check()
                    raise QueueEmpty("no message is waiting")
                self.encoded = ends.inflow.oldest()
                item = ends.parts.queue.recv_nowait()
            except BaseException as error:
                self.end(None, error)
            else:
                self.end(item, None)

    cdef stop(self):
        if self.ends.parked.pop(self, True):  # it was woken, so another must be instead
            self.ends.receiver.waiters.wake()
        self.end(None, CancelledError())

    cdef give_back(self, item):
        cdef Call wake = Call(self.gate, self.ends.receiver.waiters.wake)
        self.leftovers.insert(0, (item, self.encoded))
        wake.context = copy_context()
        self.gate.post(wake)  # another thread may be waiting

    def done(self):
        return False

    def set_result(self, _):
        self.was_woken = True
        self.gate.woken.append(self)
