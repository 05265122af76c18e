# cython: cdivision=True
"""Copying between this process's memory and the peer's, once, on two cores if there are two.

Ordinary memory is reached by cross-memory attach (`process_vm_readv` and `process_vm_writev`). That
names the peer by its process id, which may come to name another program: the peer can `exec`, or
die and have its id reused, at any moment after a check. So there are two safeguards:

- Before each slice, a *token* that only this connection's peer holds is read from its memory.
- Every system call first touches the peer's *gate*, a page at a random address that its forked
  children do not get. The kernel looks the process up once for each call, and stops at the first
  address that is not mapped. So in any other program the call fails before it copies a byte.
"""

import os
import secrets

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.errno cimport EFAULT, ESRCH, ESTALE, errno
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy, memmove
from posix.mman cimport (
    MADV_DONTFORK, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap,
    munmap,
)
from posix.uio cimport iovec

from aiordma._base.helpers cimport book_helpers, forget_helpers, release_helpers, work_with_helpers
from aiordma._memory.spans cimport Layout, Piece, Spans, next_piece
from aiordma._transports.shm.peer_memory cimport (
    WITNESS_BYTES, KeyPart, PeerMemory, Witness, digest_of,
)

cdef extern from "copy.h" nogil:
    const int64_t LARGER_THAN_CACHE
    void copy_past_cache(char *, const char *, size_t)
    void finish_copying()

cdef extern from * nogil:
    """
    #define take_one(p) __atomic_sub_fetch((p), 1, __ATOMIC_RELAXED)
    #define report(p, v) __atomic_store_n((p), (v), __ATOMIC_RELAXED)
    """
    int take_one(int *)
    void report(int *, int)
    long SYS_process_vm_readv, SYS_process_vm_writev
    long syscall(long number, ...)

cdef enum:
    TOKEN_BYTES = 16
    SLICE = 8 << 20  # about a millisecond, after which other tasks run and a revocation is noticed
    SHARED_FROM = 1 << 20  # a smaller copy is over before the helper has woken
    SHARE = 256 << 10  # the two threads take this much at a time, so that they finish together
    MOST_COPIES = 496  # in a slice: a system call takes 1,024 ranges, and a witness has two

SLICE_BYTES = SLICE

cdef struct Process:
    long id
    uint64_t gate

cdef struct Copy:
    char *here
    char *there
    int64_t nbytes
    KeyPart *part

cdef struct Slice:
    Process process
    bint write, past_cache
    int count, shares, unclaimed, error
    int64_t attached_bytes
    int share_starts[MOST_COPIES + 1]  # indexes into `copies`
    Copy copies[MOST_COPIES]
    # These are too large for the stack, which a program's threads may keep small.
    iovec near[2][2 * MOST_COPIES + 2]  # for each thread
    iovec far[2][2 * MOST_COPIES + 2]
    unsigned char seen[TOKEN_BYTES + MOST_COPIES * 2 * WITNESS_BYTES]

cdef uintptr_t _gate = 0


def own_gate():
    """The address of this process's gate, or 0 if it cannot have one."""
    global _gate
    cdef void *wanted
    cdef void *page
    for bits in (46, 46, 38, 38):  # some kernels give a process only 39 bits
        if _gate:
            break
        wanted = <void *><uintptr_t>((secrets.randbits(bits) | 1 << 33) & ~0xFFFF)
        page = mmap(wanted, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if page == wanted and not madvise(page, 1, MADV_DONTFORK):
            _gate = <uintptr_t>page
        elif page != MAP_FAILED:
            munmap(page, 1)
    return _gate


def _forked():
    global _gate
    _gate = 0
    forget_helpers()


os.register_at_fork(after_in_child=_forked)


cdef int attach(
    Process process, bint write, iovec *near, int near_count, iovec *far, int far_count
) noexcept nogil:
    """Returns an errno. The first entry of each list is left for the gate."""
    cdef char byte = 0
    cdef long moved, wanted = 0
    cdef int index
    near[0], far[0] = iovec(&byte, 1), iovec(<void *>process.gate, 1)
    for index in range(near_count):
        wanted += near[index].iov_len
    moved = syscall(
        SYS_process_vm_writev if write else SYS_process_vm_readv,
        process.id, near, <long>near_count, far, <long>far_count, <long>0,
    )
    return errno if moved < 0 else 0 if moved == wanted else EFAULT


cdef void copy_share(Slice *job, int share, int thread) noexcept nogil:
    cdef int index, error, count = 1
    cdef Copy *copy
    cdef char *to
    cdef char *source
    for index in range(job.share_starts[share], job.share_starts[share + 1]):
        copy = job.copies + index
        if not copy.part.mapping:
            job.near[thread][count] = iovec(copy.here, copy.nbytes)
            job.far[thread][count] = iovec(copy.there, copy.nbytes)
            count += 1
            continue
        to, source = (copy.there, copy.here) if job.write else (copy.here, copy.there)
        if job.past_cache:
            copy_past_cache(to, source, copy.nbytes)
        else:
            memmove(to, source, copy.nbytes)
    if count > 1:
        error = attach(job.process, job.write, job.near[thread], count, job.far[thread], count)
        if error:
            report(&job.error, error)


cdef void copy_shares(void *argument, int is_helper) noexcept nogil:
    """The threads start at opposite ends, so that they seldom lock the same page table."""
    cdef Slice *job = <Slice *>argument
    cdef int done = 0
    while take_one(&job.unclaimed) >= 0:
        copy_share(job, job.shares - 1 - done if is_helper else done, is_helper)
        done += 1
    finish_copying()


cdef void cut_slice(
    Slice *job, Spans spans, Layout local, PeerMemory remote, int64_t share
) noexcept nogil:
    """Advance `spans` by one slice, and deal that into shares of `share` bytes."""
    cdef int64_t left = min(spans.remaining, SLICE), room = 0
    cdef Piece piece
    cdef KeyPart *part
    job.count = job.shares = job.error = job.attached_bytes = 0
    while left and job.count < MOST_COPIES:
        if not room:
            job.share_starts[job.shares], room = job.count, share
            job.shares += 1
        piece = next_piece(spans, &spans.cursor, min(left, room), local, remote.layout)
        part = remote.parts + piece.remote_part
        job.copies[job.count] = Copy(
            <char *>piece.local_address, <char *>piece.remote_address, piece.length, part
        )
        job.count += 1
        job.attached_bytes += 0 if part.mapping else piece.length
        spans.remaining -= piece.length
        left, room = left - piece.length, room - piece.length
    job.share_starts[job.shares], job.unclaimed = job.count, job.shares


cdef inline Witness *new_witness(Slice *job, int index) noexcept nogil:
    """That of a copy's part, unless it has none or the copy before has the same."""
    cdef KeyPart *part = job.copies[index].part
    if not part.witness.nbytes[0] or (index and job.copies[index - 1].part == part):
        return NULL
    return &part.witness


cdef Slice *new_slice(Process process) except NULL:
    cdef Slice *job = <Slice *>PyMem_Malloc(sizeof(Slice))
    if job == NULL:
        raise MemoryError
    job.process, job.count = process, 0
    return job


@cython.final
cdef class Copier:
    """Copies to and from one peer. Its methods return 0, or an errno if they could not.

    Until `aim_at` has succeeded it serves only for memory that is mapped.
    """

    cdef Process process
    cdef uint64_t token_address
    cdef char token[TOKEN_BYTES]
    cdef readonly bint can_attach
    cdef readonly int64_t attached_bytes

    def aim_at(self, long pid, uint64_t gate, uint64_t token_address, bytes token not None):
        """Try a read and a write of the process that should hold `token` at that address."""
        assert len(token) == TOKEN_BYTES
        self.process, self.token_address = Process(pid, gate), token_address
        memcpy(self.token, <char *>token, TOKEN_BYTES)
        cdef Slice *job = new_slice(self.process)
        cdef int error = self.check(job) or attach(self.process, True, job.near[0], 1, job.far[0], 1)
        PyMem_Free(job)
        self.can_attach = not error
        return error

    def stop_attaching(self):
        self.can_attach = False

    cdef int check(self, Slice *job) noexcept nogil:
        """Whether it is still the peer, and the memory of the slice is still there."""
        cdef iovec *far = job.far[0]
        cdef Witness *witness
        cdef size_t size = TOKEN_BYTES
        cdef int index, half, error, count = 2
        far[1] = iovec(<void *>self.token_address, TOKEN_BYTES)
        for index in range(job.count):
            witness = new_witness(job, index)
            for half in range(2 if witness else 0):
                far[count] = iovec(<void *>witness.address[half], witness.nbytes[half])
                count, size = count + 1, size + witness.nbytes[half]
        job.near[0][1] = iovec(&job.seen[0], size)
        error = attach(self.process, False, job.near[0], 2, far, count)
        if error or memcmp(job.seen, self.token, TOKEN_BYTES):
            return error or ESRCH
        cdef unsigned char *seen = job.seen + <size_t>TOKEN_BYTES
        for index in range(job.count):
            witness = new_witness(job, index)
            if witness:
                size = witness.nbytes[0] + witness.nbytes[1]
                if digest_of(seen, size, 0) != witness.digest:
                    return ESTALE
                seen += size
        return 0

    def copy(self, Layout local not None, PeerMemory remote not None, Spans spans, bint write):
        """Advance `spans` by one slice, from `local` to `remote` or back, without the GIL.

        The caller keeps `local` alive. When it returns, no thread is copying.
        """
        spans.require_inside(local, remote.layout)
        if remote.attaches and not self.can_attach:
            return ESRCH
        cdef Slice *job = new_slice(self.process)
        cdef int error
        job.write, job.past_cache = write, spans.total > LARGER_THAN_CACHE
        with nogil:
            error = self.copy_slice(job, local, remote, spans)
        self.attached_bytes += 0 if error else job.attached_bytes
        PyMem_Free(job)
        return error

    cdef int copy_slice(
        self, Slice *job, Layout local, PeerMemory remote, Spans spans
    ) noexcept nogil:
        cdef bint is_shared = spans.remaining >= SHARED_FROM and book_helpers(1)
        cut_slice(job, spans, local, remote, SHARE if is_shared else SLICE)
        cdef int error = self.check(job) if job.attached_bytes else 0
        if error:
            if is_shared:
                release_helpers()
            return error
        if is_shared:
            work_with_helpers(1, copy_shares, job, spans.remaining != 0)
        else:
            copy_shares(job, False)
        if job.error or job.write or not job.attached_bytes:
            return job.error
        return self.check(job)  # or what was read might have been freed meanwhile
