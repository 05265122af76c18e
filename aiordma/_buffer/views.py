"""Flat byte views of buffers, arrays and tensors, without importing numpy or torch."""

import re
import sys
from typing import Any

from .._errors import UnusableMemoryError
from .._memory import Memory, address_of
from . import gpu
from .gpu import GpuMemory

Flat = memoryview | GpuMemory

_POINTERS = "an array of objects holds pointers, not data"


def is_array(thing: object) -> bool:
    return isinstance(thing, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_tensor(thing: object) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch"), "Tensor", ()))


def start_of(view: Flat) -> int:
    return view.address if isinstance(view, GpuMemory) else address_of(view)


def flat_view(memory: Any) -> Flat:
    """The bytes of C-contiguous memory. The view keeps that memory alive."""
    if isinstance(memory, GpuMemory):
        return memory
    if isinstance(memory, Memory) and memory._gpu is not None:
        return GpuMemory(memory._gpu.bytes)  # anew, since the caller's stream may be another now
    if is_tensor(memory):
        return tensor_view(memory)
    if is_array(memory):
        if memory.dtype.hasobject:
            raise UnusableMemoryError(_POINTERS)
        _require_contiguous(memory.flags.c_contiguous, "numpy.ascontiguousarray(array)")
        # Through uint8, since the buffer protocol cannot describe every dtype.
        numpy = sys.modules["numpy"]
        return memoryview(numpy.frombuffer(memory, "u1") if memory.nbytes else bytearray())
    try:
        view = memoryview(memory)
    except TypeError:
        kind = type(memory).__name__
        raise TypeError(f"expected a buffer, array or tensor, not {kind}") from None
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):  # less the fields' names
        raise UnusableMemoryError(_POINTERS)
    _require_contiguous(view.c_contiguous, "bytearray(view)")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _require_contiguous(contiguous: bool, remedy: str) -> None:
    if not contiguous:
        raise UnusableMemoryError(f"the memory is not contiguous; {remedy} makes a copy that is")


def tensor_view(tensor: Any) -> Flat:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise UnusableMemoryError(f"the tensor is on {tensor.device}; tensor.cpu() moves it")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        raise UnusableMemoryError("the tensor is sparse, nested or quantized, not plain memory")
    _require_contiguous(tensor.is_contiguous(), "tensor.contiguous()")
    if tensor.is_conj() or tensor.is_neg():
        raise UnusableMemoryError("the tensor is a lazy view; use .resolve_conj().resolve_neg()")
    nbytes = tensor.nbytes
    if not nbytes:
        return memoryview(bytearray())
    if gpu.is_on_gpu(tensor):
        return GpuMemory(tensor)
    return memoryview(Memory(tensor.data_ptr(), nbytes, tensor.untyped_storage()))
