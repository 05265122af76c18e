"""Flat byte views of buffers, arrays and tensors, without importing numpy or torch.

`flat_view` decides whether an object's memory may be touched. An object's own address and shape
prove nothing, since they stay as they were when the memory behind it is freed.

It is compiled, since every array of every message comes through here.
"""

import sys
from typing import Any

from .._base.errors import UnusableMemoryError
from .._base.raw import (
    Anchor,
    Memory,
    anchor_of,
    checked_view,
    is_array,
    is_tensor,
    tensor_view,
)
from .._base.raw import allocation_of as allocation_of
from .._base.raw import start_of as start_of
from . import gpu
from .dlpack import dlpack_view
from .gpu import GpuMemory

Flat = memoryview | GpuMemory

_NEW_TENSOR = "torch.empty(tensor.shape, dtype=tensor.dtype)"
_NOT_CONTIGUOUS = "the memory is not contiguous"
_NOT_PLAIN = "the tensor is sparse, nested, quantized or in mkldnn's layout, not plain memory"


def anchor_under(view: Flat) -> Anchor:
    return view.anchor if isinstance(view, GpuMemory) else anchor_of(view)


def flat_view(memory: Any, write: bool = False, in_place: bool = False, copy: bool = False) -> Flat:
    """The bytes of C-contiguous memory. The view keeps that memory alive.

    Args:
        write: They will be written to. Memory that says it is read-only is the caller's to refuse.
        in_place: They may be written to later, so no error should advise a copy.
        copy: Return a copy of memory that is not contiguous, rather than refuse it.

    Raises:
        UnusableMemoryError: with the cause and the remedy.
        TypeError: it is not a buffer, array or tensor, and has no `__dlpack__`.
    """
    if not is_tensor(memory):
        if (view := checked_view(memory, write)) is not None:
            return view
        return _other_view(memory, write, write or in_place, copy)
    found = _checked_tensor(memory, write, write or in_place)
    if found is not None:
        if write or in_place:
            # A lasting view must not keep the tensor's graph, or attributes that lead back to it.
            anchor = found if isinstance(found, Anchor) else anchor_of(found)
            anchor.tensor = memory.detach() if in_place else memory
        return GpuMemory(memory, found) if isinstance(found, Anchor) else found
    if copy:
        return flat_view(memory.detach().resolve_conj().resolve_neg().contiguous())
    cause, remedy = _NOT_CONTIGUOUS, "tensor.contiguous()"
    if memory.is_contiguous():
        cause, remedy = "the tensor is a lazy view", "tensor.resolve_conj().resolve_neg()"
    raise UnusableMemoryError(_advice(cause, (remedy, _NEW_TENSOR), write or in_place))


def is_flat(array: Any, write: bool) -> bool:
    """Whether `flat_view` needs no copy of an array or tensor. It raises as that does."""
    if is_tensor(array):
        return _checked_tensor(array, write, write) is not None
    return checked_view(array, write) is not None


def _checked_tensor(tensor: Any, write: bool, in_place: bool) -> memoryview | Anchor | None:
    try:
        return tensor_view(tensor, write, gpu.is_on_gpu)
    except (RuntimeError, ValueError, OverflowError) as error:
        raise UnusableMemoryError(_why_no_memory(tensor, error, in_place)) from None


def _other_view(memory: Any, write: bool, in_place: bool, copy: bool) -> Flat:
    """For what is neither a tensor nor a contiguous buffer."""
    if isinstance(memory, GpuMemory):
        return memory
    if isinstance(memory, Memory) and memory._gpu is not None:
        whole = memory._gpu
        whole.anchor.check(whole.address, len(whole), write)
        # Anew, as the caller's stream may be another.
        return GpuMemory(whole.bytes, whole.anchor, whole.readonly)
    if is_array(memory):
        if copy:
            return flat_view(sys.modules["numpy"].asarray(memory, order="C"))
        remedies = "numpy.ascontiguousarray(array)", "numpy.empty(array.shape, array.dtype)"
    elif hasattr(memory, "__dlpack__"):
        return dlpack_view(memory, write, in_place)
    else:
        try:
            view = memoryview(memory)
        except TypeError:
            kind = type(memory).__name__
            raise TypeError(f"expected a buffer, array or tensor, not {kind}") from None
        with view:  # or a traceback would keep the memory from being closed or resized
            if copy:
                return flat_view(view.tobytes())
        remedies = "bytearray(view)", "bytearray(view.nbytes)"
    raise UnusableMemoryError(_advice(_NOT_CONTIGUOUS, remedies, in_place))


def _advice(cause: str, remedies: tuple[str, str], in_place: bool) -> str:
    """The first remedy makes a copy that would serve, and the second new memory that would."""
    if in_place:
        return f"{cause}; receive into {remedies[1]}, and then assign from that"
    return f"{cause}; {remedies[0]} makes a copy that can be sent"


def _why_no_memory(tensor: Any, error: Exception, in_place: bool) -> str:
    torch, kind = sys.modules["torch"], type(tensor).__name__
    if tensor.is_meta:
        return "the tensor is on meta, so it has no memory"
    if not (tensor.is_cpu or tensor.is_cuda):
        return _advice(f"the tensor is on {tensor.device}", ("tensor.cpu()", _NEW_TENSOR), in_place)
    if tensor.is_quantized or tensor.is_nested:
        return _NOT_PLAIN
    if hasattr(tensor, "to_local") and hasattr(tensor, "full_tensor"):
        whole = "" if in_place else ", or .full_tensor() for all of it"
        return f"a {kind} has no memory of its own; use .to_local() for this rank's shard{whole}"
    if isinstance(error, UnusableMemoryError):
        return str(error)
    if tensor.layout is not torch.strided:
        return _NOT_PLAIN
    if torch.nn.parameter.is_lazy(tensor):
        return f"an {kind} has no memory yet; run its module once first"
    if kind == "AsyncCollectiveTensor":
        return f"an {kind} has no memory of its own; use .wait()"
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return "the tensor has no memory of its own, as in a torch.func transform or a zero tensor"
    return f"a {kind} has no memory of its own; use a plain tensor, such as one that it wraps"
