"""`AiordmaConnector`: vLLM's hooks, each passed to the half that it concerns."""

from typing import Any

import msgspec
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec
from vllm.v1.request import RequestStatus

from aiordma import sync

from ._cache import Cache, refuse, traits_of
from ._messages import Listening, Settings, Step, Verdicts
from ._scheduler_side import SchedulerSide
from ._worker_side import WorkerSide

_COMPLETED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED

base.KVConnectorMetadata.register(Step)
base.KVConnectorHandshakeMetadata.register(Listening)
base.KVConnectorWorkerMetadata.register(Verdicts)


class AiordmaConnector(base.KVConnectorBase_V1):
    """Prefill lends a finished request's blocks, and decode reads those that it lacks.

    vLLM makes one in the scheduler and one in each worker, and calls other hooks on each.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _check_supported(vllm_config, kv_cache_config)
        try:
            extra = vllm_config.kv_transfer_config.kv_connector_extra_config
            self._settings = msgspec.convert(extra, Settings, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"AiordmaConnector's kv_connector_extra_config: {error}") from None
        block_size = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        is_updatable = vllm_config.weight_transfer_config is not None
        self._scheduler = SchedulerSide(block_size, self._settings.kv_lease_duration, is_updatable)
        self._listening: Listening | None = None

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False  # a card would go on using the pages that the cache had before

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, Listening]) -> None:
        self._scheduler.ranks = [metadata[rank].address for rank in sorted(metadata)]

    def on_new_request(self, request: Any) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        params = self._scheduler.finished(request, block_ids, request.status in _COMPLETED)
        return params is not None, params

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        return self._scheduler.take_step()

    def update_connector_output(self, connector_output: Any) -> None:
        if (verdicts := connector_output.kv_connector_worker_meta) is not None:
            self._scheduler.compared(verdicts)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        settings, parallel = self._settings, self._vllm_config.parallel_config
        cache = Cache(kv_caches, self._kv_cache_config.num_blocks)
        traits, rank = (
            traits_of(self._vllm_config, settings.model),
            get_tensor_model_parallel_rank(),
        )
        layers = self._vllm_config.compilation_config.static_forward_context
        backends = {layers[name].get_attn_backend().get_name() for name in kv_caches}
        traits["attention backend"] = ", ".join(sorted(backends))
        self._worker = WorkerSide(cache, traits, rank, settings.kv_lease_duration)
        worker = parallel.data_parallel_index * parallel.tensor_parallel_size + rank
        port = settings.port and settings.port + worker
        address = sync.submit(self._worker.lender.listen, get_ip(), port).result()
        self._listening = Listening(address)

    def get_handshake_metadata(self) -> Listening | None:
        return self._listening

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        """This comes before the step's forward pass, which a loan need not wait for."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **options: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return base.KVConnectorTransferResults(*self._worker.ended(finished_req_ids))

    def build_connector_worker_meta(self) -> Verdicts | None:
        return self._worker.verdicts()

    def shutdown(self) -> None:
        if self._listening is not None:
            self._listening = None
            self._worker.close()

    # Nothing moves layer by layer, or holds up a forward pass.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass


def _check_supported(vllm_config: Any, cache_config: Any) -> None:
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if getattr(vllm_config.parallel_config, f"{kind}_parallel_size") > 1:
            raise refuse(f"{kind.replace('_', ' ')} parallelism")
    specs = [type(group.kv_cache_spec) for group in cache_config.kv_cache_groups]
    if specs not in ([FullAttentionSpec], [MLAAttentionSpec]):
        names = ", ".join(spec.__name__ for spec in specs)
        raise refuse(f"a KV cache of {names}: every layer must keep every token's block")
