"""The connector's half in the scheduler: which blocks are lent, and which are loaded."""

import hashlib
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from .._base.log import log
from .._lending import new_ticket
from ._messages import Blocks, Handover, Step

_COMPLETED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED


class Scheduling:
    """vLLM frees no block of a loan or a load until every worker has reported its end."""

    def __init__(self, block_size: int, lease: float) -> None:
        self.ranks: list[dict[str, Any]] = []  # where each worker listens
        self._block_size, self._lease = block_size, lease
        self._step = Step()
        self._handovers: dict[str, Handover] = {}  # of requests that have no blocks yet
        self._cached: dict[str, int] = {}  # how many of their tokens this server has

    def take_step(self) -> Step:
        step, self._step = self._step, Step()
        return step

    def admit(self, request: Any) -> None:
        params = request.kv_transfer_params or {}
        if not params.get("do_remote_prefill"):
            return
        try:
            handover = msgspec.convert(params.get("aiordma"), Handover)
        except msgspec.ValidationError as error:
            reason = f"its kv_transfer_params are not from an AiordmaConnector: {error}"
            log("warning", "a prompt is computed here", request=request.request_id, reason=reason)
        else:
            self._handovers[request.request_id] = self._step.claims[request.request_id] = handover

    def tokens_to_load(self, request: Any, cached: int) -> int:
        handover = self._handovers.get(request.request_id)
        if handover is None or not _is_plain(request) or request.skip_reading_prefix_cache:
            return 0
        if cached % self._block_size:  # the load would overwrite a block that others may share
            return 0
        self._cached[request.request_id] = cached
        return max(0, min(handover.tokens, len(request.prompt_token_ids)) - cached)

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        """A request loads once at most. After a failure or a preemption it is computed here."""
        cached = self._cached.pop(request.request_id, 0)
        if self._handovers.pop(request.request_id, None) is not None:
            wanted = self._blocks(request, blocks.get_block_ids()[0], cached, cached + tokens)
            self._step.loads[request.request_id] = wanted if tokens else None

    def finished(self, request: Any, block_ids: list[int]) -> dict[str, Any] | None:
        """If the request's blocks are now lent, the `kv_transfer_params` that find them."""
        self._handovers.pop(request.request_id, None)
        self._cached.pop(request.request_id, None)
        is_wanted = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not (is_wanted and request.status in _COMPLETED and _is_plain(request)):
            return None
        tokens = min(request.num_computed_tokens, len(request.prompt_token_ids))
        if not 0 < tokens <= len(block_ids) * self._block_size:
            return None
        ticket = new_ticket()
        self._step.loans[request.request_id] = ticket, self._blocks(request, block_ids, 0, tokens)
        handover = {"ranks": self.ranks, "ticket": ticket, "tokens": tokens, "lease": self._lease}
        return {"do_remote_prefill": True, "do_remote_decode": False, "aiordma": handover}

    def _blocks(self, request: Any, ids: list[int], start: int, end: int) -> Blocks:
        first, last = start // self._block_size, -(-end // self._block_size)
        return Blocks(ids[first:last], _digest(request, end), first)


def _is_plain(request: Any) -> bool:
    """Whether `_digest` covers all that its cache depends on."""
    return request.prompt_token_ids is not None and request.prompt_embeds is None


def _digest(request: Any, tokens: int) -> bytes:
    """A proxy may mix up two requests' parameters, and a client may make up its own."""
    adapter = request.lora_request and request.lora_request.lora_name
    media = [feature.identifier for feature in request.mm_features]
    prompt = (request.prompt_token_ids or [])[:tokens]
    return hashlib.sha256(msgspec.msgpack.encode((prompt, adapter, media))).digest()
