"""The forms in which a program hands over its tensors: a dict, or a `torch.nn.Module`."""

import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .._base.log import printable
from .._base.raw import is_array, is_tensor
from . import _shards
from ._catalog import Catalog, MismatchError
from ._shards import Items, local_of, storage_of

if TYPE_CHECKING:
    import torch

State: TypeAlias = "Mapping[str, Any] | torch.nn.Module"

# A dict does not say which of its tensors are buffers, but torch's norm layers go by these names.
_USUAL_BUFFERS = "running_mean", "running_var", "num_batches_tracked"
_SAMPLED_VALUES = 1024


class Contents(NamedTuple):
    items: Items
    buffers: Collection[str] = ()  # the names of those that may rightly differ between ranks


def is_module(state: object) -> bool:
    return isinstance(state, getattr(sys.modules.get("torch.nn"), "Module", ()))


def items_of(state: Any) -> Items:
    if not isinstance(state, Mapping):
        hint = "; pass its .state_dict()" if hasattr(state, "state_dict") else ""
        raise TypeError(f"expected a dict of tensors or arrays, not {type(state).__name__}{hint}")
    for name in state:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a string, not {name!r}")
    return list(state.items())


class Source:
    """What to publish. Make it in the caller's thread, whose CUDA stream a module's hooks use."""

    def __init__(self, state: Any) -> None:
        if is_module(state):
            self.items, self.buffers = _contents_of_module(state, state.state_dict())
        else:
            self.items = items_of(state)
            self.buffers = {name for name, _ in self.items if name.endswith(_USUAL_BUFFERS)}
        self._counts = [_changes_to(value) for _, value in self.items]

    def check_unchanged(self) -> None:
        for (name, value), count in zip(self.items, self._counts, strict=True):
            if count is not None and value._version != count and self._has_all_of(value):
                raise RuntimeError(
                    f"{name!r} was changed while it was being published, so nothing was; wait for "
                    "`publish` to end before the next step"
                )

    def _has_all_of(self, changed: Any) -> bool:
        """Views share one count, so a change may be to a part of their base that was left out."""
        storage = storage_of(changed)
        views = [local_of(x) for _, x in self.items if is_tensor(x) and storage_of(x) == storage]
        nbytes: int = sum({each.data_ptr(): each.nbytes for each in views}.values())
        return nbytes >= int(views[0].untyped_storage().nbytes())


def _changes_to(value: Any) -> int | None:
    has_count = is_tensor(value) and storage_of(value) is not None and not value.is_inference()
    return value._version if has_count else None


def _contents_of_module(module: Any, state: Mapping[str, Any]) -> Contents:
    bare = _namer(module)
    # A layer's `get_extra_state` gives None while it has none.
    items = [(bare(name), value) for name, value in items_of(state) if value is not None]
    buffers = {bare(name) for name, _ in module.named_buffers(remove_duplicate=False)}
    return Contents(items, buffers)


def _namer(module: Any) -> Callable[[str], str]:
    """Gives a key's name without what compiling, checkpointing and data parallelism have added."""
    nn = sys.modules["torch"].nn
    added = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}

    def steps_of(name: str) -> list[str]:
        return [step for step in name.split(".") if step not in added]

    parallel = {
        (*(steps_of(path) if path else ()), "module")
        for path, each in module.named_modules(remove_duplicate=False)
        if isinstance(each, nn.DataParallel | nn.parallel.DistributedDataParallel)
    }

    def bare(name: str) -> str:
        steps = steps_of(name)
        return ".".join(
            step
            for end, step in enumerate(steps, 1)
            if step != "module" or tuple(steps[:end]) not in parallel
        )

    return bare


class Destination:
    """What one call fills. Its methods may block, so they run in a thread."""

    needs_finishing = False

    def __init__(self, items: Items) -> None:
        self.items = items

    def prepare(self, catalog: Catalog) -> Contents:
        """The tensors to fill, under the names that they were published by."""
        names = catalog.published_names([name for name, _ in self.items])
        return Contents([(name, item[1]) for name, item in zip(names, self.items, strict=True)])

    def tensors(self) -> list[Any]:
        """All that the call changes."""
        return [value for _, value in self.items]

    def finish(self) -> None:
        """Called once they are full, if it `needs_finishing`."""


class Everything(Destination):
    """New memory for every name. Tied ones stay tied."""

    def prepare(self, catalog: Catalog) -> Contents:
        self.items = []
        for names in catalog.ties():
            tensor = _shards.blank_for(catalog[names[0]][0][1])
            self.items += [(name, tensor) for name in names]
        return Contents(self.items)


class ModuleDestination(Destination):
    """Its own memory is filled in place. What a hook gives as copies goes back through a hook."""

    def __init__(self, module: Any) -> None:
        super().__init__([])
        self._module = module
        self._own: list[Any] = []
        self._state: dict[str, Any] = {}
        self._copies: dict[str, Any] = {}  # a sample of each one's old values

    def prepare(self, catalog: Catalog) -> Contents:
        module = self._module
        self._state = state = module.state_dict()  # first, since FSDP swaps parameters in it
        self._own = [*module.parameters(), *module.buffers()]
        memory, self._copies = set(map(storage_of, self._own)), {}
        for key, value in list(state.items()):
            # New memory, since the hook may keep what it gave.
            if is_tensor(value) and storage_of(value) not in memory and value.numel():
                self._copies[key], state[key] = _sample(value), value.detach().clone()
            elif is_array(value) and value.dtype.kind in "biufc":
                self._copies[key], state[key] = _sample(value), value.copy()
        _shards.synchronize(state[key] for key in self._copies)
        self.needs_finishing = bool(self._copies)
        self.items, buffers = _contents_of_module(module, state)
        found = super().prepare(catalog).items
        if left := catalog.keys() - {name for name, _ in found}:
            raise MismatchError(
                f"the module lacks {len(left)} of the tensors that the trainer published, such as "
                f"{printable(min(left), 200)!r}; to fill only some, pass a dict of them"
            )
        pairs = zip(found, self.items, strict=True)
        return Contents(found, {name for (name, _), (own, _) in pairs if own in buffers})

    def tensors(self) -> list[Any]:
        return self._own  # a hook may give a tensor's `.data`, whose changes autograd counts apart

    def finish(self) -> None:
        torch, received = (
            sys.modules["torch"],
            {key: _sample(self._state[key]) for key in self._copies},
        )
        with ExitStack() as stack:
            if any(each.is_inference() for each in self._own):
                stack.enter_context(torch.inference_mode())
            if gpu := next((each.device for each in self._own if each.is_cuda), None):
                stack.enter_context(torch.cuda.device(gpu))
            try:
                self._module.load_state_dict(self._state)
            except RuntimeError as error:
                raise self._not_loaded(next(iter(self._copies)), f": {error}") from error
            _shards.synchronize(self._own)
            loaded = self._module.state_dict()
        for key, old in self._copies.items():
            now = _sample(loaded[key])
            # The module may keep it in a coarser dtype, in which the new values round to the old.
            is_new = torch.allclose(now, received[key], rtol=2**-7, atol=1e-7, equal_nan=True)
            if torch.equal(now, old) and not is_new:
                raise self._not_loaded(key, "")

    def _not_loaded(self, key: str, why: str) -> MismatchError:
        return MismatchError(
            f"the module's state_dict gives {key!r} as a copy, and its load_state_dict does not "
            f"take that back{why}"
        )


def _sample(tensor: Any) -> Any:
    if is_array(tensor):
        tensor = sys.modules["torch"].from_numpy(tensor.astype(complex))
    flat = local_of(tensor).detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLED_VALUES + 1].cpu().cdouble()


def blanks_like(models: Items) -> Items:
    made: dict[object, Any] = {}
    blanks = []
    for name, model in models:
        if is_tensor(model) and model.is_meta:
            blanks.append((name, sys.modules["torch"].empty_like(model, device="cpu")))
            continue
        shard = next(_shards.shards_of([(name, model)], write=False), None)
        identity = shard.identity if shard and shard.box.volume else name
        if identity not in made:
            made[identity] = sys.modules["numpy" if is_array(model) else "torch"].empty_like(model)
        blanks.append((name, made[identity]))
    return blanks
