"""The grants of one connection, and the peer's frames about them."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from .._base.errors import Error, ProtocolError
from .._loop import despite_cancellation, public_call
from .._memory import Loan, borrow
from .._memory.loan import borrow_list, is_long_list
from .._memory.spans import PageMask
from .._protocol import frames
from .._protocol.frames import MAY_READ, MAY_WRITE, RANGE, Destination, Frame, Kind, pack
from .._protocol.prefaces import prefaced
from .._session.requests import DONE, REVOKED
from .._session.session import Session
from .._transports.link import Landing
from .grants import Grant
from .pages import let_others_run
from .serving import FrameServer, ServedBytes
from .tensor_writes import UNTAGGED_WRITE

_RIGHTS = {"r": MAY_READ, "w": MAY_WRITE, "rw": MAY_READ | MAY_WRITE}
_REPLY = Kind.REPLY.value
_ONE_COPY_SECONDS = 0.05  # ample for an shm peer to end one, unless it is stopped


class GrantTable:
    """A connection's grants. It makes them for `Connection.expose`, and ends them with it.

    The `Router` gives it the peer's frames, which it passes to their grants. One for a revoked
    grant is dropped, and the peer is told so.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self._driver = session.driver
        self._pause = partial(let_others_run, session)
        self.live: dict[int, Grant] = {}
        self.holding: set[Grant] = set()  # the live ones, and ended ones that hold memory still
        self.served = ServedBytes()
        self.offered: dict[int, FrameServer] = {}  # messages, which are read as grants are
        self._being_written: Grant | None = None  # by a stopped peer, after the connection ended
        self._serials = itertools.count(1)
        self._reads = 0
        self._parts = 0  # of live grants whose key is in several
        session.on_stop.append(self._stopped)
        session.when_freed(self._freed)

    @public_call
    async def expose(
        self, memory: Any, access: str, stream: object, mask: PageMask | None = None
    ) -> Grant:
        session = self.session
        if access not in tuple(_RIGHTS):
            raise ValueError(f'access must be "r", "w" or "rw", not {access!r}')
        session.check()
        if is_long_list(memory):
            loan = await borrow_list(memory, "w" in access, stream, True, self._pause)
        else:
            loan = borrow(memory, "w" in access, stream, remote=True)
        with session.guard:
            try:
                export, direct = None, session.link.direct
                if direct is not None and (loan.gpu is None or session.config.verbs.gpudirect):
                    export = await direct.prepare_export(loan, self._pause)
                if loan.gpu:
                    await loan.gpu.settled()
                await session.time_slice.yield_if_over()
                session.check()
                if len(self.live) >= frames.MAX_GRANTS:
                    raise Error(f"a connection can have {frames.MAX_GRANTS} grants; revoke some")
                serial, rights = next(self._serials), _RIGHTS[access]
                if loan.gpu is None:
                    rights |= frames.MAY_SCATTER
                key = self._key(export, loan, serial)
                grant = Grant(self, serial, loan, rights, key, mask)
            except BaseException:
                loan.close()
                raise
            self.holding.add(grant)
            self.live[grant._serial] = grant
            await self._announce(grant, loan.nbytes)
            return grant

    def _key(self, export: Callable[[int], bytes] | None, loan: Loan, serial: int) -> bytes:
        """The key for direct access. If it is empty, the peer's transfers come as frames."""
        parts = _parts_in_key(loan)
        if export is None or self._parts + parts > frames.MAX_GRANTED_PARTS:
            return b""
        key = export(serial)
        self._parts += parts if key else 0
        return key

    def moved_by_peer(self) -> tuple[int, int]:
        """The bytes that the peer has read and written of all grants, as far as is known."""
        direct = self.session.link.direct
        read, written = direct.moved_by_peer() if direct else (0, 0)
        return read + self.served.read, written + self.served.written

    def remove(self, grant: Grant) -> None:
        if self.live.pop(grant._serial, None) and grant._key:
            self._parts -= _parts_in_key(grant._loan)

    async def _announce(self, grant: Grant, nbytes: int) -> None:
        # Posted at once, so that serials arrive in order. The wait after it makes sure that the
        # frame has left, since the descriptor may travel another way.
        outbox = self.session.outbox
        payload, preface = grant.remote._secret, grant._key
        if (mask := grant._server.mask) is not None:
            payload += frames.NUMBER.pack(len(mask.encoded))
            preface = mask.encoded + preface
        frame = pack(Kind.GRANT, grant._serial, nbytes, payload, grant._rights)
        for run in prefaced(preface, frame):
            outbox.post(run)
        try:
            await outbox.drained()
        except BaseException:
            await grant.revoke()
            raise

    def locate_write(self, serial: int, offset: int, length: int) -> Destination:
        grant = self.live.get(serial)
        if offset == frames.SCATTERED:
            ranges = self.session.prefaces.take()
            return grant._server.scattered_destination(ranges, length) if grant else None
        return grant._server.destination(offset, length) if grant else None

    def landing(self, serial: int, table: bytes, length: int) -> Landing | None:
        grant = self.live.get(serial)
        return grant._server.landing(table, length) if grant else None

    def write_lost(self, frame: Frame) -> None:
        self.live[frame.id]._server.is_lost = True

    def write_ended(self, frame: Frame) -> None:
        # A grant that is live now was live for every byte before.
        grant = self.live.get(frame.id)
        landed = grant is not None and grant._server.finish_write(whole=True)
        self.session.outbox.post(_reply(frame.value, DONE if landed else REVOKED))

    def notified(self, frame: Frame) -> None:
        if (grant := self.live.get(frame.id)) is not None:
            if frame.value >> 32:
                raise ProtocolError("it sent a notification that it cannot have")
            if frame.flag == UNTAGGED_WRITE:
                grant._write_announced(frame.payload)
            else:
                grant._tag_arrived(frame.value, frame.payload)

    def read_asked(self, frame: Frame) -> None:
        grant, request = self.live.get(frame.id), frame.value
        if (server := grant._server if grant else self.offered.get(frame.id)) is None:
            return self.session.outbox.post(_reply(request, REVOKED))
        if self._reads >= frames.MAX_READS:
            raise ProtocolError("it asked for more reads than it may")

        def ended(whole: bool) -> None:
            self._reads -= 1
            self.session.outbox.post(_reply(request, DONE if whole else REVOKED))

        server.start_read(request, list(RANGE.iter_unpack(frame.payload)), frame.flag << 20, ended)
        self._reads += 1

    def _stopped(self, error: Error) -> None:
        for grant in self.holding:
            grant._end(error, drop_tags=self.session.closed_here)

    def _freed(self) -> None:
        """It blocks for the one copy that an shm peer may be making, so that `abort` is safe."""
        for grant in list(self.holding):
            if grant._rights & MAY_WRITE and not grant._withdraw_blocking(_ONE_COPY_SECONDS):
                self._being_written = grant
            grant._release()

    async def writes_ended(self, *, even_if_cancelled: bool) -> None:
        """Once the connection is freed, wait for a peer that was stopped in the middle of a write.

        Raises:
            RevokeError: it still is, after `close_timeout`.
        """
        if (grant := self._being_written) is not None and not self.session.inherited:
            wait = partial(grant._make_sure, anyio.current_time())
            await (despite_cancellation(wait) if even_if_cancelled else wait())
            self._being_written = None


def _reply(request: int, status: int) -> bytes:
    return frames.HEADER.pack(_REPLY, status, 0, request, 0) + frames.COUNTS


def _parts_in_key(loan: Loan) -> int:
    return len(loan.pins) if len(loan.pins) > 1 else 0
