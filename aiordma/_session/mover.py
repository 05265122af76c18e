"""Choosing how bulk data moves: directly if it can, else in frames, and from a GPU by staging.

Reads and writes go through `move`, and so does a large message that is fetched by a task, or sent
from a GPU. They differ only in their `Carrier`.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from typing import Protocol

from .._memory import Loan, borrow, staging
from .._memory.gpu import Bounce, Range
from .._memory.pins import gpu_route
from .._memory.spans import Spans
from .session import Session


class Carrier(Protocol):
    """The two ways for one transfer or message to reach the peer's memory."""

    async def directly(self, local: Loan, spans: Spans) -> bool:
        """Move all of `spans` by the link's direct access, or return False with all still to do."""

    async def in_frames(self, local: Loan, spans: Spans) -> None:
        """Move all of `spans` in frames. `local` is host memory."""


async def move(
    session: Session, carrier: Carrier, local: Loan, spans: Spans, *, write: bool
) -> None:
    """Move `spans` from `local` to the peer, or back. However it ends, it is done with `local`."""
    if (gpu := local.gpu) is None:
        if not await carrier.directly(local, spans):
            await carrier.in_frames(local, spans)
        return
    await gpu.settled()
    session.check()
    if session.config.verbs.gpudirect and await carrier.directly(local, spans):
        session.gpu_path = gpu_route(local.pins)
        if not write:
            gpu.show_card_writes()
    else:
        session.gpu_path = "staged"
        async with session.stagings:
            await move_staged(session, carrier, local, spans, write)


async def move_staged(
    session: Session, carrier: Carrier, local: Loan, spans: Spans, write: bool
) -> None:
    """Through two host buffers: one is copied to or from the GPU while the other is moved."""
    gpu = local.gpu
    assert gpu is not None
    with ExitStack() as stack:

        @cache  # so that verbs pins each once
        def loan_of(bounce: Bounce) -> Loan:
            return stack.enter_context(borrow(bounce.view, write=True))

        async def move_host_buffer(bounce: Bounce, packed: Spans) -> None:
            await session.time_slice.yield_if_over()
            session.check()
            await move(session, carrier, loan_of(bounce), packed, write=write)

        host_buffers = stack.enter_context(staging.Staging(gpu, min(staging.CHUNK, spans.total)))
        loads = _loads(local, spans, host_buffers.chunk)
        if write:
            ahead, behind = itertools.tee(loads)
            bounces = host_buffers.download(ranges for ranges, _ in ahead)
            for bounce, (_, packed) in zip(bounces, behind, strict=True):
                await move_host_buffer(bounce, packed)
        else:
            for ranges, packed in loads:
                bounce = host_buffers.next_bounce()
                await move_host_buffer(bounce, packed)
                bounce.start(ranges, to_gpu=True)


def _loads(local: Loan, spans: Spans, size: int) -> Iterator[tuple[list[Range], Spans]]:
    """For each filling of a host buffer: its ranges on the GPU, and its spans to the peer."""
    while spans.remaining:
        local.check_spans(spans, False, size)  # another task may have freed a tensor meanwhile
        ranges, packed = [], Spans()
        for here, there, length in spans.take(size, staging.MAX_RANGES):
            ranges.append((here, length))
            packed.add(packed.total, there, length)
        packed.beyond = spans.total + spans.beyond - packed.total
        yield ranges, packed
