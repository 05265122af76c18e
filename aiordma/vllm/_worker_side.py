"""The connector's half in a worker: it lends and loads blocks, on the loop thread."""

import queue
from concurrent.futures import Future
from functools import partial

import msgspec
import numpy as np

from aiordma import sync

from .._base.log import log, printable
from .._lending import Address, Borrower, Lender
from . import _loaded_weights
from ._cache import Cache, pages_of
from ._handover import Handover
from ._messages import Blocks, LoanMetadata, Step, Verdicts

_LEAST_PATIENCE = 2.0  # seconds; TCP can be silent for about one while it resends a packet


class WorkerSide:
    """Each loan and load is reported once, when nothing can change or use its blocks any more.

    Args:
        lease: Seconds that a loan or a load lasts without a byte from the other server.
    """

    def __init__(self, cache: Cache, traits: dict[str, str], rank: int, lease: float) -> None:
        self._cache, self._rank, self._lease = cache, rank, lease
        self._traits = traits | {"cache layout": cache.layout}
        patience = max(lease, _LEAST_PATIENCE)
        self.lender, self._borrower = Lender(patience), Borrower(patience)
        self._claims: dict[str, Handover] = {}
        self._loads: dict[str, Future[None]] = {}
        self._weights = _loaded_weights.description()  # as of the last step
        self._verdicts: queue.SimpleQueue[tuple[str, bool]] = queue.SimpleQueue()
        self._lent: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._loaded: queue.SimpleQueue[tuple[str, bool]] = queue.SimpleQueue()

    def begin_step(self, step: Step) -> None:
        for request, blocks in step.loans.items():
            self._lend(request, blocks)
        self._weights = _loaded_weights.description()  # only now: those blocks are older
        for request, handover in step.claims.items():
            self._drop(request)  # an earlier one of that id
            self._claims[request] = handover
            sync.submit(self._borrower.claim, *self._loan_of(handover))
        for request, handover in step.comparisons.items():
            sync.submit(self._compare, request, handover)

    def verdicts(self) -> Verdicts | None:
        """Those since the last call."""
        each = [self._verdicts.get() for _ in range(self._verdicts.qsize())]
        return Verdicts(each) if each else None

    def start_loads(self, step: Step) -> None:
        for request, blocks in step.loads.items():
            if blocks is None:
                self._drop(request)
            else:
                self._loads[request] = loading = sync.submit(self._load, blocks)
                loading.add_done_callback(partial(self._load_ended, request))

    def ended(self, finished: set[str]) -> tuple[set[str], set[str], set[str]]:
        """The loans and the loads that have ended since the last call, and the failed loads.

        Args:
            finished: Requests that have ended, and so need their loads no more.
        """
        for request in finished:
            self._drop(request)
        lent = {self._lent.get() for _ in range(self._lent.qsize())}
        loaded = dict(self._loaded.get() for _ in range(self._loaded.qsize()))
        for request in loaded:
            self._drop(request)
        return lent, set(loaded), {request for request, is_whole in loaded.items() if not is_whole}

    def close(self) -> None:
        for request in {*self._claims, *self._loads}:
            self._drop(request)
        for side in (self._borrower, self.lender):
            sync.submit(side.aclose).result()

    def _lend(self, request: str, blocks: Blocks) -> None:
        def ended(lending: Future[bool]) -> None:
            self._lent.put(request)
            if not lending.result():
                event = "a lease of KV blocks ran out, so they are freed"
                log("warning", event, request=printable(request))

        cache, handover = self._cache, blocks.handover
        about = LoanMetadata(
            self._traits, self._weights, handover.prompt, blocks.ids, cache.first_pages, cache.step
        )
        sync.submit(
            self.lender.lend,
            handover.ticket,
            cache.memory,
            mask=cache.mask(blocks.ids),
            detail=msgspec.msgpack.encode(about),
            lease=self._lease,
        ).add_done_callback(ended)

    def _loan_of(self, handover: Handover) -> tuple[Address, str, float]:
        """A worker deals with one of prefill's ranks, however many a handover names."""
        address = handover.ranks[self._rank % len(handover.ranks)]
        return address, handover.ticket, max(handover.lease, 0.1)

    async def _compare(self, request: str, handover: Handover) -> None:
        address, ticket, _ = self._loan_of(handover)
        may_load = True  # if the lender cannot be asked, the load fails and says why
        try:
            async with self._borrower.borrow(address, ticket) as loan:
                about = msgspec.msgpack.decode(loan.detail, type=LoanMetadata)
                may_load = about.weights == self._weights
        finally:
            self._verdicts.put((request, may_load))

    async def _load(self, blocks: Blocks) -> None:
        (address, ticket, _), cache = self._loan_of(blocks.handover), self._cache
        async with self._borrower.borrow(address, ticket) as (conn, remote, detail):
            about = msgspec.msgpack.decode(detail, type=LoanMetadata)
            self._check(about, blocks.handover)
            theirs = about.blocks[blocks.skipped :][: len(blocks.ids)]
            local = pages_of(blocks.ids, cache.first_pages, cache.step)
            pages = np.stack([local, pages_of(theirs, about.first_pages, about.step)], axis=1)
            await conn.read_pages(remote, cache.memory, pages, cache.page_size)

    def _check(self, about: LoanMetadata, handover: Handover) -> None:
        for name, ours in self._traits.items():
            if (theirs := about.traits.get(name)) != ours:
                raise ValueError(f"the prefill server's {name} is {theirs}, and this one's {ours}")
        if about.weights != self._weights:
            raise ValueError(
                f"the prefill server has {about.weights}, and this one {self._weights}"
            )
        if about.prompt != handover.prompt:  # where there is no secret, anybody can sign
            raise ValueError("the prefill server computed another prompt")

    def _load_ended(self, request: str, loading: Future[None]) -> None:
        error = None if loading.cancelled() else loading.exception()
        if error is not None:
            reason = printable(str(error) or repr(error))
            log("error", "a KV load failed", request=printable(request), reason=reason)
        self._loaded.put((request, error is None and not loading.cancelled()))

    def _drop(self, request: str) -> None:
        """Stop any load, and let the prefill server free its blocks."""
        if (loading := self._loads.pop(request, None)) is not None:
            loading.cancel()
        if (handover := self._claims.pop(request, None)) is not None:
            sync.submit(self._borrower.release, *self._loan_of(handover))
