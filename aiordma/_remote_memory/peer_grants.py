"""What the peer has granted this side, as its frames tell. `table.py` is the owner's side."""

import struct
from hmac import compare_digest
from typing import Any

from .._base.errors import AccessError, Error, ProtocolError
from .._memory.spans import Layout, PageMask, Spans
from .._protocol import frames
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import Frame, Kind, pack
from .._session.session import Session
from .._transports.direct import revoked_error
from .tensor_writes import HAS_TENSORS, UNTAGGED_WRITE, WRITTEN
from .write_frames import remote_range


class PeerGrant:
    """This side's record of one of the peer's grants. To a link it is a `Target`.

    A direct transfer to it runs inside its `with` block, or from `direct_began` to `direct_ended`.
    """

    def __init__(self, session: Session, frame: Frame, preface: bytes) -> None:
        self.serial, self.nbytes, self.rights = frame.id, frame.value, frame.flag
        self.secret, self.key, self.preface_bytes = frame.payload, preface, len(preface)
        self.revoked = False
        self.resolved: Any = None
        self._session = session
        self._mask: PageMask | None = None  # if only some pages were granted
        self._tag_credit = session.driver.waiters()
        self._unread_tags = self._direct_transfers = 0
        self._revoke_request: int | None = None  # the owner's, until it has been answered
        self._has_tensors, self._was_written = bool(frame.flag & HAS_TENSORS), False
        self._announced_start = self._announced_end = 0
        self._written_start, self._written_end = self.nbytes, 0  # since the last tag
        if len(frame.payload) != frames.SECRET_BYTES:
            self._take_mask(frame.payload, preface)

    def _take_mask(self, payload: bytes, preface: bytes) -> None:
        try:
            (length,) = frames.NUMBER.unpack(payload[frames.SECRET_BYTES :])
            self._mask = PageMask(preface[:length])
        except (struct.error, ValueError, OverflowError):
            raise ProtocolError("it sent a grant with a malformed secret or mask") from None
        self.secret, self.key = payload[: frames.SECRET_BYTES], preface[length:]

    def check_mask(self, spans: Spans) -> None:
        if self._mask is not None and not self._mask.allows_all(spans):
            raise AccessError("the range has pages that were not granted")

    # For the owner's autograd. See `tensor_writes.py`.

    def begin_write(self, spans: Spans, is_tagged: bool) -> None:
        if not (self._has_tensors and spans.total) or self.revoked:
            return
        self._was_written = True
        if is_tagged:
            return
        start, end = remote_range(spans)
        if self._announced_start <= start and end <= self._announced_end:
            return
        if self._announced_end:
            start, end = 0, self.nbytes
        frame = pack(Kind.NOTIFY, self.serial, 0, WRITTEN.pack(start, end, 0), UNTAGGED_WRITE)
        with self._session.guard:
            self._session.outbox.post(frame)
            self._announced_start, self._announced_end = start, end

    def end_write(self, spans: Spans) -> None:
        if self._has_tensors:
            start, end = remote_range(spans)
            self._written_start = min(self._written_start, start)
            self._written_end = max(self._written_end, end)

    def _take_written(self, total: int) -> bytes:
        if not self._has_tensors:
            return b""
        start, end = self._written_start, self._written_end
        self._written_start, self._written_end = self.nbytes, 0
        return WRITTEN.pack(start, end, total)

    # Tags.

    async def notify(self, tag: int, total_written: int) -> None:
        session = self._session
        with session.guard:
            while self._unread_tags >= frames.MAX_UNREAD_TAGS and not self.revoked:
                await self._tag_credit.wait()
            session.check()
            if self.revoked and self._unread_tags >= frames.MAX_UNREAD_TAGS:
                raise revoked_error()
            self._unread_tags += 1
            written = self._take_written(total_written)
            session.outbox.post(pack(Kind.NOTIFY, self.serial, tag, written))
            await session.outbox.drained()

    def tags_credited(self, count: int) -> None:
        credit = min(self._unread_tags, count)
        self._unread_tags -= credit
        for _ in range(min(credit, len(self._tag_credit.parked))):
            self._tag_credit.wake()

    # Ending.

    def direct_began(self) -> None:
        self._direct_transfers += 1

    def direct_ended(self) -> None:
        self._direct_transfers -= 1
        if self._revoke_request is not None:
            with self._session.guard:
                self.confirm_revoking_if_idle()

    def __enter__(self) -> None:
        """A `with` block is one direct transfer, which a revoke must wait for."""
        self.direct_began()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:  # an interruption must break the connection before a confirmation
                self._session.guard.notice(error)
        finally:
            self.direct_ended()

    def end(self, revoke_request: int | None) -> None:
        self.revoked = True
        self.resolved = None
        self._revoke_request = revoke_request
        self._tag_credit.wake_all()

    def confirm_revoking_if_idle(self) -> None:
        """The answer tells the owner that no direct transfer touches the memory any more."""
        if self._revoke_request is not None and not self._direct_transfers:
            reply = pack(Kind.REPLY, self._revoke_request, int(self._was_written))
            self._session.outbox.post(reply)
            self._revoke_request = None


class RemoteParts:
    """A list of descriptors, laid end to end. A part's address is its offset in its grant."""

    def __init__(self) -> None:
        self.layout = Layout()
        self.grants: list[PeerGrant] = []  # for each part
        self.only_grant: PeerGrant | None = None  # if all the descriptors are of one


class PeerGrants:
    """Finds the grant behind a descriptor, for `Transfers`, and checks its rights and range."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._connection_id = session.id
        self._grants: dict[int, PeerGrant] = {}
        self._last_serial = self._key_bytes = 0
        self._grant_arrived = session.driver.waiters()
        session.on_stop.append(self._stopped)

    def find(self, remote: RemoteBuffer, right: int) -> PeerGrant | None:
        """None if the GRANT frame may still be on its way: a descriptor can overtake it."""
        if remote._connection_id != self._connection_id:
            raise AccessError("the descriptor is from another connection; ask the owner again")
        grant = self._grants.get(remote._serial)
        if grant is None and remote._serial > self._last_serial:
            return None
        if grant is None or not compare_digest(grant.secret, remote._secret):
            raise _unknown_descriptor()
        if not grant.rights & right:
            wanted = "writing" if right == frames.MAY_WRITE else "reading"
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
            raise _unknown_descriptor()
        return grant

    async def find_all(self, remotes: object, right: int) -> RemoteParts:
        if not isinstance(remotes, (list, tuple)):
            kind = type(remotes).__name__
            raise TypeError(f"expected a RemoteBuffer or a list of them, not {kind}")
        parts, every = RemoteParts(), set()
        for index, remote in enumerate(tuple(remotes)):
            if not isinstance(remote, RemoteBuffer):
                kind = type(remote).__name__
                raise TypeError(f"part {index} of `remote`: expected a RemoteBuffer, not {kind}")
            try:
                if (grant := self.find(remote, right)) is None:
                    grant = await self.wait_for(remote, right)
            except AccessError as error:
                raise AccessError(f"part {index} of `remote`: {error}") from None
            every.add(grant)
            if len(remote):
                parts.layout.append(remote._offset, len(remote))
                parts.grants.append(grant)
            if index % 1024 == 1023:
                await self._session.driver.pause()
                self._session.check()
        parts.only_grant = every.pop() if len(every) == 1 else None
        return parts

    # The peer's frames.

    def granted(self, frame: Frame) -> None:
        if frame.id <= self._last_serial or frame.value >= 1 << 62:
            raise ProtocolError("it sent a grant out of order, or of an impossible size")
        if len(self._grants) >= frames.MAX_GRANTS:
            raise ProtocolError("it sent too many grants")
        preface = self._session.prefaces.take(frames.MAX_KEY_BYTES - self._key_bytes)
        self._last_serial = frame.id
        self._grants[frame.id] = PeerGrant(self._session, frame, preface)
        self._key_bytes += len(preface)
        self._grant_arrived.wake_all()

    def revoked(self, frame: Frame) -> None:
        if (grant := self._grants.pop(frame.id, None)) is None:
            raise ProtocolError("it revoked a grant that it had not made")
        self._key_bytes -= grant.preface_bytes
        grant.end(frame.value)
        self._end_direct_access([grant])
        grant.confirm_revoking_if_idle()

    def tags_credited(self, frame: Frame) -> None:
        if (grant := self._grants.get(frame.id)) is not None:
            grant.tags_credited(frame.value)

    def _stopped(self, error: Error) -> None:
        for grant in self._grants.values():
            grant.end(None)
        self._end_direct_access(list(self._grants.values()))

    def _end_direct_access(self, grants: list[PeerGrant]) -> None:
        if (direct := self._session.link.direct) is not None:
            for grant in grants:
                direct.target_revoked(grant)
            if report := direct.final_report():
                self._session.outbox.post(pack(Kind.LINK, payload=report), closing=True)


def _unknown_descriptor() -> AccessError:
    return AccessError("the peer has revoked this descriptor, or never granted it")
