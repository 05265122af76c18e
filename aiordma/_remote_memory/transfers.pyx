"""Reading and writing memory that the peer has exposed.

It is compiled because at 400 Gb/s a write of 256 KiB is on the wire for only 5 µs.
"""

import operator
import struct
from functools import partial
from hmac import compare_digest

cimport cython
from libc.stdint cimport INT64_MAX, int64_t

from aiordma._base.guard cimport Guard
from aiordma._base.time_slice cimport TimeSlice
from aiordma._memory.loan cimport Loan, borrow
from aiordma._memory.spans cimport Layout, Spans

from aiordma._base.errors import (
    AccessError, Error, ProtocolError, TransferError, UnusableMemoryError, fresh,
)
from aiordma._base.interruptions import forget_locals
from aiordma._base.raw import map_memory
from aiordma._loop import run_all
from aiordma._memory.autograd import change_counter
from aiordma._memory.loan import borrow_list, is_long_list
from aiordma._memory.spans import PageMask
from aiordma._memory.steps import paced
from aiordma._protocol import frames
from aiordma._protocol.descriptor import RemoteBuffer
from aiordma._protocol.frames import Kind, pack
from aiordma._remote_memory.framed import FramedTransfers
from aiordma._remote_memory.pages import add_pages, let_others_run
from aiordma._remote_memory.tensor_writes import HAS_TENSORS, UNTAGGED_WRITE, WRITTEN
from aiordma._session.mover import move
from aiordma._transports.direct import revoked_error

cdef int MAY_READ = frames.MAY_READ, MAY_WRITE = frames.MAY_WRITE
cdef int64_t SHORT_WRITE = 16 << 10
cdef object WRITE_DATA = Kind.WRITE_DATA.value, WRITE_END = Kind.WRITE_END.value
cdef object pack_header = frames.HEADER.pack, COUNTS = frames.COUNTS

include "peer_grants.pxi"


@cython.final
cdef class Transfers:
    """Runs `Connection.read`, `write` and their paged forms.

    It checks each descriptor, its rights and every range before a byte moves. When a call returns
    or raises, it is done with local memory. A tag is sent only after its transfer has ended.
    """

    cdef object session, direct, start, fast_path
    cdef Guard guard
    cdef TimeSlice time_slice
    cdef readonly PeerGrants grants
    cdef readonly object framed
    cdef readonly int64_t running, bytes_written, bytes_read

    def __init__(self, session):
        self.session, self.guard, self.time_slice = session, session.guard, session.time_slice
        self.grants, self.framed = PeerGrants(session), FramedTransfers(session)
        self.direct, self.fast_path = session.link.direct, session.outbox.fast_path
        self.start = self.direct.start if self.direct and self.direct.uses_a_card else None

    async def run(self, remote, memory, bint write, notify, stream, paging=None):
        """Return `memory`, which for a plain read may be None, and is then made here.

        `paging` is a tuple of the page pairs and their size, or a list for `Spans.add_runs`.
        """
        cdef int right = MAY_WRITE if write else MAY_READ
        cdef PeerGrant grant
        cdef RemoteParts parts = None
        cdef Loan local
        cdef Spans spans = Spans.__new__(Spans)
        cdef ShortWrite posted
        cdef int64_t base = 0, nbytes
        self.guard.check_thread()
        if self.time_slice.is_over():
            await self.time_slice.yield_now()
        if self.session.error is not None:
            self.session.check()
        if isinstance(remote, RemoteBuffer):
            if (grant := self.grants.find(remote, right)) is None:
                grant = await self.grants.wait_for(remote, right)
            base, nbytes = remote._offset, remote._length
        else:
            parts = await self.grants.find_all(remote, right)
            grant, nbytes = parts.only_grant, parts.layout.nbytes
        if notify is not None:
            notify = self.checked_tag(notify, grant)
        if memory is None and not write and paging is None:
            memory = memoryview((map_memory if nbytes >= 1 << 20 else bytearray)(nbytes))
        cdef bint is_long = isinstance(memory, (list, tuple)) and is_long_list(memory)
        if is_long:
            pause = partial(let_others_run, self.session)
            local = await borrow_list(memory, not write, stream, False, pause)
        else:
            local = borrow(memory, not write, stream, False, None, False)
        count_changes = None
        self.running += 1
        try:
            if paging is None:
                spans.add(0, base, length_to_move(local.nbytes, nbytes, write))
            elif type(paging) is list:
                spans.add_runs(paging, base, nbytes)
                if spans.total != local.nbytes:
                    raise UnusableMemoryError("the ranges are not as long as the local memory")
            else:
                await add_pages(self.session, spans, *paging, local.nbytes, base, nbytes)
            if parts is None:
                grant.check_mask(spans)
            if self.start is not None and local.own_pins and 0 < spans.total < local.nbytes:
                await paced(local.narrowing(spans), partial(let_others_run, self.session))
                is_long = is_long or local.is_slow_to_close
            if is_long or local.is_unchecked:  # other tasks have run since a long list was checked
                local.check_spans(spans, not write)
            if not write and spans.total and (tensors := local.tensors_touched(spans)):
                count_changes = change_counter()
                count_changes(tensors)
            if write and parts is None:
                grant.begin_write(spans, notify is not None)
            if parts is not None:
                await self.move_parts(parts, local, spans, write, notify is not None)
            elif write and self.is_short(grant, local, spans):
                with self.guard:
                    posted = ShortWrite.__new__(ShortWrite)
                    try:
                        await posted.send(self.session, grant.serial, local, spans)
                    finally:
                        if posted.outcome is None:
                            self.framed.write_was_cancelled(grant)
                self.time_slice.restart()
                self.ended(grant, spans, True, posted.error())
            elif (started := self.start_at_once(grant, local, spans, write)) is None:
                await self.move(grant, local, spans, write)
            else:  # as `move` would do, without five more coroutines
                try:
                    await started.signal()
                except BaseException as error:
                    await started.give_up(error)
                    raise
                finally:
                    self.direct_ended(grant)
                self.time_slice.restart()
                if started.is_declined:
                    await self.move(grant, local, spans, write, False)
                else:
                    self.ended(grant, spans, write, started.error)
            if is_long:
                await local.aclose(self.session.driver.pause)
        finally:
            self.running -= 1
            local.close()
            if count_changes is not None:
                count_changes(tensors)
        if notify is not None:
            await grant.notify(notify, self.bytes_written)
        return memory

    cdef checked_tag(self, notify, PeerGrant grant):
        if not 0 <= (tag := operator.index(notify)) < 1 << 32:
            raise ValueError(f"notify must be a number from 0 to 2**32 - 1, not {notify}")
        if grant is None:
            raise UnusableMemoryError("`notify` needs all the remote parts to be of one grant")
        return tag

    cdef bint may_go_directly(self, PeerGrant grant) except -1:
        if self.direct is None or not grant.key or grant.revoked:
            return False
        return self.framed.cancelled_write is None or not self.framed.could_be_overtaken()

    cdef bint is_short(self, PeerGrant grant, Loan local, Spans spans) except -1:
        """Whether a write can be copied into its frame, and be posted with nothing ahead of it."""
        if self.direct is not None or local.gpu is not None or grant.revoked:
            return False
        if spans.count != 1 or local.layout.count != 1 or spans.total > SHORT_WRITE:
            return False
        return self.fast_path.is_open

    cdef start_at_once(self, PeerGrant grant, Loan local, Spans spans, bint write):
        """The usual case on verbs: host memory, which the card can take without a wait."""
        if self.start is None or not spans.total or local.gpu is not None:
            return None
        try:
            started = self.start(grant, local, spans, write) if self.may_go_directly(grant) else None
        except BaseException as error:
            self.guard.notice(error)
            raise
        grant.direct_transfers += started is not None
        return started

    cdef direct_ended(self, PeerGrant grant):
        grant.direct_transfers -= 1
        if grant.revoke_request is not None:
            with self.guard:
                grant.confirm_revoking_if_idle()

    async def move_parts(self, RemoteParts parts, local, Spans spans, bint write, bint is_tagged):
        shares = {grant: Spans() for grant in dict.fromkeys(parts.grants)}
        spans.deal(parts.layout, [shares[grant] for grant in parts.grants])
        for each in shares:
            (<PeerGrant>each).check_mask(shares[each])
        for each in shares if write else ():
            (<PeerGrant>each).begin_write(shares[each], is_tagged)
        moves = [partial(self.move_share, each, local, shares[each], write) for each in shares]
        await (moves[0]() if len(moves) == 1 else run_all(*moves))

    async def move_share(self, PeerGrant grant, local, Spans spans, bint write):
        try:
            await self.move(grant, local, spans, write)
        except BaseException as error:
            forget_locals(error)  # its task may outlive the call, and so would its views of `local`
            raise

    async def move(self, PeerGrant grant, Loan local, Spans spans, bint write, bint directly=True):
        failure = None
        try:
            with self.guard:
                if spans.total and self.direct is None and local.gpu is None:
                    if grant.revoked:
                        raise revoked_error()
                    await (self.framed.write if write else self.framed.read)(grant, local, spans)
                elif spans.total:
                    carrier = Carrier(self, grant, write, directly)
                    if local.gpu is not None:
                        await move(self.session, carrier, local, spans, write=write)
                    elif not await carrier.directly(local, spans):  # as `move`, but compiled
                        await carrier.in_frames(local, spans)
        except Error as error:
            failure = fresh(error)
        self.ended(grant, spans, write, failure)

    cdef ended(self, PeerGrant grant, Spans spans, bint write, error):
        if write and grant.has_tensors:
            grant.note_written(spans)
        if error is not None:
            self.session.check()
            is_revoked = grant.revoked and isinstance(error, TransferError)
            raise revoked_error() if is_revoked else fresh(error)
        if write:
            self.bytes_written += spans.total
        else:
            self.bytes_read += spans.total


@cython.final
cdef class ShortWrite:
    """A write in one run of frames, with one future. `framed.py` would double its round trip."""

    cdef object signal, outcome

    cdef send(self, session, serial, Loan local, Spans spans):
        """Returns what to await."""
        self.signal = session.driver.signal()
        source = <char *>local.layout.parts[0].address + spans.items[0].local
        head = pack_header(WRITE_DATA, 0, spans.total, serial, spans.items[0].remote)
        end = pack_header(WRITE_END, 0, 0, serial, session.requests.expect(self.settle))
        session.outbox.post(b"".join((head, source[: spans.total], COUNTS, end, COUNTS)))
        return self.signal.wait()

    def settle(self, outcome):
        self.outcome = outcome
        self.signal.set()

    cdef error(self):
        if isinstance(self.outcome, Error):
            return self.outcome
        return revoked_error() if self.outcome.flag else None


cdef int64_t length_to_move(int64_t local, int64_t remote, bint write) except -1:
    if write and local > remote:
        raise AccessError(f"the source has {local} bytes, and the remote range {remote}")
    if not write and local < remote:
        raise UnusableMemoryError(
            f"`into` has {local} bytes, and the remote range {remote}; "
            "slice the descriptor to read less"
        )
    return local if write else remote


@cython.final
cdef class Carrier:
    """The two ways for a read or write to reach a grant. `move` chooses between them."""

    cdef Transfers transfers
    cdef PeerGrant grant
    cdef bint write, may_try

    def __init__(self, Transfers transfers, PeerGrant grant, bint write, bint may_try):
        self.transfers, self.grant, self.write, self.may_try = transfers, grant, write, may_try

    async def directly(self, local, spans):
        cdef Transfers transfers = self.transfers
        if self.grant.revoked:
            raise revoked_error()
        if not (self.may_try and transfers.may_go_directly(self.grant)):
            return False
        self.grant.direct_transfers += 1
        try:
            # An interruption must break the connection before `finally` confirms a revocation.
            with transfers.guard:
                return await transfers.direct.transfer(self.grant, local, spans, write=self.write)
        finally:
            transfers.direct_ended(self.grant)

    def in_frames(self, local, spans):
        framed = self.transfers.framed
        return (framed.write if self.write else framed.read)(self.grant, local, spans)
