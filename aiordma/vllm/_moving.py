"""The connector's half in a worker: it lends and loads blocks, on the loop thread."""

import concurrent.futures
import queue
from dataclasses import dataclass
from functools import partial

import anyio
import msgspec
import numpy as np

from aiordma import sync

from .._base.log import log
from .._lending import Borrower, Lender
from ._cache import Cache, pages_of
from ._messages import Blocks, Detail, Handover

Future = concurrent.futures.Future


@dataclass
class _Claim:
    handover: Handover
    renewing: Future[None]
    loading: Future[None] | None = None


class Moving:
    """Each loan and load is reported once, when nothing can change or use its blocks any more.

    Args:
        lease: Seconds that a loan lasts without word from a decode server, and a load at most.
    """

    def __init__(self, cache: Cache, traits: dict[str, str], rank: int, lease: float) -> None:
        self._cache, self._rank, self._lease = cache, rank, lease
        self._traits = traits | {"cache layout": cache.layout}
        self.lender, self._borrower = Lender(patience=lease), Borrower()
        self._claims: dict[str, _Claim] = {}
        self._lent: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._loaded: queue.SimpleQueue[tuple[str, bool]] = queue.SimpleQueue()

    def lend(self, request: str, ticket: str, blocks: Blocks) -> None:
        def ended(lending: Future[bool]) -> None:
            self._lent.put(request)
            if not lending.result():
                log("warning", "a lease of KV blocks ran out, so they are freed", request=request)

        cache = self._cache
        detail = Detail(self._traits, blocks.prompt, blocks.ids, cache.first_pages, cache.steps)
        arguments = ticket, cache.memory, msgspec.msgpack.encode(detail), self._lease
        sync.submit(self.lender.lend, *arguments).add_done_callback(ended)

    def claim(self, request: str, handover: Handover) -> None:
        """Keep the prefill server's blocks, however long the request waits for its own."""
        address = handover.ranks[self._rank % len(handover.ranks)]
        lease = max(handover.lease, 0.1)
        renewing = sync.submit(self._borrower.keep, address, handover.ticket, lease)
        self._claims[request] = _Claim(handover, renewing)

    def load(self, request: str, blocks: Blocks) -> None:
        claim = self._claims[request]
        claim.loading = sync.submit(self._load, claim.handover, blocks)
        claim.loading.add_done_callback(partial(self._load_ended, request))

    async def _load(self, handover: Handover, blocks: Blocks) -> None:
        address, cache = handover.ranks[self._rank % len(handover.ranks)], self._cache
        with anyio.move_on_after(self._lease):
            conn, remote, encoded = await self._borrower.borrow(address, handover.ticket)
            detail = msgspec.msgpack.decode(encoded, type=Detail)
            self._check(detail, blocks)
            theirs = detail.blocks[blocks.skipped :]
            local = pages_of(blocks.ids, cache.first_pages, cache.steps)
            pages = np.stack([local, pages_of(theirs, detail.first_pages, detail.steps)], axis=1)
            await conn.read_pages(remote, cache.memory, pages, cache.page_size)
            return
        raise TimeoutError(f"it took more than kv_lease_duration, {self._lease:g} s")

    def _check(self, detail: Detail, blocks: Blocks) -> None:
        for name, ours in self._traits.items():
            if (theirs := detail.traits.get(name)) != ours:
                raise ValueError(f"the prefill server's {name} is {theirs}, and this one's {ours}")
        if detail.prompt != blocks.prompt:
            raise ValueError("the prefill server computed another prompt")

    def _load_ended(self, request: str, loading: Future[None]) -> None:
        error = None if loading.cancelled() else loading.exception()
        self._loaded.put((request, error is None and not loading.cancelled()))
        if error is not None:
            log("error", "a KV load failed", request=request, reason=str(error) or repr(error))

    def drop(self, request: str) -> None:
        """Stop any load, and let the prefill server free its blocks."""
        if (claim := self._claims.pop(request, None)) is not None:
            if claim.loading is not None:
                claim.loading.cancel()
            claim.renewing.cancel()
            handover, size = claim.handover, int(self._traits["tensor parallel size"])
            for address in handover.ranks[self._rank :: size]:
                sync.submit(self._borrower.release, address, handover.ticket, self._lease)

    def ended(self) -> tuple[set[str], set[str], set[str]]:
        """The loans and the loads that have ended since the last call, and the failed loads."""
        lent = {self._lent.get() for _ in range(self._lent.qsize())}
        loaded = dict(self._loaded.get() for _ in range(self._loaded.qsize()))
        for request in loaded:
            self.drop(request)
        return lent, set(loaded), {request for request, is_whole in loaded.items() if not is_whole}

    def close(self) -> None:
        for request in list(self._claims):
            self.drop(request)
        for side in (self._borrower, self.lender):
            sync.submit(side.aclose).result()
