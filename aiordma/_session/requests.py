"""Frames that the peer answers with a REPLY."""

import itertools
from collections.abc import Callable

from .._base.errors import Error, ProtocolError, fresh
from .._loop import Driver, Flag
from .._protocol.frames import Frame

# The flag of a REPLY. The last says that what a BEGIN referred to must be sent as bytes.
DONE, REVOKED, DECLINED = range(3)

Outcome = Frame | Error


class Request:
    """One question to the peer. Its outcome is the answer, or the error that ended the wait."""

    id: int

    def __init__(self, settled: Flag, on_settled: Callable[[], object] | None) -> None:
        self.settled = settled
        self.outcome: Outcome | None = None
        self._on_settled = on_settled

    def settle(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.settled.set()
        if self._on_settled is not None:
            self._on_settled()

    async def reply(self) -> Frame:
        await self.settled.wait()
        if isinstance(self.outcome, Error):
            raise fresh(self.outcome)
        assert self.outcome is not None
        return self.outcome


class Requests:
    """Numbers a connection's requests, for its grants, transfers and large messages.

    Each is settled once, by its REPLY or by the end of the connection, even if nobody waits for it.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._ids = itertools.count(1)
        self._pending: dict[int, Callable[[Outcome], object]] = {}
        self._error: Error | None = None

    def new(self, on_settled: Callable[[], object] | None = None) -> Request:
        request = Request(Flag(self._driver), on_settled)
        request.id = self.expect(request.settle)
        return request

    def expect(self, settle: Callable[[Outcome], object]) -> int:
        """The number for a request whose outcome goes to a callback, with no task waiting."""
        id = next(self._ids)
        if self._error is None:
            self._pending[id] = settle
        else:
            settle(self._error)
        return id

    def forget(self, never_sent: int) -> None:
        self._pending.pop(never_sent, None)

    def replied(self, frame: Frame) -> None:
        if (settle := self._pending.pop(frame.id, None)) is not None:
            settle(frame)
        elif self._error is None:
            raise ProtocolError("it answered a question that was not asked")

    def stop(self, error: Error) -> None:
        self._error = error
        while self._pending:
            self._pending.popitem()[1](error)
