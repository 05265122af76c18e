"""The arrays that senders go round, so that no copy runs from the cache."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import aiordma
from aiordma._base.log import size_text

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ROTATION = 256 * MIB
TENSORS = 200  # in a dict

_MARK = 0xE9C3A5 << 40
_COUNTING = np.arange(8192, dtype="u8")


def size_title(size: int) -> str:
    return f"{size:,} B" if size % KIB else size_text(size)


def bytes_of(array: Any) -> np.ndarray:
    """A writable view of an array, a tensor or a buffer, which the caller must keep alive."""
    if hasattr(array, "data_ptr"):  # its `numpy()` would leave a tensor unlike ordinary ones
        array = (ctypes.c_uint8 * array.nbytes).from_address(array.data_ptr())
    return np.frombuffer(array, "u1")


def mark(array: Any, number: int) -> Any:
    """Fill it with counted words, which the simulated card knows for payload. See `card_bytes.c`.

    Up to 512 MiB, arrays with different numbers have no word in common.
    """
    view = bytes_of(array)
    words, odd = divmod(len(view), 8)
    first = _MARK + (number << 26) % (1 << 40)
    for start in range(0, words, 8192):
        count = min(8192, words - start)
        np.add(_COUNTING[:count], first + start, out=view[8 * start :][: 8 * count].view("u8"))
    view[len(view) - odd :] = number % 256
    return array


def _tensor(size: int) -> Any:
    import torch

    return torch.empty(size, dtype=torch.uint8)


_MAKERS: dict[str, Callable[[int], Any]] = {
    "numpy": lambda size: np.empty(size, "u1"),
    "torch": _tensor,
    "allocate": aiordma.allocate,
}


def message(kind: str, size: int, number: int) -> Any:
    if kind == "dict":
        numbers = range(number * TENSORS, (number + 1) * TENSORS)
        each = size // TENSORS // 4 * 4
        return {f"layers.{n % TENSORS}.weight": mark(_tensor(each), n) for n in numbers}
    return mark(_MAKERS[kind](size), number)


def message_type(kind: str) -> Any:
    if kind in ("torch", "dict"):
        import torch

        return torch.Tensor if kind == "torch" else dict[str, torch.Tensor]
    return np.ndarray if kind == "numpy" else memoryview


def rotation(kind: str, size: int, total: int = ROTATION) -> list[Any]:
    """Each is an allocation of its own, so it has the pages that a program's would."""
    return [message(kind, size, number) for number in range(max(2, total // size))]


def parts(message: Any) -> list[np.ndarray]:
    return [bytes_of(each) for each in (message.values() if type(message) is dict else [message])]


def memcpy_rate(messages: list[Any], passes: int = 2) -> float:
    """Bytes a second, from each in turn into one array."""
    sources = [memoryview(part) for each in messages for part in parts(each)]
    destination = memoryview(np.ones(len(sources[0]), "u1"))
    began = time.perf_counter()
    for source in sources * passes:
        destination[:] = source
    return passes * len(sources) * len(destination) / (time.perf_counter() - began)
