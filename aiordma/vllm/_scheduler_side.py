"""The connector's half in the scheduler: which blocks are lent, and which are loaded."""

from typing import Any

import aiordma

from .._base.log import log, printable
from .._lending import Address, new_ticket
from ._handover import Handover, Signer
from ._messages import Blocks, Step, Verdicts


class SchedulerSide:
    """vLLM frees no block of a loan or a load until every worker has reported its end.

    Only the workers know which weights they have. So if either server's can be updated, a request
    waits for the workers to compare them, since a load that fails would fail the request.
    """

    def __init__(self, block_size: int, lease: float, is_updatable: bool) -> None:
        self.ranks: list[Address] = []  # where each worker listens
        self._block_size, self._lease, self._is_updatable = block_size, lease, is_updatable
        self._signer = Signer(aiordma.Config())
        self._step = Step()
        self._handovers: dict[str, Handover] = {}  # of requests that have no blocks yet
        self._cached: dict[str, int] = {}  # how many of their tokens this server has
        self._verdicts_due: dict[str, int] = {}

    def take_step(self) -> Step:
        step, self._step = self._step, Step()
        return step

    def admit(self, request: Any) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # vLLM's scheduler would take it for a dict too
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return
        try:
            handover = self._signer.verify(request.kv_transfer_params.get("aiordma"))
        except ValueError as error:
            return _warn_of_unused_params(request.request_id, str(error))
        # Claimed even if it is of no use here, so that prefill frees its blocks at once.
        self._step.claims[request.request_id] = handover
        # vLLM brings a refused request's params in a dummy, which it aborts at once.
        if request.abort_immediately or not _is_plain(request):
            self._step.loads[request.request_id] = None
        elif handover.prompt != self._signer.digest(request, handover.tokens):
            self._step.loads[request.request_id] = None
            _warn_of_unused_params(request.request_id, "the prefill server computed another prompt")
        else:
            self._handovers[request.request_id] = handover
            if handover.is_updatable or self._is_updatable:
                self._step.comparisons[request.request_id] = handover
                self._verdicts_due[request.request_id] = len(self.ranks)

    def compared(self, verdicts: Verdicts) -> None:
        for request, may_load in verdicts.each:
            due = self._verdicts_due.pop(request, 0)
            if may_load and due > 1:
                self._verdicts_due[request] = due - 1
            elif due and not may_load:
                del self._handovers[request]
                self._step.loads[request] = None
                _warn_of_unused_params(request, "the prefill server has other weights")

    def tokens_to_load(self, request: Any, cached: int) -> int | None:
        """None if that is not known yet."""
        if request.request_id in self._verdicts_due:
            return None
        handover = self._handovers.get(request.request_id)
        if handover is None or request.skip_reading_prefix_cache:
            return 0
        if cached % self._block_size:  # the load would overwrite a block that others may share
            return 0
        self._cached[request.request_id] = cached
        return max(0, handover.tokens - cached)

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        """A request loads once at most. After a failure or a preemption it is computed here."""
        cached = self._cached.pop(request.request_id, 0)
        self._verdicts_due.pop(request.request_id, None)  # vLLM need not have waited
        if (handover := self._handovers.pop(request.request_id, None)) is not None:
            wanted = self._blocks(handover, blocks.get_block_ids()[0], cached, cached + tokens)
            self._step.loads[request.request_id] = wanted if tokens else None

    def finished(
        self, request: Any, block_ids: list[int], is_complete: bool
    ) -> dict[str, Any] | None:
        """If the request's blocks are now lent, the `kv_transfer_params` that find them."""
        self._handovers.pop(request.request_id, None)
        self._cached.pop(request.request_id, None)
        self._verdicts_due.pop(request.request_id, None)
        is_wanted = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not (is_wanted and is_complete and _is_plain(request)):
            return None
        tokens = min(request.num_computed_tokens, len(request.prompt_token_ids))
        if not 0 < tokens <= len(block_ids) * self._block_size:
            return None
        prompt = self._signer.digest(request, tokens)
        handover = Handover(
            self.ranks, new_ticket(), float(self._lease), tokens, prompt, self._is_updatable
        )
        self._step.loans[request.request_id] = self._blocks(handover, block_ids, 0, tokens)
        signed = self._signer.sign(handover)
        return {"do_remote_prefill": True, "do_remote_decode": False, "aiordma": signed}

    def _blocks(self, handover: Handover, ids: list[int], start: int, end: int) -> Blocks:
        first, last = start // self._block_size, -(-end // self._block_size)
        return Blocks(handover, ids[first:last], first)


def _is_plain(request: Any) -> bool:
    """Whether `Signer.digest` covers all that its cache depends on."""
    return request.prompt_token_ids is not None and request.prompt_embeds is None


def _warn_of_unused_params(request: str, reason: str) -> None:
    event = "a prompt is computed here, despite its kv_transfer_params"
    log("warning", event, request=printable(request), reason=printable(reason))
