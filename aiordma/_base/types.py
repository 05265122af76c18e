"""What a message's type allows: which classes may be sent, and which array libraries it needs.

It also converts numpy's scalars to Python's. It never imports numpy or torch.
"""

import dataclasses
import datetime
import functools
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from .array_types import check_array
from .raw import is_array

_REMOTE_BUFFER = "aiordma._protocol.descriptor", "RemoteBuffer"
_TIMES = msgspec.inspect.DateTimeType, msgspec.inspect.DateType, msgspec.inspect.TimeDeltaType
_BYTES = {
    msgspec.inspect.BytesType: bytes,
    msgspec.inspect.ByteArrayType: bytearray,
    msgspec.inspect.MemoryViewType: memoryview,
}

_FLAT = (
    *(msgspec.inspect.IntType, msgspec.inspect.FloatType, msgspec.inspect.BoolType),
    *(msgspec.inspect.StrType, msgspec.inspect.NoneType, msgspec.inspect.LiteralType, *_TIMES),
)
RECORDS = (
    msgspec.inspect.StructType,
    msgspec.inspect.DataclassType,
    msgspec.inspect.TypedDictType,
    msgspec.inspect.NamedTupleType,
)

T = TypeVar("T")


def once_for_each_type(find: Callable[..., T]) -> Callable[..., T]:
    """A cache, since studying a type takes longer than all the rest of opening a queue."""
    cached = functools.lru_cache(256)(find)

    @functools.wraps(find)
    def look_up(*arguments: Any) -> T:
        try:
            hash(arguments)
        except TypeError:  # as for `Annotated` with a list
            return find(*arguments)
        return cached(*arguments)

    return look_up


def type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")


def check_custom(expected: Any, found: Any) -> Any:
    """msgspec's `dec_hook`: check that what an extension hook made is of the expected type."""
    if type(found) is expected:
        return found
    cls = typing.get_origin(expected) or expected
    if not isinstance(found, cls):
        raise TypeError(f"Expected `{cls.__name__}`, got `{type(found).__name__}`")
    if cls is not expected and is_array(found):
        check_array(expected, found)
    return found


class _OnceNumpyIsImported(type):
    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, getattr(sys.modules.get("numpy"), "generic", ()))


class NumpyScalar(metaclass=_OnceNumpyIsImported):
    """For `isinstance`, without importing numpy."""


def plain_scalar(scalar: Any, *kinds: Any) -> Any:
    """The Python value that stands for a numpy scalar, in a message of any of these types."""
    value, code = scalar.item(), scalar.dtype.kind
    if code in "mM":
        # It would arrive as a bare number or as text, unless the receiver expects a time.
        is_time = isinstance(value, datetime.date | datetime.timedelta)
        if not (is_time and any(mentions(kind, _TIMES) for kind in kinds)):
            raise TypeError(
                f"{scalar!r} would lose its unit; send numpy.asarray(value), or use a field of "
                "type datetime, date or timedelta and a unit that it can hold"
            )
    elif code == "V" and scalar.dtype.names:
        return tuple(scalar)  # its fields are numpy's scalars, and come back here
    elif type(value) is type(scalar):
        raise TypeError(f"Python has no type for a {type(scalar).__name__}; send an array of it")
    return value


@once_for_each_type
def mentions(kind: Any, nodes: Any) -> bool:
    """Whether the type has, at any depth, one of these classes of `msgspec.inspect`."""
    try:
        return any(isinstance(node, nodes) for node in walk(msgspec.inspect.type_info(kind)))
    except (TypeError, NameError):  # a class that can be encoded need not be one that can be read
        return False


@once_for_each_type
def bytes_class_of(kind: Any) -> type | None:
    """What plain bytes arrive as, if the type is a class for them or a union with one."""
    choices = choices_of(msgspec.inspect.type_info(kind))
    return next((_BYTES[type(each)] for each in choices if type(each) in _BYTES), None)


@once_for_each_type
def is_flat_record(kind: Any) -> bool:
    """Whether it is a Struct or dataclass of only numbers and text, so that it needs no survey."""
    node = msgspec.inspect.type_info(kind)
    if not (isinstance(node, msgspec.inspect.StructType) or dataclasses.is_dataclass(kind)):
        return False
    fields = getattr(node, "fields", ())
    return all(isinstance(each, _FLAT) for field in fields for each in choices_of(field.type))


def choices_of(node: Any) -> list[Any]:
    """The members of a union of `msgspec.inspect`, or else the one type."""
    if isinstance(node, msgspec.inspect.UnionType):
        return [choice for member in node.types for choice in choices_of(member)]
    return choices_of(node.type) if isinstance(node, msgspec.inspect.Metadata) else [node]


def post_init_of(cls: type) -> Callable[[Any], object] | None:
    name = "__post_init__" if dataclasses.is_dataclass(cls) else "__attrs_post_init__"
    return getattr(cls, name, None)


def attributes_of(thing: Any) -> list[str]:
    """The names of all that it holds, in its dict or in slots."""
    state: Any = object.__getstate__(thing) or {}
    return [*(state[0] or ()), *state[1]] if isinstance(state, tuple) else [*state]


def accepted_classes(kind: Any, own: set[Any]) -> Any:
    """Classes for a quick `isinstance` check before sending. The receiver checks every field."""
    if kind in (str, int, bool):
        return kind, NumpyScalar
    if kind is float:
        return float, int, NumpyScalar
    is_class = isinstance(kind, type) and not typing.is_typeddict(kind) and kind is not Any
    if is_class and (issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind)):
        return kind
    return kind if is_class and (kind in own or _library_of(kind)) else object


def travels_separately(thing: Any) -> bool:
    """Whether it is an array, a tensor or a `RemoteBuffer`."""
    return any(map(_library_of, type(thing).__mro__))


def _library_of(kind: Any) -> str | None:
    for module, name in (("numpy", "ndarray"), ("torch", "Tensor"), _REMOTE_BUFFER):
        if kind is getattr(sys.modules.get(module), name, None):
            return module
    return None


def is_own_type(custom: Any) -> bool:
    """Whether only the program's hooks can deal with this type, which msgspec does not know."""
    return custom is not object and _library_of(typing.get_origin(custom) or custom) is None


@once_for_each_type
def needs_of(kind: Any) -> tuple[set[str], set[Any]]:
    """The modules that a message of this type may need, and its classes that need hooks."""
    libraries, own = set(), set()
    for node in walk(msgspec.inspect.type_info(kind)):
        custom = node.cls if isinstance(node, msgspec.inspect.CustomType) else None
        if isinstance(node, msgspec.inspect.AnyType) or custom is object:
            libraries |= {"numpy", "torch"}
        elif custom is not None:
            custom = typing.get_origin(custom) or custom
            if library := _library_of(custom):
                libraries.add(library)
            else:
                own.add(custom)
                libraries |= {"numpy", "torch"}  # a hook may return either
    return libraries, own


def walk(node: Any) -> Iterator[Any]:
    """A type of `msgspec.inspect`, and each type and field inside it."""
    return _walk(node, set())


def _walk(node: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(node, tuple):
        for child in node:
            yield from _walk(child, seen)
    elif isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field) and id(node) not in seen:
        seen.add(id(node))
        yield node
        for name in node.__struct_fields__:
            yield from _walk(getattr(node, name), seen)
