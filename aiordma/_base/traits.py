"""What a message carries of each class, and stand-ins for values that msgspec would get wrong.

It is compiled, since `survey.pyx` asks about each value that is not a container or a Struct.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable
from enum import Enum
from typing import Any

from msgspec import UNSET, Struct
from msgspec.structs import force_setattr

_KNOWN_TO_MSGSPEC = {  # by name, since importing them all would slow every start
    *[("datetime", name) for name in ("datetime", "date", "time", "timedelta")],
    ("decimal", "Decimal"),
    ("uuid", "UUID"),
}
_KEPT_CLASSES = 1024


class Traits:
    """What a survey needs to know of a class that is neither a container nor a Struct."""

    def __init__(self, kind: type[Any]) -> None:
        self.kind = kind
        self.is_enum = issubclass(kind, Enum)
        self.is_known_to_msgspec = (kind.__module__, kind.__name__) in _KNOWN_TO_MSGSPEC
        self.names: tuple[str, ...] | None = None  # of the fields of a dataclass or an attrs class
        self.is_attrs = self.has_private_field = False
        if dataclasses.is_dataclass(kind):
            self.names = tuple([field.name for field in dataclasses.fields(kind)])
        elif "__attrs_attrs__" in vars(kind):
            self.names = tuple([field.name for field in kind.__attrs_attrs__])
            self.is_attrs = True
            self.has_private_field = any(name.startswith("_") for name in self.names)
        # Exactly, since a subclass may go to a hook that makes it smaller.
        torch: Any = sys.modules.get("torch")
        self.is_array = kind is getattr(sys.modules.get("numpy"), "ndarray", None) or (
            hasattr(torch, "nn") and (kind is torch.Tensor or kind is torch.nn.Parameter)
        )


_known: dict[type, Traits] = {}


def traits_of(kind: type) -> Traits:
    if (traits := _known.get(kind)) is None:
        traits = Traits(kind)
        if len(_known) >= _KEPT_CLASSES:
            _known.clear()
        _known[kind] = traits
    return traits


def field_names(kind: type) -> tuple[str, ...] | None:
    """Of a Struct, dataclass or attrs class. None for any other class."""
    return kind.__struct_fields__ if issubclass(kind, Struct) else traits_of(kind).names


def fields_of(record: object) -> dict[str, Any]:
    """What a message carries of a Struct, dataclass or attrs instance, by attribute."""
    kind = type(record)
    if issubclass(kind, Struct):
        names = kind.__struct_fields__
    else:
        traits = traits_of(kind)
        names = traits.names or ()
        if traits.is_attrs:
            names += tuple([name for name in getattr(record, "__dict__", ()) if name[:1] != "_"])
    return {name: value for name in names if (value := getattr(record, name, UNSET)) is not UNSET}


def rewritten(thing: Any, is_wrong: Callable[[object], bool]) -> Any:
    """Copies only the containers on the way to what msgspec would get wrong."""
    if not is_wrong(thing):
        return thing
    if isinstance(thing, dict):
        return {
            _checked_key(key, is_wrong): rewritten(dict.__getitem__(thing, key), is_wrong)
            for key in thing
        }
    if isinstance(thing, (list, tuple, set, frozenset)):
        return [rewritten(each, is_wrong) for each in thing]
    if isinstance(thing, Enum):
        return rewritten(thing._value_, is_wrong)
    fields = {name: rewritten(value, is_wrong) for name, value in fields_of(thing).items()}
    if not issubclass(type(type(thing)), type(Struct)):
        return fields
    twin = copy.copy(thing)  # which keeps its tag and layout, and runs no `__post_init__`
    for name, value in fields.items():
        force_setattr(twin, name, value)
    return twin


def _checked_key(key: object, is_wrong: Callable[[object], bool]) -> object:
    if is_wrong(key):
        raise ValueError(f"a {type(key).__name__} with private fields cannot be a dict's key")
    return key
