"""What a process holds of each tensor in a state dict, be that an array, a tensor or a DTensor."""

import importlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._base.errors import UnusableMemoryError
from .._base.raw import is_array, is_tensor
from .._connection import addons
from ._boxes import Box, Shape
from ._wire import Entry

Items = list[tuple[str, Any]]


class Shard(NamedTuple):
    """`local` is the `box` of a tensor of that `shape`."""

    name: str
    local: Any
    shape: Shape
    box: Box
    is_flat: bool
    is_distributed: bool = False

    @property
    def dtype(self) -> str:
        return addons.dtype_name(self.local.dtype)

    @property
    def identity(self) -> tuple[Any, ...]:
        """The same for tied tensors. It starts with the address of the first element."""
        local = self.local
        place: tuple[Any, ...]
        if is_tensor(local):
            place = local.data_ptr(), local.stride(), local.device, local.is_conj(), local.is_neg()
        else:
            place = local.__array_interface__["data"][0], local.strides
        return *place, local.dtype, self.shape, self.box

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill the `nbytes` from its first, in whatever order."""
        if self.is_flat:
            return True
        local = self.local
        strides, step = (local.stride(), 1) if is_tensor(local) else (local.strides, local.itemsize)
        for stride, size in sorted(zip(strides, local.shape, strict=True)):
            if size > 1 and stride != step:
                return False
            step *= size
        return True

    def part(self, box: Box) -> Any:
        return self.local if box.size == self.box.size else self.local[box.slices_in(self.box)]


def shards_of(items: Iterable[tuple[str, Any]], *, write: bool) -> Iterator[Shard]:
    """Each is checked. A DTensor whose mesh lacks this rank is left out."""
    for name, value in items:
        if not (is_tensor(value) or (is_array(value) and value.dtype.kind in "biufc")):
            kind = f"an array of {value.dtype}" if is_array(value) else type(value).__name__
            raise TypeError(f"{name!r} must be a tensor or an array of numbers, not {kind}")
        try:
            if (shard := _shard_of(name, value, write)) is not None:
                yield shard
        except UnusableMemoryError as error:
            raise UnusableMemoryError(f"{name!r}: {error}") from None


def _shard_of(name: str, value: Any, write: bool) -> Shard | None:
    if is_array(value):
        if write and not value.flags.writeable:
            raise UnusableMemoryError("the memory is read-only")
        if hasattr(type(value), "mask"):
            raise UnusableMemoryError("a masked array would lose its mask")
        local = sys.modules["numpy"].asarray(value)
        return Shard(name, local, local.shape, Box.whole(local.shape), addons.is_flat(local, write))
    if not is_distributed(value):
        is_flat = addons.is_flat(value, write)  # first, since some that it refuses have no shape
        if write and not is_flat and _is_expanded(value):
            raise UnusableMemoryError("it is expanded, so its elements share memory; clone it")
        return Shard(name, value.detach(), shape := tuple(value.shape), Box.whole(shape), is_flat)
    if (coordinate := value.device_mesh.get_coordinate()) is None:
        return None
    local, box = value.detach().to_local(), _box_of(value, coordinate)
    local = local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local
    if box.size != tuple(local.shape) and (box.volume or local.numel()):
        raise UnusableMemoryError(
            f"this rank's shard has the shape {tuple(local.shape)}, where its placements "
            f"{value.placements} give {box.size}; redistribute it"
        )
    return Shard(name, local, tuple(value.shape), box, addons.is_flat(local, write), True)


def _is_expanded(tensor: Any) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def is_distributed(value: Any) -> bool:
    return hasattr(value, "device_mesh") and hasattr(value, "to_local")


def local_of(tensor: Any) -> Any:
    """A DTensor's own shard, where its public `to_local` may give a view of that."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_of(tensor: Any) -> int | None:
    """An identity. None for a tensor that has no plain memory, which `shards_of` refuses."""
    try:
        return local_of(tensor).untyped_storage()._cdata  # type: ignore[no-any-return]
    except (RuntimeError, ValueError):
        return None


def _box_of(tensor: Any, coordinate: list[int]) -> Box:
    """Placements cut from left to right, as torch's `distribute_tensor` does."""
    held = [[range(size)] for size in tensor.shape]  # the indices that are left on each axis
    for axis, placement in enumerate(tensor.placements):
        kind, count = type(placement).__name__, tensor.device_mesh.size(axis)
        if kind in ("Shard", "_StridedShard"):
            # A strided one first splits into parts, and takes its chunk of each.
            indices, parts = held[placement.dim], int(getattr(placement, "split_factor", 1))
            held[placement.dim] = [
                run
                for part in range(parts)
                for run in _chunk(_chunk(indices, parts, part), count, coordinate[axis])
            ]
        elif kind != "Replicate":
            raise UnusableMemoryError(f"a DTensor cannot be {placement!r} here; redistribute it")
    start = tuple(runs[0].start if runs else 0 for runs in held)
    box = Box(start, tuple(sum(map(len, runs)) for runs in held))
    if box.volume and any(a.stop != b.start for runs in held for a, b in itertools.pairwise(runs)):
        raise UnusableMemoryError("this rank's shard is not one block of it; redistribute it")
    return box


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """What `torch.chunk` gives of the indices in `runs`, laid end to end."""
    each = -(-sum(map(len, runs)) // count)
    start, taken = each * index, []
    for run in runs:
        if part := run[max(0, start) : max(0, start + each)]:
            taken.append(part)
        start -= len(run)
    return taken


def library_of(local: Any) -> str:
    return "torch" if is_tensor(local) else "numpy"


def dtype_in(library: str, name: str) -> Any:
    module = importlib.import_module(library)
    dtype = getattr(module, name, None) if library == "torch" else module.dtype(name)
    if not isinstance(dtype, module.dtype) or getattr(dtype, "hasobject", False):
        raise TypeError(f"{library} has no dtype {name!r}")
    return dtype


def empty(library: str, shape: Shape, dtype: str) -> Any:
    kind = dtype_in(library, dtype)
    options = {"device": "cpu"} if library == "torch" else {}
    return sys.modules[library].empty(shape, dtype=kind, **options)


def blank_for(entry: Entry) -> Any:
    return empty(entry.library, entry.shape, entry.dtype)


def over(memory: memoryview, library: str, shape: Shape, dtype: str) -> Any:
    """An array or tensor at the start of `memory`. It must have an element."""
    kind = dtype_in(library, dtype)
    flat = sys.modules[library].frombuffer(memory, dtype=kind, count=math.prod(shape))
    return flat.reshape(shape)


def assign(to: Any, source: Any) -> None:
    """Copy and cast, between any layouts, libraries and devices. It is done when this returns."""
    if not (is_tensor(to) or is_tensor(source)):
        return sys.modules["numpy"].copyto(to, source, "unsafe")  # type: ignore[no-any-return]
    torch = sys.modules["torch"]
    with torch.inference_mode():  # which may also write to a tensor that was made in that mode
        if is_array(source):
            source = torch.from_numpy(source.astype(source.dtype.newbyteorder("="), order="C"))
        if is_array(to):
            to[...] = source.cpu().numpy()
        else:
            to.copy_(source)
            if to.is_cuda:
                torch.cuda.current_stream(to.device).synchronize()


def same_bytes(one: Any, other: Any) -> bool:
    """Of two that are contiguous and on the CPU. Unlike their values, this is true of NaNs."""
    kind = sys.modules[library_of(one)].uint8
    return bool((one.reshape(-1).view(kind) == other.reshape(-1).view(kind)).all())


def count_change(values: Iterable[Any]) -> None:
    """Tell autograd. A DTensor counts its changes apart from those of its shard."""
    if tensors := [each for each in values if is_tensor(each)]:
        addons.filled(tensors)


def synchronize(values: Iterable[Any]) -> None:
    """Wait for what this thread has given the GPUs that `values` are on."""
    for device in {each.device for each in values if is_tensor(each) and each.is_cuda}:
        sys.modules["torch"].cuda.current_stream(device).synchronize()
