"""Lanes: the queue pairs through which this side reads and writes the peer's memory.

One bad key or lost path puts a whole queue pair in ERR, so transfers get queue pairs of their own,
which can be thrown away. A failed lane's packets may still be in the network, and could land on top
of a later write. So after a fault nothing is posted, on any lane, until the peer has confirmed that
its end of the failed one is gone.
"""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..._base.errors import Error, TransferError
from ..._base.log import log
from ..._loop import Driver
from ..._rdma import binding
from ..._rdma.binding import Handle
from ..direct import revoked_error
from .queue_pair import QueuePair
from .rail import Accept, Close, Closed, Open, Rail, Signal
from .scheduler import LANE_DEPTH, Lane, Scheduler, Transfer

# What a lane usually has in flight: this long on the wire, within those bounds.
_LANE_SECONDS, _LEAST_BYTES, _MOST_BYTES = 500e-6, 256 << 10, 4 << 20
_MAX_FAULTS = 2
_REST_SECONDS = 30.0
_LONGEST_REST_SECONDS = 240.0


class _Failure(NamedTuple):
    """A rail's latest one."""

    when: float = 0.0
    rest_seconds: float = 0.0
    transferred_bytes: int = -1  # by the rail until then


class Lanes:
    """Opens a connection's lanes at first need, and replaces those that fail.

    It is the policy of the compiled `scheduler`, which posts the transfers. `VerbsAccess` passes on
    the peer's signals. A failed lane's batches are posted again, and a transfer fails only after
    repeated faults, or if the peer's card denies access.
    """

    def __init__(
        self, driver: Driver, rails: list[Rail], per_rail: int, signal: Callable[[Signal], None]
    ) -> None:
        self._driver = driver
        self._rails = rails
        self._per_rail = per_rail
        self._signal = signal
        self._ids = itertools.count(1)
        self._unconfirmed: set[int] = set()
        self._unanswered: set[int] = set()
        self._queue_pairs: dict[Lane, QueuePair] = {}
        self._failures = [_Failure()] * len(rails)
        self.lanes: dict[int, Lane] = {}
        self.resets = 0
        self.scheduler = Scheduler(driver, self, min(rail.route.largest_work for rail in rails))

    def prepare(self, transfer: Transfer) -> int:
        """Open the lanes that `transfer` lacks. Returns a bit for each rail that it should use."""
        now = time.monotonic()
        rails = [n for n in range(len(self._rails)) if transfer.rails >> n & 1]
        rails.sort(key=lambda n: self._failures[n].when)
        # If all have failed lately, the one that did so first is the likeliest to work again.
        rails = [n for n in rails if self._rails[n].resting_until <= now] or rails[:1]
        for rail in rails:
            if self._open_lanes(rail) and self._rails[rail].resting_until <= now:
                self.scheduler.settled_rails |= 1 << rail
        if not any(lane.rail in rails for lane in self.lanes.values()):
            transfer.stop(TransferError("cannot make a queue pair for the transfer"))
        return sum(1 << rail for rail in rails)

    def _open_lanes(self, number: int) -> bool:
        """Whether that rail now has all of its lanes."""
        rail = self._rails[number]
        depth = min(LANE_DEPTH, rail.device.context.limits.max_queue_depth)
        usual = min(max(int(rail.speed * _LANE_SECONDS) or _MOST_BYTES, _LEAST_BYTES), _MOST_BYTES)
        for _ in range(self._per_rail - sum(lane.rail == number for lane in self.lanes.values())):
            lane = Lane(self.scheduler, next(self._ids), number, depth, usual, *rail.flush_target)
            try:
                queue_pair = QueuePair(self._driver, rail.device, lane, depth, 0)
            except OSError as error:
                self._rest(number, str(error))
                return False
            self._queue_pairs[lane] = queue_pair
            self.lanes[lane.id] = lane
            self._unanswered.add(lane.id)
            self.scheduler.add(lane)
            self._signal(Open(lane.id, number, *queue_pair.handle))
        return True

    def accepted(self, reply: Accept) -> None:
        if reply.lane in self._unanswered:
            self._unanswered.remove(reply.lane)
            lane, peer = self.lanes[reply.lane], Handle(reply.number, reply.psn)
            route = self._rails[lane.rail].route
            self._queue_pairs[lane].connect(route, peer, partial(self._connected, lane))

    def _connected(self, lane: Lane, failure: OSError | None) -> None:
        if failure is not None:
            return self.fault(lane, str(failure))
        lane.is_ready = True
        self.scheduler.pump()

    def _drop_revoked(self) -> None:
        for transfer in list(self.scheduler.waiting):
            if transfer.target.revoked:
                transfer.stop(revoked_error())

    def work_failed(self, lane: Lane, status: int) -> None:
        if status == binding.REMOTE_ACCESS_ERROR:
            lane.transfers()[0].stop(TransferError(binding.status_text(status)))
            self._reset(lane)
        else:
            self.fault(lane, binding.status_text(status))

    def fault(self, lane: Lane, reason: str) -> None:
        """Replace a lane whose path failed. Transfers that keep meeting faults are stopped."""
        if lane.id not in self.lanes:
            return
        self._rest(lane.rail, reason)
        waiting = [each for each in self.scheduler.waiting if each.rails >> lane.rail & 1]
        affected = lane.transfers() or waiting
        self._reset(lane)
        for transfer in affected:
            transfer.faults += 1
            if transfer.faults >= _MAX_FAULTS * self._per_rail * transfer.rails.bit_count():
                near = self._rails[lane.rail].near
                transfer.stop(TransferError(f"the transfer failed on {near}: {reason}"))

    def rail_failed(self, number: int, reason: str) -> None:
        """The frames have found that rail dead, so its lanes need not wait to find out too."""
        self._rest(number, reason)
        for lane in list(self.lanes.values()):
            if lane.rail == number:
                self._reset(lane)

    def _rest(self, number: int, reason: str) -> None:
        """Avoid that rail for a while, in transfers that have another to use.

        Trying a silent rail stalls a transfer for seconds, so one that stays dead rests longer.
        """
        rail, now, last = self._rails[number], time.monotonic(), self._failures[number]
        transferred = self.scheduler.transferred_bytes(number)
        seconds = last.rest_seconds
        if transferred != last.transferred_bytes:
            seconds = _REST_SECONDS
        elif rail.resting_until <= now:
            seconds = min(2 * seconds, _LONGEST_REST_SECONDS)
        self._failures[number] = _Failure(now, seconds, transferred)
        if rail.resting_until <= now:
            log("warning", "an RDMA path failed", path=str(rail.near), reason=reason)
        rail.resting_until = now + seconds
        self.scheduler.settled_rails &= ~(1 << number)

    def _reset(self, lane: Lane) -> None:
        """Destroy a lane, and post nothing until the peer confirms that its end is gone too."""
        self.resets += 1
        self._unconfirmed.add(lane.id)
        self.scheduler.is_paused = True
        self._signal(Close(lane.id))
        self._discard(lane)

    def _discard(self, lane: Lane) -> None:
        self._queue_pairs[lane].close()
        self._unanswered.discard(lane.id)
        self.scheduler.settled_rails &= ~(1 << lane.rail)
        self.scheduler.remove(lane)
        self.lanes.pop(lane.id, None)
        del self._queue_pairs[lane]
        self._drop_revoked()

    def closed(self, notice: Closed) -> None:
        self._unconfirmed.discard(notice.lane)
        if (lane := self.lanes.get(notice.lane)) is not None:
            if not notice.fenced:
                return self.fault(lane, "the peer cannot make a queue pair")
            self.resets += 1
            self._discard(lane)
            self._open_lanes(lane.rail)  # now, since the owner's loop may be blocked at next need
        self.scheduler.is_paused = bool(self._unconfirmed)
        self.scheduler.pump()

    def check(self) -> None:
        """After a device event: a removed device completes nothing, so ask each queue pair."""
        for lane, queue_pair in list(self._queue_pairs.items()):
            queue_pair.poll()
            if lane.id in self.lanes and queue_pair.has_failed():
                self.fault(lane, "the device reported a fault")

    def close(self, error: Error) -> None:
        self.scheduler.is_paused = True
        for lane in list(self._queue_pairs):
            self._discard(lane)
        for transfer in list(self.scheduler.waiting):
            transfer.stop(error)
        self.scheduler.pump()
