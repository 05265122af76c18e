# cython: cdivision=True
"""What shm keeps in its shared segment: a byte ring for each direction, and the live grants.

Waking. A reader that runs dry sets `reader_asleep`, fences, and looks at `written` again. A writer
publishes `written`, fences, and looks at `reader_asleep`. `writer_asleep` and `read` work the same
way for space. The argument is in C11's memory model, so it holds on Arm and POWER as on x86:

- Sequentially consistent fences have one total order. A load after the later fence sees a store
  before the earlier one, so either the reader sees the bytes or the writer sees the flag and
  signals the reader's wake-up eventfd.
  Release and acquire alone would not do on any CPU, since even x86 lets a load pass a store.
- A flag is cleared only by a swap that is followed by a signal, and an eventfd stays set until
  read. So clearing a flag that was just set again costs a spare wake-up, never a lost one.
- Counters are stored with release and loaded with acquire. That puts the bytes before `written`,
  and the reader's copy before `read`, after which the writer may overwrite them.

tests/spin/ring.pml checks every interleaving of a model with delayed stores, and that each of the
four fences is needed. A test compares its steps with those here, so change the two together.

Trust. The peer can write anything here. Each side keeps its own counter privately, reads the other
one once, and checks it before use, so a lie can spoil the bytes but never an address.
"""

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport uint64_t, uintptr_t
from posix.unistd cimport write

from aiordma._base.errors import ProtocolError

cdef extern from "copy.h":
    ctypedef struct copy_costs:
        pass
    void copy_the_faster_way(copy_costs *, char *, const char *, size_t)

cdef extern from *:
    """
    #define load(p) __atomic_load_n((p), __ATOMIC_ACQUIRE)
    #define store(p, v) __atomic_store_n((p), (v), __ATOMIC_RELEASE)
    #define swap(p, v) __atomic_exchange_n((p), (v), __ATOMIC_ACQ_REL)
    #define will_write(p) __builtin_prefetch((p), 1)
    #define will_read(p) __builtin_prefetch((p), 0)
    #define fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)

    #include <errno.h>
    #include <sys/syscall.h>
    #include <sys/uio.h>
    #include <unistd.h>
    /* conda's compilers may build against glibc 2.17, whose headers predate preadv2. */
    #if !defined(SYS_preadv2) && defined(__x86_64__)
    #define SYS_preadv2 327
    #elif !defined(SYS_preadv2) && defined(__aarch64__)
    #define SYS_preadv2 286
    #elif !defined(SYS_preadv2) && defined(__powerpc__)
    #define SYS_preadv2 380
    #endif
    #ifndef RWF_NOWAIT
    #define RWF_NOWAIT 8
    #endif
    /* The peer shares the wake-up eventfd's O_NONBLOCK flag, and could clear it. */
    static void reset_wakeup(int fd) {
        uint64_t count;
        struct iovec into = {&count, 8};
        /* The offset, -1 for none, goes to the kernel as two words. */
        if (syscall(SYS_preadv2, (long)fd, &into, 1L, -1L, -1L, (long)RWF_NOWAIT) < 0
                && errno != EAGAIN)
            (void)!read(fd, &count, 8);  /* an older kernel */
    }
    """
    void reset_wakeup(int) nogil
    uint64_t load(uint64_t *) nogil
    void store(uint64_t *, uint64_t) nogil
    uint64_t swap(uint64_t *, uint64_t) nogil
    void will_write(char *) nogil
    void will_read(char *) nogil
    void fence() nogil

cdef enum:
    SIZE = 1 << 21
    STRIDE = 1 << 17  # each side shows its progress this often, so that both copy at once
    SLOTS = 1 << 16
    MARKS = 445  # which fill the page

cdef struct Half:
    # Each word has 128 bytes to itself, since CPUs fetch cache lines in pairs.
    uint64_t written[16]
    uint64_t read[16]
    uint64_t reader_asleep[16]
    uint64_t writer_asleep[16]
    uint64_t touching[1]  # the grant that the reader is copying to or from
    uint64_t copied[2]  # the bytes that it has read of grants, and those that it has written
    uint64_t marks[MARKS]  # by remainder: the highest serial that it has written to
    char data[SIZE]
    uint64_t grants[SLOTS]  # the writer's

SEGMENT_BYTES = 2 * sizeof(Half)
GRANT_SLOTS = SLOTS


cdef inline Half *half(segment, bint second) except NULL:
    if len(segment) < SEGMENT_BYTES:
        raise ValueError("the segment is too small")
    return <Half *><uintptr_t>segment._address + second


cdef inline void signal_wakeup(int fd) noexcept:
    cdef uint64_t one = 1
    write(fd, &one, 8)  # fails only when the counter is full, and then the sleeper wakes anyway


@cython.final
cdef class Ring:
    """One side's ends of both rings. `ShmLink` sends through it, and has the loop call `woken`.

    A send is taken whole or refused. After a refusal, `writable` is called when there may be room.
    """

    cdef object segment
    cdef Half *outgoing
    cdef Half *incoming
    cdef int own_wakeup_fd, peer_wakeup_fd
    cdef uint64_t written, read, peer_read
    cdef bint wants_room, slept
    cdef copy_costs costs
    cdef object feed, writable, failed
    cdef readonly uint64_t wakeups

    def __init__(self, segment, bint initiator, int own_wakeup_fd, int peer_wakeup_fd):
        self.segment = segment
        self.outgoing = half(segment, not initiator)
        self.incoming = half(segment, initiator)
        self.own_wakeup_fd = own_wakeup_fd
        self.peer_wakeup_fd = peer_wakeup_fd

    def start(self, feed, writable, failed):
        self.feed = feed
        self.writable = writable
        self.failed = failed
        self.fall_asleep()
        self.poll()

    def close(self):
        self.segment = self.feed = self.writable = self.failed = None

    cdef bint fits(self, uint64_t size) noexcept:
        cdef uint64_t peer_read = load(self.outgoing.read)
        if self.written - peer_read <= SIZE:  # a counter that cannot be true frees nothing
            self.peer_read = peer_read
        return self.written - self.peer_read + size <= SIZE

    cdef void put(self, const char *data, size_t size) noexcept:
        cdef size_t step
        while size:
            step = min(size, STRIDE - self.written % STRIDE)
            copy_the_faster_way(&self.costs, self.outgoing.data + self.written % SIZE, data, step)
            self.written += step
            data += step
            size -= step
            if size:
                self.publish()

    cdef inline void publish(self) noexcept:
        store(self.outgoing.written, self.written)
        fence()
        if load(self.outgoing.reader_asleep) and swap(self.outgoing.reader_asleep, 0):
            signal_wakeup(self.peer_wakeup_fd)

    def try_send(self, *parts):
        cdef uint64_t size = 0
        cdef Py_buffer view
        if self.segment is None:
            return 0
        for part in parts:
            size += PyBytes_GET_SIZE(part) if type(part) is bytes else len(part)
        if self.written - self.peer_read + size > SIZE and not self.fits(size):
            store(self.outgoing.writer_asleep, 1)
            fence()
            if not self.fits(size):
                self.wants_room = True
                return 0
        for part in parts:
            if type(part) is bytes:
                self.put(PyBytes_AS_STRING(part), PyBytes_GET_SIZE(part))
            elif type(part) is bytearray:
                self.put(PyByteArray_AS_STRING(part), PyByteArray_GET_SIZE(part))
            else:
                PyObject_GetBuffer(part, &view, PyBUF_SIMPLE)
                self.put(<char *>view.buf, min(view.len, len(part)))
                PyBuffer_Release(&view)
        self.publish()
        # The fence waits for every line that was stored to, so fetch the next ones meanwhile.
        will_write(self.outgoing.data + (self.written + 192) % SIZE)
        will_write(self.outgoing.data + (self.written + 256) % SIZE)
        return 1

    def woken(self):
        """The loop's callback for this side's wake-up eventfd.

        The eventfd is reset only when the ring is empty, so the loop calls again until then.
        Answering a message thus waits for no system call, and a busy writer need not signal.
        """
        self.wakeups += self.slept
        self.slept = False
        if self.segment is not None and load(self.incoming.written) == self.read:
            reset_wakeup(self.own_wakeup_fd)
            self.fall_asleep()
        self.poll()

    cdef void fall_asleep(self) noexcept:
        self.slept = True
        store(self.incoming.reader_asleep, 1)
        fence()
        if load(self.incoming.written) != self.read:
            signal_wakeup(self.own_wakeup_fd)

    cpdef poll(self):
        """Deliver what has arrived, up to two rings' worth. The eventfd is set for any rest."""
        segment, feed = self.segment, self.feed  # held, since a callback may close the ring
        if segment is None:
            return
        cdef Half *ring = self.incoming
        cdef uint64_t end = self.read + 2 * SIZE, waiting, offset, size
        try:
            while self.read < end:
                waiting = load(ring.written) - self.read
                if waiting == 0:
                    break
                if waiting > SIZE:
                    raise ProtocolError("it corrupted the shared ring")
                offset = self.read % SIZE
                # These lines are in the writer's cache. Fetch them together, and during the call.
                will_read(ring.data + offset)
                will_read(ring.data + (offset + min(waiting - 1, 64u)) % SIZE)
                will_read(ring.data + (offset + min(waiting - 1, 128u)) % SIZE)
                size = min(waiting, SIZE - offset, <uint64_t>STRIDE)
                feed(PyMemoryView_FromMemory(ring.data + offset, size, PyBUF_READ))
                if self.segment is None:
                    return
                self.read += size
                store(ring.read, self.read)
                fence()
                # Waking the writer only for half a ring spares it a system call for each frame.
                if waiting - size <= <uint64_t>SIZE // 2 and load(ring.writer_asleep):
                    if swap(ring.writer_asleep, 0):
                        signal_wakeup(self.peer_wakeup_fd)
                if size == waiting and size < STRIDE:
                    break  # caught up: hand these over before chasing the writer
        except Exception as error:
            if self.segment is not None:
                self.failed(error)
            return
        if self.wants_room:
            self.wants_room = False
            self.writable()


cdef class SharedGrants:
    """The shared grant table, for `ShmAccess`: the live grants, and which each side touches.

    The copier announces, fences and checks the grant. The owner withdraws the grant, fences and
    checks the announcement. As with waking, at least one of them sees the other.

    A message on offer has a slot too, but its sender never waits for the copier.
    """

    cdef object segment
    cdef Half *own
    cdef Half *peers

    def __init__(self, segment, bint initiator):
        self.segment = segment
        self.own = half(segment, not initiator)
        self.peers = half(segment, initiator)

    def publish(self, size_t slot, uint64_t serial):
        """Make a slot hold a grant, or none with serial 0."""
        store(&self.own.grants[slot % SLOTS], serial)
        fence()

    def peer_touches(self):
        return load(self.own.touching)

    def enter(self, size_t slot, uint64_t serial):
        """What the peer's slot holds: `serial` if the grant is live. Call `leave` either way."""
        store(self.peers.touching, serial)
        fence()
        return load(&self.peers.grants[slot % SLOTS])

    def copied_by_peer(self):
        return load(&self.own.copied[0]), load(&self.own.copied[1])

    def peer_may_have_written(self, uint64_t serial):
        return load(&self.own.marks[serial % MARKS]) >= serial

    def leave(self, bint wrote=False, uint64_t nbytes=0):
        cdef uint64_t serial = load(self.peers.touching)
        if wrote and load(&self.peers.marks[serial % MARKS]) < serial:
            store(&self.peers.marks[serial % MARKS], serial)
        store(&self.peers.copied[wrote], load(&self.peers.copied[wrote]) + nbytes)
        fence()  # a large memcpy uses non-temporal stores, which release alone does not order
        store(self.peers.touching, 0)
