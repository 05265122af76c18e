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
    def __init__(self) -> None:
        self.newest: Edition | None = None  # that every publisher offers now
        self._agreed: Edition | None = None  # the last that all were seen to offer

    def update(self, offers: Sequence[Offer | None]) -> None:
        present = [offer for offer in offers if offer is not None]
        self.newest = None
        if len(present) < len(offers):
            return
        if not (common := set(present[0].manifests).intersection(*(o.manifests for o in present))):
            return
        newest, agreed = Edition(tuple(offer.run for offer in present), max(common)), self._agreed
        # If only some ranks have restarted, an old number may mean other weights on each side.
        restarted = len(set(newest.runs).difference(agreed.runs)) if agreed else 0
        if agreed and 0 < restarted < len(present) and newest.version <= agreed.version:
            return
        self.newest = newest
        self._agreed = newest if newest.is_after(agreed) else agreed
