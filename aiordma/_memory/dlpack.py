"""Flat byte views of anything with `__dlpack__`, such as JAX's and CuPy's arrays."""

import sys
from contextlib import suppress
from typing import Any

from .._base.errors import UnusableMemoryError
from .._base.interruptions import raise_if_from_signal
from .._base.raw import CapsuleMemory, empty_view
from . import gpu

_CPU, _CUDA, _PAGE_LOCKED = 1, 2, 3  # DLPack's device types
_OTHER_DEVICES = {
    4: "on an OpenCL device",
    7: "on a Vulkan device",
    8: "on a Metal device",
    10: "on a ROCm device",
    11: "in ROCm's page-locked memory",
    13: "in CUDA's managed memory",
    14: "on a oneAPI device",
}
_USE_ANOTHER = "receive into {} memory, and then assign from that"


def dlpack_view(producer: Any, write: bool, in_place: bool) -> memoryview | gpu.GpuMemory:
    """As `flat_view`, but it refuses a read-only destination itself, since it knows the cause."""
    kind = type(producer).__name__
    memory = _take(producer, in_place)
    try:
        if not memory.nbytes:
            return empty_view()
        if not memory.contiguous:
            remedy = _USE_ANOTHER.format("contiguous") if in_place else "send a copy in C order"
            raise UnusableMemoryError(f"the {kind} is not contiguous; {remedy}")
        cause = _why_read_only(producer, memory)
        if write and cause:
            raise UnusableMemoryError(f"the {kind} {cause}; {_USE_ANOTHER.format('writable')}")
        if memory.device_type == _CUDA:
            return gpu.from_capsule(memory.as_bytes(), readonly=bool(cause))
        return memory.host_view(bool(cause), write)
    finally:
        del memory  # or a traceback would keep the producer from freeing it


def _take(producer: Any, in_place: bool) -> CapsuleMemory:
    try:
        device_type, index = _device_of(producer)
        _require_usable(device_type, in_place)
        if device_type == _CUDA:
            with gpu.importing_from(index) as stream:
                memory = CapsuleMemory(_capsule_of(producer, stream=stream))
        else:
            memory = CapsuleMemory(_capsule_of(producer))
    except MemoryError:
        raise
    except Exception as error:  # any at all, since each library has its own
        raise_if_from_signal(error)
        kind = type(producer).__name__
        raise UnusableMemoryError(f"cannot use the {kind}'s memory: {error}") from None
    # Otherwise the wrong stream would be waited for, or the CPU would touch a device's address.
    if _place(memory.device_type, memory.device_index) != _place(device_type, index):
        del memory
        raise UnusableMemoryError(
            f"the {type(producer).__name__}'s memory is not where its __dlpack_device__ says"
        )
    return memory


def _device_of(producer: Any) -> tuple[int, int]:
    if _is_from_jax(producer) and producer.is_deleted():
        raise UnusableMemoryError("it has been deleted, or donated to a computation")
    if not hasattr(producer, "__dlpack_device__"):
        return _CPU, 0
    device_type, index = producer.__dlpack_device__()
    return int(getattr(device_type, "value", device_type)), int(index)


def _place(device_type: int, index: int) -> tuple[int, int]:
    return (_CPU, 0) if device_type in (_CPU, _PAGE_LOCKED) else (device_type, index)


def _require_usable(device_type: int, in_place: bool) -> None:
    if device_type not in (_CPU, _CUDA, _PAGE_LOCKED):
        where = _OTHER_DEVICES.get(device_type, f"on a device of DLPack's type {device_type}")
        remedy = _USE_ANOTHER.format("host or CUDA") if in_place else "copy it to the host first"
        raise UnusableMemoryError(f"it is {where}; {remedy}")


def _capsule_of(producer: Any, **stream: int) -> object:
    with suppress(TypeError):  # before DLPack 1.0 there were no such arguments, and no copies
        return producer.__dlpack__(max_version=(1, 0), copy=False, **stream)
    return producer.__dlpack__(**stream)


def _is_from_jax(producer: Any) -> bool:
    return isinstance(producer, getattr(sys.modules.get("jax"), "Array", ()))


def _why_read_only(producer: Any, memory: CapsuleMemory) -> str | None:
    if _is_from_jax(producer):
        return "is read-only, as all of JAX's arrays are"
    if memory.readonly:
        return "is read-only"
    if memory.copied:
        return "counts as read-only, since it gives only a copy of its memory"
    if memory.versioned or _says_writable(producer, memory.device_type):
        return None
    return "counts as read-only, since DLPack before 1.0 cannot say whether it is"


def _says_writable(producer: Any, device_type: int) -> bool:
    """Immutable arrays give legacy capsules too. CuPy 13 tells through this other protocol."""
    name = "__cuda_array_interface__" if device_type == _CUDA else "__array_interface__"
    with suppress(AttributeError, BufferError, LookupError, RuntimeError, TypeError):
        return getattr(producer, name)["data"][1] is False
    return False
