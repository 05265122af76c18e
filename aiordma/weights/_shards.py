"""What a process holds of each tensor in a state dict, be that an array, a tensor or a DTensor."""

import importlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio

from .._base.errors import UnusableMemoryError
from .._base.raw import is_array, is_tensor
from .._connection import addons
from .._loop import run_all
from ._boxes import Box, Shape

T = TypeVar("T")


class Shard(NamedTuple):
    """`local` is the `box` of a tensor of that `shape`."""

    name: str
    local: Any
    shape: Shape
    box: Box
    is_flat: bool

    @property
    def dtype(self) -> str:
        return addons.dtype_name(self.local.dtype)

    @property
    def identity(self) -> object:
        """The same for tied tensors."""
        local = self.local
        place: object
        if is_tensor(local):
            lazy = local.is_conj(), local.is_neg()
            place = local.data_ptr(), local.stride(), local.device, lazy
        else:
            place = local.__array_interface__["data"][0], local.strides
        return place, local.dtype, self.shape, self.box

    def part(self, box: Box) -> Any:
        return self.local if box.size == self.box.size else self.local[box.slices_in(self.box)]


def items_of(state: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if not isinstance(state, Mapping):
        hint = "; pass its .state_dict()" if hasattr(state, "state_dict") else ""
        raise TypeError(f"expected a dict of tensors or arrays, not {type(state).__name__}{hint}")
    return list(state.items())


def shards_of(items: Iterable[tuple[str, Any]], *, write: bool) -> Iterator[Shard]:
    """Each is checked. A DTensor whose mesh lacks this rank is left out."""
    for name, value in items:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a string, not {name!r}")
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
        local, box = sys.modules["numpy"].asarray(value), Box.whole(value.shape)
    elif not is_distributed(value):
        addons.is_flat(value, write)  # first, since some that it refuses have no shape
        local, box = value.detach(), Box.whole(tuple(value.shape))
    elif (coordinate := value.device_mesh.get_coordinate()) is None:
        return None
    else:
        local, box = value.detach().to_local(), _box_of(value, coordinate)
        local = local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local
        if box.size != tuple(local.shape) and (box.volume or local.numel()):
            raise UnusableMemoryError(
                f"this rank's shard has the shape {tuple(local.shape)}, where its placements "
                f"{value.placements} give {box.size}; redistribute it"
            )
    return Shard(name, local, tuple(value.shape), box, addons.is_flat(local, write))


def is_distributed(value: Any) -> bool:
    return hasattr(value, "device_mesh") and hasattr(value, "to_local")


def _box_of(tensor: Any, coordinate: list[int]) -> Box:
    """Each placement cuts as `torch.chunk` does. FSDP's strided one cuts after the others."""
    cuts = []
    for axis, placement in enumerate(tensor.placements):
        kind, count = type(placement).__name__, tensor.device_mesh.size(axis)
        if kind in ("Shard", "_StridedShard"):
            cuts.append((placement.dim, getattr(placement, "split_factor", 1), count, axis))
        elif kind != "Replicate":
            raise UnusableMemoryError(f"a DTensor cannot be {placement!r} here; redistribute it")
    start, size, pieces = [0] * tensor.ndim, list(tensor.shape), [1] * tensor.ndim
    for dim, after, count, axis in sorted(cuts, key=lambda cut: (cut[1], cut[3])):
        if after not in (1, pieces[dim]):
            raise UnusableMemoryError("this rank's shard is not one block of it; redistribute it")
        each = -(-size[dim] // count)
        skipped = min(size[dim], each * coordinate[axis])
        start[dim], size[dim] = start[dim] + skipped, min(each, size[dim] - skipped)
        pieces[dim] *= count
    return Box(tuple(start), tuple(size))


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


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """It does not end before `work` has, however it is cancelled, since that has the tensors."""
    results: list[T] = []

    async def run() -> None:
        results.append(await anyio.to_thread.run_sync(partial(work, *arguments)))

    await run_all(run)
    return results.pop()
