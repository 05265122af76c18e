"""Which pairs of endpoints to test between two hosts, and which to keep as rails.

Only the dialling side plans, so these rules can change with no change to the protocol. Nothing here
opens a device or sends anything. The same two lists and the same outcomes give the same plan, so a
connect that remembers each failure has nothing new to wait for.
"""

from collections import Counter
from collections.abc import Iterable

from ..._rdma.topology import is_slow
from .path import ROUTABLE, SAME_AS_HANDSHAKE, Endpoint, Endpoints, Pair, distance

MAX_RAILS = 64  # the engine has a bit for each
MAX_WAVE = 16  # pairs that are tested at once
_WAVES = 3


class Planner:
    """Call `next_wave` until it is empty, and add to `working` each pair that passed."""

    def __init__(self, ours: Endpoints, theirs: Endpoints) -> None:
        self._sides = ours, theirs
        self._named = bool(ours.named or theirs.named)
        self._wanted = max(ours.named, theirs.named) or MAX_RAILS
        pairs = [(a, b) for a in ours.endpoints for b in theirs.endpoints if a.fabric == b.fabric]
        self._top_speed = max(map(_speed, pairs), default=0)
        self.pairs = sorted(pairs, key=lambda pair: (self._is_slow(pair), _rank(pair), _fit(pair)))
        self.working: set[Pair] = set()
        self._tried: set[Pair] = set()
        self._tries: Counter[Endpoint] = Counter()
        self._rails_before: list[int] = []  # each wave

    def _is_slow(self, pair: Pair) -> bool:
        return is_slow(_speed(pair), self._top_speed)

    def next_wave(self) -> list[Pair]:
        """First a likely partner for each card, and then others for the cards that have none."""
        rails = self.rails()
        self._rails_before.append(len(rails))
        number = len(self._rails_before)
        stalled = number > 2 and 0 < len(rails) == self._rails_before[-2]
        if number > _WAVES or stalled or len(rails) >= self._wanted:
            return []
        covered = _Cards(rails)
        fast = [pair for pair in self.pairs if self._named or not self._is_slow(pair)]
        wave: list[Pair] = []
        room = min(self._wanted, MAX_WAVE) if number == 1 else MAX_WAVE
        if number > 1 and len(rails) < 2:  # a slow card is better than none, or than no spare
            self._extend(wave, [p for p in self.pairs if self._is_slow(p)], covered.copy(), 2, room)
        taken = covered.copy()
        while self._extend(wave, fast, taken, 2, room) and number > 1:
            taken = covered.copy()
        if not (self._named and all(side.has_several for side in self._sides)):
            while self._extend(wave, fast, taken, 1, room) and self._named and number > 1:
                taken = covered.copy()
        return wave

    def _extend(
        self, wave: list[Pair], pairs: list[Pair], taken: "_Cards", new_cards: int, room: int
    ) -> bool:
        """Add the best untried `pairs` that each bring that many cards that are not `taken`."""
        fabrics = {near.fabric for near, _ in self.working}

        def promise(pair: Pair) -> tuple[bool, bool, int]:
            # After some tries, another kind of address is likelier than yet another partner.
            cost = 2 * _rank(pair) + self._tries[pair[0]] + self._tries[pair[1]]
            return self._is_slow(pair), bool(fabrics) and pair[0].fabric not in fabrics, cost

        before = len(wave)
        for pair in sorted(pairs, key=promise):
            if len(wave) == room:
                break
            if pair in self._tried or (self.working and _on_other_fabrics(pair)):
                continue
            if taken.add(pair, new_cards):
                wave.append(pair)
                self._tried.add(pair)
                self._tries.update(pair)
        return len(wave) > before

    def rails(self) -> list[Pair]:
        """The fewest working pairs that use each card, the best first."""
        working = [pair for pair in self.pairs if pair in self.working]
        taken, rails = _Cards(), list[Pair]()
        may_share = not (self._named and all(side.has_several for side in self._sides))
        for slow in (False, True):
            if not slow or self._named or len(rails) < 2:
                for new_cards in (2, 1) if may_share else (2,):
                    tier = (pair for pair in working if self._is_slow(pair) == slow)
                    rails += [pair for pair in tier if taken.add(pair, new_cards)]
        return rails[: self._wanted]

    def for_frames(self, rails: list[Pair]) -> list[Pair]:
        """Those of `rails` among which connections take turns to carry their frames."""
        if self._named or not self._top_speed:  # software devices share the CPU anyway
            return rails[:1]
        for end in (0, 1):
            fastest = max(pair[end].rate for pair in rails)
            rails = [pair for pair in rails if not is_slow(pair[end].rate, fastest)]
        return _by_gpus(rails)

    def crossings(self, rails: list[Pair]) -> list[Pair]:
        """The further pairs that would join any GPU's card here to any GPU's card there.

        Each run of them has each card once, so a failure of the first run speaks for the rest.
        """
        if self._named or not any(end.by_gpu for pair in rails for end in pair):
            return []
        ends = self.for_frames(rails)
        across = (
            (near, ends[(index + shift) % len(ends)][1])
            for shift in range(1, len(ends))
            for index, (near, _) in enumerate(ends)
        )
        fitting = (p for p in across if p[0].fabric == p[1].fabric and not _on_other_fabrics(p))
        return [p for p in dict.fromkeys(fitting) if p not in rails][: MAX_RAILS - len(ends)]


class _Cards:
    """The devices that some pairs use, on each side."""

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        self._used = {(side, end.device) for pair in pairs for side, end in enumerate(pair)}

    def copy(self) -> "_Cards":
        twin = _Cards()
        twin._used = set(self._used)
        return twin

    def add(self, pair: Pair, new_cards: int) -> bool:
        """Only if it brings that many new devices."""
        new = {(0, pair[0].device), (1, pair[1].device)} - self._used
        if len(new) >= new_cards:
            self._used |= new
        return len(new) >= new_cards


def _speed(pair: Pair) -> float:
    return min(pair[0].rate, pair[1].rate)


def _rank(pair: Pair) -> int:
    return max(pair[0].rank, pair[1].rank, ROUTABLE)


def _fit(pair: Pair) -> tuple[object, ...]:
    """Lower for endpoints that are likelier to be on one switch."""
    a, b = pair
    one_subnet = a.subnet == b.subnet != ""
    return (
        not a.rank == b.rank == SAME_AS_HANDSHAKE,
        _on_other_fabrics(pair),
        0 if one_subnet else distance(a, b),
        a.rate != b.rate,
        a.by_gpu != b.by_gpu,
        abs(a.position - b.position),
        a.position,
    )


def _on_other_fabrics(pair: Pair) -> bool:
    """IP subnets may be routed to each other, but InfiniBand's seldom are."""
    a, b = pair
    return a.fabric.startswith("InfiniBand") and "" != a.subnet != b.subnet != ""


def _by_gpus(rails: list[Pair]) -> list[Pair]:
    """Where some cards are beside GPUs, the others are for storage."""
    most = max(a.by_gpu + b.by_gpu for a, b in rails)
    return [(a, b) for a, b in rails if a.by_gpu + b.by_gpu == most]
