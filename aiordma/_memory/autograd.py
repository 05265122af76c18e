"""Telling autograd that a tensor has been filled.

torch counts the changes to each tensor, and `backward` refuses to use one that has changed since
`forward` saved it. It cannot see a write to the tensor's address, so the gradient would be wrong.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from .._base.raw import is_tensor, tensor_behind
from .gpu import GpuMemory
from .parts import is_in_parts, parts_of


def filled(memory: Any) -> None:
    """Count a change to each tensor behind `memory`, as `copy_` does.

    `memory` is anything that `borrow` takes. Call this both before the first byte is written and
    after the last, however the writing ends: other tasks may run `forward` or `backward` meanwhile.
    """
    if "torch" in sys.modules and (tensors := list(_tensors_behind(memory))):
        change_counter()(tensors)


def _tensors_behind(memory: Any) -> Iterator[Any]:
    for part in parts_of(memory) if is_in_parts(memory) else [memory]:
        if is_tensor(part):
            yield part
        elif (
            tensor := tensor_behind(part.anchor if type(part) is GpuMemory else part)
        ) is not None:
            yield tensor


@cache
def change_counter() -> Callable[[list[Any]], None]:
    """Gives `filled`, for a caller that has found the tensors already."""
    torch = sys.modules["torch"]
    # It is private, but `torch.autograd.graph.increment_version`, which calls it, takes twice as
    # long, and adds over a twentieth to a small read.
    increment: Callable[[Any], None] = torch._C._increment_version
    if torch.__version__ >= (2, 5):
        return increment

    def one_at_a_time(tensors: list[Any]) -> None:
        for tensor in tensors:
            if not tensor.is_inference():  # which has no counter
                increment(tensor)

    return one_at_a_time
