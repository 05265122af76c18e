"""numpy arrays and torch tensors, as a small header and their bytes."""

import functools
import importlib
import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from .._base.array_types import has_own_meaning
from .._base.raw import is_tensor, remember_as_ours
from .._memory.views import Flat, flat_view, is_flat

Library = Literal["numpy", "torch"]
_Size = Annotated[int, msgspec.Meta(ge=0)]

_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUV][0-9]{1,9}|[<>][mM]8(\[[0-9]{0,9}[A-Za-z]{1,2}\])?")


class Header(msgspec.Struct, array_like=True):
    library: Library
    dtype: str | list[Any]  # a list for numpy's structured dtypes
    shape: Annotated[list[_Size], msgspec.Meta(max_length=64)]
    offset: _Size  # in the message's payload


decode_header = msgspec.msgpack.Decoder(Header).decode


def take_apart(array: Any, offset: int, same_long_double: bool = True) -> tuple[Header, Flat]:
    """Copies only what is not contiguous already."""
    if has_own_meaning(array):
        raise _loses_its_meaning(array)
    if is_tensor(array):
        view = flat_view(array, copy=True)
        return Header("torch", dtype_name(array.dtype), [*array.shape], offset), view
    header = Header("numpy", _describe(array.dtype), list(array.shape), offset)
    if not same_long_double and any(part.char in "gG" for part in _parts_of(array.dtype)):
        raise TypeError(
            "the peer's machine has another format of longdouble; convert with .astype(), "
            "to float64 or complex128"
        )
    return header, flat_view(array, copy=True)


def _loses_its_meaning(array: Any) -> TypeError:
    is_flat(array, False)  # which has better advice for one with no memory of its own
    if hasattr(type(array), "mask"):
        return TypeError("a masked array would lose its mask; send .data and .mask")
    what, plain = "array", "numpy.asarray(value)"
    if is_tensor(array):
        what, plain = "tensor", "value.as_subclass(torch.Tensor)"
    return TypeError(
        f"a {type(array).__name__} would arrive as a plain {what}; send {plain} if that will do, "
        "or else name its class in the type, with an enc_hook and a dec_hook"
    )


def _parts_of(dtype: Any) -> Iterator[Any]:
    """The dtype, and those of its fields at any depth."""
    yield dtype.base
    for name in dtype.base.names or ():
        yield from _parts_of(dtype.base[name])


@functools.lru_cache(256)
def dtype_name(dtype: Any) -> str:
    """The same for the same type in every library."""
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(256)
def _named_dtype(library: Library, name: str) -> Any:
    if library == "numpy":
        return _numpy_dtype(name)
    torch = _library("torch")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or str(dtype).startswith("torch.q"):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


@functools.lru_cache(256)
def _describe(dtype: Any) -> Any:
    if dtype.hasobject:
        raise TypeError(f"an array of dtype {dtype} holds pointers, not data")
    if not dtype.itemsize:
        raise TypeError(f"the items of dtype {dtype} have no size")
    if dtype.type.__module__.startswith("ml_dtypes"):  # bfloat16 and float8, which numpy lacks
        if not dtype.isnative and dtype.itemsize > 1:
            raise TypeError(
                f"its {dtype.name} is not in this machine's byte order; "
                'send array.byteswap().view(array.dtype.newbyteorder("="))'
            )
        return f"ml_dtypes.{dtype.name}"
    if any(len(field) > 2 for part in _parts_of(dtype) for field in (part.fields or {}).values()):
        raise TypeError(f"a field of dtype {dtype} has a title, which a message cannot carry")
    description = importlib.import_module("numpy.lib.format").dtype_to_descr(dtype)
    with suppress(TypeError, ValueError):
        as_received = msgspec.msgpack.decode(msgspec.msgpack.encode(description))
        if dtype.isbuiltin != 2 and _numpy_dtype(as_received) == dtype:
            return description
    raise TypeError(f"the dtype {dtype} cannot be described to the peer")


def _numpy_dtype(description: Any) -> Any:
    numpy = _library("numpy")
    if isinstance(description, str) and description.startswith("ml_dtypes."):
        scalar = getattr(_library("ml_dtypes"), description.removeprefix("ml_dtypes."), None)
        if not (isinstance(scalar, type) and issubclass(scalar, numpy.generic)):
            raise ValueError(f"unknown dtype {description!r}")
        return numpy.dtype(scalar)
    _check_leaves(description)
    return importlib.import_module("numpy.lib.format").descr_to_dtype(description)


def _check_leaves(description: Any) -> None:
    """Only plain data gets as far as numpy's parser: an object dtype would make pointers of it."""
    if isinstance(description, list):
        for field in description:
            _check_leaves(field[1])
    elif not _NUMPY_DTYPE.fullmatch(description):
        raise ValueError(f"unknown dtype {description!r}")


def _library(name: str) -> Any:
    try:
        return sys.modules.get(name) or importlib.import_module(name)
    except ImportError:
        raise ValueError(f"the message needs {name}: pip install {name}") from None


def dtype_of(header: Header) -> Any:
    if isinstance(header.dtype, str):
        return _named_dtype(header.library, header.dtype)
    if header.library == "numpy":
        return _numpy_dtype(header.dtype)
    raise ValueError("a tensor cannot have a structured dtype")


def put_together(header: Header, payload: memoryview, *, is_ours: bool = True) -> Any:
    """An array over `payload`, with no copy. Raises ValueError or TypeError for a false header."""
    library, dtype = _library(header.library), dtype_of(header)
    count = math.prod(header.shape)
    nbytes = count * dtype.itemsize
    if header.offset + nbytes > len(payload) or header.offset % 16:
        raise ValueError("an array lies outside its message")
    if not dtype.itemsize and count:
        raise ValueError("an array's items have no size")  # numpy would give each one a byte
    if not nbytes:
        return library.empty(header.shape, dtype=dtype)
    data = payload[header.offset : header.offset + nbytes]
    if header.library == "torch" and is_ours:
        remember_as_ours(data)  # so that passing the tensor on costs no system call
    flat = library.frombuffer(data, dtype=dtype)
    return flat if len(header.shape) == 1 else flat.reshape(header.shape)
