"""The program's `enc_hook` and `dec_hook`, which let a message hold types of its own."""

import dataclasses
import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from .interruptions import raise_if_from_signal
from .raw import is_array, is_tensor
from .types import check_custom, is_own_type, type_name

EncHook = Callable[[Any], Any]
DecHook = Callable[[Any, Any], Any]


class Hooks(msgspec.Struct, frozen=True):
    """Calls the hooks, and turns what they raise into errors that name them."""

    enc_hook: EncHook | None = None
    dec_hook: DecHook | None = None

    def __post_init__(self) -> None:
        for name, hook in (("enc_hook", self.enc_hook), ("dec_hook", self.dec_hook)):
            if hook is not None and not callable(hook):
                raise TypeError(f"{name} is a function or None, not {type(hook).__name__}")

    def __bool__(self) -> bool:
        return self.enc_hook is not None or self.dec_hook is not None

    def encode(self, thing: Any) -> Any:
        assert self.enc_hook is not None
        try:
            return self.enc_hook(thing)
        except Exception as error:
            raise _failure("enc_hook", type(thing), error) from None

    def decode(self, expected: Any, found: Any) -> Any:
        if not is_own_type(expected):
            return check_custom(expected, found)
        if self.dec_hook is None:
            raise TypeError(f"there is no dec_hook to make a {type_name(expected)}")
        try:
            return self.dec_hook(expected, found)
        except Exception as error:
            raise _failure("dec_hook", expected, error) from None


NO_HOOKS = Hooks()


def _failure(hook: str, kind: Any, error: Exception) -> TypeError:
    raise_if_from_signal(error)
    if isinstance(error, NotImplementedError):  # msgspec's way for a hook to decline
        return TypeError(f"{hook} does not take {type_name(kind)}")
    return TypeError(f"{hook} raised {type(error).__name__} for {type_name(kind)}: {error}")


class ItemMemory:
    """Tells an item's own memory, which stays as it is during the call, from a hook's.

    An item's own is what it holds in containers, or in the attributes of a value for the hook.
    Anything further away might be a buffer that the hook fills again for the next value.
    """

    def __init__(self, item: Any) -> None:
        self._item = item
        self._reached: dict[int, Any] | None = None  # held, so that no id is used again

    def includes(self, allocation: int | None) -> bool:
        """`allocation` is the id of the object that owns some memory, if that is known."""
        if allocation is None:
            return False
        if self._reached is None:
            self._reached = _reach(self._item)
        return allocation in self._reached


def _reach(item: Any) -> dict[int, Any]:
    reached: dict[int, Any] = {}
    pending = [(item, False)]
    while pending:
        thing, is_attribute = pending.pop()
        if id(thing) in reached or isinstance(thing, (str, int, float, type)):
            continue
        reached[id(thing)] = thing
        if is_array(thing):
            pending.append((thing.base, True))
        elif is_tensor(thing):
            with suppress(RuntimeError):  # a sparse tensor has none
                storage = thing.untyped_storage()
                reached[id(storage)] = storage
        elif isinstance(thing, (dict, list, tuple)) or (not is_attribute and _is_record(thing)):
            pending += [(child, is_attribute) for child in _children(thing)]
        elif not is_attribute:
            pending += [(child, True) for child in _children(thing)]
    return reached


def _is_record(thing: Any) -> bool:
    return isinstance(thing, msgspec.Struct) or dataclasses.is_dataclass(thing)


def _children(thing: Any) -> list[Any]:
    if isinstance(thing, msgspec.Struct):  # it may be hidden from the garbage collector
        return [getattr(thing, name, None) for name in thing.__struct_fields__]
    return gc.get_referents(thing)
