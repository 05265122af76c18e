"""Choosing the version to read, from what each publisher offers."""

from collections.abc import Sequence
from typing import NamedTuple

from ._wire import Offer


class Edition(NamedTuple):
    """A version, and the run of each publisher that it is from."""

    runs: tuple[bytes, ...]
    version: int

    def is_after(self, other: "Edition | None") -> bool:
        return other is None or self.runs != other.runs or self.version > other.version


class Versions:
    """One subscriber's view of the trainer.

    Attributes:
        newest: The newest that every rank has published, if all still hold it, from one run.
        restarted: The rank whose restart is the reason that there is none.
    """

    def __init__(self) -> None:
        self.newest: Edition | None = None
        self.restarted: int | None = None
        self._agreed: Edition | None = None  # the last that was `newest`

    def update(self, offers: Sequence[Offer | None]) -> None:
        present = [offer for offer in offers if offer is not None]
        self.newest = self.restarted = None
        if len(present) < len(offers):
            return
        # An older one that all still hold, for a slow reader, is never a substitute.
        version = max(
            set(present[0].recent).intersection(*(x.recent for x in present)), default=None
        )
        if version is None or not all(version in offer.held for offer in present):
            return
        edition = Edition(tuple(offer.run.id for offer in present), version)
        youngest = max(present, key=lambda offer: offer.run.started)
        if self._repeats_a_number(edition) or any(
            _replaces_a_partner(youngest, other, version) for other in present
        ):
            self.restarted = present.index(youngest)
            return
        self.newest = edition
        self._agreed = edition if edition.is_after(self._agreed) else self._agreed

    def _repeats_a_number(self, edition: Edition) -> bool:
        """If only some ranks have restarted, an old number may mean other weights on each side."""
        if self._agreed is None or edition.version > self._agreed.version:
            return False
        return 0 < len(set(edition.runs).difference(self._agreed.runs)) < len(edition.runs)


def _replaces_a_partner(young: Offer, other: Offer, version: int) -> bool:
    """Whether `other` published `version` beside an earlier run of `young`'s rank.

    Ranks do not talk to each other, and one may well start after another has published. So being
    late is not enough: something must also show that the rank has run before.
    """
    run, published = young.run, other.held[version].published
    if young is other or run.started <= published:
        return False
    if young.first != other.first:
        return True
    if other.partners_started is not None and other.partners_started < run.started:
        return True
    before = run.predecessor
    return before.ended > published and (
        before.last_published > other.run.started or before.number > other.run.predecessor.number
    )
