"""`Grant`, and revoking it.

A *grant* is permission for one peer to read or write a range of memory. It has three states:

- *Live*, from `expose`.
- *Ended*, by `revoke` or with its connection. Frames for it are refused from then on.
- *Released*, once direct access has certainly stopped too. Only then is the memory let go, and only
  then does `revoke` return.

That holds against any peer that runs aiordma, whatever its loop is doing.
docs/explanation/security.md says what one that bypasses the library can reach.
"""

import secrets
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn, Self

import anyio

from .._base.errors import (
    BrokenError,
    ClosedError,
    Error,
    ProtocolError,
    RevokeError,
    TransferError,
    fresh,
)
from .._loop import (
    despite_cancellation,
    is_expected,
    public_call,
    repeated_if_interrupted,
    sure_exit,
    within,
)
from .._memory import Loan
from .._memory.pins import gpu_route
from .._memory.spans import PageMask
from .._protocol import frames
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import Frame, Kind, pack
from .._protocol.states import State
from .._session.requests import Request
from .serving import FrameServer
from .tensor_writes import HAS_TENSORS, TensorWrites

if TYPE_CHECKING:
    from .table import GrantTable

_CONFIRM_SECONDS = 0.05  # for the peer to confirm a revocation, before it is cut off by force


class Grant:
    """The peer's right to some of this side's memory. Get one from `Connection.expose`.

    Leaving `async with` is `revoke`. The end of the connection ends it too.
    """

    def __init__(
        self,
        table: "GrantTable",
        serial: int,
        loan: Loan,
        rights: int,
        key: bytes,
        mask: PageMask | None,
    ) -> None:
        self._table = table
        self._session = session = table.session
        self._driver = session.driver
        self._serial = serial
        self._loan = loan
        self._rights = rights
        self._key = key
        secret = secrets.token_bytes(frames.SECRET_BYTES)
        self._remote = RemoteBuffer(session.id, serial, secret, 0, loan.nbytes)
        self._tags: deque[int] = deque()
        self._tags_taken = 0
        self._tag_waiters = session.driver.waiters()
        self._server = FrameServer(session, loan, rights, mask, table.served)
        self._confirmation: Request | None = None
        self._ended: Error | None = None
        self._released = False
        self._failed_flush: Error | None = None
        self._tensor_writes: TensorWrites | None = None
        if rights & frames.MAY_WRITE and loan.tensors_in(0, loan.nbytes):
            self._rights |= HAS_TENSORS
            self._tensor_writes = TensorWrites(loan, table.moved_by_peer()[1])
        if loan.gpu:
            session.gpu_path = gpu_route(loan.pins) if self._key else "staged"

    @property
    def remote(self) -> RemoteBuffer:
        """The descriptor to hand to the peer."""
        return self._remote

    @public_call
    async def notified(self) -> int:
        """Wait for the next tag that the peer gave as `notify`.

        A write's bytes are then in place, and a read's have been read, so they may be changed.
        If cancelled, it takes nothing.

        Raises:
            ClosedError: the grant was revoked, or this side closed the connection.
            BrokenError: the connection has ended, and all tags that had arrived were read.
            TransferError: a GPU could not flush what the card wrote. The tag is not taken.
        """
        session = self._session
        if session.closed_here:
            session.check()
        try:
            await session.time_slice.yield_if_over()
            while not self._tags:
                if self._ended is not None:
                    raise session.reported(self._ended)
                await self._tag_waiters.wait()
            self._show_writes()
            self._tags_taken += 1
            tag = self._tags.popleft()
            self._give_credit()
            return tag
        except BaseException as error:
            if not is_expected(error):
                self._tags.clear()  # one may be lost, so none that is behind it may be read
                self._driver.interrupted(error)
            raise

    async def revoke(self) -> None:
        """End the peer's access. When it returns, the peer no longer touches the memory.

        It does not depend on the peer's loop, and finishes even if cancelled.

        Raises:
            RevokeError: it could not make sure by `close_timeout`.
            TransferError: access has ended, but a GPU could not flush what the card wrote.
        """
        if self._session.inherited:
            self._session.check()
        again = self._released
        await self._revoke()
        self._report_failed_flush()
        if again and self._driver.is_current():
            await self._session.time_slice.yield_if_over()

    @repeated_if_interrupted
    async def _revoke(self) -> None:
        session = self._session
        self._driver.check_thread(waits=not session.freed.is_set)
        with session.guard:
            self._announce_revoking()
            if self._server.reads or not self._withdraw(force=False):
                began = anyio.current_time()
                await despite_cancellation(lambda: self._make_sure(began))
            elif self._loan.is_slow_to_close:
                await self._release_in_steps()
            else:
                self._released = True
                self._release()

    async def _stop_reads(self, *, is_on_shm: bool) -> None:
        """`revoke`, for a read-only grant whose peer checks it again after each read.

        No read that succeeds can then see a later change, so a stopped peer need not be waited for.
        """

        async def revoke() -> None:
            with suppress(RevokeError):
                await self._revoke()

        if is_on_shm and not self._server.reads:
            with self._session.guard:
                self._announce_revoking()
                if not self._withdraw(force=False):
                    self._driver.spawn(revoke)
                    return
        await revoke()

    def _exit_at_once(self) -> None:
        """`revoke`, for when nothing can be awaited. It blocks while an shm peer ends one copy."""
        if self._session.inherited:
            return
        self._driver.check_thread(waits=False)
        with self._session.guard:
            self._announce_revoking()
            self._withdraw_blocking(self._session.config.close_timeout)
            self._driver.spawn(self._revoke)  # which lets go of the memory

    def _announce_revoking(self) -> None:
        if self._ended is None:
            self._confirmation = self._session.requests.new()
            self._session.outbox.post(pack(Kind.REVOKE, self._serial, self._confirmation.id))
        self._end(ClosedError("the grant was revoked"), drop_tags=True)

    def _withdraw(self, *, force: bool) -> bool:
        """Whether the peer's direct access has certainly stopped."""
        direct = self._session.link.direct
        return not (direct and self._key) or direct.withdraw(self._serial, force=force)

    def _withdraw_blocking(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._withdraw(force=True):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.0002)
        return True

    async def _make_sure(self, began: float) -> None:
        """Frames are refused by now. Wait out the reads being served, and any direct access.

        That has stopped when the peer confirms it, or when the link's `withdraw` says so.
        """
        session = self._session
        await self._server.reads_ended()
        while not self._released:
            waited = anyio.current_time() - began
            confirmation = self._confirmation
            asking = bool(confirmation and confirmation.outcome is None and not session.error)
            force = not asking or waited >= min(_CONFIRM_SECONDS, session.config.close_timeout)
            confirmed = self._is_confirmed()
            if self._withdraw(force=force and not confirmed) or confirmed:
                break
            if waited >= session.config.close_timeout:
                raise RevokeError(
                    f"{session.peer} is stopped in the middle of a copy; do not reuse the memory "
                    "until that process has ended"
                )
            patience = min(_CONFIRM_SECONDS, session.config.close_timeout - waited)
            wait = confirmation.settled.wait if confirmation and asking else anyio.sleep_forever
            with suppress(BrokenError):
                await within(anyio.move_on_after(patience), wait)
        await self._release_in_steps()

    def _end(self, error: Error, *, drop_tags: bool) -> None:
        """Stop serving frames, even one that is half way in. `_release` lets the memory go."""
        if self._ended is None or drop_tags:
            self._ended = error
        if drop_tags:
            self._tags.clear()
        self._table.remove(self)
        self._session.skip(Kind.WRITE_DATA, self._serial)
        self._server.stop()
        self._tag_waiters.wake_all()

    def _release(self) -> None:
        self._finish_writes()
        self._loan.close()

    async def _release_in_steps(self) -> None:
        self._released = True
        self._finish_writes()
        await self._loan.aclose(self._driver.pause)

    def _finish_writes(self) -> None:
        self._table.holding.discard(self)
        if self._tensor_writes is not None:
            if not self._knows_of_all_writes():
                self._tensor_writes.ended(None)
            elif self._may_have_been_written():
                self._tensor_writes.ended(self._table.moved_by_peer()[1])
            self._tensor_writes = None
        try:
            self._show_writes()
        except TransferError as error:
            self._failed_flush = fresh(error)

    def _knows_of_all_writes(self) -> bool:
        session, direct = self._session, self._session.link.direct
        if not (direct and self._key) or self._is_confirmed() or session.state is State.CLOSED:
            return True
        return direct.sees_peers_transfers and session.error is None

    def _may_have_been_written(self) -> bool:
        direct = self._session.link.direct
        if self._server.has_written or not (direct and self._key):
            return self._server.has_written
        if self._confirmation and isinstance(answer := self._confirmation.outcome, Frame):
            return bool(answer.value)
        return direct.peer_may_have_written(self._serial)

    def _is_confirmed(self) -> bool:
        return self._confirmation is not None and isinstance(self._confirmation.outcome, Frame)

    def _report_failed_flush(self) -> None:
        error, self._failed_flush = self._failed_flush, None
        if error is not None:
            raise error

    def _write_announced(self, written: bytes) -> None:
        if self._tensor_writes is not None:
            self._tensor_writes.write_announced(written)

    def _tag_arrived(self, tag: int, written: bytes) -> None:
        if len(self._tags) + self._tags_taken >= frames.MAX_UNREAD_TAGS:
            raise ProtocolError("it sent more notifications than its credit")
        if self._tensor_writes is not None:
            self._tensor_writes.tag_arrived(written)
        self._tags.append(tag)
        self._tag_waiters.wake()
        self._give_credit()

    def _give_credit(self) -> None:
        taken = self._tags_taken
        if taken and taken + len(self._tags) >= frames.MAX_UNREAD_TAGS // 2:
            self._tags_taken = 0
            self._session.outbox.post(pack(Kind.NOTIFY_CREDIT, self._serial, taken))

    def _show_writes(self) -> None:
        if self._loan.gpu and self._key and self._rights & frames.MAY_WRITE:
            self._loan.gpu.show_card_writes()

    async def __aenter__(self) -> Self:
        return self

    @sure_exit
    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._session.inherited:
            await self._revoke()
            if kind is None:
                self._report_failed_flush()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Grant cannot be copied or pickled; its `remote` can")
