"""A run of a GPT-2's layers, with a KV cache for each sequence."""

import hashlib

import msgspec
import torch
from torch.nn.functional import scaled_dot_product_attention


class Identity(msgspec.Struct, tag=True):
    """What a driver or stage tells the next before any step, so that a mismatch is refused."""

    name: str
    fingerprint: str
    split_layer: int


class Step(msgspec.Struct, tag=True):
    sequence: int
    hidden: torch.Tensor


Cache = dict[int, tuple[torch.Tensor, torch.Tensor]]  # keys and values, by layer


class Shard:
    """Layers `start` to `end`. With no start it has the embeddings, and with no end the head."""

    def __init__(self, name: str, start: int | None = None, end: int | None = None) -> None:
        import transformers

        transformers.utils.logging.disable_progress_bar()
        self.config = config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type != "gpt2":
            raise ValueError(f"{name} is a {config.model_type} model, not a GPT-2")
        lowest = 1
        for split in (start, end):
            if split is not None and not lowest <= split < config.n_layer:
                raise ValueError(
                    f"cannot split at layer {split}: {name} has {config.n_layer} layers, "
                    f"so choose from {lowest} to {config.n_layer - 1}"
                )
            lowest = (split or 0) + 1
        whole = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32)
        body = whole.requires_grad_(False).eval().transformer
        self.name, self.fingerprint = name, _fingerprint(whole)
        self.start, self.end = start or 0, config.n_layer if end is None else end
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.blocks = body.h[start:end]
        self.embeddings = torch.nn.ModuleList([body.wte, body.wpe] if start is None else [])
        self.head = torch.nn.Sequential(*[body.ln_f, whole.lm_head] if end is None else [])
        self.modules = torch.nn.ModuleList([self.blocks, self.embeddings, self.head])
        for parameter in self.modules.parameters():
            # A copy, since a view would keep the whole checkpoint mapped.
            parameter.data = parameter.data.to(self.device, copy=True)

    def __str__(self) -> str:
        weights = sum(parameter.numel() for parameter in self.modules.parameters()) / 1e6
        layers = f"layers {self.start} to {self.end - 1} of {self.name}"
        return f"{layers}, {weights:.1f}M weights, on {self.device}"

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.fingerprint, self.end)

    @torch.inference_mode()
    def forward(self, state: torch.Tensor, cache: Cache) -> torch.Tensor:
        """From new tokens or their hidden state, to their hidden state or the next token."""
        state = state.to(self.device)
        past, length = cache[self.start][0].shape[2] if cache else 0, state.shape[1]
        positions = torch.arange(past + length, device=self.device)
        if self.embeddings:
            state = self.embeddings[0](state) + self.embeddings[1](positions[past:])
        mask = positions[past:, None] >= positions if length > 1 else None
        for layer, block in enumerate(self.blocks, self.start):
            state = state + self._attend(layer, block.attn, block.ln_1(state), cache, mask)
            state = state + block.mlp(block.ln_2(state))
        return self.head(state[:, -1]).argmax(-1, keepdim=True) if self.head else state

    def _attend(self, layer, attention, state, cache, mask):
        heads = attention.c_attn(state).unflatten(-1, (3, self.config.n_head, -1))
        queries, *new = heads.permute(2, 0, 3, 1, 4)
        old = cache.get(layer)
        cache[layer] = tuple(torch.cat(p, 2) for p in zip(old, new, strict=True)) if old else new
        scale = queries.shape[-1] ** -0.5 if self.config.scale_attn_weights else 1.0
        if self.config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        mixed = scaled_dot_product_attention(queries, *cache[layer], mask, scale=scale)
        return attention.c_proj(mixed.transpose(1, 2).flatten(2))

    def start_for_driver(self):
        """For `Stage`. The caches live in this closure, and so end with the driver."""
        caches: dict[int, Cache] = {}

        def run(item: Identity | Step) -> Identity | Step:
            if isinstance(item, Identity):
                self._check(item)
                return self.identity
            return Step(
                item.sequence, self.forward(item.hidden, caches.setdefault(item.sequence, {}))
            )

        return run

    def _check(self, before: Identity) -> None:
        if before.fingerprint != self.fingerprint:
            raise ValueError(
                f"the models differ: it has {self.name} (weights {self.fingerprint}), "
                f"and the side before it {before.name} (weights {before.fingerprint})"
            )
        if before.split_layer != self.start:
            raise ValueError(
                f"the split points differ: it has --split-layer {self.start}, "
                f"and the side before it {before.split_layer}"
            )


def _fingerprint(model: torch.nn.Module) -> str:
    """Of samples from every weight, since one model can go by a name here and a folder there."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(repr((parameter.shape, parameter.flatten()[:64].tolist())).encode())
    return digest.hexdigest()[:8]
