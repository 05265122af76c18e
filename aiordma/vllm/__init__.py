"""aiordma inside vLLM, which loads this package as a plugin. A program imports nothing from it.

- `_connector.py`: the KV connector, whose halves are `_scheduler_side.py` and `_worker_side.py`.
- `_cache.py`: a KV cache as pages. `_messages.py`: what the halves and the workers tell each other.
- `_handover.py`: what prefill tells decode by way of the client, who is not trusted.
- `_weights.py`: the weight engine. `_loaded_weights.py`: what it tells the connector.

Only `_connector.py` and `_weights.py` import vLLM, so the rest can be tested without it.
"""

from contextlib import suppress


def _register() -> None:
    """vLLM calls this in each of its processes, and perhaps more than once."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    with suppress(ValueError):  # they are known already
        name = "AiordmaConnector"
        KVConnectorFactory.register_connector(name, f"{__name__}._connector", name)
        WeightTransferEngineFactory.register_engine("aiordma", f"{__name__}._weights", "Engine")
