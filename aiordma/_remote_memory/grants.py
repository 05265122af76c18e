"""The owner's side of remote memory: exposing it, serving it over frames, and revoking it.

A *grant* is permission for one peer to read or write a range of memory. `Grant.revoke` ends it, and
returns only once the peer can no longer touch that memory. `transfers.py` is the peer's side.
"""

import itertools
import secrets
import time
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Self

import anyio

from .._base.errors import BrokenError, ClosedError, Error, ProtocolError, RevokeError
from .._loop import (
    Stop,
    despite_cancellation,
    is_expected,
    nothing,
    public_call,
    repeated_if_interrupted,
    sure_exit,
    within,
)
from .._memory import Loan, borrow
from .._memory.gpu import Range
from .._memory.staging import IncomingWrites, Staging
from .._protocol import frames
from .._protocol.descriptor import RemoteBuffer
from .._protocol.flow import Parser
from .._protocol.frames import MAY_READ, MAY_WRITE, RANGE, Frame, Kind, around, pack
from .._session.requests import DONE, REVOKED, Request
from .._session.session import Session

_RIGHTS = {"r": MAY_READ, "w": MAY_WRITE, "rw": MAY_READ | MAY_WRITE}
_CONFIRM_SECONDS = (
    0.05  # seconds for the peer to confirm a revocation, before it is cut off by force
)


class Grant:
    """The peer's right to some of this side's memory. Get one from `Connection.expose`."""

    def __init__(self, table: "GrantTable", serial: int, loan: Loan, rights: int) -> None:
        self._table = table
        self._session = session = table.session
        self._driver = session.driver
        self._serial = serial
        self._loan = loan
        self._rights = rights
        self._key = session.link.direct.export(loan, serial) if session.link.direct else b""
        secret = secrets.token_bytes(frames.SECRET_BYTES)
        self._remote = RemoteBuffer(session.id, serial, secret, 0, loan.nbytes)
        self._tags: deque[int] = deque()
        self._tags_taken = 0
        self._tag_waiters = session.driver.waiters()
        self._reads: set[Stop] = set()
        self._reads_ended = session.driver.waiters()
        self._confirmation: Request | None = None
        self._ended: Error | None = None
        self._released = False
        self._gpu_writes: IncomingWrites | None = None
        if loan.gpu:
            session.gpu_path = loan.pins.route if self._key else "staged"

    @property
    def remote(self) -> RemoteBuffer:
        """The descriptor to hand to the peer."""
        return self._remote

    @public_call
    async def notified(self) -> int:
        """Wait for the next tag that the peer gave as `notify`. That write's bytes are in place.

        If cancelled, it takes nothing.

        Raises:
            ClosedError: the grant was revoked, or this side closed the connection.
            BrokenError: the connection has ended, and all tags that had arrived were read.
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
            self._tags_taken += 1
            tag = self._tags.popleft()
            self._give_credit()
            self._show_writes()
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
        """
        if self._session.inherited:
            self._session.check()
        again = self._released
        await self._revoke()
        if again and self._driver.is_current():
            await self._session.time_slice.yield_if_over()

    @repeated_if_interrupted
    async def _revoke(self) -> None:
        session = self._session
        self._driver.check_thread(waits=not session.freed.is_set)
        with session.guard:
            self._announce_revoking()
            if self._reads or not self._withdraw(force=False):
                began = anyio.current_time()
                await despite_cancellation(lambda: self._make_sure(began))
            else:
                self._released = True
                self._release()

    def _exit_at_once(self) -> None:
        """`revoke`, for when nothing can be awaited. It blocks while an shm peer ends one copy."""
        if self._session.inherited:
            return
        self._driver.check_thread(waits=False)
        with self._session.guard:
            self._announce_revoking()
            deadline = time.monotonic() + self._session.config.close_timeout
            while not self._withdraw(force=True) and time.monotonic() < deadline:
                time.sleep(0.001)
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

    async def _make_sure(self, began: float) -> None:
        """Frames are refused by now. Wait out the reads being served, and any direct access.

        That has stopped when the peer confirms it, or when the link's `withdraw` says so.
        """
        session = self._session
        with suppress(BrokenError):  # the link has gone, so they can send no more
            while self._reads:
                await self._reads_ended.wait()
        while not self._released:
            waited = anyio.current_time() - began
            confirmation = self._confirmation
            asking = bool(confirmation and confirmation.outcome is None and not session.error)
            force = not asking or waited >= min(_CONFIRM_SECONDS, session.config.close_timeout)
            confirmed = confirmation is not None and isinstance(confirmation.outcome, Frame)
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
        self._released = True
        self._release()

    def _end(self, error: Error, *, drop_tags: bool) -> None:
        """Stop serving frames, even one that is half way in. `_release` lets the memory go."""
        if self._ended is None or drop_tags:
            self._ended = error
        if drop_tags:
            self._tags.clear()
        self._table.live.pop(self._serial, None)
        self._table.parser.skip(Kind.WRITE_DATA, self._serial)
        with suppress(RuntimeError):
            self._finish_gpu_writes(whole=False)
        for stop in self._reads:
            stop()
        self._tag_waiters.wake_all()

    def _release(self) -> None:
        self._table.holding.discard(self)
        with suppress(RuntimeError):  # CUDA has failed, which the program's next call will say
            self._show_writes()
        self._loan.close()

    def _tag_arrived(self, tag: int) -> None:
        if len(self._tags) + self._tags_taken >= frames.MAX_UNREAD_TAGS:
            raise ProtocolError("it sent more notifications than its credit")
        self._tags.append(tag)
        self._tag_waiters.wake()
        self._give_credit()

    def _give_credit(self) -> None:
        taken = self._tags_taken
        if taken and taken + len(self._tags) >= frames.MAX_UNREAD_TAGS // 2:
            self._tags_taken = 0
            self._session.outbox.post(pack(Kind.NOTIFY_CREDIT, self._serial, taken))

    def _show_writes(self) -> None:
        if self._loan.gpu and self._key:
            self._loan.gpu.show_card_writes()

    def _check_range(self, right: int, offset: int, length: int) -> None:
        if not self._rights & right or offset + length > self._loan.nbytes:
            raise ProtocolError("it reached beyond its grant")
        if length > self._session.link.max_piece:
            raise ProtocolError("it moved more in one frame than it may")

    def _destination(self, offset: int, length: int) -> memoryview:
        self._check_range(MAY_WRITE, offset, length)
        if not self._loan.gpu:
            return self._loan.view[offset : offset + length]
        self._gpu_writes = self._gpu_writes or IncomingWrites(
            self._loan.gpu, self._session.link.max_piece
        )
        return self._gpu_writes.place(offset, length)

    def _finish_gpu_writes(self, *, whole: bool) -> None:
        writes, self._gpu_writes = self._gpu_writes, None
        if writes is not None:
            writes.finish(whole=whole)

    async def _serve_read(self, request: int, ranges: list[Range]) -> bool:
        """Returns whether all of it was sent."""
        gpu, view, sources = self._loan.gpu, self._loan.view, None
        with ExitStack() as stack:
            if gpu and self._ended is None:
                await gpu.settled()
                staging = stack.enter_context(Staging(gpu, self._session.link.max_piece))
                sources = staging.download([each] for each in ranges)
            for offset, length in ranges:
                if self._ended is not None or not self._loan.is_intact():
                    return False
                data = next(sources).view[:length] if sources else view[offset : offset + length]
                await self._session.outbox.send(*around(Kind.READ_DATA, request, 0, data))
        return True

    async def __aenter__(self) -> Self:
        return self

    @sure_exit
    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._session.inherited:
            await self._revoke()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Grant cannot be copied or pickled; its `remote` can")


class GrantTable:
    """A connection's grants. It makes them for `Connection.expose`, and serves the peer's frames.

    Each frame is checked against its grant's rights and range. One for a revoked grant is dropped,
    and the peer is told so.
    """

    parser: Parser

    def __init__(self, session: Session) -> None:
        self.session = session
        self._driver = session.driver
        self.live: dict[int, Grant] = {}
        self.holding: set[Grant] = set()  # the live ones, and ended ones that hold memory still
        self._serials = itertools.count(1)
        self._reads = 0
        session.on_stop.append(self._stopped)
        session.when_freed(self._freed)

    @public_call
    async def expose(self, memory: Any, access: str) -> Grant:
        session = self.session
        if access not in tuple(_RIGHTS):
            raise ValueError(f'access must be "r", "w" or "rw", not {access!r}')
        session.check()
        loan = borrow(memory, write="w" in access, remote=True)
        with session.guard:
            try:
                if session.link.direct is not None:
                    await session.link.direct.pin(loan)
                if loan.gpu:
                    await loan.gpu.settled()
                await session.time_slice.yield_if_over()
                session.check()
                if len(self.live) >= frames.MAX_GRANTS:
                    raise Error(f"a connection can have {frames.MAX_GRANTS} grants; revoke some")
                grant = Grant(self, next(self._serials), loan, _RIGHTS[access])
            except BaseException:
                loan.close()
                raise
            self.holding.add(grant)
            self.live[grant._serial] = grant
            await self._announce(grant, loan.nbytes)
            return grant

    async def _announce(self, grant: Grant, nbytes: int) -> None:
        # Posted at once, so that serials arrive in order. The wait after it makes sure that the
        # frame has left, since the descriptor may travel another way.
        outbox, payload = self.session.outbox, grant.remote._secret + grant._key
        outbox.post(pack(Kind.GRANT, grant._serial, nbytes, payload, grant._rights))
        try:
            await outbox.drained()
        except BaseException:
            await grant.revoke()
            raise

    def _still_usable(self, serial: int) -> Grant | None:
        """A grant whose tensor has had its storage freed counts as revoked."""
        grant = self.live.get(serial)
        return grant if grant and grant._loan.is_intact() else None

    def locate_write(self, serial: int, offset: int, length: int) -> memoryview | None:
        grant = self._still_usable(serial)
        return grant._destination(offset, length) if grant else None

    def write_ended(self, frame: Frame) -> None:
        # A grant that is live now was live for every byte before.
        if (grant := self._still_usable(frame.id)) is not None:
            grant._finish_gpu_writes(whole=True)
        self._reply(frame.value, DONE if grant else REVOKED)

    def notified(self, frame: Frame) -> None:
        if (grant := self.live.get(frame.id)) is not None:
            if frame.value >> 32 or not grant._rights & MAY_WRITE:
                raise ProtocolError("it sent a notification that it cannot have")
            grant._tag_arrived(frame.value)

    def read_asked(self, frame: Frame) -> None:
        grant, request = self.live.get(frame.id), frame.value
        if grant is None:
            return self._reply(request, REVOKED)
        ranges = list(RANGE.iter_unpack(frame.payload))
        for offset, length in ranges:
            grant._check_range(MAY_READ, offset, length)
        if self._reads >= frames.MAX_READS:
            raise ProtocolError("it asked for more reads than it may")

        async def serve() -> None:
            status = REVOKED
            try:
                if await grant._serve_read(request, ranges):
                    status = DONE
            except Error:
                pass  # the connection has ended
            except RuntimeError as error:  # from CUDA. As when a write cannot land, it is fatal
                self.session.lost(error)
            finally:
                self._reads -= 1
                grant._reads.discard(stop)
                grant._reads_ended.wake_all()
                self._reply(request, status)

        self._reads += 1
        stop: Stop = nothing
        grant._reads.add(stop := self.session.driver.spawn(serve))

    def _reply(self, request: int, status: int) -> None:
        self.session.outbox.post(pack(Kind.REPLY, request, flag=status))

    def _stopped(self, error: Error) -> None:
        for grant in self.holding:
            grant._end(error, drop_tags=self.session.closed_here)

    def _freed(self) -> None:
        for grant in list(self.holding):
            grant._release()
