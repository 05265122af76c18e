"""What the peer has granted this side, as its frames tell. `table.py` is the owner's side."""

import hmac
from collections.abc import Sequence
from typing import NamedTuple

from .._base.errors import AccessError, Error, ProtocolError
from .._memory.spans import Layout
from .._protocol import frames
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import MAY_WRITE, Frame, Kind, pack
from .._session.session import Session
from .._transports.direct import Target, revoked_error


class PeerGrant(Target):
    """This side's record of one of the peer's grants."""

    def __init__(self, session: Session, frame: Frame, start_of_key: bytes) -> None:
        super().__init__(start_of_key + frame.payload[frames.SECRET_BYTES :], frame.id)
        self.secret = frame.payload[: frames.SECRET_BYTES]
        self.nbytes = frame.value
        self.rights = frame.flag
        self.unread_tags = 0
        self.tag_credit = session.driver.waiters()
        self.direct_transfers = 0
        self.revoke_request: int | None = None  # the owner's, until it has been answered
        self._session = session

    def end(self) -> None:
        self.revoked = True
        self.resolved = None
        self.tag_credit.wake_all()

    def confirm_revoking_if_idle(self) -> None:
        """The answer tells the owner that no direct transfer touches the memory any more."""
        if self.revoke_request is not None and not self.direct_transfers:
            self._session.outbox.post(pack(Kind.REPLY, self.revoke_request))
            self.revoke_request = None

    async def notify(self, tag: int) -> None:
        session = self._session
        with session.guard:
            while self.unread_tags >= frames.MAX_UNREAD_TAGS and not self.revoked:
                await self.tag_credit.wait()
            session.check()
            if self.revoked and self.unread_tags >= frames.MAX_UNREAD_TAGS:
                raise revoked_error()
            self.unread_tags += 1
            session.outbox.post(pack(Kind.NOTIFY, self.serial, tag))
            await session.outbox.drained()


class RemoteParts(NamedTuple):
    """A list of descriptors, laid end to end. A part's address is its offset in its grant."""

    layout: Layout
    grants: list[PeerGrant]  # for each part
    only_grant: PeerGrant | None  # if all the descriptors are of one


class PeerGrants:
    """Finds the grant behind a descriptor, for `Transfers`, and checks its rights and range."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._grants: dict[int, PeerGrant] = {}
        self._last_serial = 0
        self._next_key = bytearray()  # from GRANT_KEY frames
        self._key_bytes = 0
        self._grant_arrived = session.driver.waiters()
        session.on_stop.append(self._stopped)

    def find(self, remote: RemoteBuffer, right: int) -> PeerGrant | None:
        """None if the GRANT frame may still be on its way: a descriptor can overtake it."""
        if remote._connection_id != self._session.id:
            raise AccessError("the descriptor is from another connection; ask the owner again")
        grant = self._grants.get(remote._serial)
        if grant is None and remote._serial > self._last_serial:
            return None
        if grant is None or not hmac.compare_digest(grant.secret, remote._secret):
            raise _unknown()
        if not grant.rights & right:
            wanted = "writing" if right == MAY_WRITE else "reading"
            raise AccessError(f"the grant does not allow {wanted}")
        if remote._offset + remote._length > grant.nbytes:
            raise AccessError(f"the range ends past the {grant.nbytes} bytes that were granted")
        return grant

    async def wait_for(self, remote: RemoteBuffer, right: int) -> PeerGrant:
        """As `find`, once all that the peer has sent so far has arrived."""
        session = self._session
        with session.guard:
            session.link.poll()
            if remote._serial > self._last_serial:
                sync = session.requests.new(self._grant_arrived.wake_all)
                session.outbox.post(pack(Kind.SYNC, sync.id))
                while remote._serial > self._last_serial and sync.outcome is None:
                    await self._grant_arrived.wait()
        session.check()
        if (grant := self.find(remote, right)) is None:
            raise _unknown()
        return grant

    async def find_all(self, remotes: Sequence[RemoteBuffer], right: int) -> RemoteParts:
        if not isinstance(remotes, list | tuple):
            kind = type(remotes).__name__
            raise TypeError(f"expected a RemoteBuffer or a list of them, not {kind}")
        layout, grants, every = Layout(), [], set()
        for index, remote in enumerate(tuple(remotes)):
            if not isinstance(remote, RemoteBuffer):
                kind = type(remote).__name__
                raise TypeError(f"part {index} of `remote`: expected a RemoteBuffer, not {kind}")
            every.add(grant := self.find(remote, right) or await self.wait_for(remote, right))
            if len(remote):
                layout.append(remote._offset, len(remote))
                grants.append(grant)
            if index % 1024 == 1023:
                await self._session.driver.pause()
                self._session.check()
        return RemoteParts(layout, grants, every.pop() if len(every) == 1 else None)

    def key_continued(self, frame: Frame) -> None:
        self._next_key += frame.payload
        if self._key_bytes + len(self._next_key) > frames.MAX_KEY_BYTES:
            raise ProtocolError("it sent longer keys than it may")

    def granted(self, frame: Frame) -> None:
        if frame.id <= self._last_serial or frame.value >= 1 << 62:
            raise ProtocolError("it sent a grant out of order, or of an impossible size")
        if len(self._grants) >= frames.MAX_GRANTS or len(frame.payload) > frames.MAX_GRANT_PAYLOAD:
            raise ProtocolError("it sent too many grants, or too long a key")
        self._last_serial = frame.id
        self._grants[frame.id] = grant = PeerGrant(self._session, frame, bytes(self._next_key))
        self._next_key.clear()
        self._key_bytes += len(grant.key)
        self._grant_arrived.wake_all()

    def revoked(self, frame: Frame) -> None:
        grant = self._grants.pop(frame.id, None)
        if grant is None:
            raise ProtocolError("it revoked a grant that it had not made")
        self._key_bytes -= len(grant.key)
        grant.revoke_request = frame.value
        grant.end()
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
            grant.end()
        self._drop_waiting_transfers()


def _unknown() -> AccessError:
    return AccessError("the peer has revoked this descriptor, or never granted it")
