from typing import Any, final

from .._base.raw import Anchor
from .buffer import Buffer
from .gpu import GpuMemory
from .pins import Pins
from .views import Flat

@final
class Found:
    address: int
    nbytes: int
    readonly: bool
    gpu: GpuMemory | None
    anchor: Anchor
    buffer: Buffer | None
    pins: Pins
    tensor: Any
    def view(self, nbytes: int, /) -> Flat: ...

@final
class Run:
    lowest: Found
    others: list[Found] | None
    end: int
