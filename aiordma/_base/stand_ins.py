"""Decoding a type that has dataclasses whose `__post_init__` may change their fields.

msgspec would run that unwatched. So each such class, and each class that contains one, is
replaced by a Struct with the same fields. msgspec decodes and checks those, and the real values are
then made from them. Other types never come here.
"""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin

import msgspec
import msgspec.inspect
from msgspec import NODEFAULT, UNSET

from .post_init import Maker, may_change_fields
from .types import RECORDS, once_for_each_type, walk


class _StandIn(msgspec.Struct, eq=False):
    make: ClassVar[Callable[[dict[str, Any]], Any]]
    nested: ClassVar[set[str]]  # the fields that may hold stand-ins


@once_for_each_type
def stand_in_for(kind: Any) -> Any:
    """A type to decode with, whose values are for `make_real`. None if `kind` itself will do."""
    return _replaced(kind, {}) if _needs_stand_in(kind) else None


def make_real(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, _StandIn):
        fields = {n: v for n, v in msgspec.structs.asdict(value).items() if v is not UNSET}
        for name in kind.nested.intersection(fields):
            fields[name] = make_real(fields[name])
        return kind.make(fields)
    if kind is dict:
        return {make_real(key): make_real(each) for key, each in value.items()}
    return kind(map(make_real, value)) if kind in (list, tuple, set, frozenset) else value


def _needs_stand_in(hint: Any) -> bool:
    return any(
        isinstance(node, msgspec.inspect.DataclassType) and may_change_fields(_class_of(node.cls))
        for node in walk(msgspec.inspect.type_info(hint))
    )


def _class_of(hint: Any) -> Any:
    return get_origin(hint) or hint


def _replaced(hint: Any, made: dict[Any, Any]) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if getattr(origin, "_name", None) in ("Final", "Required", "NotRequired", "ReadOnly"):
        return _replaced(arguments[0], made)
    if hint is ... or not _needs_stand_in(hint):
        return hint
    if origin is Annotated:
        return Annotated[_replaced(arguments[0], made), *arguments[1:]]
    if hasattr(_class_of(hint), "__value__"):  # made by a `type` statement
        return _replaced(origin.__value__[arguments] if origin else hint.__value__, made)
    if isinstance(hint, typing.NewType):
        return _replaced(hint.__supertype__, made)
    if isinstance(hint, TypeVar):
        return _replaced(hint.__bound__, made)
    if isinstance(node := msgspec.inspect.type_info(hint), RECORDS):
        return made.get(node.cls) or _record(node, made)
    generic: Any = typing.Union if isinstance(node, msgspec.inspect.UnionType) else origin
    return generic[tuple(_replaced(each, made) for each in arguments)]


def _record(node: Any, made: dict[Any, Any]) -> Any:
    cls = _class_of(node.cls)
    make: Callable[[dict[str, Any]], Any] = lambda fields: cls(**fields)  # noqa: E731
    options: dict[str, Any] = {}
    if isinstance(node, msgspec.inspect.StructType):
        names = "tag_field", "tag", "array_like", "forbid_unknown_fields"
        options = {name: getattr(node, name) for name in names}
    elif isinstance(node, msgspec.inspect.NamedTupleType):
        options = {"array_like": True, "forbid_unknown_fields": True}
        make = lambda fields: tuple.__new__(  # noqa: E731
            cls, map((cls._field_defaults | fields).get, cls._fields)
        )
    elif isinstance(node, msgspec.inspect.DataclassType):
        make = Maker(cls, node.fields).make
    fields = [
        (f.name, Any, msgspec.field(default=NODEFAULT if f.required else UNSET, name=f.encode_name))
        for f in node.fields
    ]
    stand_in: Any = msgspec.defstruct(
        cls.__name__, fields, bases=(_StandIn,), kw_only=True, **options
    )
    made[node.cls], stand_in.make, stand_in.nested = stand_in, make, set()
    hints = _field_hints(node.cls)
    for field in node.fields:  # only now, since a field may hold the class itself
        hint = hints.get(field.name, Any)
        stand_in.__annotations__[field.name] = replaced = _replaced(hint, made)
        if replaced is not hint:
            stand_in.nested.add(field.name)
    return stand_in


def _field_hints(hint: Any) -> dict[str, Any]:
    """A class's annotations, with the arguments of it and its bases in place of type variables."""
    cls = _class_of(hint)
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))

    def filled_in(each: Any) -> Any:
        if isinstance(each, TypeVar):
            return given.get(each, each)
        variables = getattr(each, "__parameters__", ()) if get_origin(each) else ()
        return each[tuple(given.get(v, v) for v in variables)] if variables else each

    hints: dict[str, Any] = {}
    for base in reversed(vars(cls).get("__orig_bases__", cls.__bases__)):
        if isinstance(_class_of(base), type) and _class_of(base) is not typing.Generic:
            hints |= _field_hints(filled_in(base))
    own = {
        f.name: f.type for f in vars(cls).get("__attrs_attrs__", ()) if f.type and not f.inherited
    }
    if annotated := inspect.get_annotations(cls):
        resolved = typing.get_type_hints(cls, include_extras=True)
        own |= {name: resolved[name] for name in annotated}
    return hints | {name: filled_in(each) for name, each in own.items()}
