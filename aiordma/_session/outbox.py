"""The frames that wait for room on a connection's link."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Protocol

from .._base.errors import Error, ProtocolError, fresh
from .._base.time_slice import TimeSlice
from .._loop import Driver, Flag, Stop, nothing
from .._protocol.frames import Part
from .._protocol.outflow import FastPath
from .._transports.link import PARTLY, REFUSED, SENT, Link

_MAX_PARTS = 512  # in one call: sendmsg takes 1,024
# Frames that no task waits for are answers to the peer. Credit bounds them, unless the peer lies.
_MAX_POSTED = 1 << 18


class Frames(Protocol):
    """Whole frames for the link. `done` is set once they will leave even if the loop stops."""

    parts: tuple[Part, ...]
    taken: bool  # by the link, so they will arrive even if their task is cancelled

    @property
    def done(self) -> Flag | None: ...
    def finish(self, error: Error | None = None) -> None: ...


class PendingFrames:
    """The plain kind of `Frames`."""

    __slots__ = ("done", "error", "parts", "taken")

    def __init__(self, parts: tuple[Part, ...], done: Flag | None = None) -> None:
        self.parts = parts
        self.done = done
        self.taken = False
        self.error: Error | None = None

    def finish(self, error: Error | None = None) -> None:
        self.parts = ()
        self.error = error
        if self.done is not None:
            self.done.set()


class Outbox:
    """Sends frames in the order that it was given them, as the link finds room.

    All of a connection's frames go through it, except that messages take `fast_path` while nothing
    waits here. A task has at most one piece waiting at a time, so tasks take turns, and a large
    message cannot hold up a small one.
    """

    def __init__(
        self,
        driver: Driver,
        link: Link,
        time_slice: TimeSlice,
        on_overrun: Callable[[Exception], None],
    ) -> None:
        self.fast_path = FastPath(driver.guard, link)
        self.sent_at_once = self.fast_path.sent_at_once
        self._driver = driver
        self._guard = driver.guard
        self._link = link
        self._try_send = link.try_send_paced or link.try_send
        self._time_slice = time_slice
        self._on_overrun = on_overrun
        # Ordered dicts, so that a cancelled entry leaves in constant time.
        self._waiting: OrderedDict[Frames, None] = OrderedDict()
        # Each with the link's number for the send that took it.
        self._partly_sent: OrderedDict[Frames, int] = OrderedDict()
        self._link_is_full = False
        self._stop_retry: Stop = nothing
        self._error: Error | None = None

    def post(self, frame: bytes, *, closing: bool = False) -> None:
        """Send a frame that nobody waits for. After `stop`, only a `closing` one is accepted."""
        if (outcome := self.fast_path.offer(frame)) == SENT or (self._error and not closing):
            return
        if len(self._waiting) == _MAX_POSTED:
            overrun = ProtocolError("it keeps asking and does not read the answers")
            self._driver.call_from_thread(lambda: self._on_overrun(overrun))
        frames = PendingFrames((frame,))
        if outcome == PARTLY:
            self._taken(frames, outcome)
        else:
            self.add(frames)
            self.flush()

    def send(self, *parts: Part) -> Awaitable[None]:
        """Send frames and wait until they have gone. However it ends, it is done with `parts`."""
        return self.deliver(PendingFrames(parts))

    async def drained(self) -> None:
        """Wait until all that was posted has gone."""
        if self._waiting or self._partly_sent:
            await self.send()

    async def deliver(self, frames: PendingFrames) -> None:
        """As `send`, for a caller that must know afterwards whether the frames were `taken`."""
        try:
            if self._time_slice.is_over():
                await self._time_slice.yield_now()
            if frames.parts and self._offer(frames) and frames not in self._partly_sent:
                return
            if self._error is not None:
                raise fresh(self._error)
            frames.done = Flag(self._driver)
            if not frames.taken:
                self.add(frames)
                self.flush()
            await frames.done.wait()
        except BaseException:
            self.withdraw(frames)
            raise
        if frames.error is not None:
            raise fresh(frames.error)

    def _offer(self, frames: PendingFrames) -> bool:
        """Give them straight to the link, unless others wait. Returns whether it took them."""
        if self.fast_path.is_open:
            with self._guard:
                if (outcome := self._try_send(*frames.parts)) != REFUSED:
                    self._taken(frames, outcome)
        return frames.taken

    def _taken(self, frames: Frames, outcome: int) -> None:
        frames.taken = True
        if outcome == SENT:
            frames.finish()
        else:
            self._partly_sent[frames] = self._link.sends_accepted

    def add(self, frames: Frames) -> None:
        """Append them, and leave `flush` to the caller, so that several can go as one batch."""
        self._waiting[frames] = None
        self.fast_path.set_open(False)

    def withdraw(self, frames: Frames) -> None:
        """Let go of their memory. Unless they were `taken`, they will never be sent."""
        if frames in self._partly_sent:
            del self._partly_sent[frames]
            self._link.detach()
        elif frames in self._waiting:
            del self._waiting[frames]
            if not self._waiting:
                self._retry()
            elif self._stop_retry is nothing:  # once, however many are being cancelled together
                self._stop_retry = self._driver.call_later(0, self._retry)
        frames.parts = ()

    def _retry(self) -> None:
        """The link had no room for what was first, but what is first now may be smaller."""
        self._stop_retry()
        self._stop_retry = nothing
        self._link_is_full = False
        self.flush()

    def writable(self) -> None:
        """The link has finished some partial sends, or has room again."""
        while self._partly_sent:
            frames, send = next(iter(self._partly_sent.items()))
            if send > self._link.sends_finished:
                break
            del self._partly_sent[frames]
            frames.finish()
        self._link_is_full = False
        self.flush()

    def flush(self) -> None:
        # Guarded here, or the clean-up after an interruption would send the same batch again.
        with self._guard:
            while self._waiting and not self._link_is_full:
                self._send_batch()
            self.fast_path.set_open(not self._waiting and self._error is None)

    def _send_batch(self) -> None:
        count, parts = self._next_batch()
        # An entry with no parts is from `drained`, and is done when those ahead of it are.
        outcome = self._try_send(*parts) if parts else PARTLY if self._partly_sent else SENT
        self._link_is_full = outcome == REFUSED
        for _ in range(0 if self._link_is_full else count):
            self._taken(self._waiting.popitem(last=False)[0], outcome)

    def _next_batch(self) -> tuple[int, list[Part]]:
        """Neighbours go together, as one system call or work request."""
        count, room = 0, self._link.max_piece
        parts: list[Part] = []
        for frames in self._waiting:
            room -= sum(map(len, frames.parts))
            if count and (room < 0 or len(parts) + len(frames.parts) > _MAX_PARTS):
                break
            count += 1
            parts += frames.parts
        return count, parts

    def stop(self, error: Error) -> None:
        """Fail every task that waits. Frames that were posted still go, and so do closing ones."""
        self._error = error
        self.fast_path.set_open(False)
        self._link.detach()
        for frames in (*self._partly_sent, *self._waiting):
            if frames.done is not None:
                frames.finish(error)
        self._partly_sent.clear()
        self._waiting = OrderedDict.fromkeys(each for each in self._waiting if each.done is None)

    def clear(self) -> None:
        self._waiting.clear()
        self._stop_retry()
