"""Flat byte views of buffers, arrays and tensors, without importing numpy or torch.

`flat_view` decides whether an object's memory may be touched. An object's own address and shape
prove nothing, since they stay as they were when the memory behind it is freed.
"""

import sys
from collections.abc import Hashable
from typing import Any

from .._base.errors import UnusableMemoryError
from .._base.raw import (
    Anchor,
    Memory,
    address_of,
    anchor_of,
    anchor_storage,
    checked_view,
    empty_view,
    is_array,
    is_tensor,
    refuse_pointers,
    view_of,
)
from . import gpu
from .gpu import GpuMemory

Flat = memoryview | GpuMemory

_NEW_TENSOR = "torch.empty(tensor.shape, dtype=tensor.dtype)"
_NOT_PLAIN = "the tensor is sparse, nested, quantized or in mkldnn's layout, not plain memory"


def start_of(view: Flat) -> int:
    return view.address if isinstance(view, GpuMemory) else address_of(view)


def anchor_under(view: Flat) -> Anchor:
    return view.anchor if isinstance(view, GpuMemory) else anchor_of(view)


def allocation_of(view: Flat) -> Hashable | None:
    """Equal for living views from `flat_view` that lie in one allocation. None if it is unknown."""
    return anchor_under(view).allocation or None


def covering(lowest: Flat, nbytes: int) -> Flat:
    """`nbytes` of the allocation that `lowest` lies in, from its start. Read-only if that is."""
    anchor, address = anchor_under(lowest), start_of(lowest)
    anchor.check_reach(address, nbytes)  # it follows the whole allocation, so it serves for both
    if isinstance(lowest, GpuMemory):
        return lowest.extended(nbytes)
    return view_of(address, nbytes, anchor, lowest.readonly)


def flat_view(memory: Any, write: bool = False, in_place: bool = False, copy: bool = False) -> Flat:
    """The bytes of C-contiguous memory. The view keeps that memory alive.

    Args:
        write: They will be written to. Memory that says it is read-only is the caller's to refuse.
        in_place: They may be written to later, so no error should advise a copy.
        copy: Return a copy of memory that is not contiguous, rather than refuse it.

    Raises:
        UnusableMemoryError: with the cause and the remedy.
        TypeError: it is not a buffer, array or tensor.
    """
    if is_array(memory):
        if memory.dtype.hasobject:
            raise UnusableMemoryError("an array of objects holds pointers, not data")
        if (flat := checked_view(memory, write)) is not None:
            return flat
        if copy:
            return flat_view(sys.modules["numpy"].asarray(memory, order="C"))
        remedies = "numpy.ascontiguousarray(array)", "numpy.empty(array.shape, array.dtype)"
    elif is_tensor(memory):
        if (plain := _tensor_view(memory, write, write or in_place)) is not None:
            return plain
        if copy:
            return flat_view(memory.detach().resolve_conj().resolve_neg().contiguous())
        remedies = "tensor.contiguous()", _NEW_TENSOR
        if memory.is_contiguous():
            remedies = "tensor.resolve_conj().resolve_neg()", _NEW_TENSOR
            raise _refusal("the tensor is a lazy view", remedies, write or in_place)
    elif isinstance(memory, GpuMemory):
        return memory
    elif isinstance(memory, Memory) and memory._gpu is not None:
        whole = memory._gpu
        whole.anchor.check(whole.address, len(whole), write)
        # Anew, as the caller's stream may be another.
        return GpuMemory(whole.bytes, whole.anchor, whole.readonly)
    else:
        try:
            view = memoryview(memory)
        except TypeError:
            kind = type(memory).__name__
            raise TypeError(f"expected a buffer, array or tensor, not {kind}") from None
        try:
            refuse_pointers(view)
            if (flat := checked_view(view, write)) is not None:
                return flat
            if copy:
                return flat_view(view.tobytes())
        finally:
            del view  # or a traceback would keep the memory from being closed or resized
        remedies = "bytearray(view)", "bytearray(view.nbytes)"
    raise _refusal("the memory is not contiguous", remedies, write or in_place)


def _refusal(cause: str, remedies: tuple[str, str], in_place: bool) -> UnusableMemoryError:
    """The first remedy makes a copy that would serve, and the second new memory that would."""
    if in_place:
        return UnusableMemoryError(
            f"{cause}; receive into {remedies[1]}, and then assign from that"
        )
    return UnusableMemoryError(f"{cause}; {remedies[0]} makes a copy that can be sent")


def _tensor_view(tensor: Any, write: bool, in_place: bool) -> Flat | None:
    """None if its memory is there, but is not simply its values in order."""
    torch = sys.modules["torch"]
    on_host = tensor.is_cpu
    if not (on_host or tensor.is_cuda):
        if tensor.is_meta:
            raise UnusableMemoryError("the tensor is on meta, so it has no memory")
        cause = f"the tensor is on {tensor.device}"
        raise _refusal(cause, ("tensor.cpu()", _NEW_TENSOR), in_place)
    if tensor.is_quantized or tensor.is_nested:  # the other unusual layouts have no storage
        raise UnusableMemoryError(_NOT_PLAIN)
    try:
        contiguous, nbytes = tensor.is_contiguous(), tensor.nbytes
        if not nbytes:
            return empty_view()
        storage = tensor.untyped_storage()
        if type(tensor) is not torch.Tensor and hasattr(tensor, "fake_mode"):
            raise RuntimeError  # before torch warns about asking for its address
        address = tensor.data_ptr()
        reach = nbytes if contiguous else _reach(tensor)
        anchor = anchor_storage(storage, address, reach, write, on_host)
    except (RuntimeError, ValueError, OverflowError) as error:
        raise UnusableMemoryError(_why_no_memory(tensor, error, in_place)) from None
    if not contiguous or tensor.is_conj() or tensor.is_neg():
        return None
    return GpuMemory(tensor, anchor) if gpu.is_on_gpu(tensor) else view_of(address, nbytes, anchor)


def _reach(tensor: Any) -> int:
    """Bytes from its first element to the end of its last. torch has no negative strides."""
    last = 0
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return (last + 1) * int(tensor.itemsize)


def _why_no_memory(tensor: Any, error: Exception, in_place: bool) -> str:
    torch, kind = sys.modules["torch"], type(tensor).__name__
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
