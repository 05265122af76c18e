"""The line of frames waiting for the link.

It is first come, first served. A task has one parcel in it at a time and a parcel is at most one
piece, so tasks take turns, and a large message cannot hold up a small one.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable

from .._base.errors import Error, ProtocolError, fresh
from .._loop import Driver, Flag, Stop, nothing
from .._protocol.flow import Gate
from .._protocol.frames import Part
from .._transports.link import PARTLY, REFUSED, SENT, Link

_WORTH_TRYING = 1 << 14  # on a link that may take only a part, which then has to be retracted
_JOIN_UP_TO = 2048
_MAX_PARTS = 512  # in one call: sendmsg takes 1024
# Frames that no task waits for are answers to the peer. Credits bound them, unless it cheats.
_MAX_UNATTENDED = 1 << 18


class Parcel:
    """Whole frames. `done` is set once the link needs no more turns of the loop to send them."""

    __slots__ = ("done", "error", "parts", "taken")

    def __init__(self, parts: tuple[Part, ...], done: Flag | None = None) -> None:
        self.parts = parts
        self.done = done
        self.taken = False  # by the link, so it will arrive whatever its task does
        self.error: Error | None = None

    def finish(self, error: Error | None = None) -> None:
        self.parts = ()
        self.error = error
        if self.done is not None:
            self.done.set()


class Outbox:
    def __init__(self, driver: Driver, link: Link, overrun: Callable[[Exception], None]) -> None:
        largest = link.max_whole if link.all_or_nothing else -1 if link.deferred else _WORTH_TRYING
        joined = _JOIN_UP_TO if link.all_or_nothing else _WORTH_TRYING
        self.gate = Gate(driver.guard, link.try_send, link.retract, joined, largest)
        self._driver = driver
        self._link = link
        self._overrun = overrun
        self._guard = driver.guard
        # Ordered sets, so that a cancelled parcel leaves in constant time.
        self._waiting: OrderedDict[Parcel, None] = OrderedDict()
        self._settling: OrderedDict[Parcel, int] = OrderedDict()  # with `Link.sends_accepted`
        self._stop_retry: Stop = nothing
        self._refused = False
        self._error: Error | None = None

    def _sent_at_once(self, *parts: Part) -> bool:
        link = self._link
        return self.gate.clear and link.all_or_nothing and link.try_send(*parts) == SENT

    def post(self, frame: bytes, *, last_words: bool = False) -> None:
        """Send a frame in its turn, with nobody waiting for it."""
        if self._sent_at_once(frame) or (self._error is not None and not last_words):
            return
        if len(self._waiting) == _MAX_UNATTENDED:
            overrun = ProtocolError("it keeps asking and does not read the answers")
            self._driver.call_from_thread(lambda: self._overrun(overrun))
        self.add(Parcel((frame,)))
        self.flush()

    def send(self, *parts: Part) -> Awaitable[None]:
        """Send frames and wait until they have gone. However it ends, it is done with `parts`."""
        return self.deliver(Parcel(parts))

    async def drained(self) -> None:
        """Wait until all that was posted has gone."""
        if self._waiting or self._settling:
            await self.send()

    async def deliver(self, parcel: Parcel) -> None:
        """As `send`, for a caller that must know afterwards whether the parcel was `taken`."""
        try:
            if self.gate.turn_is_over():
                await self.end_turn()
            with self._guard:
                if parcel.parts and self._sent_at_once(*parcel.parts):
                    parcel.taken = True
                    return parcel.finish()
            if self._error is not None:
                raise fresh(self._error)
            parcel.done = Flag(self._driver)
            self.add(parcel)
            self.flush()
            await parcel.done.wait()
        except BaseException:
            self.withdraw(parcel)
            raise
        if parcel.error is not None:
            raise fresh(parcel.error)

    async def share_the_loop(self) -> None:
        if self.gate.turn_is_over():
            await self.end_turn()

    async def end_turn(self) -> None:
        try:
            await self._driver.pause()
        finally:
            self.gate.new_turn()  # or a caller with a short timeout would never get past here

    def send_now(self, *parts: Part) -> bool:
        """Send one frame of any size, only if all of it can go at once."""
        link = self._link
        if self._waiting or not link.could_take(sum(map(len, parts))):
            return False
        outcome = link.try_send(*parts)
        if outcome == PARTLY and not link.deferred:
            link.retract()
            return False
        return outcome != REFUSED

    def add(self, parcel: Parcel) -> None:
        self._waiting[parcel] = None
        self.gate.clear = False

    def withdraw(self, parcel: Parcel) -> None:
        """Let go of the parcel's memory. Unless `taken`, it will never be sent."""
        if parcel in self._settling:
            del self._settling[parcel]
            self._link.detach()
        elif parcel in self._waiting:
            del self._waiting[parcel]
            if not self._waiting:
                self._retry()
            elif self._stop_retry is nothing:  # once, however many are being cancelled together
                self._stop_retry = self._driver.call_later(0, self._retry)
        parcel.parts = ()

    def _retry(self) -> None:
        """The link refused what was first in line, and what is first now may be smaller."""
        self._stop_retry()
        self._stop_retry = nothing
        self._refused = False
        self.flush()

    def writable(self) -> None:
        while self._settling:
            parcel, send = next(iter(self._settling.items()))
            if send > self._link.sends_finished:
                break
            del self._settling[parcel]
            parcel.finish()
        self._refused = False
        self.flush()

    def flush(self) -> None:
        # Guarded here, or the clean-up after an interruption would send the same batch again.
        with self._guard:
            while self._waiting and not self._refused:
                self._send_batch()
            self.gate.clear = not self._waiting and self._error is None

    def _send_batch(self) -> None:
        count, parts = self._next_batch()
        # An empty parcel only marks a place in the line.
        outcome = self._link.try_send(*parts) if parts else PARTLY if self._settling else SENT
        self._refused = outcome == REFUSED
        for _ in range(0 if self._refused else count):
            parcel, _ = self._waiting.popitem(last=False)
            parcel.taken = True
            if outcome == SENT:
                parcel.finish()
            else:
                self._settling[parcel] = self._link.sends_accepted

    def _next_batch(self) -> tuple[int, list[Part]]:
        """Neighbours go together, as one system call or work request."""
        count, room = 0, self._link.max_piece
        parts: list[Part] = []
        for parcel in self._waiting:
            room -= sum(map(len, parcel.parts))
            if count and (room < 0 or len(parts) + len(parcel.parts) > _MAX_PARTS):
                break
            count += 1
            parts += parcel.parts
        return count, parts

    def stop(self, error: Error) -> None:
        """Fail every task that waits, and accept only last words."""
        self._error = error
        self.gate.clear = False
        self._link.detach()
        for parcel in (*self._settling, *self._waiting):
            if parcel.done is not None:
                parcel.finish(error)
        self._settling.clear()
        self._waiting = OrderedDict.fromkeys(each for each in self._waiting if each.done is None)

    def clear(self) -> None:
        self._waiting.clear()
        self._stop_retry()
