"""Tied arrays: those of one message that have the same memory, as a model's tied weights do.

Their bytes travel once, and their headers name the same offset. They still arrive with memory of
their own, since a receiver cannot be expected to know that changing one would change another.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from .._base.raw import Received
from . import arrays

_REUSED_FROM = 128 << 10


class TieRules(NamedTuple):
    """One connection's. `max_message` bounds a message as it is once its ties are undone."""

    max_message: int = 1 << 30
    large_memory: Callable[[int], Any] = bytearray


class Untier:
    """Finds memory for the arrays of one message that has ties.

    The last of each tie gets the message's own memory. A hook may change an array as soon as it is
    made, so the copies must come first.
    """

    def __init__(self, headers: list[arrays.Header], payload: Received, rules: TieRules) -> None:
        self.payload = payload
        self._rules = rules
        self._left = Counter(header.offset for header in headers if 0 not in header.shape)
        if (nbytes := sum(map(_nbytes, headers))) > rules.max_message:
            raise ValueError(
                f"its arrays have {nbytes} bytes, and max_message allows {rules.max_message}"
            )

    def memory_for(self, header: arrays.Header) -> Received:
        """The payload, if the next array is to lie there, or else a copy of its bytes."""
        self._left[header.offset] -= 0 not in header.shape
        if not self._left[header.offset] or 0 in header.shape:
            return self.payload
        data = memoryview(self.payload)[header.offset :][: _nbytes(header)]
        new_memory = bytearray if len(data) < _REUSED_FROM else self._rules.large_memory
        copy = memoryview(new_memory(len(data)))
        copy[:] = data
        return Received(copy, len(copy))


def _nbytes(header: arrays.Header) -> int:
    return math.prod(header.shape) * int(arrays.dtype_of(header).itemsize)
