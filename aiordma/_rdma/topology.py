"""Where the cards and GPUs sit on the PCI tree, and so which cards are nearest to some memory.

It is read once, and again only when the list of devices changes.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from . import sysfs

Place = int | str  # of memory: a NUMA node, or a GPU's PCI address


class Slot(NamedTuple):
    """The position of a card or GPU."""

    path: tuple[str, ...]  # the host bridge, each bridge below that, and itself; empty if virtual
    node: int | None

    def switch_depth(self, other: "Slot") -> int:
        """How many bridges they share below the host bridge. With none, traffic crosses the CPU."""
        shorter = min(len(self.path), len(other.path))
        return sum(self.path[:n] == other.path[:n] for n in range(2, shorter + 1))


def _slot(link: Path) -> Slot:
    parts = link.resolve().parts
    top = max((n for n, part in enumerate(parts) if part[:3] == "pci" and ":" in part), default=0)
    node = sysfs.read(link / "numa_node")
    return Slot(parts[top:] if top else (), int(node) if node.isdigit() else None)


class Topology:
    """This host's cards, in PCI order. That order is the same on like hosts, and names are not."""

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        self._sys = root.parent.parent
        slots = {name: _slot(root / name / "device") for name in names}
        self.cards = dict(sorted(slots.items(), key=lambda item: item[1].path))
        self.software = {name for name in slots if sysfs.is_soft_roce(name)}
        self.iwarp = {name for name in slots if sysfs.is_iwarp(name)}

    @cached_property
    def gpus(self) -> dict[str, Slot]:
        """By PCI address. A container lists those that it may not use too."""
        links = sorted((self._sys / "bus/pci/drivers/nvidia").glob("*:*"))
        return {link.name: _slot(link) for link in links}

    @cached_property
    def node_of_cpu(self) -> dict[int, int]:
        found = {}
        for folder in (self._sys / "devices/system/node").glob("node[0-9]*"):
            for span in filter(None, sysfs.read(folder / "cpulist").split(",")):
                first, _, last = span.partition("-")
                for cpu in range(int(first), int(last or first) + 1):
                    found[cpu] = int(folder.name.removeprefix("node"))
        return found

    @cached_property
    def by_gpus(self) -> set[str]:
        """The cards that share a PCI switch with some GPU."""
        gpus = self.gpus.values()
        return {card for card, slot in self.cards.items() if any(map(slot.switch_depth, gpus))}

    def nearest(self, places: Iterable[Place], cards: Sequence[str]) -> list[str]:
        """Those of `cards` that suit memory in `places`, in the order given. All, if none does."""
        found = {card for place in places for card in self.nearest_to(place, cards)[0]}
        return [card for card in cards if card in found or not found]

    def nearest_to(self, place: Place, cards: Sequence[str]) -> tuple[list[str], str]:
        """The same for one place, with the reason."""
        known = [card for card in self.cards if card in cards]
        gpu = self.gpus.get(place) if isinstance(place, str) else None
        if gpu is not None and (switched := self._under_switch(gpu, known)):
            sharing = [a for a, g in self.gpus.items() if self._under_switch(g, known) == switched]
            count = min(len(sharing), len(switched))
            why = "under the same PCI switch"
            if count > 1:
                why += f", whose cards are split among {len(sharing)} GPUs"
            return switched[sharing.index(str(place)) % count :: count], why
        node = place if gpu is None else gpu.node
        if node is not None and (local := [c for c in known if self.cards[c].node == node]):
            return local, "on the same NUMA node"
        return list(cards), "none is nearer than another"

    def _under_switch(self, gpu: Slot, cards: list[str]) -> list[str]:
        depths = {card: gpu.switch_depth(self.cards[card]) for card in cards}
        return [card for card, depth in depths.items() if depth == max(depths.values()) > 0]


_known: dict[tuple[object, ...], Topology] = {}  # by where sysfs is, and its devices


def current() -> Topology:
    """It costs one listing of a folder, by which a card that was added or removed is noticed."""
    key = sysfs.ROOT, *(names := sysfs.device_names())
    if (found := _known.get(key)) is None:
        # Threads that race here must get the same one, since others keep what they learn under it.
        found = _known.setdefault(key, Topology(sysfs.ROOT, names))
        for old in _known.copy().keys() - {key}:
            _known.pop(old, None)
    return found


def is_slow(rate: float, fastest: float) -> bool:
    """Whether a port is of a lesser class than the fastest, as a host's front end is."""
    return 0 < fastest >= 2 * rate
