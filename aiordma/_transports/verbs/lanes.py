"""Lanes: the queue pairs through which this side reads and writes the peer's memory.

One bad key or lost path puts a whole queue pair in ERR, so transfers get queue pairs of their own,
which can be thrown away. A failed lane's packets may still be in the network, and could land on top
of a later write. So after a fault nothing is posted, on any lane, until the peer has confirmed that
its end of the failed one is gone.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import NamedTuple

from ..._base.errors import Error, TransferError
from ..._base.log import log
from ..._base.raw import map_memory
from ..._loop import Driver
from ..._rdma import binding
from ..._rdma.binding import QP, READ, SIGNALED, WRITE, Completion, Handle, Work
from ..._rdma.regions import Pinned
from ..direct import revoked_error
from .completions import CompletionQueue, destroy, halt, has_failed, new_psn
from .rail import Accept, Close, Closed, Open, Rail, Signal
from .transfer import Span, Transfer

_DEPTH = 127  # a card adds one, and rounds up to a power of two
_BATCH_SPANS = 31
_BATCH_BYTES = 1 << 20
_LANE_BYTES = 4 << 20  # in flight: enough to fill a link, and little to wait out on cancelling
_MAX_FAULTS = 2
_REST_SECONDS = 30.0
_BYTES_IN_FLIGHT = attrgetter("nbytes")


class Batch(NamedTuple):
    """Part of one transfer, posted as a chain of work requests. Only the last is signalled."""

    id: int
    transfer: Transfer
    spans: list[Span]
    nbytes: int
    slots: int


class Lane:
    """One queue pair on one rail, and its batches in flight. It is `ready` once connected."""

    def __init__(self, id: int, rail: Rail, qp: QP, completions: CompletionQueue) -> None:
        self.id = id
        self.rail = rail
        self.qp = qp
        self.completions = completions
        self.psn = new_psn()
        self.ready = False
        self.batches: deque[Batch] = deque()
        self.nbytes = self.slots = 0

    def has_room(self) -> bool:
        return self.ready and self.nbytes < _LANE_BYTES and self.slots + _BATCH_SPANS < _DEPTH


class Lanes:
    """Spreads a connection's transfers over its lanes, which it opens at first need.

    `VerbsAccess` submits the transfers, and passes on the peer's signals. Waiting transfers get one
    batch each in rotation, so a large one cannot hold up a small one. A failed lane's batches are
    posted again, and a transfer fails only after repeated faults, or if the peer's card denies
    access.
    """

    def __init__(
        self, driver: Driver, rails: list[Rail], per_rail: int, signal: Callable[[Signal], None]
    ) -> None:
        self._driver = driver
        self._rails = rails
        self._per_rail = per_rail
        self._signal = signal
        self._ids = itertools.count(1)
        self._waiting: deque[Transfer] = deque()
        self._unconfirmed: set[int] = set()
        self._flush_targets: dict[Rail, tuple[int, int]] = {}
        self._cleanup = ExitStack()
        self._largest_work = min(rail.route.largest_work for rail in rails)
        self.lanes: dict[int, Lane] = {}
        self.posted = self.resets = self.wakeups = 0

    def submit(self, transfer: Transfer) -> None:
        self._waiting.append(transfer)
        if transfer.target.revoked:  # while its memory was being pinned
            transfer.stop(revoked_error())
        self.pump()

    def pump(self) -> None:
        """Give each waiting transfer a batch in turn, until no lane has room."""
        stuck = 0
        while stuck < len(self._waiting):
            transfer = self._waiting.popleft()
            if not transfer.has_more:
                continue
            self._waiting.append(transfer)
            if (lane := self._lane_for(transfer)) is not None:
                stuck = 0
                self._post(lane, transfer)
            elif any(lane.has_room() for lane in self.lanes.values()):
                stuck += 1
            else:
                self._waiting.rotate()
                return

    def drop_revoked(self) -> None:
        for transfer in self._waiting:
            if transfer.target.revoked:
                transfer.stop(revoked_error())

    def _lane_for(self, transfer: Transfer) -> Lane | None:
        if self._unconfirmed:
            return None
        rails = list(transfer.keys)
        if len(rails) > 1:
            now = time.monotonic()
            rails = [rail for rail in rails if rail.resting_until <= now] or rails
        if len(self.lanes) < self._per_rail * len(self._rails):
            for rail in rails:
                self._open_lanes(rail)
        lanes = [lane for lane in self.lanes.values() if lane.rail in rails]
        if not lanes:
            transfer.stop(TransferError("cannot make a queue pair for the transfer"))
        return min(filter(Lane.has_room, lanes), key=_BYTES_IN_FLIGHT, default=None)

    def _open_lanes(self, rail: Rail) -> None:
        for _ in range(self._per_rail - sum(lane.rail is rail for lane in self.lanes.values())):
            try:
                lane = self._make_lane(rail)
            except OSError as error:
                self._rest(rail, str(error))
                return
            self.lanes[lane.id] = lane
            lane.completions.watch()
            self._signal(Open(lane.id, self._rails.index(rail), lane.qp.number, lane.psn))

    def _make_lane(self, rail: Rail) -> Lane:
        if rail is not self._rails[0] and rail not in self._flush_targets:
            memory = map_memory(1)
            region = Pinned(rail.device, memory._address, 1, binding.LOCAL_WRITE, memory)
            self._cleanup.callback(region.close)
            self._flush_targets[rail] = memory._address, region.lkey
        completions = CompletionQueue(self._driver, rail.device, _DEPTH)
        try:
            qp = rail.device.context.create_qp(completions.cq, _DEPTH, 1, 0)
        except OSError:
            completions.close()
            raise
        lane = Lane(next(self._ids), rail, qp, completions)
        completions.completed = lambda polled: self._completed(lane, polled)
        completions.failed = lambda error: self._fault(lane, str(error))
        return lane

    def _post(self, lane: Lane, transfer: Transfer) -> None:
        spans = transfer.next_batch(_BATCH_BYTES, _BATCH_SPANS, self._largest_work)
        id = next(self._ids)
        lkey, rkey = transfer.keys[lane.rail]
        opcode = WRITE if transfer.write else READ
        local, remote = transfer.local_address, transfer.remote_address
        chain: list[Work] = [
            (id, opcode, 0, local + here, length, lkey, remote + there, rkey, 0)
            for here, there, length in spans
        ]
        if transfer.write and lane.rail in self._flush_targets:
            # An acknowledgement does not prove that bytes were placed, and what follows the write
            # travels through another device. Reading one back does prove it.
            address, scratch_key = self._flush_targets[lane.rail]
            chain.append((id, READ, 0, address, 1, scratch_key, remote + spans[-1][1], rkey, 0))
        chain[-1] = (id, chain[-1][1], SIGNALED, *chain[-1][3:])
        batch = Batch(id, transfer, spans, sum(span[2] for span in spans), len(chain))
        lane.batches.append(batch)
        lane.nbytes += batch.nbytes
        lane.slots += batch.slots
        self.posted += batch.slots
        try:
            lane.qp.post(chain)
        except OSError as error:
            lane.ready = False
            lane.completions.fail_soon(error)

    def _completed(self, lane: Lane, completions: list[Completion]) -> None:
        self.wakeups += 1
        for _, status, _ in completions:
            if status == binding.REMOTE_ACCESS_ERROR:
                lane.batches[0].transfer.stop(TransferError(binding.status_text(status)))
                return self._reset(lane)
            if status:
                return self._fault(lane, binding.status_text(status))
            batch = lane.batches.popleft()
            lane.nbytes -= batch.nbytes
            lane.slots -= batch.slots
            lane.rail.transferred_bytes += batch.nbytes
            batch.transfer.batch_ended()
        self.pump()

    def _fault(self, lane: Lane, reason: str) -> None:
        """Replace a lane whose path failed. Transfers that keep meeting faults are stopped."""
        self._rest(lane.rail, reason)
        affected = {batch.transfer for batch in lane.batches} if lane.batches else self._waiting
        for transfer in affected:
            transfer.faults += 1
            if transfer.faults >= _MAX_FAULTS * self._per_rail * len(transfer.keys):
                transfer.stop(TransferError(f"the transfer failed on {lane.rail.near}: {reason}"))
        self._reset(lane)

    def _rest(self, rail: Rail, reason: str) -> None:
        """Avoid `rail` for a while, in transfers that have another to use."""
        now = time.monotonic()
        if rail.resting_until <= now:
            log("warning", "an RDMA path failed", path=str(rail.near), reason=reason)
        rail.resting_until = now + _REST_SECONDS

    def _reset(self, lane: Lane) -> None:
        """Destroy a lane, and post nothing until the peer confirms that its end is gone too."""
        self.resets += 1
        self._unconfirmed.add(lane.id)
        self._signal(Close(lane.id))
        self._discard(lane)

    def _discard(self, lane: Lane) -> None:
        halt(lane.qp)
        lane.completions.unwatch()
        destroy(self.lanes.pop(lane.id).qp)
        lane.completions.close()
        for batch in lane.batches:
            batch.transfer.batch_ended(batch.spans)
            if batch.transfer not in self._waiting:
                self._waiting.append(batch.transfer)
        self.drop_revoked()

    def accepted(self, reply: Accept) -> None:
        lane = self.lanes.get(reply.lane)
        if lane is None or lane.ready:
            return
        try:
            lane.qp.connect(lane.rail.route, lane.psn, Handle(reply.number, reply.psn))
        except OSError as error:
            return self._fault(lane, str(error))
        lane.ready = True
        self.pump()

    def closed(self, notice: Closed) -> None:
        self._unconfirmed.discard(notice.lane)
        if (lane := self.lanes.get(notice.lane)) is not None:
            if not notice.fenced:
                return self._fault(lane, "the peer cannot make a queue pair")
            self.resets += 1
            self._discard(lane)
            self._open_lanes(lane.rail)  # now, since the owner's loop may be blocked at next need
        self.pump()

    def check(self) -> None:
        """After a device event: a removed device completes nothing, so ask each queue pair."""
        for lane in list(self.lanes.values()):
            lane.completions.poll()
            if lane.id in self.lanes and has_failed(lane.qp):
                self._fault(lane, "the device reported a fault")

    def close(self, error: Error) -> None:
        for lane in list(self.lanes.values()):
            self._discard(lane)
        while self._waiting:
            self._waiting.pop().stop(error)
        self._cleanup.close()
