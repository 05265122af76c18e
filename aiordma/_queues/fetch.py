"""The receiver's side of a reference: reading a message's large parts from the sender's memory."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from .._base.errors import Error
from .._base.interruptions import raise_if_from_signal
from .._loop import Flag
from .._memory import Loan
from .._memory.spans import Spans
from .._memory.steps import at_once
from .._protocol.announcement import Announcement
from .._session.mover import move
from .._session.session import Session
from .._transports.direct import Started, Target


def fetch(
    session: Session,
    said: Announcement,
    local: Loan,
    prepare: Callable[[], Awaitable[object]] | None = None,
) -> Started:
    """Start on it. An offset in `local` is one in the message. `prepare` is awaited first."""
    direct, target, spans = session.link.direct, Target(said.key), Spans()
    assert direct is not None
    for start, end in said.ranges:
        spans.add(start, spans.total, end - start)
    if direct.uses_a_card and local.own_pins:
        at_once(local.narrowing(spans))
    if direct.uses_a_card and local.gpu is None and prepare is None:
        return direct.start(target, local, spans, False)
    return _InTask(session, target, local, spans, prepare)


class _Declined(Error):
    """The link cannot reach the sender's memory after all."""


class _InTask:
    """A `Started` for a fetch that needs this side's loop. It is also the `Carrier` of that."""

    def __init__(
        self,
        session: Session,
        target: Target,
        local: Loan,
        spans: Spans,
        prepare: Callable[[], Awaitable[object]] | None,
    ) -> None:
        self.error: Error | None = None
        self.is_idle = False
        self.is_declined = True  # until it has succeeded
        self.on_idle: Callable[[], object] | None = None
        self._session = session
        self._target = target
        self._idle = Flag(session.driver)
        self._is_stopped = False

        async def run() -> None:
            try:
                with suppress(Error):  # pieces will serve instead, or meet the fault again
                    if prepare is not None and not self._is_stopped:
                        await prepare()
                    if not self._is_stopped and local.is_intact():
                        await move(session, self, local, spans, write=False)
                        self.is_declined = False
            except RuntimeError as error:  # CUDA's
                raise_if_from_signal(error)
            finally:
                self.is_idle = True
                self._idle.set()
                if self.on_idle is not None:
                    self.on_idle()

        self._cancel = session.driver.spawn(run)

    def stop(self) -> None:
        self._is_stopped = True
        self._cancel()

    async def until_idle(self) -> None:
        await self._idle.wait()

    async def directly(self, local: Loan, spans: Spans) -> bool:
        direct = self._session.link.direct
        return direct is not None and await direct.transfer(self._target, local, spans, write=False)

    async def in_frames(self, local: Loan, spans: Spans) -> None:
        raise _Declined
