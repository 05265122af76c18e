"""The sender's side of a reference: lending a message's large parts, for the peer to fetch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._base.errors import Error, MessageError, UnusableMemoryError
from .._base.interruptions import raise_if_from_signal
from .._loop import Stop, nothing
from .._memory import Loan
from .._memory.gpu import GpuMemory, GpuParts
from .._memory.pins import gpu_route
from .._memory.views import flat_view
from .._protocol.announcement import Range
from .._protocol.prefaces import MAX_PREFACE
from .._session.session import Session
from .._transports.direct import References

LEAST_LENT = 256 << 10  # a smaller message is copied in less time than it takes to ask
_LEAST_PART = 64 << 10  # a smaller part is quicker to copy than to pin


class Reference:
    """Once it is no longer `is_pending`, it has a `key` if the parts are to go by reference.

    Args:
        overlapping: The bytes of the queue's other large messages that are under way.
        on_ready: Called if it was pending, as while memory is pinned or kernels end.
    """

    def __init__(
        self,
        session: Session,
        direct: References,
        parts: list[Any],
        overlapping: int,
        on_ready: Callable[[], object],
    ) -> None:
        self.key = b""
        self.ranges: list[Range] = []
        self.is_pending = False
        self.error: MessageError | None = None  # if the memory has not lasted
        self.gpu_path: str | None = None  # if it was fetched from a GPU
        self._session = session
        self._direct = direct
        self._overlapping = overlapping
        self._on_ready = on_ready
        self._loan: Loan | None = None
        self._stop: Stop = nothing
        self._parts: list[Any] = []
        if self._choose(parts) or not self._lend():
            self.is_pending = True
            self._stop = session.driver.spawn(self._prepare)

    def _choose(self, parts: list[Any]) -> bool:
        """Keep the large ones. Returns whether kernels may still be writing to any."""
        offset, is_busy = 0, False
        for part in parts:
            end = offset + len(part)
            if end - offset >= _LEAST_PART:
                is_flat = type(part) is memoryview or type(part) is GpuMemory
                self._parts.append(part if is_flat else flat_view(part))
                self.ranges.append((offset, end))
                is_busy = is_busy or (type(part) is GpuMemory and not part.is_settled())
            offset = end
        return is_busy

    def _lend(self) -> bool:
        """Returns whether that has decided it, with nothing to pin."""
        parts, self._parts = self._parts, []
        try:
            if parts:
                self._loan = self._direct.lend(parts, self._overlapping)
        except UnusableMemoryError:
            self.error = _memory_has_gone()
        if self._loan is not None:
            if not self._direct.is_pinned(self._loan):
                return False
            self._offer(self._loan)
        return True

    def _offer(self, loan: Loan) -> None:
        if loan.is_intact():
            self.key = self._direct.offer(loan)
        else:
            self.error = _memory_has_gone()
        if not 0 < len(self.key) <= MAX_PREFACE // 2:
            self.close()

    async def _prepare(self) -> None:
        with suppress(Error):  # the connection has ended, and so will the message
            try:
                if self._parts:
                    await GpuParts(self._parts).settled()
            except RuntimeError as error:  # CUDA's, which staging will meet again and raise
                raise_if_from_signal(error)
                self._parts = []
            if self.is_pending and not self._lend():
                assert self._loan is not None
                await self._direct.pin(self._loan)
                if self.is_pending:
                    self._offer(self._loan)
        self.is_pending, self._stop = False, nothing
        self._on_ready()

    def check(self, parts: list[Any]) -> None:
        """Before they go as bytes after all, since the message may have waited long for credit."""
        try:
            for part in parts:
                if type(part) is memoryview and len(part) >= _LEAST_PART:
                    flat_view(part)
        except UnusableMemoryError:
            self.error = _memory_has_gone()

    def answered(self, was_fetched: bool) -> None:
        assert self._loan is not None
        if not self._loan.is_intact():
            self.error = _memory_has_gone()
        elif was_fetched and self._loan.gpu is not None:
            path = gpu_route(self._loan.pins) if self._direct.uses_a_card else "staged"
            self._session.gpu_path = self.gpu_path = path
        self.close()

    def take_back(self) -> None:
        """The memory is the program's again. It stays pinned until `close`, since the peer's card
        may yet read it, and would lose a lane over a key that has gone.
        """
        if self.key and self._loan is not None:
            self._direct.take_back(self.key)
            self.key = b""
            self._loan.let_go()

    def close(self) -> None:
        if self.is_pending:
            self.is_pending, self._parts = False, []
            self._stop()
        if self.key:
            self._direct.take_back(self.key)
            self.key = b""
        if self._loan is not None:
            self._loan.close()
            self._loan = None


def _memory_has_gone() -> MessageError:
    return MessageError(
        "the storage of a tensor or array in the message was freed, resized or moved while it was "
        "being sent. None of the message is delivered"
    )
