"""The calls to CUDA's driver that torch lacks, through NVIDIA's `cuda-bindings`.

All act on the context that is current in this thread.
"""

import importlib
from functools import cache
from typing import Any


@cache  # a failed import would search the path again at each flush
def _driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return None


def export_dmabuf(address: int, nbytes: int) -> int:
    """A file descriptor for those whole pages. Raises RuntimeError with the cause."""
    if (driver := _driver()) is None:
        raise RuntimeError("dma-buf needs NVIDIA's cuda-bindings: pip install cuda-bindings")
    kind = driver.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
    return int(_call(driver, "cuMemGetHandleForAddressRange", address, nbytes, kind, 0))


def new_stream() -> int | None:
    """The handle of a stream that waits for no other, or None without `cuda-bindings`."""
    if (driver := _driver()) is None:
        return None
    return int(_call(driver, "cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))


def flush_card_writes() -> bool:
    """Order a card's writes before later kernels. False without `cuda-bindings`.

    Raises RuntimeError if it fails, unless the GPU orders such writes by itself.
    """
    if (driver := _driver()) is None:
        return False
    targets = driver.CUflushGPUDirectRDMAWritesTarget
    target = targets.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX
    scope = driver.CUflushGPUDirectRDMAWritesScope.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER
    try:
        _call(driver, "cuFlushGPUDirectRDMAWrites", target, scope)
    except RuntimeError:
        if not _orders_card_writes(driver):
            raise
    return True


def _orders_card_writes(driver: Any) -> bool:
    ordering = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING
    enough = driver.CUGPUDirectRDMAWritesOrdering.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
    found = _call(driver, "cuDeviceGetAttribute", ordering, _call(driver, "cuCtxGetDevice"))
    return bool(found >= enough.value)


def _call(driver: Any, name: str, *arguments: object) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} gave {status.name}")
    return results[0] if results else None
