"""Which of a connection's rails some memory uses, and so on which cards it is pinned.

The memory's owner takes the cards nearest to it, and its key names each rail through those. The
side that reads or writes takes, of those rails, the ones nearest to its own memory. Where the
settings name the devices, both take every rail.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from ..._memory import Loan
from ..._memory.pins import pin_on_some, places_of
from ..._memory.spans import Layout
from ..._memory.steps import PARTS_PER_STEP
from ..._rdma import topology
from ..._rdma.device import OpenDevice
from ..._rdma.topology import Place, is_slow
from . import keys
from .rail import Rail
from .scheduler import Keys

_LEAST_SHARE = 1 << 20  # a lane takes this much at a time, so less is not worth a further card

_Role = Literal["owner", "user", "every rail"]


class _Way(NamedTuple):
    """All that a choice needs to know of a rail."""

    device: OpenDevice
    position: int
    far_card: int
    rates: tuple[float, float]
    is_home: bool


class Chooser:
    """Chooses among the rails that have a bit in `offered`. Get one from `Choosers`.

    Memory keeps its keys under its chooser, in `Loan.keys`, where the engine looks for them.
    """

    def __init__(self, ways: tuple[_Way, ...], offered: int, role: _Role) -> None:
        self._ways = ways
        self._offered = [n for n in range(len(ways)) if offered >> n & 1]
        self._role = role
        self._chosen: dict[tuple[frozenset[Place], int], list[int]] = {}

    def _rails_for(self, memory: Loan) -> list[int]:
        if self._role == "every rail" or len(self._offered) < 2:
            return self._offered
        shares = -(-sum(pins.nbytes for pins in memory.pins) // _LEAST_SHARE)
        case = places_of(memory.pins), min(shares, len(self._offered))
        if case not in self._chosen:
            self._chosen[case] = self._choose(*case)
        return self._chosen[case]

    def _choose(self, places: frozenset[Place], most_cards: int) -> list[int]:
        ways = {n: self._ways[n] for n in self._offered}
        for end in (0, 1):
            fastest = max(way.rates[end] for way in ways.values())
            ways = {n: way for n, way in ways.items() if not is_slow(way.rates[end], fastest)}
        on_gpu = any(isinstance(place, str) for place in places)
        if not on_gpu and any(way.is_home for way in self._ways):
            return [max(ways, key=lambda n: ways[n].is_home)]
        cards = {way.device.name: way.position for way in ways.values()}
        nearest = topology.current().nearest(places, sorted(cards, key=cards.__getitem__))
        # Connections take turns at the frames' card, so starting by that spreads small buffers too.
        start = self._ways[0].position % len(nearest)
        nearest = (nearest[start:] + nearest[:start])[:most_cards]
        ways = {n: way for n, way in ways.items() if way.device.name in nearest}
        if self._role == "owner":
            return list(ways)
        # Each card of either side once, since more rails through the same cards only cost lanes.
        chosen, used = [], set[object]()
        for new_cards in (2, 1):
            for n, way in ways.items():
                if len({way.device, way.far_card} - used) >= new_cards:
                    chosen.append(n)
                    used |= {way.device, way.far_card}
        return chosen

    def _keys(self, memory: Loan, rails: list[int]) -> Keys:
        return keys.local(memory, self._columns(rails))

    def _columns(self, rails: Iterable[int]) -> keys.Devices:
        wanted = set(rails)
        return tuple(way.device if n in wanted else None for n, way in enumerate(self._ways))

    def known_keys(self, memory: Loan) -> Keys | None:
        """Its keys, unless `pinning` should come first."""
        found: Keys | None = memory.keys.get(self)
        if found is None and not is_long(memory):
            found = self._keys(memory, rails := self._rails_for(memory))
            if found.rails.bit_count() < len(rails):
                return None
            self._keep(memory, found)
        return found

    def pinning(self, memory: Loan) -> Callable[[], None]:
        """A job for a thread. It raises `RegistrationError` only if no card takes the memory."""
        if is_long(memory):
            return partial(self._pin_and_find_keys, memory)
        return self._pinning(memory)

    def _pinning(self, memory: Loan) -> Callable[[], None]:
        devices = list(dict.fromkeys(self._ways[n].device for n in self._rails_for(memory)))
        return partial(pin_on_some, memory.pins, devices, sparingly=self._role != "every rail")

    def _pin_and_find_keys(self, memory: Loan) -> None:
        self._pinning(memory)()
        self._find_keys(memory)

    def keys_once_pinned(self, memory: Loan) -> Keys:
        return (is_long(memory) and memory.keys.get(self)) or self._find_keys(memory)

    def _find_keys(self, memory: Loan) -> Keys:
        """Fewer cards than were chosen will do, and so will another that has it pinned already."""
        found = self._keys(memory, self._rails_for(memory))
        if not found.rails:
            found = self._keys(memory, self._offered)
        self._keep(memory, found)
        return found

    def _keep(self, memory: Loan, found: Keys) -> None:
        if found.rails and memory.pins:  # an empty view has no parts, yet shares its buffer's keys
            memory.keys[self] = found

    def exported(self, memory: Loan, found: Keys) -> bytes:
        """The peer's key to `memory`, on the same rails as `found`."""
        # Loans of different slices of one buffer share the rows. A long list has its own.
        ranges = None if is_long(memory) else memory.layout.ranges()
        last: tuple[object, keys.Rows, bytes] | None = memory.keys.get(found)
        if last is None:
            columns = self._columns(n for n in self._offered if found.rails >> n & 1)
            rows = keys.remote_rows(memory, columns)
        elif last[0] == ranges:
            return last[2]
        else:
            rows = last[1]
        key = keys.exported(memory, rows)
        if memory.keys.get(self) is found:
            memory.keys[found] = ranges, rows, key
        return key


def is_long(memory: Loan) -> bool:
    """Whether even listing its keys is work for a thread."""
    return len(memory.pins) > PARTS_PER_STEP


# What is made of a key of the peer's: where its memory is, the card's keys, who chooses among their
# rails, and perhaps another key to the same memory. It is a plain tuple for the engine's sake.
Resolved = tuple[Layout, Keys, Chooser, list["Resolved"]]

_shared: WeakValueDictionary[Hashable, Chooser] = WeakValueDictionary()


class Choosers:
    """One connection's. Those to like peers share them, and so what a buffer keeps for each."""

    def __init__(self, rails: list[Rail]) -> None:
        far = list(dict.fromkeys(rail.far.device for rail in rails))
        self._ways = tuple(
            _Way(
                r.device,
                r.near.position,
                far.index(r.far.device),
                (r.near.rate, r.far.rate),
                r.is_home,
            )
            for r in rails
        )
        self._is_automatic = rails[0].is_automatic
        self._known: dict[tuple[int, bool], Chooser] = {}
        self.every_rail = (1 << len(rails)) - 1

    def among(self, offered: int, *, owner: bool) -> Chooser:
        if (found := self._known.get((offered, owner))) is None:
            if len(self._known) > 256:  # the peer could offer ever new sets
                self._known.clear()
            role: _Role = "every rail" if not self._is_automatic else "owner" if owner else "user"
            case = self._ways, offered, role
            found = self._known[offered, owner] = _shared.setdefault(case, Chooser(*case))
        return found

    def resolve(self, key: bytes) -> Resolved:
        layout, rkeys = keys.remote(key, len(self._ways))
        return layout, rkeys, self.among(rkeys.rails, owner=False), []
