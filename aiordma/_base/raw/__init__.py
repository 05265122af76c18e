"""Raw memory. Each of these modules cimports those above it.

- `memory.pyx`: `Memory`, which is a range of addresses as a buffer; mappings and sealed memfds.
- `anchor.pyx`: checking that the memory behind an array, tensor or view is still there.
- `tensors.pyx`: the memory in a DLPack capsule; checking torch's tensors, and making them.
"""

from .anchor import (
    Anchor,
    Closable,
    allocation_of,
    anchor_of,
    check_views,
    checked_view,
    empty_view,
    has_moved,
    is_array,
    is_tensor,
    is_unshared,
    start_of,
    tensor_behind,
    view_of,
)
from .memory import (
    LONG_DOUBLE_DIGITS,
    Memory,
    Received,
    address_of,
    blank_bytes,
    cannot_shrink,
    is_resumable,
    keep_freed_memory,
    let_children_inherit,
    map_memory,
    map_shared,
    sealed_memfd,
)
from .tensors import CapsuleMemory, anchor_storage, plain_range, tensor_over, tensor_view

__all__ = [
    "LONG_DOUBLE_DIGITS",
    "Anchor",
    "CapsuleMemory",
    "Closable",
    "Memory",
    "Received",
    "address_of",
    "allocation_of",
    "anchor_of",
    "anchor_storage",
    "blank_bytes",
    "cannot_shrink",
    "check_views",
    "checked_view",
    "empty_view",
    "has_moved",
    "is_array",
    "is_resumable",
    "is_tensor",
    "is_unshared",
    "keep_freed_memory",
    "let_children_inherit",
    "map_memory",
    "map_shared",
    "plain_range",
    "sealed_memfd",
    "start_of",
    "tensor_behind",
    "tensor_over",
    "tensor_view",
    "view_of",
]
