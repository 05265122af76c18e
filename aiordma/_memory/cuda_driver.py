"""The two calls to CUDA's driver that torch lacks, through NVIDIA's `cuda-bindings`.

Both act on the context that is current in this thread.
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
    status, fd = driver.cuMemGetHandleForAddressRange(address, nbytes, kind, 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuMemGetHandleForAddressRange gave {status.name}")
    return int(fd)


def flush_card_writes() -> bool:
    """Whether it was done. It succeeds at once on a GPU that orders such writes by itself."""
    if (driver := _driver()) is None:
        return False
    targets = driver.CUflushGPUDirectRDMAWritesTarget
    scopes = driver.CUflushGPUDirectRDMAWritesScope
    try:
        (status,) = driver.cuFlushGPUDirectRDMAWrites(
            targets.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
            scopes.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
        )
    except RuntimeError:  # there is no libcuda, or it lacks the function
        return False
    return bool(status == driver.CUresult.CUDA_SUCCESS)
