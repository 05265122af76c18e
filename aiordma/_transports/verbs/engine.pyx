# cython: cdivision=True
"""The engine: a completion queue, which serves every queue pair that one loop has on one device.

Its members do the posting: `pipe.pyx` of a connection's frames, and `scheduler.pyx` of its reads
and writes.

They all call the card's driver through the table in the device's `ibv_context`, whichever binding
opened that. Those calls do not block, so they keep the GIL. Python decides about faults.
"""

import os

cimport cython
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from aiordma._rdma.abi cimport abi_cq, abi_qp, abi_wc

from aiordma._base.interruptions import raise_if_from_signal

cdef enum:
    POLL_AT_ONCE = 64
    POLL_AT_ONCE_IN_BULK = 4  # so that a sender hears of room well before its ring has run empty
    POLL_IN_ONE_CALLBACK = 256
    BYTES_IN_ONE_CALLBACK = 1 << 20


class PathFailure(OSError):
    """A queue pair can no longer be used. What was being sent through it is not at fault."""


class QueueFailure(PathFailure):
    """The completion queue can no longer be used, as when its device has been removed."""


cdef os_error(int result):
    return OSError(abs(result), os.strerror(abs(result)))


cdef class Member:
    """The user of one queue pair. The engine hands it that queue pair's completions."""

    cdef int completed(self, abi_wc *completion) except -1:
        """Returns how many bytes it has had to copy."""
        return 0

    cdef int caught_up(self, bint woken) except -1:
        """After its completions from one poll. `woken` says that they ended a sleep."""
        return 0

    cdef int failed(self, error) except -1:
        """Polling has failed, or one of the two methods above has raised."""
        raise error


@cython.final
cdef class PassiveEnd(Member):
    """A member that posts nothing. It calls `on_failure` if its completion queue fails."""

    cdef object on_failure

    def __init__(self, driver, on_failure):
        self.driver, self.on_failure = driver, on_failure

    cdef int failed(self, error) except -1:
        if not isinstance(error, QueueFailure):
            raise error
        if self.qp != NULL:
            self.on_failure()
        return 0


@cython.final
cdef class Engine:
    """Polls one completion queue, and gives each completion to its member.

    The loop calls `readable` for as long as the queue's channel is. No completion is missed while
    it sleeps, and one member's failure costs the others nothing. `reserved` counts every completion
    that could be waiting, so the queue cannot overflow while its owner keeps it that deep.
    """

    def __init__(self, cq):
        self.cq, self.clear_event = <abi_cq *><uintptr_t>cq.handle, cq.clear
        self.members, self.free_slots, self.leaving, self.with_news = [], [], [], []

    def add(self, Member member not None, uintptr_t qp, int64_t entries):
        if not self.free_slots:
            self.free_slots.append(len(self.members))
            self.members.append(None)
        slot = self.free_slots.pop()
        member.qp, member.tag, member.entries = <abi_qp *>qp, <uint64_t>slot << 32, entries
        member.engine, self.members[slot] = self, member
        self.reserved += entries

    def remove(self, Member member not None):
        """Call it as the queue pair is destroyed, with no poll in between. It can be repeated."""
        cdef Py_ssize_t slot = member.tag >> 32
        member.qp = NULL
        if slot < len(self.members) and self.members[slot] is member:
            self.members[slot] = None
            self.leaving.append((slot, member.entries))

    def close(self):
        cdef Member member
        self.cq = NULL
        for member in self.members:
            if member is not None:
                member.qp = NULL

    def readable(self):
        """While there are completions the event stays unread, so the loop will call again.

        Answering a message thus waits for no system call, and a busy card need not interrupt.
        """
        if not self.drain(POLL_IN_ONE_CALLBACK, True):
            self.fall_asleep()

    cpdef fall_asleep(self):
        """Arming asks for one event for the next completion, and says nothing of earlier ones.

        So poll again after arming, or one that slipped in would wait for ever.
        """
        cdef int result
        if self.cq == NULL:
            return
        try:
            self.clear_event()
        except OSError as error:
            raise_if_from_signal(error)
            return self.fail_all(error)
        finally:
            result = self.cq.context.ops.req_notify_cq(self.cq, 0) if self.cq != NULL else 0
        if result:
            return self.fail_all(os_error(result))
        self.sleeps += 1
        self.poll()

    cpdef poll(self):
        """Hand out all that has completed. A busy peer cannot keep it going."""
        self.drain(self.reserved + 1, False)

    cdef abi_wc *peek(self) noexcept:
        """The next completion, or NULL.

        Unless `take_peeked` follows, the loop is sure to hand it out, since its event is still unread.
        """
        if self.polling or self.cq == NULL:
            return NULL
        if not self.has_peeked:
            self.has_peeked = self.cq.context.ops.poll_cq(self.cq, 1, &self.peeked) == 1
        return &self.peeked if self.has_peeked else NULL

    cdef void take_peeked(self) noexcept:
        self.has_peeked = False

    cdef int64_t drain(self, int64_t most, bint will_go_on) except -1:
        """Unless another call `will_go_on`, it ends only once it has found the queue empty."""
        cdef abi_wc completions[POLL_AT_ONCE]
        cdef int count = POLL_AT_ONCE, asked
        cdef int64_t total = 0, copied, enough = self.copied + BYTES_IN_ONE_CALLBACK
        cdef Py_ssize_t left_before
        if self.polling:
            return 0
        self.polling = True
        try:
            if self.has_peeked:
                self.has_peeked, total = False, 1
                self.hand_out(&self.peeked, 1)
            while count and total < most and self.cq != NULL:
                left_before, copied = len(self.leaving), self.copied
                asked = POLL_AT_ONCE_IN_BULK if will_go_on and self.in_bulk else POLL_AT_ONCE
                count = self.cq.context.ops.poll_cq(self.cq, asked, completions)
                if count < 0:
                    self.fail_all(os_error(count))
                    break
                total += count
                self.hand_out(completions, count)
                if left_before and count < asked:
                    self.forget(left_before)
                if count:
                    self.in_bulk = self.copied - copied >= count * BULK
                if self.copied >= enough and (will_go_on or count < asked):
                    break
        finally:
            self.polling = False
        self.raise_unexpected()
        return total

    cdef int hand_out(self, abi_wc *completions, int count) except -1:
        cdef Member member
        cdef bint woken
        cdef int index
        for index in range(count):
            member = self.members[completions[index].wr_id >> 32]
            if member is None or member.qp == NULL:
                continue
            if not member.has_news:
                member.has_news = True
                self.with_news.append(member)
            try:
                self.copied += member.completed(completions + index)
            except BaseException as error:
                self.tell(member, error)
        while self.with_news:
            member = self.with_news.pop()
            woken = member.last_sleep != self.sleeps
            member.has_news, member.last_sleep = False, self.sleeps
            try:
                member.caught_up(woken)
            except BaseException as error:
                self.tell(member, error)
        return 0

    cdef int forget(self, Py_ssize_t count) except -1:
        """The queue has been empty since these were destroyed, so nothing more can name them."""
        for slot, entries in self.leaving[:count]:
            self.free_slots.append(slot)
            self.reserved -= entries
        del self.leaving[:count]
        return 0

    cdef int tell(self, Member member, error) except -1:
        """An interruption breaks the connection that it hit, and waits for the others' turn."""
        try:
            member.failed(error)
        except BaseException as unexpected:
            self.unexpected = unexpected
            member.driver.interrupted(unexpected)
        return 0

    cdef int raise_unexpected(self) except -1:
        if self.unexpected is not None:
            unexpected, self.unexpected = self.unexpected, None
            raise unexpected
        return 0

    cdef fail_all(self, cause):
        error = QueueFailure(f"the card's completion queue has failed: {cause}")
        for member in self.members[:]:
            if member is not None:
                self.tell(member, error)
        self.raise_unexpected()
