"""A real GPU, and one simulated in host memory.

The simulated GPU is as late as CUDA may be: a kernel or a copy takes effect only when something
waits for its stream. So a missing wait, or a buffer that is reused too soon, shows as wrong bytes.
"""

import collections
import contextlib
import enum
import errno
import mmap
import sys

from aiordma._base.raw import sealed_memfd
from aiordma._memory import cuda_driver, gpu
from aiordma._rdma import binding
from aiordma._rdma.device import OpenDevice

from .producers import CPU, contents_of


class Real:
    path = None  # whatever this machine can do

    def tensor(self, values):
        """The values are written by a kernel that has not run yet."""
        torch = sys.modules["torch"]
        source, tensor = values.cuda(), torch.zeros_like(values, device="cuda")
        torch.cuda._sleep(20_000_000)
        return tensor.copy_(source)

    def values(self, tensor):
        return tensor.cpu()


class Stream:
    def __init__(self):
        self.work, self.events, self.cuda_stream = [], 0, id(self)

    def record_event(self, event=None):
        self.events += 1
        return Event(self, list(self.work))

    def query(self):
        return not self.work


class Event:
    def __init__(self, stream, work):
        self.stream, self.work = stream, work

    def query(self):
        return not self.work

    def synchronize(self):
        with sys.modules["torch"].inference_mode():
            for step in self.work:
                with contextlib.suppress(ValueError):
                    self.stream.work.remove(step)
                    step()


class Driver:
    """Plays `cuda.bindings.driver`, whose calls take its enums and return a status in a tuple."""

    CUresult = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_NOT_SUPPORTED": 801})
    CUmemRangeHandleType = enum.IntEnum("Handle", {"CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD": 1})
    CUflushGPUDirectRDMAWritesTarget = enum.IntEnum(
        "Target", {"CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX": 0}
    )
    CUflushGPUDirectRDMAWritesScope = enum.IntEnum(
        "Scope", {"CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER": 100}
    )

    CUdevice_attribute = enum.IntEnum(
        "Attribute", {"CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING": 118}
    )
    CUGPUDirectRDMAWritesOrdering = enum.IntEnum(
        "Ordering", {"CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER": 100}
    )
    CUstream_flags = enum.IntEnum("Flags", {"CU_STREAM_NON_BLOCKING": 1})

    def __init__(self, gpu):
        self._gpu = gpu
        self.can_flush, self.ordering = True, 0

    def cuCtxGetDevice(self):
        return self.CUresult.CUDA_SUCCESS, "the current GPU"

    def cuDeviceGetAttribute(self, attrib, dev):
        assert (attrib.value, dev) == (118, "the current GPU")
        return self.CUresult.CUDA_SUCCESS, self.ordering

    def cuStreamCreate(self, Flags):
        assert Flags == 1
        stream = Stream()
        self._gpu._streams[stream.cuda_stream] = stream
        return self.CUresult.CUDA_SUCCESS, stream.cuda_stream

    def cuMemGetHandleForAddressRange(self, dptr, size, handleType, flags):
        assert (dptr % mmap.PAGESIZE, size % mmap.PAGESIZE, handleType.value, flags) == (0, 0, 1, 0)
        if self._gpu.path == "staged":
            return self.CUresult.CUDA_ERROR_NOT_SUPPORTED, None
        # It is no dma-buf, so a real kernel refuses it and peermem is next.
        return self.CUresult.CUDA_SUCCESS, sealed_memfd(size)

    def cuFlushGPUDirectRDMAWrites(self, target, scope):
        assert (target.value, scope.value) == (0, 100)
        if not self.can_flush:
            return (self.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
        self._gpu.flushes += 1
        return (self.CUresult.CUDA_SUCCESS,)


class StandIn:
    """Also plays `torch.cuda`. `path` is how a card can reach its memory, if at all."""

    Stream = Stream

    def __init__(self, monkeypatch, path):
        import torch

        self.path, self.flushes, self.largest_bounce = path, 0, 0
        self.driver = Driver(self)
        self._storages = []
        self._kernels, self._active = Stream(), None
        self._copies = collections.defaultdict(Stream)  # by device
        self._streams = {}  # those given to `tensor`, by handle
        copy = torch.Tensor.copy_

        def late_copy(to, source, non_blocking=False):
            if self._active is None:
                return copy(to, source, non_blocking)
            self._active.work.append(lambda: copy(to, source))

        def page_locked(nbytes):
            self.largest_bounce = max(self.largest_bounce, nbytes)
            return torch.full([nbytes], 0xEE, dtype=torch.uint8)

        monkeypatch.setattr(torch.Tensor, "copy_", late_copy)
        monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
        monkeypatch.setattr(gpu, "is_on_gpu", lambda tensor: self._holds(tensor.data_ptr()))
        monkeypatch.setattr(gpu, "_cuda", lambda: self)
        monkeypatch.setattr(gpu, "_page_locked", page_locked)
        monkeypatch.setattr(gpu, "_copy_stream", lambda device: self._copies[device])
        monkeypatch.setattr(gpu, "_tensor_from", self._tensor_from)
        monkeypatch.setattr(cuda_driver, "_driver", lambda: self.driver)
        if path == "staged":
            self._refuse_registration(monkeypatch)

    def _refuse_registration(self, monkeypatch):
        opened = OpenDevice.__init__

        def open_device(device, library: binding.Binding, *rest):
            opened(device, library, *rest)
            register = device.context.register

            def host_only(address, *rest):
                if self._holds(address):
                    raise OSError(errno.EFAULT, "Bad address")
                return register(address, *rest)

            device.context.register = host_only

        monkeypatch.setattr(OpenDevice, "__init__", open_device)
        monkeypatch.setattr("aiordma._rdma.device._open", {})

    def _holds(self, address):
        return any(0 <= address - s.data_ptr() < s.nbytes() for s in self._storages)

    def _tensor_from(self, capsule):
        layout = contents_of(capsule).layout
        assert layout.device_type != CPU
        layout.device_type, layout.device_index = CPU, 0
        return sys.modules["torch"].from_dlpack(capsule)

    def is_available(self):
        return True

    is_initialized = device_count = is_available

    def init(self):
        pass

    def Event(self, blocking):
        return None

    def current_stream(self, device):
        return self._kernels

    default_stream = current_stream

    def ExternalStream(self, stream_ptr, device):
        return self._streams[stream_ptr]

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        self._active = stream
        yield
        self._active = None

    def tensor(self, values, stream=None):
        """The values are written by a kernel that has not run yet, on `stream` if given."""
        tensor, stream = values.new_zeros(values.shape), stream or self._kernels
        self._storages.append(tensor.untyped_storage())
        self._streams[stream.cuda_stream] = stream
        stream.work.append(lambda: tensor.copy_(values))
        return tensor

    def values(self, tensor):
        assert not any(stream.work for stream in self._copies.values()), "a copy is still running"
        self._kernels.record_event().synchronize()
        return tensor.clone()
