"""A vLLM plugin with slow torch stand-ins for the CPU kernels that its published wheel lacks.

A layer's cache is [block, head, token, key and value]. vLLM passes its first half as the keys.
"""

import itertools

import torch


def by_token(keys):
    """The whole cache, as [block, token, head, key or value, width]."""
    blocks, heads, tokens, width = keys.shape
    strides = keys.stride(0), 2 * width, keys.stride(1), width, 1
    return keys.as_strided((blocks, tokens, heads, 2, width), strides)


def map_slots(starts, positions, tables, slots, block_size):
    rows = torch.repeat_interleave(starts.diff())
    where = positions[: len(rows)]
    slots[: len(rows)] = tables[rows, where // block_size] * block_size + where % block_size


def store(key, value, keys, values, slots, *_, **__):
    (rows,) = torch.where(slots[: len(key)] >= 0)
    cache = by_token(keys)
    places = slots[rows] // cache.shape[1], slots[rows] % cache.shape[1]
    cache[places] = torch.stack([key[rows], value[rows]], dim=2)


def attend(*, query, key_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    cache, spans = by_token(key_cache), itertools.pairwise(query_start_loc.tolist())
    for (start, end), length, table in zip(spans, seq_lens.tolist(), block_table, strict=False):
        past = torch.arange(length)
        seen = cache[table[past // cache.shape[1]], past % cache.shape[1]]
        seen = seen.repeat_interleave(query.shape[1] // seen.shape[1], dim=1)
        scores = torch.einsum("qhw,khw->hqk", query[start:end], seen[:, :, 0]) * scale
        scores.masked_fill_(past > past[length - (end - start) :, None], -torch.inf)
        output[start:end] = torch.einsum("hqk,khw->qhw", scores.softmax(-1), seen[:, :, 1])


def install():
    from vllm import _custom_ops
    from vllm.model_executor.layers import utils

    utils.check_cpu_sgl_kernel = lambda *_: False
    _custom_ops.cpu_attention_with_kv_cache = attend
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = store
    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1).flatten()
    torch.ops._C.fused_gumbel_argmax = lambda logits, _: logits.softmax(-1).multinomial(1).flatten()
    torch.ops._C.init_cpu_memory_env = lambda _: None
