"""The receiver's side of a reference: reading a message's large parts from the sender's memory."""

from collections.abc import Callable
from typing import Any

from .._base.errors import Error, TransferError
from .._base.interruptions import raise_if_from_signal
from .._loop import Flag
from .._memory import Loan
from .._memory.spans import Spans
from .._memory.steps import at_once
from .._protocol.announcement import Announcement
from .._session.mover import move
from .._session.session import Session
from .._transports.direct import References, Started, Target


class _Offered:
    """The `Target` of a message's large parts."""

    def __init__(self, key: bytes) -> None:
        self.key = key
        self.serial = 0
        self.revoked = False
        self.resolved: Any = None


def fetch(session: Session, said: Announcement, local: Loan) -> Started:
    """Start on it. An offset in `local` is one in the message."""
    direct, target, spans = session.references, _Offered(said.key), Spans()
    assert direct is not None
    for start, end in said.ranges:
        spans.add(start, spans.total, end - start)
    if direct.uses_a_card and local.own_pins:
        at_once(local.narrowing(spans))
    if direct.uses_a_card and local.gpu is None:
        return direct.start(target, local, spans, False)
    return _InTask(session, direct, target, local, spans)


class _InTask:
    """A `Started` for a fetch that needs this side's loop. It is also the `Carrier` of that."""

    error: Error | None = None
    is_idle = _is_stopped = False
    is_declined = True  # until it has succeeded
    on_idle: Callable[[], object] | None = None

    def __init__(
        self, session: Session, direct: References, target: Target, local: Loan, spans: Spans
    ) -> None:
        async def run() -> None:
            try:
                if not self._is_stopped and local.is_intact():
                    await move(session, self, local, spans, write=False)
                    self.is_declined = False
            except (Error, RuntimeError) as error:  # pieces will serve, or meet the fault again
                raise_if_from_signal(error)
            finally:
                self.is_idle = True
                self._idle.set()
                if self.on_idle is not None:
                    self.on_idle()

        self._direct, self._target, self._idle = direct, target, Flag(session.driver)
        self._cancel = session.driver.spawn(run)

    def stop(self) -> None:
        self._is_stopped = True
        self._cancel()

    async def until_idle(self) -> None:
        await self._idle.wait()

    async def directly(self, local: Loan, spans: Spans) -> bool:
        return await self._direct.transfer(self._target, local, spans, write=False)

    async def in_frames(self, local: Loan, spans: Spans) -> None:
        raise TransferError("the sender's memory cannot be reached")
