"""A worker's KV cache as one `Buffer` of equal pages, each of which is one block of one layer."""

import os
from typing import Any

import numpy as np
import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec

import aiordma


def refuse(what: str) -> ValueError:
    return ValueError(f"AiordmaConnector does not support {what}")


def check_supported(vllm_config: Any, cache_config: Any) -> None:
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if getattr(vllm_config.parallel_config, f"{kind}_parallel_size") > 1:
            raise refuse(f"{kind.replace('_', ' ')} parallelism")
    specs = [type(group.kv_cache_spec) for group in cache_config.kv_cache_groups]
    if specs not in ([FullAttentionSpec], [MLAAttentionSpec]):
        names = ", ".join(spec.__name__ for spec in specs)
        raise refuse(f"a KV cache of {names}: every layer must keep every token's block")


def traits_of(vllm_config: Any, model: str | None) -> dict[str, str]:
    """The settings under which one server's cache means the same to another."""
    about, cache = vllm_config.model_config, vllm_config.cache_config
    traits = {
        "model": model or os.path.normpath(about.model),
        "revision": about.revision or "main",
        "dtype": about.dtype,
        "quantization": about.quantization,
        "position encoding": getattr(about.hf_text_config, "rope_parameters", None),
        "cache dtype": cache.cache_dtype,
        "block size": cache.block_size,
        "tensor parallel size": vllm_config.parallel_config.tensor_parallel_size,
    }
    return {name: str(value) for name, value in traits.items()}


class Cache:
    """Block `b` of layer `l` is page `first_pages[l] + b * steps[l]` of `memory`.

    Args:
        layers: As vLLM registers them: the first dimension counts blocks, or equal parts of them.
    """

    def __init__(self, layers: dict[str, Any], blocks: int) -> None:
        names = sorted(layers)
        views = [layers[name].unflatten(0, (blocks, -1)) for name in names]
        shapes = {(view.dtype, view.shape[1:], _order(view[0])) for view in views}
        if len(shapes) != 1:
            raise refuse("layers whose blocks differ in shape")
        self.layout = f"{len(views)} layers of {shapes.pop()}"
        self.page_size: int = views[0][0].nbytes
        self.steps = [self._in_pages(view.stride(0) * view.itemsize) for view in views]
        self.first_pages = [0] * len(views)
        storages: dict[int, list[int]] = {}
        for layer, view in enumerate(views):
            storages.setdefault(view.untyped_storage().data_ptr(), []).append(layer)
        parts: list[Any] = []
        pages = 0
        for base, members in storages.items():
            start = min(views[layer].data_ptr() for layer in members)
            end = max(views[layer][-1].data_ptr() for layer in members) + self.page_size
            for layer in members:
                self.first_pages[layer] = pages + self._in_pages(views[layer].data_ptr() - start)
            whole = torch.empty(0, dtype=torch.uint8, device=views[members[0]].device)
            parts.append(whole.set_(views[members[0]].untyped_storage())[start - base : end - base])
            pages += self._in_pages(end - start)
        self.memory = aiordma.register(parts)

    def _in_pages(self, nbytes: int) -> int:
        if nbytes % self.page_size:
            raise refuse("a KV cache with padding between its blocks")
        return nbytes // self.page_size


def _order(block: Any) -> tuple[int, ...]:
    """The block's dimensions, from the outermost in memory."""
    block = block.squeeze()
    order = sorted(range(block.dim()), key=block.stride, reverse=True)
    if not block.permute(order).is_contiguous():
        raise refuse("a KV cache layout that scatters a block; use VLLM_KV_CACHE_LAYOUT=LBHNC")
    return tuple(order)


def pages_of(blocks: list[int], first_pages: list[int], steps: list[int]) -> Any:
    return (np.outer(steps, blocks) + np.array(first_pages)[:, None]).ravel()
