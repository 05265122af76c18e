"""aiordma inside vLLM, which loads this package as a plugin. A program imports nothing from it.

## The KV connector

For the commands, see docs/how-to/vllm-kv-cache.md. `kv_connector_extra_config` takes these
settings:

- `kv_lease_duration` is how many seconds a loan or a load lasts without a byte from the other
  server. It is 30 by default, and a load gets at least 2.
- `port` is where the workers listen: worker *n* takes this plus *n*. By default each takes a free
  port. The address is ``VLLM_HOST_IP``, or the one that vLLM finds.
- `model` is a name to compare in place of the one on the command line, for servers that load one
  model from different paths.

The connector refuses to start with pipeline or context parallelism, with sleep mode, or with a
layout that pads or scatters a block. It also refuses a cache in which some layer does not keep
every token's block, as with Mamba, or with a sliding window in every layer. vLLM turns its hybrid
cache manager off for this connector.

## The weight engine

For the commands, see docs/how-to/vllm-weights.md. vLLM's `LLM` has methods of the same names as
those routes.

- `init_info` has `addresses`, which is the publisher's, or a list with one for each of the
  trainer's ranks.
- `update_info` has `version`. It must be the newest that is published, so that all workers load the
  same one. Otherwise the model is untouched.
- `update_info` may have `timeout`, which is 60 seconds by default. It bounds the wait for the
  version, and then any stall.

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
