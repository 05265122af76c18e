"""Making a dataclass or attrs instance that has the values which were sent.

Its `__post_init__` ran at the sender, so one that scales a field would scale it a second time. It
must still run here, since it may check the fields, or set attributes that are not fields.
"""

import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import MemberDescriptorType, NoneType
from typing import Any

import msgspec
from msgspec import NODEFAULT, UNSET
from msgspec.inspect import Field

from .raw import is_array, is_tensor, tensor_view
from .survey import field_names
from .types import NumpyScalar, post_init_of

_IMMUTABLE = frozenset((int, float, bool, str, bytes, NoneType))
_HEAP_TYPE = 1 << 9  # the flag of a class that was written in Python


def may_change_fields(cls: type) -> bool:
    """By its `__post_init__`, or by a property or other descriptor that a field is set through."""
    found = [vars(each).get(name) for name in field_names(cls) or () for each in cls.__mro__]
    return post_init_of(cls) is not None or any(
        hasattr(type(each), "__set__") and type(each) is not MemberDescriptorType for each in found
    )


def make_as_sent(cls: Any, fields: Sequence[Field], sent: dict[str, Any]) -> Any:
    """Where `__post_init__` assigns another value to a field, the one that was sent is put back.

    Raises:
        ValueError: it made a change that cannot be undone.
    """
    arrays: list[Any] = []
    states = {
        n: _state(value, arrays) for n, value in sent.items() if type(value) not in _IMMUTABLE
    }
    with _read_only(cls, arrays):
        made = _make(cls, fields, sent)
    for name, state in states.items():
        if _state(sent[name], []) != state:
            raise _cannot_undo(cls, f"changes the field {name!r} in place")
    declared = {field.name for field in fields}
    others = [name for name in _attributes_of(made) if name not in declared]
    for name, value in sent.items():
        if not _is_same(getattr(made, name, UNSET), value):
            object.__setattr__(made, name, value)
            if not _is_same(getattr(made, name), value):
                raise _cannot_undo(cls, f"changes the field {name!r} whenever it is set")
            if others:
                raise _cannot_undo(cls, f"changes the field {name!r}, and sets {others[0]!r} too")
    if arrays:
        _make_views_writable(made, arrays)
    return made


def _cannot_undo(cls: type, what: str) -> ValueError:
    return ValueError(
        f"making a {cls.__name__} {what}, so it cannot have the values that were sent; "
        "move that step out of the class's own set-up, into a function or class method"
    )


def _make(cls: Any, fields: Sequence[Field], sent: dict[str, Any]) -> Any:
    """As msgspec does, with no call of `__init__`."""
    made = next(base for base in cls.__mro__ if not base.__flags__ & _HEAP_TYPE).__new__(cls)
    if hasattr(cls, "__attrs_pre_init__"):
        made.__attrs_pre_init__()
    for field in fields:
        if field.name in sent:
            value = sent[field.name]
        elif field.default_factory is not NODEFAULT:
            value = field.default_factory()
        else:
            value = UNSET if field.default is NODEFAULT else field.default
        object.__setattr__(made, field.name, value)
    for attribute in getattr(cls, "__attrs_attrs__", ()):
        if attribute.validator is not None:
            attribute.validator(made, attribute, getattr(made, attribute.name))
    if (post_init := post_init_of(cls)) is not None:
        post_init(made)
    return made


def _attributes_of(made: Any) -> dict[str, Any]:
    state = object.__getstate__(made) or {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)  # type: ignore[call-overload]


def _state(value: Any, arrays: list[Any]) -> bytes:
    """Differs once `value` is changed in place. Its numpy arrays are only added to `arrays`."""

    def describe(thing: Any) -> Any:
        if is_array(thing):
            arrays.append(thing)
            return id(thing), thing.shape, thing.dtype.str
        if is_tensor(thing):  # torch counts its changes, except in inference mode
            return _contents(thing) if thing.is_inference() else (id(thing), thing._version)
        return id(thing)

    return msgspec.msgpack.encode(value, enc_hook=describe)


@contextmanager
def _read_only(cls: type, arrays: list[Any]) -> Iterator[None]:
    """That costs nothing, where a checksum would take longer than the arrays took to arrive."""
    try:
        for array in arrays:
            array.flags.writeable = False
        yield
    except ValueError as error:
        if arrays and "read-only" in str(error):
            raise _cannot_undo(cls, "changes an array in place") from None
        raise
    finally:
        for array in arrays:
            with suppress(ValueError):  # a hook may have made one over read-only memory
                array.flags.writeable = True


def _make_views_writable(made: Any, arrays: list[Any]) -> None:
    """Those that were taken of the arrays while they were read-only."""
    shares = sys.modules["numpy"].may_share_memory
    for value in _attributes_of(made).values():
        for view in (
            value if isinstance(value, list | tuple) and value and is_array(value[0]) else [value]
        ):
            if is_array(view) and not view.flags.writeable and any(shares(view, a) for a in arrays):
                with suppress(ValueError):
                    view.flags.writeable = True


def _is_same(one: Any, other: Any) -> bool:
    """Whether they would travel alike, as a list does and the tuple that is made of it."""
    encode = msgspec.msgpack.encode
    return one is other or encode(one, enc_hook=_contents) == encode(other, enc_hook=_contents)


def _contents(thing: Any) -> Any:
    if is_array(thing):
        return str(thing.dtype), thing.shape, thing.tobytes()
    if is_tensor(thing):
        plain = thing.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return str(thing.dtype), thing.shape, tensor_view(plain, False, lambda _: False)
    if isinstance(thing, NumpyScalar):
        return thing.item()  # type: ignore[attr-defined]
    try:
        return pickle.dumps(thing)  # only to compare, and never loaded
    except (pickle.PicklingError, TypeError, AttributeError):
        return id(thing)
