"""`AiordmaConnector`: vLLM's hooks, each passed to the half that it concerns."""

from typing import Any

import msgspec
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.utils.network_utils import get_ip

from aiordma import sync

from ._cache import Cache, check_supported, traits_of
from ._messages import Listening, Settings
from ._moving import Moving
from ._scheduling import Scheduling


class AiordmaConnector(base.KVConnectorBase_V1):
    """Prefill lends a finished request's blocks, and decode reads those that it lacks.

    vLLM makes one in the scheduler and one in each worker, and calls other hooks on each.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        try:
            extra = vllm_config.kv_transfer_config.kv_connector_extra_config
            self._settings = msgspec.convert(extra, Settings, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"AiordmaConnector's kv_connector_extra_config: {error}") from None
        block_size = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._scheduling = Scheduling(block_size, self._settings.kv_lease_duration)
        self._listening: Listening | None = None

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False  # a card would go on using the pages that the cache had before

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, Listening]) -> None:
        self._scheduling.ranks = [metadata[rank].address for rank in sorted(metadata)]

    def on_new_request(self, request: Any) -> None:
        self._scheduling.admit(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._scheduling.tokens_to_load(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduling.allocated(request, blocks, num_external_tokens)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        params = self._scheduling.finished(request, block_ids)
        return params is not None, params

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        return self._scheduling.take_step()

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
        self._moving = Moving(cache, traits, rank, settings.kv_lease_duration)
        worker = parallel.data_parallel_index * parallel.tensor_parallel_size + rank
        port = settings.port and settings.port + worker
        address = sync.submit(self._moving.lender.listen, get_ip(), port).result()
        self._listening = Listening(msgspec.structs.asdict(address))

    def get_handshake_metadata(self) -> Listening | None:
        return self._listening

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        """This comes before the step's forward pass, which a loan need not wait for."""
        super().bind_connector_metadata(connector_metadata)
        for request, loan in connector_metadata.loans.items():
            self._moving.lend(request, *loan)
        for request, handover in connector_metadata.claims.items():
            self._moving.claim(request, handover)

    def start_load_kv(self, forward_context: Any, **options: Any) -> None:
        for request, blocks in self._get_connector_metadata().loads.items():
            if blocks is None:
                self._moving.drop(request)
            else:
                self._moving.load(request, blocks)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        for request in finished_req_ids:
            self._moving.drop(request)
        return base.KVConnectorTransferResults(*self._moving.ended())

    def shutdown(self) -> None:
        if self._listening is not None:
            self._listening = None
            self._moving.close()

    # Nothing moves layer by layer, or holds up a forward pass.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
