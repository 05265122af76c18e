"""A pipe of bytes on one queue pair: each send is one write into a ring in the peer's memory.

A write's immediate says how long it is, whether it skipped to the ring's start, and how many of the
peer's writes we have consumed. That one count returns both ring space and posted receives. The
sender stages bytes at the offset where they will land, so the count frees the staging space too.

When nothing flows the other way, an empty write carries the count, each time a quarter of the ring
or of the receives has been used. Empty writes never cause a reply, so at most eight are ever
uncounted, and data leaves that many receives in reserve. A piece is at most a third of the ring, so
it fits once the peer has caught up, even with as much skipped before it and a quarter uncounted.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated

import msgspec

from ..._errors import ProtocolError
from ..._loop import Driver
from ..._memory import map_memory
from ..._protocol.frames import OVERHEAD, Part
from ..._protocol.handshake import Record
from ..._rdma import binding
from ..._rdma.binding import INLINE, SIGNALED, WRITE_WITH_IMM, Completion, Handle, Route
from ..._rdma.device import OpenDevice, Pinned
from ..link import REFUSED, SENT
from .completions import CompletionQueue, destroy, new_psn

RING_BYTES = 96 << 10  # twice this, and a card's own queues, stay within 256 KiB
MAX_PIECE = RING_BYTES // 3 - OVERHEAD

_LENGTH_MASK, _SKIPPED, _COUNT_SHIFT = (1 << 17) - 1, 1 << 17, 18
_RESERVE = 10
_REPOST_EVERY = 16  # this many receives are posted beyond those the peer is told of
_SIGNAL_EVERY = 32
_RECEIVE_ID = 0  # a send's id is its position in the send queue, from 1

Bits24 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]


class WireEnd(Record, frozen=True):
    number: Bits24
    psn: Bits24
    address: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    rkey: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
    receives: Annotated[int, msgspec.Meta(ge=32, le=8192)]


class Wire:
    feed: Callable[[memoryview], object]
    writable: Callable[[], object]
    failed: Callable[[Exception], object]

    def __init__(self, driver: Driver, device: OpenDevice, cq_depth: int) -> None:
        limits = device.context.limits
        self._depth = min((min(cq_depth, limits.max_cq_depth) - 1) // 2, limits.max_queue_depth)
        memory = map_memory(2 * RING_BYTES)
        self._ring = memoryview(memory)[:RING_BYTES]
        self._staging = memoryview(memory)[RING_BYTES:]
        self._staging_address = memory._address + RING_BYTES
        with ExitStack() as undo:
            access = binding.LOCAL_WRITE | binding.REMOTE_WRITE
            region = Pinned(device, memory._address, len(memory), access, memory)
            undo.callback(region.close)
            self.completions = CompletionQueue(
                driver, device, 2 * self._depth, self._completed, lambda error: self.failed(error)
            )
            undo.callback(self.completions.close)
            cq = self.completions.cq
            try:
                self.qp = device.context.create_qp(cq, self._depth, self._depth, 128)
            except OSError:  # no call tells how much a card can send inline
                self.qp = device.context.create_qp(cq, self._depth, self._depth, 0)
            undo.callback(destroy, self.qp)
            self._teardown = undo.pop_all()
        self._lkey = region.lkey
        self.end = WireEnd(
            self.qp.number, new_psn(), memory._address, region.rkey, self._depth - _REPOST_EVERY
        )
        self.closed = False
        self.posted = self._retired = 0
        self._written = self._freed = self._read = 0  # positions in an endless ring
        self._ends: deque[int] = deque()  # of our writes that the peer has not counted
        self._owed = self._owed_data = self._owed_bytes = self._consumed = 0
        self._refused = False

    def connect(self, route: Route, peer: WireEnd) -> None:
        self._peer = peer
        self._data_credits = peer.receives - _RESERVE
        self._count_every = self.end.receives // 4
        self.qp.connect(route, self.end.psn, Handle(peer.number, peer.psn))
        self.qp.post_recvs(_RECEIVE_ID, self._depth)

    def try_send(self, *parts: Part) -> int:
        size = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        offset = self._written % RING_BYTES
        skip = RING_BYTES - offset if offset + size > RING_BYTES else 0
        if (
            self._written + skip + size - self._freed > RING_BYTES
            or len(self._ends) >= self._data_credits
            or self.posted - self._retired >= self._depth
            or self.closed
        ):
            self._refused = True
            return REFUSED
        start = offset = 0 if skip else offset
        for part in parts:
            end = offset + len(part)
            self._staging[offset:end] = part
            offset = end
        self._written += skip + size
        return self._post(start, size, _SKIPPED if skip else 0)

    def _post(self, offset: int, size: int, skipped: int) -> int:
        self.posted += 1
        # A card frees the slots of unsignalled sends only when a later, signalled one is polled.
        flags = 0 if self.posted % _SIGNAL_EVERY else SIGNALED
        if 0 < size <= self.qp.max_inline:
            flags |= INLINE
        immediate = size | skipped | self._owed << _COUNT_SHIFT
        self._owed = self._owed_data = self._owed_bytes = 0
        self._ends.append(self._written)
        peer = self._peer
        work = (
            self.posted, WRITE_WITH_IMM, flags, self._staging_address + offset, size, self._lkey,
            peer.address + offset, peer.rkey, immediate,
        )  # fmt: skip
        try:
            self.qp.post((work,))
        except OSError as error:
            self._data_credits = 0
            self.completions.fail_soon(error)
            return REFUSED
        return SENT

    def _completed(self, completions: list[Completion]) -> None:
        for id, status, immediate in completions:
            if status:
                raise OSError(f"the RDMA path failed: {binding.status_text(status)}")
            if id != _RECEIVE_ID:
                self._retired = id
                continue
            if counted := immediate >> _COUNT_SHIFT:
                if counted > len(self._ends):
                    raise ProtocolError("it counted writes that were never made")
                for _ in range(counted):
                    self._freed = self._ends.popleft()
            if size := immediate & _LENGTH_MASK:
                offset = self._read % RING_BYTES
                skip = RING_BYTES - offset if immediate & _SKIPPED else 0
                offset = 0 if skip else offset
                if offset + size > RING_BYTES:
                    raise ProtocolError("it wrote past the end of the ring")
                self.feed(self._ring[offset : offset + size])
                if self.closed:
                    return
                self._read += skip + size
                self._owed_bytes += skip + size
                self._owed_data += 1
            self._owed += 1
            self._consumed += 1
            if self._consumed == _REPOST_EVERY:
                self._consumed = 0
                self.qp.post_recvs(_RECEIVE_ID, _REPOST_EVERY)
        if self._refused:
            self._refused = False
            self.writable()
        if self._owed_data >= self._count_every or self._owed_bytes >= RING_BYTES // 4:
            has_slot = self.posted - self._retired < self._depth
            if has_slot and len(self._ends) < self._peer.receives and not self.closed:
                self._post(0, 0, 0)

    def close(self) -> None:
        self.closed = True
        self._teardown.close()
        self._ring = self._staging = memoryview(b"")
