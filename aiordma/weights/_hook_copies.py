"""Refusing a dict that has a state-dict hook's copies in place of a module's own memory.

Filling those would leave the module's weights old. A dict does not say where its tensors are from,
so this goes by who else holds their memory.
"""

import gc
import itertools
import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Set
from typing import Any

from .._base.raw import is_array, is_tensor
from ._catalog import MismatchError
from ._shards import Items, local_of, storage_of
from ._states import items_of

_MAKERS_OF_STATE = "state_dict", "_save_to_state_dict"


class HookCopyCheck:
    def __init__(self) -> None:
        self._passed: object = None  # the last that needed a search, which is slow

    def items_of(self, given: list[Any]) -> Items:
        """`given` holds the caller's only reference to the dict, to see if the program has any."""
        state = given.pop()
        if not isinstance(state, dict) or "torch.nn" not in sys.modules:
            return items_of(state)
        private, shared = _holders(state)
        items = items_of(state)
        if not private or (private, shared) == self._passed:
            return items
        is_state_dict = isinstance(state, OrderedDict) and hasattr(state, "_metadata")
        kept = weakref.ref(state) if is_state_dict else None
        del state
        is_dropped = kept is not None and kept() is None
        may_be_frozen = is_state_dict and gc.get_freeze_count() > 0  # so no search finds its module
        if is_dropped or (shared and _hook_hides_state(shared, if_unknown=may_be_frozen)):
            raise MismatchError(
                f"{private[0]!r} in this state_dict() is a copy, and not the module's own "
                "memory, so filling it would change no weight; pass the module itself"
            )
        if shared:
            self._passed = private, shared
        return items


def _holders(state: dict[str, Any]) -> tuple[list[str], set[int]]:
    """The names whose memory only `state` holds, and the storages that other tensors share."""
    torch = sys.modules["torch"]
    occurrences = Counter(map(id, state.values()))
    # `getrefcount` counts its own argument too.
    held = {n for n in state if sys.getrefcount(state[n]) > occurrences[id(state[n])] + 1}
    names: dict[int, list[str]] = {}
    users: dict[int, set[int]] = {}
    private, shared = [], set()
    for name, value in state.items():
        if is_array(value) and value.base is None and value.size and name not in held:
            private.append(name)
        if not is_tensor(value) or (storage := storage_of(value)) is None or not value.numel():
            continue
        local = local_of(value)
        base = local if local._base is None else local._base
        if isinstance(base, torch.nn.Parameter):
            shared.add(storage)
        elif not local.untyped_storage().resizable():  # so it is another library's memory
            held.add(name)
        names.setdefault(storage, []).append(name)
        users.setdefault(storage, set()).update((local._cdata, base._cdata))
    for storage, sharing in names.items():
        wrapper = local_of(state[sharing[0]]).untyped_storage()  # which is one more user
        if torch._C._storage_Use_Count(wrapper._cdata) > len(users[storage]) + 1:
            shared.add(storage)
        elif storage not in shared and held.isdisjoint(sharing):
            private += sharing
    return private, shared


def _hook_hides_state(reached: Set[int], if_unknown: bool) -> bool:
    """Whether a module that has memory in `reached` has other state, which a hook gives."""
    base = sys.modules["torch.nn"].Module

    def storages(*layers: Any) -> set[int | None]:
        # The base class's methods, since any of the program's may have given them another meaning.
        kinds = base.named_parameters, base.named_buffers
        own = (kind(each, recurse=False) for each in layers for kind in kinds)
        return {storage_of(tensor) for named in own for _, tensor in named}

    def overrides(module: Any, method: str) -> bool:
        return getattr(type(module), method) is not getattr(base, method)

    def hides(layer: Any) -> bool:
        has_hook = layer._state_dict_hooks or any(overrides(layer, x) for x in _MAKERS_OF_STATE)
        has_more = bool(has_hook and storages(*layer.modules()) - reached)
        return has_more or overrides(layer, "get_extra_state")

    modules = _instances_of(base)
    owners = {id(each) for each in modules if not storages(each).isdisjoint(reached)}
    if not owners:
        return if_unknown
    hiding = set(map(id, filter(hides, modules)))
    families = ({id(layer) for layer in each.modules()} for each in modules if hiding)
    return any(family & hiding and family & owners for family in families)


def _instances_of(base: type) -> list[Any]:
    # In one call, so that no other thread runs while this holds the objects that it is building.
    kinds = set(map(type, itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))))
    found = gc.get_referrers(*(kind for kind in kinds if issubclass(kind, base)))
    return [each for each in found if issubclass(type(each), base) and "_modules" in vars(each)]
