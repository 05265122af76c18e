"""The system calls on the frames' socket. Compiled, since they are most of a small message's cost.

A short call keeps the GIL: it cannot block, and getting the GIL back could take milliseconds.
"""

import os
import threading

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport EAGAIN, errno
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from aiordma._protocol import frames

cdef extern from "<sys/socket.h>":
    int MSG_NOSIGNAL
    ssize_t send(int, const void *, size_t, int)
    ssize_t recv(int, void *, size_t, int)

cdef enum:
    REFUSED = 0  # these three are from `Link.try_send`
    SENT = 1
    PARTLY = 2
    SHORT_SEND = 32 << 10
    UNPACED = 8 << 10  # frames up to this length go whatever is unsent
    # Bytes that are read into the buffer are copied again. So a read is short if it may run into a
    # long payload, and long once that has proved to be many short ones.
    SHORT_READ = 1 << 16
    LONG_READ = 1 << 18
    DIRECT_READ = (1 << 14) + 1  # from this length, a payload is read straight into its destination
    READ_PER_ITERATION = 4 << 20
    BEAT_MILLISECONDS = 100

# A read buffer is empty again before any callback returns, so a thread's pipes share one.
cdef object this_thread = threading.local()


@cython.final
cdef class Pipe:
    """A `TcpLink`'s, which it calls back.

    If the kernel takes only part of a send, the pipe keeps the rest, and refuses further sends
    until `send_backlog` has got rid of that.
    """

    cdef object link, socket, window, feed, advance, recheck
    cdef int fd
    cdef long long next_beat
    cdef Py_ssize_t since_pacing
    cdef public Py_ssize_t piece
    cdef bint is_closed
    cdef readonly list backlog
    cdef readonly long long wakeups
    cdef public bint is_sending, reports_next_send

    def __init__(self, link, socket):
        self.link, self.socket, self.fd = link, socket, socket.fileno()
        self.backlog, self.is_sending = [], True
        self.next_beat = milliseconds() + BEAT_MILLISECONDS

    def start(self, parser):
        self.window, self.feed, self.advance = parser.window, parser.feed, parser.advance
        self.recheck = parser.recheck

    def close(self):
        self.is_closed, self.is_sending, self.backlog = True, False, []
        self.link = self.window = self.feed = self.advance = self.recheck = None

    def readable(self):
        self.wakeups += 1
        self.read()
        if not self.is_closed and (now := milliseconds()) >= self.next_beat:
            self.next_beat = now + BEAT_MILLISECONDS
            self.link.heard_from_peer()

    cpdef bint read(self) except -1:
        """Read what has arrived. Return True if it stopped only to let other tasks run."""
        cdef Py_ssize_t count, budget = READ_PER_ITERATION, most = SHORT_READ
        try:
            if not self.is_closed:
                self.recheck()
            while budget > 0:
                if self.is_closed:
                    return False
                if (window := self.window(DIRECT_READ)) is not None:
                    self.advance(count := nonzero(self.socket.recvmsg_into(window)[0]))
                    most = SHORT_READ
                elif (count := self.read_short(most)) < most:
                    return False
                else:
                    most = min(2 * most, LONG_READ)
                budget -= count
        except BlockingIOError:
            return False
        except Exception as error:
            if not self.is_closed:
                self.link.read_failed(error)
            return False
        return True

    cdef Py_ssize_t read_short(self, Py_ssize_t most) except -1:
        if (buffer := getattr(this_thread, "buffer", None)) is None:
            buffer = this_thread.buffer = bytearray(LONG_READ)
        cdef Py_ssize_t count = recv(self.fd, PyByteArray_AS_STRING(buffer), most, 0)
        if count < 0 and errno == EAGAIN:
            return 0
        if count < 0:
            raise_errno(errno)
        self.feed(PyMemoryView_FromMemory(PyByteArray_AS_STRING(buffer), nonzero(count), PyBUF_READ))
        return count

    def try_send(self, *parts):
        return self.transmit(parts, length_of(parts))

    def try_send_paced(self, *parts):
        """The link has its say once in half a `piece`."""
        cdef Py_ssize_t nbytes = length_of(parts)
        if nbytes <= UNPACED or self.backlog or not self.is_sending:
            return self.transmit(parts, nbytes)
        cdef bint is_due = 2 * (self.since_pacing + nbytes) >= self.piece
        if is_due and self.link.holds_back():
            return REFUSED
        cdef int outcome = self.transmit(parts, nbytes)
        if outcome != REFUSED:
            self.since_pacing += nbytes
            if is_due:
                self.link.sent_bulk(self.since_pacing)
                self.since_pacing = 0
        return outcome

    cdef int transmit(self, tuple parts, Py_ssize_t nbytes) except -1:
        cdef Py_ssize_t sent
        if self.backlog or not self.is_sending:
            return REFUSED
        if self.reports_next_send:
            self.reports_next_send = False
            self.link.sending()
        try:
            if len(parts) == 1 and nbytes <= SHORT_SEND:
                sent = self.send_short(parts[0])
            else:
                sent = self.socket.sendmsg(parts, (), MSG_NOSIGNAL)
        except BlockingIOError:
            self.link.wait_for_room()
            return REFUSED
        except OSError as error:
            self.link.write_failed(error)
            return REFUSED
        if sent == nbytes:
            return SENT
        self.backlog = after(list(parts), sent)
        self.link.wait_for_room()
        return PARTLY

    cdef Py_ssize_t send_short(self, part) except -1:
        cdef Py_buffer view
        PyObject_GetBuffer(part, &view, PyBUF_SIMPLE)
        cdef Py_ssize_t sent = send(self.fd, view.buf, view.len, MSG_NOSIGNAL)
        cdef int error = errno
        PyBuffer_Release(&view)
        return raise_errno(error) if sent < 0 else sent

    def send_backlog(self):
        """Returns whether none is left."""
        self.wakeups += 1
        try:
            if self.backlog:
                sent = self.socket.sendmsg(self.backlog, (), MSG_NOSIGNAL)
                self.backlog = after(self.backlog, sent)
        except BlockingIOError:
            pass
        except OSError as error:
            self.link.write_failed(error)
        return not self.backlog

    def detach(self):
        if self.backlog:
            self.backlog = [b"".join(self.backlog)]

    def retract(self):
        self.backlog = [b"".join(self.backlog)[:-1] + frames.VOID]


cdef Py_ssize_t length_of(tuple parts) except -1:
    cdef Py_ssize_t nbytes = 0
    for part in parts:
        nbytes += len(part)
    return nbytes


cdef list after(list parts, Py_ssize_t sent):
    for index, part in enumerate(parts):
        if sent < len(part):
            return [memoryview(part)[sent:], *parts[index + 1 :]]
        sent -= len(part)
    return []


cdef Py_ssize_t nonzero(Py_ssize_t count) except -1:
    if not count:
        raise EOFError
    return count


cdef Py_ssize_t raise_errno(int code) except -1:
    raise OSError(code, os.strerror(code))


cdef long long milliseconds() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1000LL + now.tv_nsec // 1000000
