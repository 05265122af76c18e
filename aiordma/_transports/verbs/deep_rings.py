"""When a direction of a connection gets a deep ring for its frames, and when it gives that up.

The sender decides. Once it is busy it pins a twin of the ring and says `Grow`, and the receiver
pins the ring and answers `Grown`. Once it is idle it says `Shrink`, and both unpin. Either side may
do without, at no cost but speed. Moving the channel drops both directions' rings, at any step.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from mmap import PAGESIZE

from ..._base.errors import ProtocolError
from ..._base.raw import map_shared
from ..._loop import Driver, Stop, call_off_loop, nothing
from ..._rdma import memlock, regions
from ..._rdma.device import OpenDevice, event_lock
from .channel import RING_ACCESS, pin_now
from .pipe import Pipe
from .rail import Grow, Grown, Rail, RingSignal, Shrink

_LARGEST = 4 << 20
_SMALLEST = 256 << 10
_WIRE_SECONDS = 350e-6  # that a ring holds: a few wake-ups' worth, and little to wait behind
_SOFTWARE_SIZE = 1 << 20  # for a device that has no rate
_DEVICE_BYTES = 128 << 20
_PERIOD = 1.0  # seconds
_BUSY_BYTES = 256 << 10  # in a period


class _Ring:
    """One end's pinned memory. Making it blocks, and raises `OSError` if there is none to spare."""

    def __init__(self, device: OpenDevice, most: int, access: int) -> None:
        limit = memlock.limit()
        budget = _DEVICE_BYTES if limit is None else min(_DEVICE_BYTES, limit // 16)
        self._rings = device.deep_rings
        with event_lock():
            # An eighth of what is left, so that a crowd gets smaller rings before any gets none.
            size = min(most, (budget - sum(self._rings.values())) // 8) // PAGESIZE * PAGESIZE
            if size < _SMALLEST or not memlock.can_spare(size):
                raise OSError("there is no locked memory to spare")
            self._rings[self] = self.size = size
        try:
            self.memory = map_shared(size)
            self.region = pin_now(device, self.memory, access)
        except OSError:
            self._forget()
            raise

    def _forget(self) -> bool:
        with event_lock():
            return self._rings.pop(self, None) is not None

    def close(self) -> None:
        if self._forget():
            self.region.close()


def _size_for(rail: Rail) -> int:
    return min(int(rail.speed * _WIRE_SECONDS), _LARGEST) if rail.speed else _SOFTWARE_SIZE


class DeepRings:
    """Both directions' deep rings, for as long as a `VerbsLink`'s channel stays on one queue pair.

    `moves` is how often the channel has moved before. Nothing is timed while there is no outgoing
    ring. `close` it only once the queue pair is destroyed.
    """

    def __init__(
        self,
        driver: Driver,
        pipe: Pipe,
        rail: Rail,
        moves: int,
        signal: Callable[[RingSignal], object],
        resized: Callable[[], object],
    ) -> None:
        self._driver = driver
        self._pipe = pipe
        self._rail = rail
        self._moves = moves
        self._signal = signal
        self._resized = resized
        self._pinning = threading.Lock()
        self._rings: set[_Ring] = set()  # from the moment that a thread has made them
        self._outgoing: _Ring | None = None
        self._incoming: _Ring | None = None
        self._awaits_answer = self._owes_answer = self._closed = False
        self._stop_timer: Stop = nothing
        if _size_for(rail) >= _SMALLEST:
            self._watch()

    @property
    def pinned_bytes(self) -> int:
        return sum(ring.size for ring in list(self._rings))

    def signalled(self, signal: RingSignal) -> None:
        match signal:
            case _ if signal.moves != self._moves or self._closed:
                pass
            case Grow() if not (self._incoming or self._owes_answer):
                self._owes_answer = True
                self._pin(signal.size, RING_ACCESS, self._answer)
            case Grown() if self._awaits_answer:
                self._awaits_answer = False
                self._answered(signal)
            case Shrink() if self._incoming:
                self._pipe.receive_deep(None)
                self._unpin(self._incoming)
                self._incoming = None
            case _:
                raise ProtocolError("it resized a ring out of turn")

    def _pin(self, most: int, access: int, done: Callable[[_Ring | None], None]) -> None:
        def pin() -> _Ring | None:
            with self._pinning:
                if self._closed:
                    return None
                self._rings.add(ring := _Ring(self._rail.device, size, access))
                if self._closed:
                    self._unpin(ring)
                return ring

        def pinned(ring: _Ring | Exception | None) -> None:
            if not (self._closed or self._pipe.closed):
                done(ring if isinstance(ring, _Ring) else None)

        size = min(most, _size_for(self._rail))
        call_off_loop(self._driver, pin, pinned)

    def _unpin(self, ring: _Ring) -> None:
        ring.close()
        self._rings.discard(ring)

    def _answer(self, ring: _Ring | None) -> None:
        self._incoming, self._owes_answer = ring, False
        if ring is None:
            self._signal(Grown(self._moves))
        else:
            self._pipe.receive_deep(ring.memory)
            self._signal(Grown(self._moves, ring.size, ring.memory._address, ring.region.rkey))

    # The sender's steps, in order.

    def _watch(self, since: float = -_PERIOD) -> None:
        self._pipe.after_bulk(_BUSY_BYTES, partial(self._grow_if_busy, since))

    def _grow_if_busy(self, since: float) -> None:
        if self._closed or self._pipe.closed:
            return
        if (now := time.monotonic()) - since > _PERIOD:
            self._watch(now)
        else:
            self._pin(_LARGEST, 0, self._ask)

    def _ask(self, twin: _Ring | None) -> None:
        if twin is None:
            return self._do_without()
        self._outgoing, self._awaits_answer = twin, True
        self._signal(Grow(self._moves, twin.size))

    def _answered(self, answer: Grown) -> None:
        if not answer.size:
            return self._do_without()
        twin = self._outgoing
        if twin is None or not _SMALLEST <= answer.size <= twin.size:
            raise ProtocolError("it gave a ring of a size that was not asked for")
        self._pipe.send_deep(
            twin.memory, twin.region.lkey, answer.address, answer.rkey, answer.size
        )
        self._resized()
        self._shrink_if_idle(-_BUSY_BYTES)

    def _do_without(self) -> None:
        """For a period. Trying again at once would keep both sides pinning in vain."""
        self._unpin_outgoing()
        self._stop_timer = self._driver.call_later(_PERIOD, self._watch)

    def _shrink_if_idle(self, before: int) -> None:
        if self._pipe.closed:
            return
        if (sent := self._pipe.bulk_bytes) - before >= _BUSY_BYTES:
            self._stop_timer = self._driver.call_later(_PERIOD, partial(self._shrink_if_idle, sent))
        else:
            self._pipe.leave_deep(self._shrunk)
            self._resized()
            self._signal(Shrink(self._moves))

    def _shrunk(self) -> None:
        self._unpin_outgoing()
        self._watch()

    def _unpin_outgoing(self) -> None:
        if self._outgoing:
            self._unpin(self._outgoing)
        self._outgoing = None

    def close(self) -> None:
        self._closed = True
        self._stop_timer()
        self._outgoing = self._incoming = None
        for ring in list(self._rings):
            self._unpin(ring)

    def finish_unpinning(self) -> None:
        """After `close`, block until nothing is left pinned, even by a thread that was at it."""
        with self._pinning:
            regions.finish_unpinning()
