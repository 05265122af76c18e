"""Putting the payloads of the peer's frames into memory that the program could free meanwhile."""

from .._base.errors import ProtocolError
from .._memory import Loan
from .._memory.staging import IncomingWrites
from .._protocol.frames import MAX_RANGE, Destination


class Filling:
    """Finds each frame's place in `loan`, for a grant or for a waiting `recv(into=)`.

    Frames for a GPU are collected, and copied there a chunk at a time.

    Attributes:
        is_lost: The program has freed some of the memory. The rest of the bytes are dropped.
        has_written: Some of the bytes may be in the program's memory.
    """

    def __init__(self, loan: Loan) -> None:
        self.loan = loan
        self.is_lost = self.has_written = False
        self._gpu_writes: IncomingWrites | None = None

    def locate(self, offset: int, length: int) -> Destination:
        """Where that range goes. It must be filled before the next call."""
        loan = self.loan
        gpu = loan.gpu
        if not loan.is_intact(offset, length) or (gpu and not self._can_copy_collected(length)):
            self.is_lost = True
        if self.is_lost:
            return None
        self.has_written = True
        if gpu is None:
            return loan.views(offset, length)
        if length > MAX_RANGE:
            raise ProtocolError("it sent a longer piece than any link makes")
        self._gpu_writes = self._gpu_writes or IncomingWrites(gpu, MAX_RANGE)
        return self._gpu_writes.place(offset, length)

    def _can_copy_collected(self, coming: int | None = None) -> bool:
        due = self._gpu_writes.due(coming) if self._gpu_writes else []
        return all(self.loan.is_intact(*each) for each in due)

    def finish_write(self, *, whole: bool) -> bool:
        """Copy to the GPU what has been collected for it or, unless it is `whole`, drop that.

        Returns whether all has landed.
        """
        if (writes := self._gpu_writes) is not None:
            self.is_lost |= not self._can_copy_collected()
            self._gpu_writes = None
            writes.finish(whole=whole and not self.is_lost)
        return not self.is_lost
