"""Letting the peer's card write one message into the memory of a waiting `recv`."""

from collections.abc import Callable
from contextlib import suppress

from .._base.errors import BrokenError
from .._protocol.frames import Kind, pack
from .._protocol.prefaces import MAX_PREFACE, prefaced
from .._session.requests import OWN_MEMORY
from .._session.session import Session
from .._transports.direct import DirectAccess
from .placement import Placement


class OwnKey:
    """Pins the memory, answers the message's BEGIN with its key, and later takes that back.

    Args:
        use_a_block: Called if the memory cannot be pinned. It must then answer the BEGIN.
    """

    def __init__(
        self,
        session: Session,
        direct: DirectAccess,
        placement: Placement,
        request: int,
        use_a_block: Callable[[], object],
    ) -> None:
        self.is_pinning = True
        self._is_out = False
        self._session = session
        self._direct = direct
        self._placement = placement
        self._request = request
        self._use_a_block = use_a_block
        self._stop = session.driver.spawn(self._send)

    async def _send(self) -> None:
        loan = self._placement.loan
        with suppress(BrokenError):  # the connection has ended
            if self.is_pinning:
                await self._direct.pin(loan)
        if not self.is_pinning:
            return
        key = self._direct.export(loan, 0) if loan.is_intact() else b""
        if not 0 < len(key) <= MAX_PREFACE:
            self._use_a_block()
            return
        self.is_pinning, self._is_out = False, True
        self._placement.all_may_be_written(by_card=True)
        for run in prefaced(key, pack(Kind.REPLY, self._request, flag=OWN_MEMORY)):
            self._session.outbox.post(run)

    def stop_pinning(self) -> None:
        self.is_pinning = False
        self._stop()

    def take_back(self, *, by_force: bool) -> None:
        """With `by_force`, the card no longer writes when it returns, whatever the peer is doing.

        The peer gets new lanes only by frames that follow this one, and so knows by then not to
        post the write again. It sends what is left as pieces.
        """
        if self.is_pinning or self._is_out:
            self._session.outbox.post(pack(Kind.REPLY, self._request))
        if self._is_out and by_force:
            self._direct.withdraw(0, force=True)
        self._is_out = False
        self.stop_pinning()
