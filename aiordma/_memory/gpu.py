"""CUDA memory, through torch. All that talks to CUDA is here, or in `cuda_driver.py`.

Copies run on a stream of our own, and start only after the program's kernels have ended. So waiting
for one blocks the loop for one chunk, as copying host memory does, and never for a kernel.
"""

import copy
import importlib
import mmap
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from operator import attrgetter
from typing import Any

from .._base.errors import TransferError, UnusableMemoryError
from .._base.raw import Anchor, Memory, anchor_storage, is_tensor
from .._base.workers import Workers
from .._loop import off_loop
from . import cuda_driver

Range = tuple[int, int]  # offset and length

_LEGACY_STREAM = 1  # CUDA's other name for the default stream, whose handle is 0

is_on_gpu: Callable[[Any], bool] = attrgetter("is_cuda")


def _cuda() -> Any:
    return sys.modules["torch"].cuda


def _page_locked(nbytes: int) -> Any:
    """torch keeps these in a cache, so asking again is cheap."""
    torch = sys.modules["torch"]
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


@contextmanager
def _context_of(device: Any) -> Iterator[None]:
    with _cuda().device(device):
        # Any call binds the device's context to this thread.
        _cuda().current_stream(device).query()
        yield


@cache
def _copy_stream(device: Any) -> Any:
    """Not one of torch's: it lends out the same 32 in turn, so a copy could wait for a kernel."""
    with _context_of(device):
        handle = cuda_driver.new_stream()
    if handle is None:  # the streams of high priority are another pool, which few programs use
        return _cuda().Stream(device, priority=-1)
    return _cuda().ExternalStream(handle, device)


class _NamedStream:
    """A stream that the caller gave. It keeps alive the object, which may own the stream."""

    def __init__(self, stream: object) -> None:
        self._given = stream
        is_torchs = "torch" in sys.modules and isinstance(stream, _cuda().Stream)
        self._handle = None if is_torchs else _handle_of(stream)
        self._wrapped: dict[Any, Any] = {}

    def on(self, device: Any) -> Any:
        """As torch's stream. A bare handle does not say its device, so it is the memory's."""
        if self._handle is None:
            return self._given
        if self._handle <= _LEGACY_STREAM:  # `ExternalStream` would misread both
            return _cuda().default_stream(device)
        if device not in self._wrapped:
            self._wrapped[device] = _cuda().ExternalStream(self._handle, device)
        return self._wrapped[device]


def _handle_of(stream: object) -> int:
    kind = type(stream).__name__
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        match protocol() if callable(protocol) else protocol:  # at first it was an attribute
            case (0, handle):
                pass
            case other:
                raise TypeError(f"stream: {kind}.__cuda_stream__ gave {other!r}, not (0, handle)")
    else:
        handle = getattr(stream, "ptr", stream)
    if not isinstance(handle, int) or isinstance(handle, bool):
        raise TypeError(
            "stream must be a torch.cuda.Stream, a CUDA stream's handle as an int, or an object "
            f"that has one as __cuda_stream__ or .ptr, not {kind}"
        )
    if not 0 <= handle < 1 << 63:
        raise TypeError(f"stream: {handle} is not the handle of a CUDA stream")
    return handle


class _StreamsOfThread:
    """The current stream of each GPU, in the thread that makes this."""

    def __init__(self) -> None:
        self._streams = [_cuda().current_stream(index) for index in range(_cuda().device_count())]

    def on(self, device: Any) -> Any:
        return self._streams[device.index or 0]


_named_stream: ContextVar[_NamedStream | _StreamsOfThread | None]
_named_stream = ContextVar("stream", default=None)


def keep_current_streams() -> None:
    """Have this context wait on this thread's streams, in whichever thread it runs later."""
    is_ready = hasattr(sys.modules.get("torch"), "cuda") and _cuda().is_initialized()
    _named_stream.set(_StreamsOfThread() if is_ready else None)


def using_stream(stream: object) -> AbstractContextManager[None]:
    """Each `GpuMemory` made inside waits on `stream`, rather than on the caller's current one.

    Raises:
        TypeError: it is not a CUDA stream.
    """
    return _using(_NamedStream(stream))


@contextmanager
def _using(stream: _NamedStream) -> Iterator[None]:
    token = _named_stream.set(stream)
    try:
        yield
    finally:
        _named_stream.reset(token)


def _callers_stream(device: Any) -> Any:
    if (named := _named_stream.get()) is not None:
        return named.on(device)
    # `current_stream` builds a new object in Python each time, which a list would pay per tensor.
    handle_on = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
    if handle_on is None or device.index is None:
        return _cuda().current_stream(device)
    return _current_stream(device, handle_on(device.index))


@lru_cache(256)
def _current_stream(device: Any, handle: int) -> Any:
    return _cuda().current_stream(device)


def _work_so_far(stream: Any) -> Any:
    # A blocking event sleeps in `synchronize`, where the default kind would spin.
    return stream.record_event(_cuda().Event(blocking=True))


# Any number of calls may wait behind one long kernel, and must not hold up pinning or a disk.
_event_waiters = Workers()


async def _settled(streams: Iterable[Any]) -> None:
    # All are recorded before the first wait, or kernels launched meanwhile would count too.
    for event in [_work_so_far(stream) for stream in streams]:
        if not event.query():
            await off_loop(event.synchronize, thread=_event_waiters)


async def gpus_settled(values: Iterable[Any]) -> None:
    """Wait for the caller's stream on each GPU that has one of `values`, whatever its layout."""
    devices = {each.device for each in values if is_tensor(each) and is_on_gpu(each)}
    await _settled(map(_callers_stream, devices))


class GpuMemory:
    """The bytes of a contiguous CUDA tensor. It keeps them alive."""

    def __init__(self, tensor: Any, anchor: Anchor, readonly: bool = False) -> None:
        self.anchor = anchor
        self.readonly = readonly
        self._nbytes: int = tensor.nbytes
        self.address: int = tensor.data_ptr()
        self.device = tensor.device
        self._stream = _callers_stream(self.device)
        self._stream_owner = _named_stream.get()

    def __len__(self) -> int:
        return self._nbytes

    @cached_property
    def bytes(self) -> Any:
        """As a flat tensor, which takes microseconds to make, and which a card does not need."""
        # From the storage, since the program may have reshaped its tensor or pointed it elsewhere.
        torch = sys.modules["torch"]
        whole = torch.empty(0, dtype=torch.uint8, device=self.anchor.storage.device)
        offset = self.address - self.anchor.start
        return whole.set_(self.anchor.storage).as_strided([self._nbytes], [1], offset)

    def extended(self, nbytes: int) -> "GpuMemory":
        """`nbytes` of its storage from the same start, with the same stream."""
        longer = copy.copy(self)
        longer._nbytes = nbytes
        vars(longer).pop("bytes", None)
        return longer

    def pieces(self, offset: int, length: int) -> Iterable["Piece"]:
        return [(self, offset, length)]

    def for_caller(self) -> "GpuMemory":
        """The same memory for a later call, whose stream may be another. It must still be there."""
        self.anchor.check(self.address, len(self), False)
        twin = copy.copy(self)
        twin._stream, twin._stream_owner = _callers_stream(self.device), _named_stream.get()
        return twin

    def is_settled(self) -> bool:
        return bool(self._stream.query())

    async def settled(self) -> None:
        """Wait for the kernels that the caller's stream has been given so far."""
        await _settled([self._stream])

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
        _work_so_far(self._stream).synchronize()
        bounce = Bounce(self, len(self))
        bounce.start([(0, len(self))], to_gpu=False)
        bounce.wait()
        return bounce.view

    def export(self) -> tuple[int, int, int]:
        """A dma-buf of the pages around it: file descriptor, address and length."""
        start = self.address - self.address % mmap.PAGESIZE
        length = -(-(self.address + len(self) - start) // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            with _context_of(self.device):
                return cuda_driver.export_dmabuf(start, length), start, length
        except RuntimeError as error:
            raise OSError(str(error)) from None

    def show_card_writes(self) -> None:
        """Make what a card has written visible to kernels launched from now on."""
        try:
            with _context_of(self.device):
                if cuda_driver.flush_card_writes():
                    return
            # Submitting work and waiting for it also orders a card's writes, only more slowly.
            bounce = Bounce(self, 1)
            bounce.start([(len(self) - 1, 1)], to_gpu=False)
            bounce.wait()
        except RuntimeError as error:
            raise TransferError(
                f"kernels on {self.device} may not see what the card wrote: {error}. "
                "AIORDMA_VERBS_GPUDIRECT=false copies through the host instead"
            ) from None


@contextmanager
def importing_from(index: int) -> Iterator[int]:
    """Make that GPU current, as DLPack's producers need, and give the stream to tell them of.

    A producer has the stream wait for its own work, so that `GpuMemory.settled` covers that too.
    """
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise UnusableMemoryError("it is on a GPU, which needs torch: pip install torch") from None
    if not _cuda().is_available():
        raise UnusableMemoryError(
            f"it is on a GPU, which torch {torch.__version__} cannot use; install a build for CUDA"
        )
    with _cuda().device(index):
        _cuda().init()
        yield _callers_stream(torch.device("cuda", index)).cuda_stream or _LEGACY_STREAM


def _tensor_from(capsule: object) -> Any:
    return sys.modules["torch"].from_dlpack(capsule)


def from_capsule(capsule: object, readonly: bool) -> GpuMemory:
    """The memory in a DLPack capsule of flat bytes on a GPU."""
    tensor = _tensor_from(capsule)
    storage = tensor.untyped_storage()
    anchor = anchor_storage(storage, tensor.data_ptr(), tensor.nbytes, False, False)
    return GpuMemory(tensor, anchor, readonly)


Piece = tuple[memoryview | GpuMemory, int, int]  # a part, and an offset and length in it


class GpuParts:
    """Flat views laid end to end, of which at least one is on a GPU. It keeps them alive."""

    def __init__(self, parts: list[memoryview | GpuMemory]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        on_gpus = [part for part in parts if isinstance(part, GpuMemory)]
        self._streams = {part._stream for part in on_gpus}
        self._one_on_each_gpu = list({part.device: part for part in on_gpus}.values())

    def __len__(self) -> int:
        return self._starts[-1]

    def pieces(self, offset: int, length: int) -> Iterable[Piece]:
        """That range, cut where one part ends and the next begins."""
        end = offset + length
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            stop = min(end, self._starts[index + 1])
            yield self._parts[index], offset - self._starts[index], stop - offset
            offset = stop

    def for_caller(self) -> "GpuParts":
        """The same memory for a later call, whose stream may be another."""
        twin = copy.copy(self)
        twin._one_on_each_gpu = [part.for_caller() for part in self._one_on_each_gpu]
        twin._streams = {part._stream for part in twin._one_on_each_gpu}
        return twin

    def is_settled(self) -> bool:
        return all(stream.query() for stream in self._streams)

    async def settled(self) -> None:
        """Wait for the kernels that the parts' streams have been given so far."""
        await _settled(self._streams)

    def show_card_writes(self) -> None:
        """Make what a card has written visible to kernels launched from now on."""
        for part in self._one_on_each_gpu:
            part.show_card_writes()


OnGpu = GpuMemory | GpuParts


class Bounce:
    """Page-locked host memory, into or out of which ranges of `gpu` are copied end to end."""

    def __init__(self, gpu: OnGpu, nbytes: int) -> None:
        self._gpu = gpu
        self._host = _page_locked(nbytes)
        self._copying: dict[Any, Any] = {}  # for each device, an event after its last copy
        self.view = memoryview(Memory(self._host.data_ptr(), nbytes, self._host))

    def start(self, ranges: Iterable[Range], *, to_gpu: bool) -> None:
        """What lies in parts on the host is copied at once."""
        copies: dict[Any, list[tuple[Any, Any]]] = {}
        position = 0
        for each in ranges:
            for part, offset, length in self._gpu.pieces(*each):
                there, here = slice(offset, offset + length), slice(position, position + length)
                position += length
                if isinstance(part, GpuMemory):
                    ends = part.bytes[there], self._host[here]
                    copies.setdefault(part.device, []).append(ends if to_gpu else ends[::-1])
                elif to_gpu:
                    part[there] = self.view[here]
                else:
                    self.view[here] = part[there]
        for device, on_device in copies.items():
            self._start_on(device, on_device)

    def _start_on(self, device: Any, copies: list[tuple[Any, Any]]) -> None:
        stream = _copy_stream(device)
        # In inference mode, since a tensor that was made in it can be written to only there.
        # The device comes first, or leaving the stream would make a context on the previous one.
        unchecked = sys.modules["torch"].inference_mode()
        with _cuda().device(device), _cuda().stream(stream), unchecked:
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)
        self._copying[device] = stream.record_event()

    def wait(self) -> None:
        for event in self._copying.values():
            event.synchronize()
        self._copying.clear()
