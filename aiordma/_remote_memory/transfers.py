"""Reading and writing memory that the peer has exposed.

It is compiled because at 400 Gb/s a write of 256 KiB is on the wire for only 5 µs.
"""

import operator
from collections.abc import Awaitable
from functools import partial
from typing import Any

from .._base.errors import AccessError, Error, TransferError, UnusableMemoryError, fresh
from .._base.interruptions import forget_locals
from .._base.raw import map_memory
from .._loop import run_all
from .._memory import loan
from .._memory.autograd import change_counter
from .._memory.loan import Loan, borrow_list, is_long_list
from .._memory.spans import Spans
from .._memory.steps import paced
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import COUNTS, HEADER, MAY_READ, MAY_WRITE, Kind
from .._session.mover import move
from .._session.requests import Outcome
from .._session.session import Session
from .._transports.direct import DirectAccess, StartedOnCard, revoked_error
from .framed import FramedTransfers
from .pages import Pages, add_pages, let_others_run
from .peer_grants import PeerGrant, PeerGrants, RemoteParts
from .write_frames import short_write

_WRITE_END, _pack_header = Kind.WRITE_END.value, HEADER.pack


class Transfers:
    """Runs `Connection.read`, `write` and their paged forms.

    It checks each descriptor, its rights and every range before a byte moves. When a call returns
    or raises, it is done with local memory. A tag is sent only after its transfer has ended.
    """

    def __init__(self, session: Session) -> None:
        self.grants, self.framed = PeerGrants(session), FramedTransfers(session)
        self.running = self.bytes_written = self.bytes_read = 0
        self._session, self._guard, self._time_slice = session, session.guard, session.time_slice
        self._direct, self._fast_path = session.link.direct, session.outbox.fast_path
        self._start = self._direct.start if self._direct and self._direct.uses_a_card else None

    async def run(
        self,
        remote: object,
        memory: Any,
        write: bool,
        notify: int | None,
        stream: object,
        paging: list[Any] | tuple[Pages, int] | None = None,
    ) -> Any:
        """Return `memory`, which for a plain read may be None, and is then made here.

        `paging` is a tuple of the page pairs and their size, or a list for `Spans.add_runs`.
        """
        self._guard.check_thread()
        if self._time_slice.is_over():
            await self._time_slice.yield_now()
        if self._session.error is not None:
            self._session.check()
        right = MAY_WRITE if write else MAY_READ
        target: PeerGrant | RemoteParts | None
        if isinstance(remote, RemoteBuffer):
            if (target := self.grants.find(remote, right)) is None:
                target = await self.grants.wait_for(remote, right)
            base, nbytes = remote._offset, remote._length
        else:
            target = await self.grants.find_all(remote, right)
            base, nbytes = 0, target.layout.nbytes
        if notify is not None:
            notify, notified = _checked_tag(notify), _only_grant(target)
        if memory is None and not write and paging is None:
            memory = memoryview(map_memory(nbytes) if nbytes >= 1 << 20 else bytearray(nbytes))
        if is_long := isinstance(memory, (list, tuple)) and is_long_list(memory):
            pause = partial(let_others_run, self._session)
            local = await borrow_list(memory, not write, stream, False, pause)
        else:
            local = loan.borrow(memory, not write, stream, False, None, False)
        count_changes = None
        self.running += 1
        try:
            spans = Spans.__new__(Spans)
            if isinstance(paging, tuple):
                await add_pages(self._session, spans, *paging, local.nbytes, base, nbytes)
            else:
                _add_ranges(spans, paging, local, base, nbytes, write)
            grant = target if isinstance(target, PeerGrant) else None
            if grant is not None:
                grant.check_mask(spans)
            if self._would_pin_too_much(local, spans):
                await paced(local.narrowing(spans), partial(let_others_run, self._session))
                is_long = is_long or local.is_slow_to_close
            if tensors := _begin(grant, local, spans, write, is_long, notify is not None):
                count_changes = partial(change_counter(), tensors)
                count_changes()
            started = None if grant is None else self._start_at_once(grant, local, spans, write)
            if isinstance(target, RemoteParts):
                await self._move_parts(target, local, spans, write, notify is not None)
            elif started is not None:  # as `_move` would do, without five more coroutines
                try:
                    await started.signal()
                except BaseException as error:
                    await started.give_up(error)
                    raise
                finally:
                    target.direct_ended()
                self._time_slice.restart()
                if started.is_declined:
                    await self._move(target, local, spans, write, False)
                else:
                    self._ended(target, spans, write, started.error)
            elif write and (frame := self._short_frame(target, local, spans)):
                with self._guard:
                    posted = _ShortWrite(self._session)
                    try:
                        await posted.send(target.serial, frame)
                    finally:
                        if posted.outcome is None:
                            self.framed.write_was_cancelled(target)
                self._time_slice.restart()
                self._ended(target, spans, True, posted.error())
            else:
                await self._move(target, local, spans, write, True)
            if is_long:
                await local.aclose(self._session.driver.pause)
        finally:
            self._close(local)
            if count_changes is not None:
                count_changes()
        if notify is not None:
            await notified.notify(notify, self.bytes_written)
        return memory

    def _would_pin_too_much(self, local: Loan, spans: Spans) -> bool:
        return self._start is not None and bool(local.own_pins) and 0 < spans.total < local.nbytes

    def _short_frame(self, grant: PeerGrant, local: Loan, spans: Spans) -> tuple[bytes, ...] | None:
        """If a write can be copied into its frame, and be posted with nothing ahead of it."""
        if self._direct is not None or local.gpu is not None or grant.revoked:
            return None
        return short_write(grant.serial, local, spans) if self._fast_path.is_open else None

    def _close(self, local: Loan) -> None:
        self.running -= 1
        local.close()

    def _may_go_directly(self, grant: PeerGrant) -> bool:
        if self._direct is None or not grant.key or grant.revoked:
            return False
        return self.framed.cancelled_write is None or not self.framed.could_be_overtaken()

    def _direct_access(self, grant: PeerGrant, may_try: bool) -> DirectAccess | None:
        if grant.revoked:
            raise revoked_error()
        return self._direct if may_try and self._may_go_directly(grant) else None

    def _in_frames(
        self, grant: PeerGrant, local: Loan, spans: Spans, write: bool
    ) -> Awaitable[None]:
        return (self.framed.write if write else self.framed.read)(grant, local, spans)

    def _start_at_once(
        self, grant: PeerGrant, local: Loan, spans: Spans, write: bool
    ) -> StartedOnCard | None:
        """The usual case on verbs: host memory, which the card can take without a wait."""
        if self._start is None or not spans.total or local.gpu is not None:
            return None
        try:
            if not self._may_go_directly(grant):
                return None
            started = self._start(grant, local, spans, write)
        except BaseException as error:
            self._guard.notice(error)
            raise
        grant.direct_began()
        return started

    async def _move_parts(
        self, parts: RemoteParts, local: Loan, spans: Spans, write: bool, is_tagged: bool
    ) -> None:
        shares = {grant: Spans() for grant in dict.fromkeys(parts.grants)}
        spans.deal(parts.layout, [shares[grant] for grant in parts.grants])
        for each in shares:
            each.check_mask(shares[each])
        for each in shares if write else ():
            each.begin_write(shares[each], is_tagged)
        moves = [partial(self._move_share, each, local, shares[each], write) for each in shares]
        await (moves[0]() if len(moves) == 1 else run_all(*moves))

    async def _move_share(self, grant: PeerGrant, local: Loan, spans: Spans, write: bool) -> None:
        try:
            await self._move(grant, local, spans, write, True)
        except BaseException as error:
            forget_locals(error)  # its task may outlive the call, and so would its views of `local`
            raise

    async def _move(
        self, grant: PeerGrant, local: Loan, spans: Spans, write: bool, may_try: bool
    ) -> None:
        failure, is_done = None, not spans.total
        try:
            with self._guard:
                if not is_done and local.gpu is not None:
                    carrier = _Carrier(self, grant, write, may_try)
                    await move(self._session, carrier, local, spans, write=write)
                elif not is_done:  # as `move` would do, without two more coroutines
                    if (direct := self._direct_access(grant, may_try)) is not None:
                        with grant:
                            is_done = await direct.transfer(grant, local, spans, write=write)
                    if not is_done:
                        await self._in_frames(grant, local, spans, write)
        except Error as error:
            failure = fresh(error)
        self._ended(grant, spans, write, failure)

    def _ended(self, grant: PeerGrant, spans: Spans, write: bool, error: Error | None) -> None:
        if write:
            grant.end_write(spans)
        if error is not None:
            self._session.check()
            is_revoked = grant.revoked and isinstance(error, TransferError)
            raise revoked_error() if is_revoked else fresh(error)
        if write:
            self.bytes_written += spans.total
        else:
            self.bytes_read += spans.total


def _checked_tag(notify: int) -> int:
    if not 0 <= (tag := operator.index(notify)) < 1 << 32:
        raise ValueError(f"notify must be a number from 0 to 2**32 - 1, not {notify}")
    return tag


def _only_grant(target: PeerGrant | RemoteParts) -> PeerGrant:
    if isinstance(target, PeerGrant):
        return target
    if target.only_grant is None:
        raise UnusableMemoryError("`notify` needs all the remote parts to be of one grant")
    return target.only_grant


def _add_ranges(
    spans: Spans,
    runs: list[Any] | None,
    local: Loan,
    base: int,
    nbytes: int,
    write: bool,
) -> None:
    """For a transfer that is not of pages. The remote memory is `nbytes` from `base`."""
    if runs is not None:
        spans.add_runs(runs, base, nbytes)
        if spans.total != local.nbytes:
            raise UnusableMemoryError("the ranges are not as long as the local memory")
    elif write and local.nbytes > nbytes:
        raise AccessError(f"the source has {local.nbytes} bytes, and the remote range {nbytes}")
    elif not write and local.nbytes < nbytes:
        raise UnusableMemoryError(
            f"`into` has {local.nbytes} bytes, and the remote range {nbytes}; "
            "slice the descriptor to read less"
        )
    else:
        spans.add(0, base, local.nbytes if write else nbytes)


def _begin(
    grant: PeerGrant | None, local: Loan, spans: Spans, write: bool, is_long: bool, is_tagged: bool
) -> list[Any] | None:
    """The last steps before bytes move. Returns the tensors that a read will change."""
    if is_long or local.is_unchecked:  # other tasks have run since a long list was checked
        local.check_spans(spans, not write)
    if write and grant is not None:
        grant.begin_write(spans, is_tagged)
    if write or not spans.total:
        return None
    return local.tensors_touched(spans)


class _ShortWrite:
    """A write in one run of frames, with one future. `framed.py` would double its round trip."""

    def __init__(self, session: Session) -> None:
        self.outcome: Outcome | None = None
        self._session = session
        self._signal = session.driver.signal()

    def send(self, serial: int, frame: tuple[bytes, ...]) -> Awaitable[object]:
        end = _pack_header(_WRITE_END, 0, 0, serial, self._session.requests.expect(self._settle))
        self._session.outbox.post(b"".join((*frame, end, COUNTS)))
        return self._signal.wait()

    def _settle(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._signal.set()

    def error(self) -> Error | None:
        assert self.outcome is not None
        if isinstance(self.outcome, Error):
            return self.outcome
        return revoked_error() if self.outcome.flag else None


class _Carrier:
    """The two ways for a read or write of GPU memory to reach a grant, for `move`."""

    def __init__(self, transfers: Transfers, grant: PeerGrant, write: bool, may_try: bool) -> None:
        self._transfers, self._grant, self._write, self._may_try = transfers, grant, write, may_try

    async def directly(self, local: Loan, spans: Spans) -> bool:
        if (direct := self._transfers._direct_access(self._grant, self._may_try)) is None:
            return False
        with self._grant:
            return await direct.transfer(self._grant, local, spans, write=self._write)

    async def in_frames(self, local: Loan, spans: Spans) -> None:
        await self._transfers._in_frames(self._grant, local, spans, self._write)
