"""Spreading bulk data over several sockets, since a cloud caps each flow, and one core is slow.

A chunk counts as sent only once the peer has confirmed it, so a lane that is lost costs no data. A
chunk that is given up, with its lane or its job, could still be on its way. So a *fence* tells the
peer to refuse it. Frames follow the fence in order, and chunks wait until it has been answered.
"""

import itertools
import socket
import time
from collections import OrderedDict

from ..._base.errors import Error, ProtocolError, UnusableMemoryError
from ..._loop import Driver, Flag
from ..._memory import Loan
from ..._memory.spans import Spans
from .. import sockets
from ..direct import revoked_error
from ..link import Sink
from . import chunks
from .chunks import MAX_UNCONFIRMED, Fence, Fenced, Landed, Signal
from .door import Door
from .jobs import Chunk, Job, Load
from .landings import Landings
from .lanes import TICK_SECONDS, Lane, Lanes
from .opener import Opener
from .pace import Pace
from .width import Width

LEAST_BULK = 64 << 10
_SURELY_BULK = 4 << 20
_LONGEST_IN_FRAMES = 32 << 20
_BULK_SECONDS = 0.0005  # what takes one socket longer is bulk


class Spreader:
    """A TCP link's lanes, as the layers above see them. Each side spreads what it sends.

    Args:
        pace: That of the frames' socket.
    """

    def __init__(
        self,
        driver: Driver,
        door: Door,
        frames: socket.socket,
        pace: Pace,
        most: int,
        connect_timeout: float,
    ) -> None:
        self.resets = 0
        self._driver, self._frames, self._pace = driver, frames, pace
        self._lanes = lanes = Lanes(driver, lambda cause: self._sink.link_lost(cause))
        self._landings = Landings(self._signal)
        self._opener = Opener(driver, door, lanes, most, connect_timeout, self._signal, self.feed)
        lanes.sending, lanes.receiving = self, self._landings
        self.skip = self._landings.skip
        self._width = Width(most, pace)
        self._jobs: set[Job] = set()
        self._turns: OrderedDict[Job, None] = OrderedDict()  # of those that have more to cut
        self._loads: dict[Lane, Load] = {}
        self._chunks: dict[int, Chunk] = {}  # unconfirmed
        self._next_number = 1
        self._fences = self._fences_answered = self._held_until = 0
        self._confirmed_bytes = 0
        self._busy_since = 0.0
        self._measured_from = 0  # the first chunk that was cut for the present width
        self._piece = pace.piece  # for new lanes

    def start(self, sink: Sink) -> None:
        self._sink = self._landings.sink = sink

    @property
    def lanes(self) -> int:
        return len(self._lanes.open)

    @property
    def failure(self) -> str | None:
        return self._opener.failure

    @property
    def moved_bytes(self) -> int:
        return self._confirmed_bytes + self._landings.received_bytes

    def suits(self, nbytes: int, extra_trips: int = 0) -> bool:
        """Whether lanes should take that much now. It opens some, if they would be better.

        Args:
            extra_trips: The round trips that lanes would add, compared with frames.
        """
        if nbytes < LEAST_BULK:
            return False
        pace = self._pace
        if nbytes < min(_SURELY_BULK, pace.at_most * _BULK_SECONDS) and not self._jobs:
            return False
        if not self._width.count:  # a long message must still be able to change over half way
            return bool(extra_trips) and nbytes > _LONGEST_IN_FRAMES
        if extra_trips:
            delay = extra_trips * sockets.tcp_info(self._frames).round_trip
            if nbytes < delay * (pace.rate if nbytes >= _SURELY_BULK else pace.at_most):
                return False
        if not self._jobs:
            self._lanes.close_ended()
        self._opener.want(self._width.count)
        return bool(self._lanes.open) or self._opener.is_worth_waiting_for

    def send(self, kind: int, id: int, local: Loan, spans: Spans) -> Job:
        """Send what remains of `spans`, to where the peer's `Sink.landing` says."""
        job = Job(kind, id, local, spans, Flag(self._driver), self._end)
        self._jobs.add(job)
        self._turns[job] = None
        self.feed()
        return job

    def feed(self) -> None:
        """Give a chunk to each lane that has none to send. Jobs take turns."""
        if not self._turns:
            return
        self._opener.want(self._width.count)
        if not (self._width.count and (self._lanes.open or self._opener.is_worth_waiting_for)):
            for job in [job for job in self._turns if not job.chunks]:
                job.stop()  # and its caller goes on in frames
        in_use = itertools.islice(self._lanes.open.values(), self._width.count)
        free = [self._load_of(lane) for lane in in_use if lane.outgoing is None]
        for load in sorted(free, key=lambda load: load.nbytes):
            is_held = self._fences_answered < self._held_until
            if is_held or not self._turns or len(self._chunks) == MAX_UNCONFIRMED:
                return
            if load.lane in self._loads and load.lane.outgoing is None:  # `_give` may call this
                self._give(load, next(iter(self._turns)))

    def _load_of(self, lane: Lane) -> Load:
        if (load := self._loads.get(lane)) is None:
            load = self._loads[lane] = Load(lane, self._piece)
        return load

    def _give(self, load: Load, job: Job) -> None:
        try:
            ranges = job.cut(load.chunk_bytes, self._width.count)
        except Error as error:
            job.stop(error.with_traceback(None))
            return self.feed()
        chunk = Chunk(self._next_number, job, load, ranges)
        self._next_number += 1
        if self._opener.is_opening:  # the lanes that are open take more than their share meanwhile
            self._measured_from = self._next_number
        if not self._chunks:
            self._busy_since = chunk.given_at
        self._chunks[chunk.number] = chunk
        job.chunks.add(chunk)
        load.add(chunk)
        load.unbegun = self._lanes.send(load.lane, job.parts(chunk.number, ranges, chunk.nbytes))
        if job.has_more:
            self._turns.move_to_end(job)
        else:
            del self._turns[job]

    def _forget(self, chunk: Chunk) -> None:
        del self._chunks[chunk.number]
        chunk.job.chunks.remove(chunk)
        chunk.load.remove(chunk)

    def _end(self, job: Job) -> None:
        self._jobs.discard(job)
        self._turns.pop(job, None)
        given_up, torn = list(job.chunks), []
        for chunk in given_up:
            if not self._take_back(chunk):
                torn.append(chunk.load.lane)
            self._forget(chunk)
        job.ended.set()
        if given_up:
            self._fence()
        for lane in torn:
            self._lanes.close(lane)

    def _take_back(self, chunk: Chunk) -> bool:
        """Have its lane leave the memory alone. Returns False if the lane then cannot go on."""
        load = chunk.load
        if chunk is not load.sending or (run := load.lane.outgoing) is None:
            return True
        if run.remaining == load.unbegun:
            load.lane.outgoing = None
        elif run.is_intact() and not run.error:
            run.detach()
        else:
            return False
        return True

    def source_has_gone(self, lane: Lane) -> None:
        if (chunk := self._loads[lane].sending) is not None:
            chunk.job.stop(UnusableMemoryError("the local memory was freed during the transfer"))

    def _fence(self, *, holds: bool = True) -> None:
        self._fences += 1
        if holds:
            self._held_until = self._fences
        self._signal(Fence(self._next_number, list(self._chunks)))

    def _signal(self, signal: Signal) -> None:
        self._sink.signal(chunks.encode(signal))

    def signalled(self, message: bytes) -> None:
        """Take a message that the peer's spreader gave to its `Sink.signal`."""
        match signal := chunks.decode(message):
            case Landed():
                self._landed(signal)
            case Fence():
                self._landings.fence(signal)
            case Fenced():
                self._fences_answered = min(self._fences_answered + 1, self._fences)
            case _:
                self._opener.signalled(signal)
        self.feed()

    def _landed(self, landed: Landed) -> None:
        """A number that is unknown is of a chunk that was given up meanwhile."""
        for number in landed.refused:
            if (chunk := self._chunks.get(number)) is not None:
                chunk.job.stop(revoked_error())
        now, nbytes = time.monotonic(), 0
        for number in landed.placed:
            if (chunk := self._chunks.get(number)) is None:
                continue
            if chunk is chunk.load.sending and chunk.load.lane.outgoing is not None:
                raise ProtocolError("it confirmed a chunk that had not been sent")
            self._forget(chunk)
            nbytes += chunk.nbytes
            if chunk.load.confirmed(chunk, now):
                self._piece = chunk.load.pace.piece
                self._pace.at_most = max(self._pace.at_most, chunk.load.pace.at_most)
                self._opener.lane_has_served()
            if not (chunk.job.chunks or chunk.job.has_more):
                chunk.job.stop()
        if nbytes:
            self._confirmed_bytes += nbytes
            self._measure(landed.placed, nbytes, now)

    def _measure(self, numbers: list[int], nbytes: int, now: float) -> None:
        seconds, self._busy_since = now - self._busy_since, now
        if min(numbers) < self._measured_from:
            self._width.restart()
        elif self._width.carried(len(numbers), nbytes, seconds):
            self._measured_from = self._next_number

    def sent_in_frames(self, nbytes: int, seconds: float) -> None:
        if not self._width.count and self._width.carried(1, nbytes, seconds):
            self._measured_from = self._next_number

    def awaits(self, lane: Lane) -> bool:
        return lane in self._loads and bool(self._loads[lane].chunks)

    def tick(self) -> None:
        """Drop lanes that hold chunks up. A fence shows whether the peer is just busy."""
        if self._fences_answered < self._fences:
            return
        loads = list(self._loads.values())
        for load in [each for each in loads if each.is_failing(loads)]:
            self._lanes.close(load.lane)
        if any(load.age() > TICK_SECONDS for load in self._loads.values()):
            self._fence(holds=False)

    def lane_closed(self, lane: Lane) -> None:
        if (load := self._loads.pop(lane, None)) is not None and load.chunks:
            self.resets += 1
            for chunk in list(load.chunks.values()):
                self._forget(chunk)
                chunk.job.again.append(chunk.ranges)
                self._turns[chunk.job] = None
            self._fence()
            if load.latency is None and not load.began_late:
                self._opener.failed("a further socket opened, but delivered nothing")
        self.feed()

    def abort(self, error: Error) -> None:
        """Close all lanes, and fail all jobs. It can be repeated."""
        self._opener.close()
        self._lanes.abort()
        self._landings.abort()
        self._turns.clear()
        self._loads.clear()
        self._chunks.clear()
        for job in self._jobs:
            job.error = error
            job.ended.set()
        self._jobs.clear()
