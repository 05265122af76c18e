"""Telling from a method's bytecode that it changes nothing but attributes of `self`.

Most `__post_init__`s only check their fields, and watching one costs more than all the rest of a
message. The answer errs on one side: whatever is not known here counts as able to change anything.
"""

import builtins
import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, NoneType
from typing import Any

_HARMLESS_BUILTINS = frozenset(
    (
        *("abs", "all", "any", "enumerate", "isinstance", "len", "max", "min", "range", "repr"),
        *("bool", "bytes", "dict", "float", "frozenset", "int", "list", "set", "str", "tuple"),
        *("round", "sorted", "sum", "type", "zip"),
    )
)
_HARMLESS_ATTRIBUTES = frozenset(  # of numpy, torch and math, their arrays, and dicts
    (
        *("ndarray", "Tensor", "float16", "float32", "float64", "int32", "int64", "uint8"),
        *("device", "dim", "dtype", "ndim", "numel", "shape", "size", "items", "keys", "values"),
        *("all", "any", "isfinite", "isnan", "max", "min"),
        *("as_tensor", "asarray", "ascontiguousarray", "astype", "contiguous", "reshape"),
    )
)
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_UNFOLLOWED = "STORE_", "DELETE_", "IMPORT_", "LOAD_NAME", "LOAD_SUPER", "LOAD_BUILD_CLASS"


class _UnknownEffect(Exception):
    pass


def assigned_by(method: object, cls: type) -> set[str] | None:
    """The attributes of `self` that it may assign. None if it might change anything else."""
    try:
        assigned = set(_assignments(method, cls, set()))
    except _UnknownEffect:
        return None
    has_own_setter = inspect.getattr_static(cls, "__setattr__") is not object.__setattr__
    return None if assigned and has_own_setter else assigned


def _assignments(method: object, cls: type, seen: set[object]) -> Iterator[str]:
    if not isinstance(method, FunctionType) or method.__closure__ or method.__defaults__:
        raise _UnknownEffect
    if method in seen:
        return
    seen.add(method)
    for before, step in itertools.pairwise(_instructions(method.__code__)):
        action, name = step.opname, step.argval
        if action in (*_ATTRIBUTE_LOADS, "STORE_ATTR") and _loads_self(before, method):
            member = inspect.getattr_static(cls, name, None)
            if not (isinstance(member, MemberDescriptorType) or _is_inert(member)):
                yield from _assignments(member, cls, seen)
            elif action == "STORE_ATTR":
                yield name
        elif not _is_harmless(step, method):
            raise _UnknownEffect


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of its comprehensions and inner functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _loads_self(step: dis.Instruction, method: FunctionType) -> bool:
    if "LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF":
        return False
    loaded = step.argval[-1] if isinstance(step.argval, tuple) else step.argval  # two at once
    return (loaded,) == method.__code__.co_varnames[:1]


def _is_harmless(step: dis.Instruction, method: FunctionType) -> bool:
    action, name = step.opname, step.argval
    if action in _ATTRIBUTE_LOADS:
        return name in _HARMLESS_ATTRIBUTES
    if action == "LOAD_GLOBAL":
        if name in method.__globals__:
            return _is_inert(method.__globals__[name])
        return name in _HARMLESS_BUILTINS or _is_inert(getattr(builtins, name, object))
    if action == "BINARY_OP":
        return not step.argrepr.endswith("=")
    return action.startswith(("STORE_FAST", "STORE_DEREF")) or not action.startswith(_UNFOLLOWED)


def _is_inert(value: Any) -> bool:
    """A constant, an exception's class or a module, of which only harmless attributes are read."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_inert, value))
    if isinstance(value, type):
        return issubclass(value, BaseException)
    return isinstance(value, int | float | str | bytes | NoneType | ModuleType)
