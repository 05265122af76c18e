"""Copying between host memory and a loan, which may be on a GPU, without holding up the loop."""

from collections.abc import Awaitable, Callable, Iterable, Iterator

from .._base.errors import UnusableMemoryError
from .gpu import Bounce
from .loan import Loan
from .staging import IncomingWrites

STEP = 1 << 20
STEPS_PER_SLICE = 4


def require_intact(loan: Loan, offset: int = 0, length: int | None = None) -> None:
    if not loan.is_intact(offset, length):
        raise UnusableMemoryError(
            "the storage of a tensor or array was freed, resized or moved during the call"
        )


def contents(loan: Loan, offset: int, length: int) -> Iterator[memoryview]:
    """That range, at most a `STEP` at a time. Use each view before other tasks run."""
    for start in range(offset, offset + length, STEP):
        nbytes = min(STEP, offset + length - start)
        require_intact(loan, start, nbytes)
        if loan.gpu is None:
            yield from loan.views(start, nbytes)
        else:
            bounce = Bounce(loan.gpu, nbytes)
            bounce.start([(start, nbytes)], to_gpu=False)
            bounce.wait()
            yield bounce.view


async def fill(
    loan: Loan, sources: Iterable[memoryview], pause: Callable[[], Awaitable[None]]
) -> None:
    """Copy `sources`, of at most a `STEP` each, end to end. However it ends, no copy goes on."""
    writes = IncomingWrites(loan.gpu, STEP) if loan.gpu else None
    offset = paused_at = 0
    try:
        for source in sources:
            require_intact(loan, offset, len(source))
            views = (
                [writes.place(offset, len(source))] if writes else loan.views(offset, len(source))
            )
            offset += len(source)
            for view in views:
                view[:], source = source[: len(view)], source[len(view) :]
            if offset - paused_at >= STEPS_PER_SLICE * STEP and offset < loan.nbytes:
                await pause()
                paused_at = offset
                if writes:  # which has collected earlier ranges too
                    require_intact(loan)
    finally:
        if writes:
            writes.finish(whole=offset == loan.nbytes)
