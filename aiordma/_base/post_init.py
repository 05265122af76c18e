"""Making a dataclass or attrs instance that has the values which were sent.

Its `__post_init__` ran at the sender, so one that scales a field would scale it a second time. It
must still run here, since it may check the fields, or set attributes that are not fields.
"""

import io
import zlib
from collections.abc import Sequence
from types import MemberDescriptorType, NoneType
from typing import Any

import msgspec
from msgspec import NODEFAULT, UNSET
from msgspec.inspect import Field

from .interruptions import raise_if_from_signal
from .raw import is_array, is_tensor, tensor_view
from .side_effects import assigned_by
from .traits import field_names
from .types import NumpyScalar, attributes_of, once_for_each_type, post_init_of

_IMMUTABLE = frozenset((int, float, bool, str, bytes, NoneType))
_HEAP_TYPE = 1 << 9  # the flag of a class that was written in Python


def may_change_fields(cls: type) -> bool:
    assigned = assigned_in_making(cls)
    return assigned is None or not assigned.isdisjoint(field_names(cls) or ())


@once_for_each_type
def assigned_in_making(cls: type) -> set[str] | None:
    """What its `__post_init__` assigns. None if that, or a field's property, might do more."""
    found = [vars(each).get(name) for name in field_names(cls) or () for each in cls.__mro__]
    if any(hasattr(type(x), "__set__") and type(x) is not MemberDescriptorType for x in found):
        return None
    post_init = post_init_of(cls)
    return set() if post_init is None else assigned_by(post_init, cls)


class Maker:
    """Makes instances of one class from the fields that were sent."""

    def __init__(self, cls: Any, fields: Sequence[Field]) -> None:
        self._cls = cls
        self._fields = fields
        self._names = {field.name for field in fields}
        self._new = next(base for base in cls.__mro__ if not base.__flags__ & _HEAP_TYPE).__new__
        self._validated = [each for each in getattr(cls, "__attrs_attrs__", ()) if each.validator]
        self._post_init = post_init_of(cls)
        self._may_change_in_place = assigned_in_making(cls) is None

    def make(self, sent: dict[str, Any]) -> Any:
        """Where `__post_init__` assigns another value to a field, the one sent is put back.

        Raises:
            ValueError: it made a change that cannot be undone.
        """
        watched = sent.items() if self._may_change_in_place else ()
        before = {n: _fingerprint(value) for n, value in watched if type(value) not in _IMMUTABLE}
        made = self._make_as_msgspec_does(sent)
        for name, fingerprint in before.items():
            if _fingerprint(sent[name]) != fingerprint:
                raise self._cannot_undo(f"changes the field {name!r} in place")
        for name, value in sent.items():
            if not _is_same(getattr(made, name, UNSET), value):
                self._put_back(made, name, value)
        return made

    def _make_as_msgspec_does(self, sent: dict[str, Any]) -> Any:
        """That is, with no call of `__init__`."""
        made = self._new(self._cls)
        if hasattr(self._cls, "__attrs_pre_init__"):
            made.__attrs_pre_init__()
        for field in self._fields:
            if field.name in sent:
                value = sent[field.name]
            elif field.default_factory is not NODEFAULT:
                value = field.default_factory()
            else:
                value = UNSET if field.default is NODEFAULT else field.default
            object.__setattr__(made, field.name, value)
        for attribute in self._validated:
            attribute.validator(made, attribute, getattr(made, attribute.name))
        if self._post_init is not None:
            self._post_init(made)
        return made

    def _put_back(self, made: Any, name: str, value: Any) -> None:
        object.__setattr__(made, name, value)
        if not _is_same(getattr(made, name), value):
            raise self._cannot_undo(f"changes the field {name!r} whenever it is set")
        if others := [each for each in attributes_of(made) if each not in self._names]:
            raise self._cannot_undo(f"changes the field {name!r}, and sets {others[0]!r} too")

    def _cannot_undo(self, what: str) -> ValueError:
        return ValueError(
            f"making a {self._cls.__name__} {what}, so it cannot have the values that were sent; "
            "move that step out of the class's own set-up, into a function or class method"
        )


def _is_same(one: Any, other: Any) -> bool:
    """Whether they would travel alike, as a list does and the tuple that is made of it."""
    if isinstance(one, set | frozenset) and one == other:  # in whatever order
        return True
    return one is other or _fingerprint(one) == _fingerprint(other)


def _fingerprint(value: Any) -> bytes:
    """Differs whenever the contents of `value` do."""
    return msgspec.msgpack.encode(value, enc_hook=_summary)


def _summary(thing: Any) -> Any:
    if is_array(thing) and thing.dtype.names:  # the padding between its fields means nothing
        return {name: thing[name] for name in thing.dtype.names}
    if is_array(thing) and not thing.dtype.hasobject:
        return thing.dtype.str, thing.shape, zlib.crc32(thing.__array__().ravel().view("u1"))
    if is_tensor(thing):
        if not (thing.is_cpu or thing.is_inference()):  # reading it would wait for its device
            return id(thing), thing._version  # private, but torch has no other count of changes
        plain = thing.detach().cpu().resolve_conj().resolve_neg().contiguous()
        view: Any = tensor_view(plain, False, lambda _: False)
        return str(thing.dtype), thing.shape, zlib.crc32(view)
    if isinstance(thing, NumpyScalar):
        return thing.item()  # type: ignore[attr-defined]
    return _summary_of_own_type(thing)


def _summary_of_own_type(thing: Any) -> Any:
    """By its pickle, which is never loaded."""
    import pickle

    checksums: list[int] = []
    pickler = pickle.Pickler(
        file := io.BytesIO(),
        5,
        buffer_callback=lambda data: checksums.append(zlib.crc32(data.raw())),
    )
    pickler.fast = True  # or the bytes would depend on what else refers to its parts
    try:
        pickler.dump(thing)
    except Exception as error:  # any at all, since pickling runs the program's code
        raise_if_from_signal(error)
        return id(thing)
    return zlib.crc32(file.getbuffer()), checksums
