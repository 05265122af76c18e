"""Which cards and ports `VerbsConfig.devices` allows. It is written as ``NCCL_IB_HCA`` is."""

from collections.abc import Collection
from typing import NamedTuple


class _Pattern(NamedTuple):
    name: str
    port: str  # empty for all
    is_exact: bool

    def matches(self, card: str) -> bool:
        return card == self.name if self.is_exact else card.startswith(self.name)

    def covers(self, card: str, port: int) -> bool:
        return self.matches(card) and self.port in ("", str(port))


class Selection:
    """The setting, applied to the cards that are `present`.

    A leading ``^`` leaves out the names from there on, a leading ``=`` makes them exact, and
    ``:port`` picks a port. Any other name is a prefix, unless a card has just that name.

    Attributes:
        cards: Those to consider, in order. A name that matches none is kept, so that it can be
            reported.
        named: How many names the setting has if it lists cards one by one, and each is then used.
            Otherwise it is 0, and the choice among `cards` is automatic.
    """

    def __init__(self, setting: tuple[str, ...], present: Collection[str]) -> None:
        self._wanted: list[_Pattern] = []
        self._unwanted: list[_Pattern] = []
        patterns, is_exact = self._wanted, False
        for word in setting:
            text = word.lstrip("^=")
            marks = word.removesuffix(text)
            patterns = self._unwanted if "^" in marks else patterns
            is_exact |= "=" in marks
            name, port, *_ = f"{text}:".split(":")  # NCCL has further fields, for its own topology
            if name:
                patterns.append(_Pattern(name, port, is_exact or name in present))
        found = [[card for card in present if each.matches(card)] for each in self._wanted]
        listed = [cards or [each.name] for each, cards in zip(self._wanted, found, strict=True)]
        self.cards = list(dict.fromkeys(card for cards in listed for card in cards) or present)
        is_one_by_one = not self._unwanted and listed == [[each.name] for each in self._wanted]
        self.named = len(listed) if is_one_by_one else 0

    def allows(self, card: str, port: int) -> bool:
        is_wanted = not self._wanted or any(each.covers(card, port) for each in self._wanted)
        return is_wanted and not any(each.covers(card, port) for each in self._unwanted)
