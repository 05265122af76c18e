"""A worker's KV cache as one `Buffer` of equal pages, each of which is one block of one layer."""

import os
from typing import Any

import numpy as np
import torch

import aiordma

from .._connection.addons import PageMask

_PADDED = "a KV cache with padding between its blocks"


def refuse(what: str) -> ValueError:
    return ValueError(f"AiordmaConnector does not support {what}")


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
    """Block `b` of layer `l` is page `first_pages[l] + b * step` of `memory`.

    `memory` is slabs laid end to end. Each has a row of `step` pages for every block, and holds one
    layer, or several that are interleaved.

    Args:
        layers: As vLLM registers them: the first dimension counts blocks, or equal parts of them.
    """

    def __init__(self, layers: dict[str, Any], blocks: int) -> None:
        views = [layers[name].unflatten(0, (blocks, -1)) for name in sorted(layers)]
        shapes = {(view.dtype, view.shape[1:], _order(view[0])) for view in views}
        rows = {view.stride(0) * view.itemsize for view in views}
        if len(shapes) != 1 or len(rows) != 1:
            raise refuse("layers whose blocks differ in shape")
        self.layout = f"{len(views)} layers of {shapes.pop()}"
        self.page_size: int = views[0][0].nbytes
        self._blocks, self._row = blocks, rows.pop()
        self.step = self._in_pages(self._row)
        self.first_pages = [0] * len(views)
        slabs: list[Any] = []
        for layer, view in sorted(enumerate(views), key=lambda each: each[1].data_ptr()):
            if not slabs or view.data_ptr() >= slabs[-1].data_ptr() + self._row:
                slabs.append(self._slab_from(view))
            column = self._in_pages(view.data_ptr() - slabs[-1].data_ptr())
            self.first_pages[layer] = (len(slabs) - 1) * blocks * self.step + column
        self.memory = aiordma.register(slabs)

    def mask(self, blocks: list[int]) -> PageMask:
        """The pages of these blocks, in every layer."""
        return PageMask.of(self._row, self._blocks, blocks)

    def _slab_from(self, view: Any) -> Any:
        storage, nbytes = view.untyped_storage(), self._blocks * self._row
        whole = torch.empty(0, dtype=torch.uint8, device=view.device).set_(storage)
        if len(slab := whole[view.data_ptr() - storage.data_ptr() :][:nbytes]) < nbytes:
            raise refuse(_PADDED)
        return slab

    def _in_pages(self, nbytes: int) -> int:
        if nbytes % self.page_size:
            raise refuse(_PADDED)
        return nbytes // self.page_size


def _order(block: Any) -> tuple[int, ...]:
    """The block's dimensions, from the outermost in memory."""
    block = block.squeeze()
    order = sorted(range(block.dim()), key=block.stride, reverse=True)
    if not block.permute(order).is_contiguous():
        raise refuse("a KV cache layout that scatters a block; use VLLM_KV_CACHE_LAYOUT=LBHNC")
    return tuple(order)


def pages_of(blocks: list[int], first_pages: list[int], step: int) -> Any:
    return np.add.outer(first_pages, np.multiply(blocks, step)).ravel()
