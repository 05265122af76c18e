from collections.abc import Callable
from typing import Any, Self, final

from .anchor import Anchor
from .memory import Memory

@final
class CapsuleMemory:
    address: int
    nbytes: int
    device_type: int
    device_index: int
    contiguous: bool
    versioned: bool
    readonly: bool
    copied: bool
    def __new__(cls, capsule: object) -> Self: ...
    def host_view(self, readonly: bool, write: bool) -> memoryview: ...
    def as_bytes(self) -> object: ...

def plain_range(thing: object, /) -> tuple[int, int] | None: ...
def tensor_view(
    tensor: Any, write: bool, is_on_gpu: Callable[[Any], bool]
) -> memoryview | Anchor | None: ...
def anchor_storage(
    storage: Any, address: int, nbytes: int, write: bool, on_host: bool
) -> Anchor: ...
def tensor_over(
    shape: tuple[int, ...], dtype: tuple[int, int], memory: Memory, offset: int
) -> Any: ...
