"""What all the publishers hold of one version, by name."""

from collections.abc import Collection, Iterator, Sequence

import aiordma

from .._base.log import printable
from ._wire import Entry

Holding = tuple[int, Entry]  # a rank, and its part of a tensor


class MismatchError(aiordma.Error, ValueError):
    """What was published does not fit the state, or contradicts itself. The tensor is named."""


class Catalog(dict[str, list[Holding]]):
    def __init__(self, manifests: Sequence[list[Entry]]) -> None:
        for rank, manifest in enumerate(manifests):
            for entry in manifest:
                self.setdefault(entry.name, []).append((rank, entry))

    def published_names(self, names: Collection[str]) -> list[str]:
        """What each of `names` was published as. Either side may have a wrapper's prefixes."""
        if all(name in self for name in names):
            return list(names)
        wanted = list(map(_uncompiled, names))
        known = {_uncompiled(name): name for name in self}
        if not all(name in known for name in wanted):
            if all(name.startswith("module.") for name in wanted):
                wanted = [name.removeprefix("module.") for name in wanted]
            elif all(name.startswith("module.") for name in known):
                known = {bare.removeprefix("module."): name for bare, name in known.items()}
        found = []
        for name, bare in zip(names, wanted, strict=True):
            if name not in self and bare not in known:
                raise MismatchError(
                    f"{name!r} is not among the tensors that the trainer published"
                    + self._hint(name)
                )
            found.append(name if name in self else known[bare])
        return found

    def _hint(self, name: str) -> str:
        tail = name.rpartition(".")[2]
        alike = (other for other in self if other.endswith(name) or name.endswith(other))
        similar = next(alike, None) or next((other for other in self if other.endswith(tail)), None)
        return "" if similar is None else f"; it has names such as {printable(similar, 200)!r}"

    def ties(self) -> Iterator[list[str]]:
        """Every name, together with those that it is tied to."""
        groups: dict[object, list[str]] = {}
        for name, holdings in self.items():
            places = tuple((rank, each.offset) for rank, each in holdings if each.box.volume)
            groups.setdefault(places or name, []).append(name)
        return iter(groups.values())


def _uncompiled(name: str) -> str:
    return f".{name}".replace("._orig_mod.", ".")[1:]
