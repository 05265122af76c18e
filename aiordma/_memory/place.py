"""Where memory is: on which NUMA nodes, or on the GPU at which PCI address."""

import ctypes
import mmap
import os
from functools import cache

from .._rdma import topology
from .._rdma.topology import Place

_MOVE_PAGES = {"x86_64": 279, "aarch64": 239, "riscv64": 239, "ppc64le": 301}  # libc has no wrapper
_SAMPLES = 8


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def of_host_memory(address: int, nbytes: int) -> frozenset[Place]:
    """Going by a few of its pages.

    Pages that are not there yet, and all if a container forbids asking, count as on this thread's
    node, since the kernel puts a page where it is first touched.
    """
    # An odd step in pages keeps interleaved memory from looking as if it were on one node.
    step = (nbytes // mmap.PAGESIZE // _SAMPLES - 1 | 1) * mmap.PAGESIZE
    pages = range(address, address + nbytes, max(step, mmap.PAGESIZE))[:_SAMPLES]
    if nodes := _nodes_of(list(pages)):
        return frozenset(nodes)
    node = topology.current().node_of_cpu.get(_libc().sched_getcpu())
    return frozenset(() if node is None else [node])


def _nodes_of(pages: list[int]) -> list[int]:
    """Given no nodes to move to, `move_pages` only reports, and faults nothing in."""
    if (call := _MOVE_PAGES.get(os.uname().machine)) is None:
        return []
    addresses, nodes = (ctypes.c_void_p * len(pages))(*pages), (ctypes.c_int * len(pages))()
    long = ctypes.c_long
    if _libc().syscall(long(call), long(0), long(len(pages)), addresses, None, nodes, long(0)):
        return []
    return [node for node in nodes if node >= 0]


def of_gpu(index: int | None) -> frozenset[Place]:
    """It is empty if the driver does not say."""
    address = _pci_address(index or 0)
    return frozenset([address] if address else ())


@cache
def _pci_address(index: int) -> str:
    """CUDA's numbers follow `CUDA_VISIBLE_DEVICES`, so only its driver can tell."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ""
    device, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetPCIBusId(text, 32, device):
        return ""
    domain, _, rest = text.value.decode().lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
