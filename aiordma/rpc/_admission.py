"""Holding a service to `max_calls`, and taking places back from peers that have stalled."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import anyio

import aiordma

from .._connection import addons
from .._connection.stalls import when_stalled
from .._loop import Stop, nothing
from ._errors import Unavailable

# Marks a wait that only the peer can end. The function gives the error to raise if the place is
# taken meanwhile. With None, the wait goes on without a place.
Waiting = Callable[[Callable[[], Exception] | None], AbstractContextManager[object]]


def unlimited(_: object) -> AbstractContextManager[object]:
    """The `Waiting` of a service with no `max_calls`."""
    return nullcontext()


class Admission:
    """The places of a service, over all its connections. Streams are counted apart.

    A stalled peer keeps its places until another call needs one, since it may only be busy.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._calls: set[Place] = set()
        self._streams: set[Place] = set()
        self.suspects: set[PeerWatch] = set()  # that have stalled during their present waits

    def admit(self, peer: "PeerWatch", *, is_stream: bool) -> "Place":
        taken = self._streams if is_stream else self._calls
        if len(taken) >= self._most and not any(p.give_up_one(taken) for p in tuple(self.suspects)):
            raise Unavailable(f"it is at max_calls ({self._most})")
        return Place(taken, peer)


class Place:
    """One call's or stream's, until it is released or lost."""

    def __init__(self, taken: set["Place"], peer: "PeerWatch") -> None:
        self._taken = taken
        self._peer = peer
        taken.add(self)

    @property
    def is_held(self) -> bool:
        return self in self._taken

    def release(self) -> None:
        self._taken.discard(self)

    @contextmanager
    def waiting(self, if_lost: Callable[[], Exception] | None) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._peer.begin(self, nothing if if_lost is None else scope.cancel)
            try:
                yield
            finally:
                self._peer.end(self)
        if if_lost is not None and not self.is_held:
            raise if_lost()


class PeerWatch:
    """Watches one connection for a stall, while any of its calls waits for the peer."""

    def __init__(self, conn: aiordma.Connection, admission: Admission) -> None:
        self.admission = admission
        self._conn = conn
        self._waits: dict[Place, Callable[[], object]] = {}
        self._stop: Stop = nothing
        self._stalled_until = 0.0

    def begin(self, place: Place, on_loss: Callable[[], object]) -> None:
        if not self._waits:
            self._watch()
        self._waits[place] = on_loss

    def end(self, place: Place) -> None:
        del self._waits[place]
        if not self._waits:
            self._stop()
        if not self._waits or place.is_held:  # a wait that ends by itself shows that bytes move
            self.admission.suspects.discard(self)

    def give_up_one(self, taken: set[Place]) -> bool:
        """Free a place among `taken`, if the peer is stalled. Any loop may ask."""
        if time.monotonic() < self._stalled_until:
            for place, on_loss in tuple(self._waits.items()):
                if place in taken:
                    place.release()
                    addons.driver_of(self._conn).call_in_loop(on_loss)
                    return True
        return False

    def _watch(self) -> None:
        seconds = addons.config_of(self._conn).peer_timeout

        def stalled() -> None:
            # The verdict lasts until the next is due, which comes only if still nothing has moved.
            self._stalled_until = time.monotonic() + 1.5 * seconds
            self.admission.suspects.add(self)
            self._watch()

        self._stop = when_stalled(self._conn, seconds, stalled)
