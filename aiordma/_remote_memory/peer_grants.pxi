# Part of transfers.pyx: what the peer has granted this side, as its frames tell. `table.py` is the
# owner's side.


@cython.final
cdef class PeerGrant:
    """This side's record of one of the peer's grants. To a link it is a `Target`."""

    cdef object session, tag_credit
    cdef bytes secret
    cdef object mask  # a `PageMask`, if only some pages were granted
    cdef Py_ssize_t preface_bytes
    cdef int64_t nbytes, unread_tags, direct_transfers
    cdef bint has_tensors, was_written
    cdef int64_t announced_start, announced_end
    cdef int64_t written_start, written_end  # since the last tag, if it has tensors
    cdef object revoke_request  # the owner's, until it has been answered
    cdef readonly int rights
    cdef readonly bytes key
    cdef readonly object serial
    cdef readonly bint revoked
    cdef public object resolved

    def __init__(self, session, frame, bytes preface):
        self.session, self.tag_credit = session, session.driver.waiters()
        self.serial, self.nbytes, self.rights = frame.id, frame.value, frame.flag
        self.has_tensors, self.written_start = frame.flag & HAS_TENSORS, self.nbytes
        self.secret, self.key, self.preface_bytes = frame.payload, preface, len(preface)
        if len(frame.payload) != frames.SECRET_BYTES:
            self.take_mask(frame.payload, preface)

    cdef take_mask(self, bytes payload, bytes preface):
        try:
            (length,) = frames.NUMBER.unpack(payload[frames.SECRET_BYTES :])
            self.mask = PageMask(preface[:length])
        except (struct.error, ValueError, OverflowError):
            raise ProtocolError("it sent a grant with a malformed secret or mask") from None
        self.secret, self.key = payload[: frames.SECRET_BYTES], preface[length:]

    cdef inline int check_mask(self, Spans spans) except -1:
        if self.mask is not None and not self.mask.allows_all(spans):
            raise AccessError("the range has pages that were not granted")
        return 0

    cdef int begin_write(self, Spans spans, bint is_tagged) except -1:
        """For the owner's autograd. See `tensor_writes.py`."""
        if not (self.has_tensors and spans.total) or self.revoked:
            return 0
        self.was_written = True
        cdef int64_t start = remote_start(spans), end = spans.remote_end
        if is_tagged or self.announced_start <= start and end <= self.announced_end:
            return 0
        if self.announced_end:
            start, end = 0, self.nbytes
        frame = pack(Kind.NOTIFY, self.serial, 0, WRITTEN.pack(start, end, 0), UNTAGGED_WRITE)
        with self.session.guard:
            self.session.outbox.post(frame)
            self.announced_start, self.announced_end = start, end
        return 0

    cdef end(self):
        self.revoked = True
        self.resolved = None
        self.tag_credit.wake_all()

    cdef inline confirm_revoking_if_idle(self):
        """The answer tells the owner that no direct transfer touches the memory any more."""
        if self.revoke_request is not None and not self.direct_transfers:
            self.session.outbox.post(pack(Kind.REPLY, self.revoke_request, int(self.was_written)))
            self.revoke_request = None

    cdef void note_written(self, Spans spans) noexcept:
        self.written_start = min(self.written_start, remote_start(spans))
        self.written_end = max(self.written_end, spans.remote_end)

    cdef bytes take_written(self, int64_t total):
        if not self.has_tensors:
            return b""
        start, end = self.written_start, self.written_end
        self.written_start, self.written_end = self.nbytes, 0
        return WRITTEN.pack(start, end, total)

    async def notify(self, tag, int64_t total_written):
        session = self.session
        with session.guard:
            while self.unread_tags >= frames.MAX_UNREAD_TAGS and not self.revoked:
                await self.tag_credit.wait()
            session.check()
            if self.revoked and self.unread_tags >= frames.MAX_UNREAD_TAGS:
                raise revoked_error()
            self.unread_tags += 1
            session.outbox.post(pack(Kind.NOTIFY, self.serial, tag, self.take_written(total_written)))
            await session.outbox.drained()


cdef int64_t remote_start(Spans spans) noexcept:
    cdef int64_t start = INT64_MAX
    cdef Py_ssize_t index
    for index in range(spans.count):
        start = min(start, spans.items[index].remote)
    return start


@cython.final
cdef class RemoteParts:
    """A list of descriptors, laid end to end. A part's address is its offset in its grant."""

    cdef Layout layout
    cdef list grants  # for each part
    cdef PeerGrant only_grant  # if all the descriptors are of one


@cython.final
cdef class PeerGrants:
    """Finds the grant behind a descriptor, for `Transfers`, and checks its rights and range."""

    cdef object session, connection_id, last_serial, grant_arrived
    cdef dict grants
    cdef int64_t key_bytes

    def __init__(self, session):
        self.session, self.connection_id, self.grants = session, session.id, {}
        self.last_serial = 0
        self.grant_arrived = session.driver.waiters()
        session.on_stop.append(self.stopped)

    cdef PeerGrant find(self, remote, int right):
        """None if the GRANT frame may still be on its way: a descriptor can overtake it."""
        if remote._connection_id != self.connection_id:
            raise AccessError("the descriptor is from another connection; ask the owner again")
        cdef PeerGrant grant = self.grants.get(remote._serial)
        if grant is None and remote._serial > self.last_serial:
            return None
        if grant is None or not compare_digest(grant.secret, remote._secret):
            raise unknown_descriptor()
        if not grant.rights & right:
            wanted = "writing" if right == MAY_WRITE else "reading"
            raise AccessError(f"the grant does not allow {wanted}")
        if remote._offset + remote._length > grant.nbytes:
            raise AccessError(f"the range ends past the {grant.nbytes} bytes that were granted")
        return grant

    async def wait_for(self, remote, int right):
        """As `find`, once all that the peer has sent so far has arrived."""
        session = self.session
        with session.guard:
            session.link.poll()
            if remote._serial > self.last_serial:
                sync = session.requests.new(self.grant_arrived.wake_all)
                session.outbox.post(pack(Kind.SYNC, sync.id))
                while remote._serial > self.last_serial and sync.outcome is None:
                    await self.grant_arrived.wait()
        session.check()
        if (grant := self.find(remote, right)) is None:
            raise unknown_descriptor()
        return grant

    async def find_all(self, remotes, int right):
        if not isinstance(remotes, (list, tuple)):
            kind = type(remotes).__name__
            raise TypeError(f"expected a RemoteBuffer or a list of them, not {kind}")
        cdef RemoteParts parts = RemoteParts()
        parts.layout, parts.grants, every = Layout(), [], set()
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
                await self.session.driver.pause()
                self.session.check()
        parts.only_grant = every.pop() if len(every) == 1 else None
        return parts

    def granted(self, frame):
        if frame.id <= self.last_serial or frame.value >= 1 << 62:
            raise ProtocolError("it sent a grant out of order, or of an impossible size")
        if len(self.grants) >= frames.MAX_GRANTS:
            raise ProtocolError("it sent too many grants")
        preface = self.session.prefaces.take(frames.MAX_KEY_BYTES - self.key_bytes)
        self.last_serial = frame.id
        self.grants[frame.id] = PeerGrant(self.session, frame, preface)
        self.key_bytes += len(preface)
        self.grant_arrived.wake_all()

    def revoked(self, frame):
        cdef PeerGrant grant = self.grants.pop(frame.id, None)
        if grant is None:
            raise ProtocolError("it revoked a grant that it had not made")
        self.key_bytes -= grant.preface_bytes
        grant.revoke_request = frame.value
        grant.end()
        self.end_direct_access([grant])
        grant.confirm_revoking_if_idle()

    cdef end_direct_access(self, grants):
        if (direct := self.session.link.direct) is not None:
            for grant in grants:
                direct.target_revoked(grant)
            if report := direct.final_report():
                self.session.outbox.post(pack(Kind.LINK, payload=report), closing=True)

    def tags_credited(self, frame):
        cdef PeerGrant grant = self.grants.get(frame.id)
        if grant is not None:
            credit = min(grant.unread_tags, frame.value)
            grant.unread_tags -= credit
            for _ in range(min(credit, len(grant.tag_credit.parked))):
                grant.tag_credit.wake()

    def stopped(self, error):
        cdef PeerGrant grant
        for grant in self.grants.values():
            grant.end()
        self.end_direct_access(list(self.grants.values()))


cdef unknown_descriptor():
    return AccessError("the peer has revoked this descriptor, or never granted it")
