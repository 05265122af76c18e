"""CUDA memory, through torch. All that talks to CUDA is here.

Copies run on a stream of our own, and start only after the program's kernels have ended. So waiting
for one blocks the loop for one chunk, as copying host memory does, and never for a kernel.
"""

import copy
import mmap
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import anyio

from .._base.raw import Anchor, Memory, anchor_storage

Range = tuple[int, int]  # offset and length


def is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def _cuda() -> Any:
    return sys.modules["torch"].cuda


def _page_locked(nbytes: int) -> Any:
    """torch keeps these in a cache, so asking again is cheap."""
    torch = sys.modules["torch"]
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


@cache
def _copy_stream(device: Any) -> Any:
    return _cuda().Stream(device)


def _export_dmabuf(address: int, nbytes: int) -> int:
    from ibverbs import cuda

    return int(cuda.dmabuf_fd(address, nbytes))


def _flush_card_writes() -> None:
    from ibverbs import cuda

    with suppress(RuntimeError):  # unsupported where the GPU orders them by itself
        cuda.flush_gpudirect_writes()


class GpuMemory:
    """The bytes of a contiguous CUDA tensor. It keeps them alive."""

    readonly = False

    def __init__(self, tensor: Any, anchor: Anchor) -> None:
        self.anchor = anchor
        flat = tensor.detach().as_strided([tensor.numel()], [1])
        self.bytes = flat.view(sys.modules["torch"].uint8)
        self.address: int = self.bytes.data_ptr()
        self.device = self.bytes.device
        self._stream = _cuda().current_stream(self.device)  # the caller's

    def __len__(self) -> int:
        return len(self.bytes)

    def _kernels_so_far(self) -> Any:
        # A blocking event sleeps in `synchronize`, where the default kind would spin.
        return self._stream.record_event(_cuda().Event(blocking=True))

    async def settled(self) -> None:
        """Wait for the kernels that the caller's stream has been given so far."""
        if not (event := self._kernels_so_far()).query():
            await anyio.to_thread.run_sync(event.synchronize, abandon_on_cancel=True)

    def clone(self) -> "GpuMemory":
        """A copy on the same GPU, made in order on the caller's stream."""
        twin = copy.copy(self)
        with _cuda().device(self.device), _cuda().stream(self._stream):
            twin.bytes = self.bytes.new_empty(len(self))
            twin.bytes.copy_(self.bytes)
        twin.address = twin.bytes.data_ptr()
        storage = twin.bytes.untyped_storage()
        twin.anchor = anchor_storage(storage, twin.address, len(twin), False, False)
        return twin

    def copy_now(self) -> memoryview:
        """A copy in host memory. It blocks the thread, so it is for calls that cannot await."""
        self._kernels_so_far().synchronize()
        bounce = Bounce(self, len(self))
        bounce.start([(0, len(self))], to_gpu=False)
        bounce.wait()
        return bounce.view

    @contextmanager
    def _context(self) -> Iterator[None]:
        with _cuda().device(self.device):
            self._stream.query()  # any call binds the device's context to this thread
            yield

    def export(self) -> tuple[int, int, int]:
        """A dma-buf of the pages around it: file descriptor, address and length."""
        start = self.address - self.address % mmap.PAGESIZE
        length = -(-(self.address + len(self) - start) // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            with self._context():
                return _export_dmabuf(start, length), start, length
        except (ImportError, AttributeError, RuntimeError) as error:
            raise OSError(str(error)) from None

    def show_card_writes(self) -> None:
        """Make what a card has written visible to kernels launched from now on."""
        with self._context():
            _flush_card_writes()


class Bounce:
    """Page-locked host memory, into or out of which ranges of `gpu` are copied end to end."""

    def __init__(self, gpu: GpuMemory, nbytes: int) -> None:
        self._gpu = gpu
        self._host = _page_locked(nbytes)
        self._copying: Any = None
        self.view = memoryview(Memory(self._host.data_ptr(), nbytes, self._host))

    def start(self, ranges: Iterable[Range], *, to_gpu: bool) -> None:
        stream, position = _copy_stream(self._gpu.device), 0
        # In inference mode, since a tensor that was made in it can be written to only there.
        # The device comes first, or leaving the stream would make a context on the previous one.
        unchecked = sys.modules["torch"].inference_mode()
        with _cuda().device(self._gpu.device), _cuda().stream(stream), unchecked:
            for offset, length in ranges:
                there = self._gpu.bytes[offset : offset + length]
                here = self._host[position : position + length]
                destination, source = (there, here) if to_gpu else (here, there)
                destination.copy_(source, non_blocking=True)
                position += length
        self._copying = stream.record_event()

    def wait(self) -> None:
        if self._copying is not None:
            self._copying.synchronize()
            self._copying = None
