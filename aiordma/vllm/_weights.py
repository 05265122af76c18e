"""The weight engine: each of vLLM's workers is a `Subscriber`."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

from aiordma import sync

from . import _loaded_weights

_SAMPLED = 64  # values of each tensor


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    addresses: str | list[str]  # of the publisher, or of one on each of the trainer's ranks


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int
    timeout: float = 60.0  # for the version to be published, and then for any stall


class Engine(base.WeightTransferEngine):
    """Tensors come under their checkpoint's names, and vLLM's loader fuses and shards them."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stack = ExitStack()
        self._subscriber: sync.Subscriber | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        subscriber = sync.Subscriber(init_info.addresses)
        self.shutdown()
        self._subscriber = self._stack.enter_context(subscriber)

    def start_weight_update(self) -> None:
        """The model is taken apart only once the version is there, so a failed wait spares it."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":  # vLLM's own raises there
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if self._subscriber is None:
            raise RuntimeError("init_weight_transfer_engine must name the publisher first")
        version, timeout = update_info.version, update_info.timeout
        with self._subscriber.tensors(version=version, timeout=timeout) as tensors:
            # Each worker chooses alone, so with "the newest" they could hold different ones.
            if tensors.version != version:
                raise ValueError(f"version {version} is gone: the newest is {tensors.version}")
            model, samples = type(self.model).__name__, {}

            def on_device() -> Iterator[tuple[str, Any]]:
                for name, tensor in tensors:
                    samples[name] = _sample(tensor)
                    yield name, tensor.to(self.device)

            _loaded_weights.update_began(model, version)
            reload.initialize_layerwise_reload(self.model)
            try:
                self.model.load_weights(on_device())
            except Exception as error:
                problem = f"the model holds only a part of version {version}, until the next update"
                raise RuntimeError(f"{problem}: {error}") from error
            finally:
                reload.finalize_layerwise_reload(self.model, self.model_config)
        # A trainer that was restarted may give other weights the same number.
        digest = hashlib.sha256(b"".join(samples[name] for name in sorted(samples)))
        _loaded_weights.update_succeeded(model, version, digest.hexdigest()[:16])

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._subscriber = None
        self._stack.close()


def _sample(tensor: Any) -> bytes:
    some = tensor.flatten()[:: tensor.numel() // _SAMPLED + 1]
    return bytes(some.new_empty(some.shape).copy_(some).view(torch.uint8).tolist())
