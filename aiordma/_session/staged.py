"""Reads and writes of GPU memory that the link cannot reach, as transfers of host memory."""

import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from functools import cache

from .._memory import Loan, borrow, staging
from .._memory.gpu import Bounce, GpuMemory, Range
from .._memory.spans import Spans


async def move_staged(
    gpu: GpuMemory, spans: Spans, move: Callable[[Loan, Spans], Awaitable[None]], *, write: bool
) -> None:
    with ExitStack() as stack:

        @cache  # so that verbs pins each once
        def loan_of(bounce: Bounce) -> Loan:
            return stack.enter_context(borrow(bounce.view, write=True))

        stages = stack.enter_context(staging.Staging(gpu, min(staging.PIECE, spans.total)))
        pieces = _pieces(spans, stages.piece)
        if write:
            ahead, behind = itertools.tee(pieces)
            bounces = stages.download(ranges for ranges, _ in ahead)
            for bounce, (_, packed) in zip(bounces, behind, strict=True):
                await move(loan_of(bounce), packed)
        else:
            for ranges, packed in pieces:
                bounce = stages.next_bounce()
                await move(loan_of(bounce), packed)
                bounce.start(ranges, to_gpu=True)


def _pieces(spans: Spans, size: int) -> Iterator[tuple[list[Range], Spans]]:
    """For each piece, its ranges on the GPU, and its spans from a bounce buffer to the peer."""
    while spans.remaining:
        ranges, packed = [], Spans()
        for local, remote, length in spans.take(size, staging.MAX_RANGES):
            ranges.append((local, length))
            packed.add(packed.total, remote, length)
        yield ranges, packed
