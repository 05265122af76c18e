"""The memory that a program gives to `recv`, and where in it a message's bytes belong.

`into` is matched with a message in their msgpack forms. So a dict, a list, a Struct and a dataclass
all come down to maps and lists, and an error can name the place at fault, as in `$['layers'][2]`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from .._base.errors import MessageError, UnusableMemoryError
from .._base.interruptions import raise_if_from_signal
from .._base.log import printable
from .._base.raw import Memory, address_of, is_array, is_tensor
from .._base.survey import Survey
from .._memory import autograd, borrow
from .._memory.gpu import GpuMemory, GpuParts
from .._memory.parts import is_in_parts, parts_of
from .._memory.views import Flat, anchor_under, flat_view, is_flat, start_of
from .._protocol.frames import NUMBER
from . import arrays
from .codec import Codec
from .decoder import Recipe
from .outline import ARRAY, Path, arrays_in


class Place(msgspec.Struct, gc=False):
    """The bytes of `view` are at `offset` in the message."""

    offset: int
    view: Flat
    path: Path = ()


class Clash(NamedTuple):
    """Two ranges of the message that have the same memory in `into`, and so must be equal."""

    first: int
    second: int
    nbytes: int
    cause: str


class Fit(NamedTuple):
    places: list[Place]
    clashes: list[Clash]
    message: Callable[[], Any]  # to call once the bytes are in place


def _name(path: Path) -> str:
    return "`$" + printable("".join(f"[{key!r}]" for key in path)) + "`"


class Into:
    """One call's `into`, checked and kept alive. Making a `Fit` writes nothing to it.

    Raises:
        TypeError, UnusableMemoryError: no message could be received into it.
    """

    def __init__(self, memory: Any, codec: Codec) -> None:
        self._codec = codec
        self._is_list = is_in_parts(memory)
        self._arrays: dict[Path, tuple[Any, Flat]] = {}
        if codec.is_for_bytes:
            borrow(memory, True).close()  # which refuses what cannot be written to
            parts = parts_of(memory) if self._is_list else [memory]
            self._views = [flat_view(part, write=True) for part in parts]
        else:
            self._find_arrays(memory)
            self._views = [view for _, view in self._arrays.values()]
        self.is_on_gpu = GpuMemory in map(type, self._views)
        self._tensors = [t for view in self._views if (t := anchor_under(view).tensor) is not None]

    def _find_arrays(self, memory: Any) -> None:
        found: list[Any] = []

        def note(thing: Any) -> msgspec.msgpack.Ext | None:
            if not (is_array(thing) or is_tensor(thing) or hasattr(thing, "__dlpack__")):
                return None
            found.append(thing)
            return msgspec.msgpack.Ext(ARRAY, NUMBER.pack(len(found) - 1))

        body = msgspec.msgpack.encode(Survey().prepare(memory), enc_hook=note)
        if not found and not (isinstance(memory, dict | list | tuple) and not memory):
            raise TypeError(
                f"`into` must be an array or tensor, or a dict or list of them, and this "
                f"{type(memory).__name__} has none. Plain memory suits only a queue of bytes or "
                "memoryview"
            )
        for path, data in arrays_in(body):
            array = found[NUMBER.unpack(data)[0]]
            try:
                if (view := flat_view(array, True)).readonly:
                    raise UnusableMemoryError("the memory is read-only")
            except UnusableMemoryError as error:
                raise UnusableMemoryError(f"{error} - at {_name(path)} of `into`") from None
            self._arrays[path] = array, view

    async def settled(self) -> None:
        """Wait for the kernels that could still be using it."""
        if self.is_on_gpu:
            await GpuParts(self._views).settled()

    def tell_autograd(self) -> None:
        if self._tensors:
            autograd.change_counter()(self._tensors)

    def fill_at_once(self, places: list[Place], message: memoryview) -> None:
        """For host memory. Since no other task runs meanwhile, it needs no loan."""
        for place in places:
            is_flat(place.view, True)  # which raises if the memory has gone since the call began
        self.tell_autograd()
        try:
            for place in places:
                assert isinstance(place.view, memoryview)
                place.view[:] = message[place.offset : place.offset + len(place.view)]
        finally:
            self.tell_autograd()

    def close(self) -> None:
        """Let go of the memory, whatever timer, task or cycle still refers to the call."""
        self._arrays, self._views, self._tensors = {}, [], []

    def misfit(self, cause: str) -> MessageError:
        return MessageError(f"the message does not fit `into`, and stays in the queue: {cause}")

    def fit_bytes(self, size: int) -> Fit:
        if not self._codec.is_for_bytes:
            raise self.misfit("the peer sent plain bytes")
        places: list[Place] = []
        filled = 0
        for index, view in enumerate(self._views):
            if nbytes := min(len(view), size - filled):
                start = view.extended(nbytes) if isinstance(view, GpuMemory) else view[:nbytes]
                places.append(Place(filled, start, (index,)))
                filled += nbytes
        if filled < size:
            raise self.misfit(f"it has {size} bytes, and `into` {filled}")
        return Fit(places, _clashes(places), partial(self._filled_part, places))

    def _filled_part(self, places: list[Place]) -> Any:
        views = [p.view.bytes if isinstance(p.view, GpuMemory) else p.view for p in places]
        return views if self._is_list else views[0] if views else memoryview(bytearray())

    def fit_arrays(self, body: bytearray, room: int) -> Fit:
        """`body` is the message's msgpack, and its arrays lie in the first `room` bytes."""
        if self._codec.is_for_bytes:
            raise self.misfit("it holds arrays, and not plain bytes")
        places: list[Place] = []
        given: dict[int, Callable[[], Any]] = {}
        missing = dict(self._arrays)
        try:
            for path, data in arrays_in(body):
                if path not in missing:
                    raise ValueError(f"it has an array at {_name(path)}, and `into` has none")
                header, (array, view) = arrays.decode_header(data), missing.pop(path)
                if cause := _mismatch(header, array, view, room):
                    raise ValueError(f"{cause} - at {_name(path)}")
                given[address_of(data)] = partial(_as_library, header, array, view)
                if len(view):
                    places.append(Place(header.offset, view, path))
        except Exception as error:  # any at all, since the peer wrote the body
            raise_if_from_signal(error)
            raise self.misfit(printable(str(error))) from None
        if missing:
            raise self.misfit(
                f"`into` has an array at {_name(next(iter(missing)))}, and it has none"
            )
        if clashes := _clashes(places):  # tensors that are tied on both sides are filled once
            places = list({(p.offset, start_of(p.view), len(p.view)): p for p in places}.values())
            clashes = _clashes(places)
        return Fit(places, clashes, partial(self._codec.decode_around, body, given))


def _mismatch(header: arrays.Header, array: Any, view: Flat, room: int) -> str | None:
    if header.shape != tuple(array.shape):
        return f"its shape is {header.shape}, and that of `into` {tuple(array.shape)}"
    dtype: Any = header.dtype if header.library == "torch" else arrays.dtype_of(header)
    if arrays.dtype_name(dtype) != arrays.dtype_name(array.dtype) and not (
        is_array(array) and header.library == "numpy" and dtype == array.dtype
    ):
        names = arrays.dtype_name(dtype), arrays.dtype_name(array.dtype)
        return "its dtype is {}, and that of `into` {}".format(*names)
    if header.library == "numpy" and isinstance(view, GpuMemory):
        return "it is a numpy array, which cannot be on a GPU; send a tensor"
    return "an array lies outside its message" if header.offset + len(view) > room else None


def _as_library(header: arrays.Header, array: Any, view: Flat) -> Any:
    """`array` itself, unless the queue's type calls for another library's view of it."""
    if is_tensor(array) if header.library == "torch" else is_array(array):
        return array
    if isinstance(view, GpuMemory):
        return view.bytes.view(arrays.dtype_of(header)).reshape(header.shape)
    return Recipe(header).make(Memory(address_of(view), len(view), view), 0)


def _clashes(places: list[Place]) -> list[Clash]:
    if len(places) < 2:
        return []
    clashes = []
    reach, earlier = 0, None
    for start, index in sorted([(start_of(p.view), index) for index, p in enumerate(places)]):
        place = places[index]
        if earlier is not None and start < reach:
            first = earlier.offset + start - start_of(earlier.view)
            cause = (
                f"{_name(earlier.path)} and {_name(place.path)} share memory in `into`, "
                "and differ in the message"
            )
            clashes.append(Clash(first, place.offset, min(reach - start, len(place.view)), cause))
        if (end := start + len(place.view)) > reach:
            reach, earlier = end, place
    return clashes
