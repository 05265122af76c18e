"""Reading and writing memory that the peer has exposed."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._base.errors import AccessError, Error, TransferError, UnusableMemoryError
from .._base.raw import map_memory
from .._loop import run_all
from .._memory import Loan, borrow
from .._memory.spans import Spans
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import MAY_READ, MAY_WRITE
from .._protocol.handshake import READ_TAGS
from .._session.mover import move
from .._session.session import Session
from .._transports.direct import revoked_error
from .framed import FramedTransfers
from .pages import Pages, add_pages
from .peer_grants import PeerGrant, PeerGrants, RemoteParts

Remote = RemoteBuffer | Sequence[RemoteBuffer]


class _TransferCarrier:
    """The two ways for a read or write to reach a grant. `move` chooses between them."""

    __slots__ = ("_framed", "_grant", "_session", "_write")

    def __init__(
        self, session: Session, framed: FramedTransfers, grant: PeerGrant, write: bool
    ) -> None:
        self._session, self._framed, self._grant, self._write = session, framed, grant, write

    async def directly(self, local: Loan, spans: Spans) -> bool:
        grant, direct = self._grant, self._session.link.direct
        if grant.revoked:
            raise revoked_error()
        if direct is None or not grant.key or self._framed.could_be_overtaken():
            return False
        grant.direct_transfers += 1
        try:
            # An interruption must break the connection before `finally` confirms a revocation.
            with self._session.guard:
                return await direct.transfer(grant, local, spans, write=self._write)
        finally:
            grant.direct_transfers -= 1
            grant.confirm_revoking_if_idle()

    async def in_frames(self, local: Loan, spans: Spans) -> None:
        await (self._framed.write if self._write else self._framed.read)(self._grant, local, spans)


class Transfers:
    """Runs `Connection.read`, `write` and their paged forms.

    It checks each descriptor, its rights and every range before a byte moves. When a call returns
    or raises, it is done with local memory. A tag is sent only after its transfer has ended.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.grants = PeerGrants(session)
        self.framed = FramedTransfers(session)
        self.running = 0
        self.bytes_written = self.bytes_read = 0

    async def run(
        self,
        remote: Remote,
        memory: Any,
        write: bool,
        notify: int | None,
        stream: object,
        paging: tuple[Pages, int] | None = None,
    ) -> Any:
        """Return `memory`, which for a plain read may be None, and is then made here."""
        session, grants, right = self._session, self.grants, MAY_WRITE if write else MAY_READ
        session.guard.check_thread()
        if session.time_slice.is_over():
            await session.time_slice.yield_now()
        if session.error is not None:
            session.check()
        grant: PeerGrant | None
        if isinstance(remote, RemoteBuffer):
            grant = grants.find(remote, right) or await grants.wait_for(remote, right)
            parts, base, nbytes = None, remote._offset, remote._length
        else:
            parts = await grants.find_all(remote, right)
            grant, base, nbytes = parts.only_grant, 0, parts.layout.nbytes
        if notify is not None:
            notify = self._checked_tag(notify, grant)
        if memory is None and not write and paging is None:
            memory = memoryview((map_memory if nbytes >= 1 << 20 else bytearray)(nbytes))
        spans = Spans()
        with borrow(memory, not write, stream) as local:
            if paging is not None:
                await add_pages(session, spans, *paging, local.nbytes, base, nbytes)
            elif local.nbytes > nbytes if write else local.nbytes < nbytes:
                raise _misfit(local.nbytes, nbytes, write)
            else:
                spans.add(0, base, local.nbytes if write else nbytes)
            self.running += 1
            try:
                if parts is not None:
                    await self._move_parts(parts, local, spans, write)
                elif grant is not None:
                    await self._move(grant, local, spans, write)
            finally:
                self.running -= 1
        if notify is not None and grant is not None:
            await grant.notify(notify)
        return memory

    def _checked_tag(self, notify: int, grant: PeerGrant | None) -> int:
        if not 0 <= (tag := operator.index(notify)) < 1 << 32:
            raise ValueError(f"notify must be a number from 0 to 2**32 - 1, not {notify}")
        if grant is None:
            raise UnusableMemoryError("`notify` needs all the remote parts to be of one grant")
        if not grant.rights & MAY_WRITE and READ_TAGS not in self._session.peer_features:
            raise AccessError(
                f"{self._session.peer} runs an older aiordma, which lacks `notify` on a read-only "
                'grant; upgrade it, or have it expose the memory with "rw"'
            )
        return tag

    async def _move_parts(self, parts: RemoteParts, local: Loan, spans: Spans, write: bool) -> None:
        shares = {grant: Spans() for grant in dict.fromkeys(parts.grants)}
        spans.deal(parts.layout, [shares[grant] for grant in parts.grants])
        moves = [partial(self._move, g, local, share, write) for g, share in shares.items()]
        await (moves[0]() if len(moves) == 1 else run_all(*moves))

    async def _move(self, grant: PeerGrant, local: Loan, spans: Spans, write: bool) -> None:
        session = self._session
        try:
            if spans.total:
                carrier = _TransferCarrier(session, self.framed, grant, write)
                with session.guard:
                    await move(session, carrier, local, spans, write=write)
        except Error as error:
            session.check()
            if grant.revoked and isinstance(error, TransferError):
                raise revoked_error() from None
            raise
        if write:
            self.bytes_written += spans.total
        else:
            self.bytes_read += spans.total


def _misfit(local: int, remote: int, write: bool) -> AccessError:
    if write:
        return AccessError(f"the source has {local} bytes, and the remote range {remote}")
    return UnusableMemoryError(
        f"`into` has {local} bytes, and the remote range {remote}; "
        "slice the descriptor to read less"
    )
