"""What the type of a message allows."""

import dataclasses
import functools
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import msgspec.inspect

_REMOTE_BUFFER = "aiordma._remote", "RemoteBuffer"


def type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")


def check_custom(expected: Any, found: Any) -> Any:
    """msgspec asks this for each type it does not know, with what an extension hook made."""
    expected = typing.get_origin(expected) or expected
    if not isinstance(found, expected):
        raise TypeError(f"Expected `{expected.__name__}`, got `{type(found).__name__}`")
    return found


class _OnceNumpyIsImported(type):
    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, getattr(sys.modules.get("numpy"), "generic", ()))


class NumpyScalar(metaclass=_OnceNumpyIsImported):
    """For `isinstance`, without importing numpy."""

    item: Callable[[], Any]


def accepted_classes(kind: Any) -> Any:
    """A quick check before sending. The receiver checks every field."""
    if kind in (str, int, bool):
        return kind, NumpyScalar
    if kind is float:
        return float, int, NumpyScalar
    is_class = isinstance(kind, type) and not typing.is_typeddict(kind) and kind is not Any
    if is_class and (issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind)):
        return kind
    return kind if is_class and _library_of(kind) else object


def _library_of(kind: Any) -> str | None:
    for module, name in (("numpy", "ndarray"), ("torch", "Tensor"), _REMOTE_BUFFER):
        if kind is getattr(sys.modules.get(module), name, None):
            return module
    return None


def array_libraries(kind: Any) -> set[str]:
    """Those that a message of this type may need. Raises TypeError for a type that cannot work."""
    try:
        hash(kind)
    except TypeError:
        return _find_array_libraries.__wrapped__(kind)
    return _find_array_libraries(kind)


@functools.lru_cache(256)  # it takes longer than all the rest of opening a queue
def _find_array_libraries(kind: Any) -> set[str]:
    found = set()
    for node in _walk(msgspec.inspect.type_info(kind), set()):
        custom = node.cls if isinstance(node, msgspec.inspect.CustomType) else None
        if isinstance(node, msgspec.inspect.AnyType) or custom is object:
            found |= {"numpy", "torch"}
        elif custom is not None:
            library = _library_of(typing.get_origin(custom) or custom)
            if library is None:
                raise TypeError(f"{type_name(custom)} is not a Struct, dataclass, array or tensor")
            found.add(library)
    return found


def _walk(node: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(node, tuple):
        for child in node:
            yield from _walk(child, seen)
    elif isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field) and id(node) not in seen:
        seen.add(id(node))
        yield node
        for name in node.__struct_fields__:
            yield from _walk(getattr(node, name), seen)
