"""Which subclasses of an array travel as plain ones, and whether one fits an `NDArray[...]`."""

import functools
import sys
import types
from typing import Any, Union, Unpack, get_args, get_origin

_PLAIN = {
    "numpy": ("ndarray", "memmap", "recarray"),
    "torch": ("Tensor",),
    "torch.nn": ("Parameter",),
}
# What Python itself puts into a class, and what only a type checker reads.
_BOILERPLATE = frozenset(
    f"__{name}__"
    for name in (
        *("module", "doc", "dict", "weakref", "firstlineno", "static_attributes", "slotnames"),
        *("annotations", "annotate_func", "annotations_cache", "orig_bases", "parameters"),
    )
)


def has_own_meaning(array: Any) -> bool:
    """Whether an array or tensor has behaviour or state beyond its values, as a matrix has."""
    added = _added_by(type(array))  # type: ignore[arg-type]
    return added is not None and bool(added or getattr(array, "__dict__", None))


@functools.lru_cache(256)
def _added_by(cls: type) -> set[str] | None:
    """The names that it adds to the nearest plain class. None if it is plain itself."""
    plain = [getattr(sys.modules.get(m), n, None) for m, names in _PLAIN.items() for n in names]
    if cls in plain:
        return None
    base = next(each for each in cls.__mro__ if each in plain)
    own = (each for each in cls.__mro__ if each not in base.__mro__)
    return {name for each in own for name in vars(each)} - _BOILERPLATE


def check_array(expected: Any, array: Any) -> None:
    """Raise TypeError unless `array` has the dtype and dimensions of `ndarray[shape, dtype]`."""
    if cause := _misfit(expected, array.dtype, array.ndim):
        raise TypeError(cause)


@functools.lru_cache(256)
def _misfit(expected: Any, dtype: Any, ndim: int) -> str | None:
    shape, dtypes = (*get_args(expected), Any, Any)[:2]
    axes = get_args(shape)
    is_fixed = all(get_origin(axis) not in (tuple, Unpack) for axis in axes)
    is_fixed &= hasattr(shape, "__args__")  # which a bare `Tuple` lacks, unlike `tuple[()]`
    if get_origin(shape) is tuple and ... not in axes and is_fixed and len(axes) != ndim:
        return f"Expected an array of {len(axes)} dimensions, got {ndim}"
    scalars = [
        get_origin(scalar) or scalar
        for choice in _choices(dtypes)
        for scalar in _choices(next(iter(get_args(choice)), Any))
    ]
    if any(_is_of(dtype, scalar) for scalar in scalars):
        return None
    return f"Expected an array of {' or '.join(s.__name__ for s in scalars)}, got {dtype}"


def _choices(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def _is_of(dtype: Any, scalar: Any) -> bool:
    numpy = sys.modules["numpy"]
    if scalar in (bool, int, float, complex):
        return bool(dtype.kind in {bool: "b", int: "iu", float: "f", complex: "c"}[scalar])
    if not (isinstance(scalar, type) and issubclass(scalar, numpy.generic)):
        return True  # as for `Any`, or a type variable
    if scalar is numpy.record:  # a recarray arrives as a plain array with the same fields
        return dtype.names is not None
    # `longlong` and `int64` are two classes for one dtype, which a message does not tell apart.
    twins = [each for each in (numpy.longlong, numpy.ulonglong) if dtype == each]
    return any(issubclass(each, scalar) for each in (dtype.type, *twins))
