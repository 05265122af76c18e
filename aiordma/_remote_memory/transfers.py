"""Reading and writing memory that the peer has exposed. `table.py` is the owner's side."""

import hmac
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from .._base.errors import AccessError, Error, ProtocolError, TransferError, UnusableMemoryError
from .._base.raw import map_memory
from .._loop import unprotected
from .._memory import Loan, borrow
from .._memory.spans import Spans
from .._protocol import frames
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import MAY_READ, MAY_WRITE, Frame, Kind, pack
from .._session.mover import move
from .._session.session import Session
from .._transports.direct import Target, revoked_error
from .framed import FramedTransfers

_PAGES_PER_SLICE = 8192

Pages = Iterable[Sequence[int]]


class PeerGrant(Target):
    """This side's record of one of the peer's grants."""

    def __init__(self, session: Session, frame: Frame) -> None:
        super().__init__(frame.payload[frames.SECRET_BYTES :], frame.id)
        self.secret = frame.payload[: frames.SECRET_BYTES]
        self.nbytes = frame.value
        self.rights = frame.flag
        self.unread_tags = 0
        self.tag_credit = session.driver.waiters()
        self.direct_transfers = 0
        self.revoke_request: int | None = None  # the owner's, until it has been answered
        self._outbox = session.outbox

    def confirm_revoking_if_idle(self) -> None:
        """The answer tells the owner that no direct transfer touches the memory any more."""
        if self.revoke_request is not None and not self.direct_transfers:
            self._outbox.post(pack(Kind.REPLY, self.revoke_request))
            self.revoke_request = None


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
    """Runs `Connection.read`, `write` and their paged forms, and tracks the peer's grants.

    It checks the descriptor, its rights and every range before a byte moves. When a call returns or
    raises, it is done with local memory. A tag is sent only after its write's bytes are in place.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._grants: dict[int, PeerGrant] = {}
        self._last_serial = 0
        self._grant_arrived = session.driver.waiters()
        self.framed = FramedTransfers(session)
        self.running = 0
        self.bytes_written = self.bytes_read = 0
        session.on_stop.append(self._stopped)

    async def write(self, remote: RemoteBuffer, source: Any, notify: int | None) -> None:
        _check_tag(notify)
        grant = await self._find(remote, MAY_WRITE)
        with borrow(source, write=False) as local:
            if local.nbytes > len(remote):
                raise AccessError(
                    f"the source has {local.nbytes} bytes, and the remote range {len(remote)}"
                )
            await self._move(grant, local, _whole(remote, local.nbytes), write=True)
        if notify is not None:
            await self._notify(grant, notify)

    async def read(self, remote: RemoteBuffer, into: Any) -> Any:
        grant = await self._find(remote, MAY_READ)
        if into is None:
            into = memoryview((map_memory if len(remote) >= 1 << 20 else bytearray)(len(remote)))
        with borrow(into, write=True) as local:
            if local.nbytes < len(remote):
                raise UnusableMemoryError(
                    f"`into` has {local.nbytes} bytes, and the remote range {len(remote)}; "
                    "slice the descriptor to read less"
                )
            await self._move(grant, local, _whole(remote, len(remote)), write=False)
        return into

    async def move_pages(
        self,
        remote: RemoteBuffer,
        memory: Any,
        pages: Pages,
        page_size: int,
        notify: int | None = None,
        *,
        write: bool,
    ) -> None:
        _check_tag(notify)
        if not 0 < operator.index(page_size) < 1 << 62:
            raise ValueError(f"page_size must be a positive number of bytes, not {page_size}")
        grant = await self._find(remote, MAY_WRITE if write else MAY_READ)
        pairs, spans = _pairs_of(pages), Spans()
        with borrow(memory, write=not write) as local:
            while _add_some(spans, pairs, page_size, local.nbytes, remote) == _PAGES_PER_SLICE:
                await self._session.driver.pause()
                self._session.check()
            await self._move(grant, local, spans, write=write)
        if notify is not None:
            await self._notify(grant, notify)

    async def _find(self, remote: RemoteBuffer, right: int) -> PeerGrant:
        session = self._session
        if not isinstance(remote, RemoteBuffer):
            raise TypeError(f"expected a RemoteBuffer, not {type(remote).__name__}")
        session.check()
        if remote.connection_id != session.id:
            raise AccessError("the descriptor is from another connection; ask the owner again")
        if session.time_slice.is_over():
            await session.time_slice.yield_now()
        if remote._serial > self._last_serial:
            with session.guard:
                await self._catch_up(remote._serial)
        session.check()
        grant = self._grants.get(remote._serial)
        if grant is None or not hmac.compare_digest(grant.secret, remote._secret):
            raise AccessError("the peer has revoked this descriptor, or never granted it")
        if not grant.rights & right:
            wanted = "writing" if right == MAY_WRITE else "reading"
            raise AccessError(f"the grant does not allow {wanted}")
        if remote._offset + len(remote) > grant.nbytes:
            raise AccessError(f"the range ends past the {grant.nbytes} bytes that were granted")
        return grant

    async def _catch_up(self, serial: int) -> None:
        """Wait for the GRANT frame: a descriptor that was sent by other means can arrive first."""
        session = self._session
        session.link.poll()
        if serial > self._last_serial:
            sync = session.requests.new(self._grant_arrived.wake_all)
            session.outbox.post(pack(Kind.SYNC, sync.id))
            while serial > self._last_serial and sync.outcome is None:
                await self._grant_arrived.wait()

    async def _move(self, grant: PeerGrant, local: Loan, spans: Spans, *, write: bool) -> None:
        self.running += 1
        try:
            if spans.total:
                carrier = _TransferCarrier(self._session, self.framed, grant, write)
                with self._session.guard:
                    await move(self._session, carrier, local, spans, write=write)
        except Error as error:
            self._session.check()
            if grant.revoked and isinstance(error, TransferError):
                raise revoked_error() from None
            raise
        finally:
            self.running -= 1
        if write:
            self.bytes_written += spans.total
        else:
            self.bytes_read += spans.total

    async def _notify(self, grant: PeerGrant, tag: int) -> None:
        session = self._session
        with session.guard:
            while grant.unread_tags >= frames.MAX_UNREAD_TAGS and not grant.revoked:
                await grant.tag_credit.wait()
            session.check()
            if grant.revoked and grant.unread_tags >= frames.MAX_UNREAD_TAGS:
                raise revoked_error()
            grant.unread_tags += 1
            session.outbox.post(pack(Kind.NOTIFY, grant.serial, tag))
            await session.outbox.drained()

    def granted(self, frame: Frame) -> None:
        if frame.id <= self._last_serial or frame.value >= 1 << 62:
            raise ProtocolError("it sent a grant out of order, or of an impossible size")
        if len(self._grants) >= frames.MAX_GRANTS or len(frame.payload) > 512:
            raise ProtocolError("it sent too many grants, or too long a key")
        self._last_serial = frame.id
        self._grants[frame.id] = PeerGrant(self._session, frame)
        self._grant_arrived.wake_all()

    def revoked(self, frame: Frame) -> None:
        grant = self._grants.pop(frame.id, None)
        if grant is None:
            raise ProtocolError("it revoked a grant that it had not made")
        grant.revoked = True
        grant.revoke_request = frame.value
        grant.tag_credit.wake_all()
        self._drop_waiting_transfers()
        grant.confirm_revoking_if_idle()

    def _drop_waiting_transfers(self) -> None:
        if (direct := self._session.link.direct) is not None:
            direct.target_revoked()

    def tags_credited(self, frame: Frame) -> None:
        if (grant := self._grants.get(frame.id)) is not None:
            grant.unread_tags -= frame.value
            grant.tag_credit.wake_all()

    def _stopped(self, error: Error) -> None:
        for grant in self._grants.values():
            grant.revoked = True
            grant.tag_credit.wake_all()
        self._drop_waiting_transfers()


def _pairs_of(pages: Any) -> Iterator[Sequence[int]]:
    """An array is converted a little at a time, since all at once would hold up the loop."""
    if not hasattr(pages, "tolist"):
        return iter(cast(Pages, pages))
    starts = range(0, len(pages), _PAGES_PER_SLICE)
    return itertools.chain.from_iterable(pages[n : n + _PAGES_PER_SLICE].tolist() for n in starts)


@unprotected
def _add_some(
    spans: Spans, pairs: Iterator[Sequence[int]], size: int, local_bytes: int, remote: RemoteBuffer
) -> int:
    some = itertools.islice(pairs, _PAGES_PER_SLICE)
    return spans.add_pages(some, size, local_bytes, remote._offset, len(remote))


def _whole(remote: RemoteBuffer, nbytes: int) -> Spans:
    spans = Spans()
    spans.add(0, remote._offset, nbytes)
    return spans


def _check_tag(tag: int | None) -> None:
    if tag is not None and not 0 <= operator.index(tag) < 1 << 32:
        raise ValueError(f"notify must be a number from 0 to 2**32 - 1, not {tag}")
