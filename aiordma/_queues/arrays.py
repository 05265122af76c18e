"""numpy arrays and torch tensors, as a small header and their bytes: their dtypes, both ways."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from .._base.raw import Received, is_tensor, tensor_over
from .._memory.views import is_flat

Library = Literal["numpy", "torch"]
_Size = Annotated[int, msgspec.Meta(ge=0)]

_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUV][0-9]{1,9}|[<>][mM]8(\[[0-9]{0,9}[A-Za-z]{1,2}\])?")
_DLPACK_CODES, _DLPACK_INT = range(18), 0  # its kinds of number


class Header(msgspec.Struct, array_like=True, gc=False):
    library: Library
    dtype: str | list[Any]  # a list for numpy's structured dtypes
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=64)]
    offset: _Size  # in the message's payload


decode_header = msgspec.msgpack.Decoder(Header).decode


def loses_its_meaning(array: Any) -> TypeError:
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
def describe(dtype: Any, same_long_double: bool) -> Any:
    """A numpy dtype, as a header has it."""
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
    if not same_long_double and any(part.char in "gG" for part in _parts_of(dtype)):
        raise TypeError(
            "the peer's machine has another format of longdouble; convert with .astype(), "
            "to float64 or complex128"
        )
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


# A function of a shape, a dtype, a `Memory` and an offset, which makes an array there; the dtype to
# give it; the size of an item; and a function of a shape, which makes an array with no items.
Maker = tuple[Callable[..., Any], Any, int, Callable[..., Any]]


@functools.lru_cache(256)
def maker_for(library: Library, name: str) -> Maker:
    dtype = _named_dtype(library, name)
    return _array_maker(dtype) if library == "numpy" else _tensor_maker(dtype)


def maker_of_records(header: Header) -> Maker:
    return _array_maker(dtype_of(header))


def _array_maker(dtype: Any) -> Maker:
    numpy = _library("numpy")
    return numpy.ndarray, dtype, dtype.itemsize, functools.partial(numpy.empty, dtype=dtype)


def _tensor_maker(dtype: Any) -> Maker:
    """By DLPack, in a quarter of the time of `frombuffer` and `reshape`.

    Which dtypes torch takes that way depends on its version, so it is asked.
    """
    size, sample = dtype.itemsize, Received(memoryview(bytearray(16)), 16)
    empty = functools.partial(_library("torch").empty, dtype=dtype, device="cpu")
    for code in _DLPACK_CODES:
        with suppress(RuntimeError, BufferError):
            if tensor_over((), (code, 8 * size), sample, 0).dtype == dtype:
                return tensor_over, (code, 8 * size), size, empty
    return (lambda *where: tensor_over(*where).view(dtype)), (_DLPACK_INT, 8 * size), size, empty
