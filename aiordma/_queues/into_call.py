"""One call of `recv(into=...)`.

A large message that begins while the call waits, and fits, is *placed*: its bytes arrive in `into`.
Any other is copied there from the inbox. Either way the message stays first in the queue until all
of it is in `into`, so a call that ends early takes nothing. Meanwhile the call *holds* the queue,
and other calls wait.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import anyio

from .._base.errors import EndOfQueue, Error, MessageError, QueueEmpty
from .._base.interruptions import raise_if_from_signal
from .._loop import Stop, despite_cancellation, nothing, within
from .._memory import Loan, borrow, copying
from .._memory.copying import STEP, STEPS_PER_SLICE
from .._protocol.frames import LOST, MSGPACK, NUMBER, RAW, WITH_ARRAYS
from .._session.session import Session
from .codec import Codec
from .decoder import body_of
from .incoming import Incoming
from .into import Clash, Fit, Into, Place
from .placement import Placement, lay_out
from .receiver import Receiver

_AT_ONCE = STEPS_PER_SLICE * STEP
_ABANDONED = "`into` has part of a message that the peer gave up sending"


class Timeout(NamedTuple):
    """Bounds the wait for the first byte. Only a stall ends a call whose memory is partly new."""

    seconds: float
    when_stalled: Callable[[Callable[[], object]], Stop]


class _Placed(NamedTuple):
    message: Incoming
    placement: Placement
    fit: Fit
    repeats: list[Place]  # which have the same bytes as another place, and are copied from that


class IntoCall:
    """`Queue.recv` awaits `run`. The `Assembler` calls `place`."""

    def __init__(self, session: Session, receiver: Receiver, codec: Codec, into: Into) -> None:
        self._session = session
        self._receiver = receiver
        self._flow = receiver.flow
        self._codec = codec
        self._into = into
        self._holds = False
        self._placed: _Placed | None = None
        self._has_stray_bytes = False  # of a message that was placed, and then abandoned
        self._give_up: Callable[[], object] = nothing  # once its timeout has passed

    async def run(self, timeout: Timeout | None = None) -> Any:
        """Raises `QueueEmpty` for the timeout, since a `TimeoutError` counts as an interruption."""
        session, receiver = self._session, self._receiver
        if self._into.is_on_gpu:
            await self._into.settled()
        with session.guard:
            try:
                receiver.assembler.add_call(self)
                await session.time_slice.yield_if_over()
                if self._must_wait():
                    await (self._wait() if timeout is None else self._wait_within(timeout))
                receiver.assembler.calls.pop(self, None)  # or it could be given a second message
                self._hold()
                fit = await (self._finish_placed() if self._placed else self._copy_oldest())
                receiver.check()  # it may have been closed meanwhile
                self._flow.drop_oldest()
                self.drop_placement()
            except BaseException as error:
                receiver.remove_call(self)  # first, or another message might be placed
                session.guard.notice(error)
                await self._keep_message(may_wait=not isinstance(error, GeneratorExit))
                if isinstance(error, EndOfQueue):  # so a message that was placed will never end
                    self._abandoned()
                if self._has_stray_bytes and isinstance(error, EndOfQueue | MessageError):
                    raise MessageError(f"{_ABANDONED}; and then {error}") from None
                raise
            finally:
                receiver.remove_call(self)
                self.drop_placement()
        return fit.message()

    def _must_wait(self) -> bool:
        if self._placed is not None:
            return not (self._placed.message.is_committed and self._flow.unread)
        return not self._flow.unread or self._flow.is_held

    async def _wait(self) -> None:
        while self._must_wait():
            self._receiver.put_last(self)
            await self._receiver.wait()
            self._session.time_slice.restart()

    async def _wait_within(self, timeout: Timeout) -> None:
        """Only the wait is ever cancelled, and not the copy that follows it."""
        scope = anyio.CancelScope()

        def give_up() -> None:
            self._receiver.remove_call(self)  # now, or a message could begin before the task runs
            scope.cancel()

        def passed() -> None:
            self._give_up = give_up
            if self._placed or self._has_stray_bytes:
                stops.append(timeout.when_stalled(give_up))
            else:
                give_up()

        stops = [self._session.driver.call_later(max(timeout.seconds, 0), passed)]
        try:
            await within(scope, self._wait)
        finally:
            self._give_up = nothing
            while stops:
                stops.pop()()
        if not self._must_wait():
            return
        if self._placed:
            raise QueueEmpty(
                "the peer stalled in the middle of a message, so `into` is partly new; "
                "the next `recv` goes on with that message"
            )
        late = f"no message came within the timeout ({timeout.seconds:g} s)"
        raise QueueEmpty(f"{_ABANDONED}; and then {late}" if self._has_stray_bytes else late)

    def _hold(self) -> None:
        self._holds = True
        self._receiver.hold()

    def place(self, message: Incoming) -> bool:
        encoding, size, tail = message.encoding, message.size, message.said.shapes
        try:
            if encoding == RAW and not tail:
                fit = self._into.fit_bytes(size)
            elif encoding == WITH_ARRAYS and NUMBER.size <= len(tail) <= size:
                fit = self._into.fit_arrays(bytearray(tail[: -NUMBER.size]), size - len(tail))
            else:
                return False
            if fit.clashes or (layout := lay_out(fit.places, size, tail)) is None:
                return False
            placement = Placement(layout[0])
        except Error:
            return False  # the call will meet it again, once the message is in the inbox
        self._placed = _Placed(message, placement, fit, layout[1])
        if not placement.loan.is_intact():
            self.drop_placement()
            return False
        self._hold()
        self._into.tell_autograd()
        message.on_dropped = self._abandoned
        message.use(placement)
        return True

    def _abandoned(self) -> None:
        self._has_stray_bytes |= self._placed is not None and self._placed.placement.has_written
        self.drop_placement()
        if not self._has_stray_bytes:
            self._give_up()

    def drop_placement(self) -> None:
        """Let go of it, if there is one, and of the queue."""
        self._close_placement()
        if self._holds:
            self._holds = False
            self._receiver.release()

    def _close_placement(self) -> None:
        if self._placed is not None:
            self._placed.message.on_dropped = None
            self._into.tell_autograd()
            self._placed.placement.close()
            self._placed = None

    async def _finish_placed(self) -> Fit:
        assert self._placed is not None
        _, placement, fit, repeats = self._placed
        placement.finish_writing()
        if placement.is_lost:
            self._close_placement()
            return await self._copy_oldest()  # which finds it lost
        if repeats:
            with borrow([place.view for place in repeats], True) as loan:
                ranges = ((place.offset, place.offset + len(place.view)) for place in repeats)
                await self._fill(loan, placement.contents(ranges))
        return fit

    async def _copy_oldest(self) -> Fit:
        encoding, payload = self._flow.oldest()
        if encoding == LOST:
            self._flow.drop_oldest()
            self._codec.decode(LOST, payload)  # which says so
        return await self.copy(encoding, payload)

    async def copy(self, encoding: int, payload: Any) -> Fit:
        fit, view = self._fit(encoding, payload)
        for clash in fit.clashes:
            await self._require_equal(view, clash)
        if not self._into.is_on_gpu and sum([len(p.view) for p in fit.places]) <= _AT_ONCE:
            self._into.fill_at_once(fit.places, view)
            return fit
        ranges = ((place.offset, place.offset + len(place.view)) for place in fit.places)
        steps = (
            view[at : min(at + STEP, end)]
            for start, end in ranges
            for at in range(start, end, STEP)
        )
        with borrow([place.view for place in fit.places], True) as loan:
            copying.require_intact(loan)
            self._into.tell_autograd()
            try:
                await self._fill(loan, steps)
            finally:
                self._into.tell_autograd()
            if loan.gpu:
                self._session.gpu_path = "staged"
        return fit

    async def _fill(self, loan: Loan, sources: Iterable[memoryview]) -> None:
        """All of the message is here, so a cancellation waits, and leaves no memory half new."""
        postponed: list[BaseException] = []

        async def pause() -> None:
            try:
                await despite_cancellation(self._session.driver.pause)
            except asyncio.CancelledError as error:  # a scope's is held off, and not raised
                postponed[:] = [error]

        await copying.fill(loan, sources, pause)
        if postponed:
            raise postponed.pop()

    def _fit(self, encoding: int, payload: Any) -> tuple[Fit, memoryview]:
        into = self._into
        if encoding == MSGPACK and not self._codec.is_for_bytes:
            return into.fit_arrays(bytearray(payload), 0), memoryview(b"")
        try:
            item = self._codec.decode(MSGPACK, payload) if encoding == MSGPACK else payload
            if encoding == MSGPACK and type(item) not in (bytes, bytearray, memoryview):
                raise ValueError(f"it is {type(item).__name__}, and not bytes")
            view = memoryview(item)
            body = body_of(view) if encoding == WITH_ARRAYS else None
        except ValueError as error:
            raise_if_from_signal(error)
            raise into.misfit(str(error)) from None
        if body is None:
            return into.fit_bytes(len(view)), view
        return into.fit_arrays(bytearray(view[body]), body.start), view

    async def _require_equal(self, view: memoryview, clash: Clash) -> None:
        first, second = view[clash.first :][: clash.nbytes], view[clash.second :][: clash.nbytes]
        for start in range(0, clash.nbytes, STEP):
            if bytes(first[start : start + STEP]) != bytes(second[start : start + STEP]):
                raise self._into.misfit(clash.cause)
            await self._session.time_slice.yield_if_over()

    async def _keep_message(self, *, may_wait: bool) -> None:
        """The call is ending without its message. If that was placed, move it out of `into`."""
        if self._placed is None:
            return
        message = self._placed.message
        message.on_dropped = None
        may_wait &= self._session.driver.failure is None  # or else the link has stopped it all
        fetching = message.stop_fetching()
        steps = message.move_out(self._placed.placement, self._receiver.assembler.peers_id)

        async def move() -> None:
            if fetching is not None and may_wait:
                await fetching.until_idle()
            try:
                for count, _ in enumerate(steps, 1):
                    if may_wait and not count % STEPS_PER_SLICE:
                        await self._session.driver.pause()
            except (Error, OSError) as error:  # its memory has gone, or there is no other
                raise_if_from_signal(error)

        await (despite_cancellation(move) if may_wait else move())
