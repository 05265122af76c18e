from collections.abc import Callable
from typing import Self, final

from ..._base.raw import Anchor, Memory
from ..._memory.spans import Layout

__pyx_capi__: dict[str, object]

KEY_PART_BYTES: int

def mapped_part(mapping: int, offset: int, nbytes: int) -> bytes: ...
def attached_part(address: int, nbytes: int, anchor: Anchor) -> bytes | None: ...

@final
class PeerMemory:
    def __new__(cls, parts: bytes, find_mapping: Callable[[int], Memory | None]) -> Self: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def attaches(self) -> bool: ...
