"""The system calls of several sockets at once, shared among threads.

The threads work only while their caller waits for them. So whenever Python runs, nothing is being
copied, and dropping a `Run` is enough to leave its memory alone.
"""

import os

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.errno cimport EAGAIN, EINTR, ECONNRESET, errno
from libc.string cimport memcpy, memset
from posix.uio cimport iovec

from aiordma._base.helpers cimport book_helpers, forget_helpers, work_with_helpers

from aiordma._base.raw import has_moved

cdef extern from "<sys/socket.h>" nogil:
    cdef struct msghdr:
        iovec *msg_iov
        size_t msg_iovlen

    int MSG_DONTWAIT, MSG_NOSIGNAL, MSG_TRUNC
    ssize_t sendmsg(int, const msghdr *, int)
    ssize_t recvmsg(int, msghdr *, int)

cdef extern from * nogil:
    """
    #define take_next(p) __atomic_fetch_add((p), 1, __ATOMIC_RELAXED)
    """
    int take_next(int *)

cdef enum:
    MOST_PARTS = 1024  # in a system call
    MOST_RUNS = 128
    ROUND = 2 << 20  # for each thread: about half a millisecond, after which other tasks may run
    LEAST_STEP = 128 << 10
    REPAYS_A_HELPER = 512 << 10

os.register_at_fork(after_in_child=lambda: forget_helpers())

cdef struct Cursor:
    int fd, flags, error
    bint is_outgoing
    iovec *next
    size_t remaining, last_step

cdef struct Round:
    Cursor *cursors[MOST_RUNS]
    int count, claimed
    size_t step


@cython.final
cdef class Run:
    """Bytes to send on a socket, or memory to fill from it, and how far that has got."""

    cdef Cursor cursor
    cdef iovec *parts
    cdef list owners

    def __cinit__(self, int fd, list parts not None, bint is_outgoing):
        flags = MSG_DONTWAIT | MSG_NOSIGNAL if is_outgoing else MSG_DONTWAIT
        self.cursor = Cursor(fd, flags, 0, is_outgoing, NULL, 0, 0)
        self.parts = <iovec *>PyMem_Malloc((len(parts) + 1) * sizeof(iovec))
        if self.parts == NULL:
            raise MemoryError
        self.aim_at(parts)

    def __dealloc__(self):
        PyMem_Free(self.parts)

    cdef aim_at(self, list parts):
        cdef Py_buffer view
        cdef Py_ssize_t index
        cdef int access = PyBUF_SIMPLE if self.cursor.is_outgoing else PyBUF_WRITABLE
        self.owners = parts
        self.cursor.next, self.cursor.remaining = self.parts, 0
        for index, part in enumerate(parts):
            PyObject_GetBuffer(part, &view, access)
            self.parts[index] = iovec(view.buf, view.len)
            self.cursor.remaining += view.len
            PyBuffer_Release(&view)

    @property
    def remaining(self):
        return self.cursor.remaining

    @property
    def error(self):
        """An errno, or 0."""
        return self.cursor.error

    def is_intact(self):
        """False if the program has freed some of the memory, as it can a tensor's storage."""
        return not has_moved(self.owners)

    def detach(self):
        """Go on sending from a copy."""
        cdef iovec *part = self.cursor.next
        cdef size_t copied = 0
        rest = PyBytes_FromStringAndSize(NULL, self.cursor.remaining)
        while copied < self.cursor.remaining:
            memcpy(PyBytes_AS_STRING(rest) + copied, part.iov_base, part.iov_len)
            copied += part.iov_len
            part += 1
        self.aim_at([rest])

    def discard(self, size_t nbytes):
        """In place of filling the memory, have the kernel drop that many bytes."""
        self.aim_at([])
        self.parts[0], self.cursor.remaining = iovec(NULL, nbytes), nbytes
        self.cursor.flags, self.cursor.error = MSG_DONTWAIT | MSG_TRUNC, 0


cdef void step(Cursor *cursor, size_t most) noexcept nogil:
    cdef msghdr message
    cdef size_t wanted = 0, count = 0, excess
    cdef ssize_t moved
    most = min(most, cursor.remaining)
    while wanted < most and count < MOST_PARTS:
        wanted += cursor.next[count].iov_len
        count += 1
    excess = wanted - min(wanted, most)
    memset(&message, 0, sizeof(message))
    message.msg_iov, message.msg_iovlen = cursor.next, count
    cursor.next[count - 1].iov_len -= excess
    if cursor.is_outgoing:
        moved = sendmsg(cursor.fd, &message, cursor.flags)
    else:
        moved = recvmsg(cursor.fd, &message, cursor.flags)
    cursor.next[count - 1].iov_len += excess
    if moved <= 0:
        cursor.error = ECONNRESET if moved == 0 else 0 if errno in (EAGAIN, EINTR) else errno
        moved = 0
    cursor.remaining -= moved
    cursor.last_step = moved
    while moved and <size_t>moved >= cursor.next.iov_len:
        moved -= cursor.next.iov_len
        cursor.next += 1
    if moved:
        cursor.next[0] = iovec(<char *>cursor.next.iov_base + moved, cursor.next.iov_len - moved)


cdef void take_steps(void *argument, int is_helper) noexcept nogil:
    cdef Round *round = <Round *>argument
    cdef int index
    while (index := take_next(&round.claimed)) < round.count:
        step(round.cursors[index], round.step)


def advance(list runs not None, size_t expected):
    """Make one call for each of up to 128 unfinished runs. Returns the bytes that have moved.

    The `expected` bytes decide how many threads are worth waking.
    """
    cdef Round round
    cdef Run run
    cdef size_t moved = 0
    cdef int index, helpers
    round.count = round.claimed = 0
    for run in runs[:MOST_RUNS]:
        if run.cursor.remaining:
            round.cursors[round.count] = &run.cursor
            round.count += 1
    if not round.count:
        return 0
    with nogil:
        helpers = book_helpers(min(round.count, <int>(expected // REPAYS_A_HELPER)) - 1)
        round.step = max(<size_t>LEAST_STEP, <size_t>(ROUND * (helpers + 1) // round.count))
        if helpers:
            work_with_helpers(helpers, take_steps, &round, False)
        else:
            take_steps(&round, False)
    for index in range(round.count):
        moved += round.cursors[index].last_step
    return moved
