"""`Loan`: keeping a range of a buffer alive while a grant or transfer uses it."""

from typing import TYPE_CHECKING, Self

from .._base.errors import ClosedError, UnusableMemoryError
from .._base.raw import view_of
from .gpu import GpuMemory

if TYPE_CHECKING:
    from .buffer import Buffer

_NO_BYTES = memoryview(b"")


class Loan:
    """A range of a buffer that a grant or transfer is using. Get one from `borrow`.

    Until it is closed, the memory is kept alive and `Buffer.close` refuses. A `temporary` buffer
    closes with its last loan.
    """

    def __init__(
        self,
        buffer: "Buffer",
        address: int,
        nbytes: int,
        lender: object,
        *,
        temporary: bool = False,
    ) -> None:
        if (anchor := buffer._anchor) is None:
            raise ClosedError("the buffer is closed")
        self.pins = buffer._pins
        self.address = address
        self.nbytes = nbytes
        # Not a view of `buffer`: slices left behind in a traceback would count as uses of it.
        self.view = view_of(address, nbytes, anchor, buffer._readonly)
        self.gpu = lender if isinstance(lender, GpuMemory) else None
        if buffer._gpu is not None:
            self.view = _NO_BYTES
        self._buffer: Buffer | None = buffer
        self._lender = lender
        if temporary:
            buffer._closing = True
        buffer._loans.add(id(self))

    def is_intact(self) -> bool:
        """Whether the memory is still there. A tensor's storage can be freed despite a loan."""
        anchor = None if self._buffer is None else self._buffer._anchor
        if anchor is None:
            return False
        try:
            anchor.check(self.address, self.nbytes, False)
        except UnusableMemoryError:
            return False
        return True

    def close(self) -> None:
        """Every step can be repeated, so a second call finishes one that was interrupted."""
        if (buffer := self._buffer) is not None:
            self._lender = self.gpu = None
            self.view = _NO_BYTES
            buffer._loans.discard(id(self))
            if buffer._closing:
                buffer._close_if_unused()
            self._buffer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
