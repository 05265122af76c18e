"""numpy arrays and torch tensors, as a small header and their bytes."""

import functools
import importlib
import math
import re
import sys
from typing import Annotated, Any, Literal

import msgspec

from ._buffer.views import Flat, flat_view, is_tensor, tensor_view
from ._errors import UnusableMemoryError

Library = Literal["numpy", "torch"]
_Size = Annotated[int, msgspec.Meta(ge=0)]

_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUV][0-9]{1,9}|[<>][mM]8(\[[0-9]{0,9}[A-Za-z]{1,2}\])?")


class Header(msgspec.Struct, array_like=True):
    library: Library
    dtype: str | list[Any]  # a list for numpy's structured dtypes
    shape: Annotated[list[_Size], msgspec.Meta(max_length=64)]
    offset: _Size  # in the message's payload


def take_apart(array: Any, offset: int) -> tuple[Header, Flat]:
    """Copies only what is not contiguous already."""
    if is_tensor(array):
        try:
            view = tensor_view(array)
        except UnusableMemoryError:
            plain = array.detach().resolve_conj().resolve_neg()
            view = tensor_view(plain.contiguous() if "strided" in str(plain.layout) else plain)
        return Header("torch", _torch_name(array.dtype), list(array.shape), offset), view
    if hasattr(array, "mask"):
        raise TypeError("a masked array would lose its mask; send .data and .mask")
    describe = _describe_plain if array.dtype.isbuiltin == 1 else _describe
    header = Header("numpy", describe(array.dtype), list(array.shape), offset)
    return header, flat_view(sys.modules["numpy"].asarray(array, order="C"))


@functools.cache
def _torch_name(dtype: Any) -> str:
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
def _describe_plain(dtype: Any) -> Any:
    return _describe(dtype)


def _describe(dtype: Any) -> Any:
    if dtype.hasobject:
        raise TypeError(f"an array of dtype {dtype} holds pointers, not data")
    if not dtype.itemsize:
        raise TypeError(f"the items of dtype {dtype} have no size")
    if dtype.type.__module__.startswith("ml_dtypes"):  # bfloat16 and float8, which numpy lacks
        return f"ml_dtypes.{dtype.name}"
    description = importlib.import_module("numpy.lib.format").dtype_to_descr(dtype)
    if dtype.isbuiltin == 2 or _numpy_dtype(description) != dtype:
        raise TypeError(f"the dtype {dtype} cannot be described to the peer")
    return description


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


def put_together(header: Header, payload: memoryview) -> Any:
    """An array over `payload`, with no copy. Raises ValueError or TypeError for a false header."""
    library = _library(header.library)
    if isinstance(header.dtype, str):
        dtype = _named_dtype(header.library, header.dtype)
    elif header.library == "numpy":
        dtype = _numpy_dtype(header.dtype)
    else:
        raise ValueError("a tensor cannot have a structured dtype")
    count = math.prod(header.shape)
    nbytes = count * dtype.itemsize
    if header.offset + nbytes > len(payload) or header.offset % 16:
        raise ValueError("an array lies outside its message")
    if not dtype.itemsize and count:
        raise ValueError("an array's items have no size")  # numpy would give each one a byte
    if not nbytes:
        return library.empty(header.shape, dtype=dtype)
    data = payload[header.offset : header.offset + nbytes]
    flat = library.frombuffer(data, dtype=dtype)
    return flat if len(header.shape) == 1 else flat.reshape(header.shape)
