"""A subscriber's view of all the trainer's ranks: finding a version, and what is in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import anyio

import aiordma

from .._base.errors import fresh
from .._base.log import log
from .._loop import Changes, Driver, Stop, nothing, off_loop, run_all
from . import _wire
from ._catalog import Catalog
from ._link import QUIET_SECONDS, Contact, Link
from ._patience import Patience
from ._versions import Edition, Versions


class Found(NamedTuple):
    edition: Edition
    contacts: list[Contact]


class Publishers:
    """`check_open` gives the subscriber's driver, and raises once that is closed."""

    def __init__(
        self, addresses: list[str], config: aiordma.Config, check_open: Callable[[], Driver]
    ) -> None:
        self.links = [Link(each, config, self._link_changed, self._held_up) for each in addresses]
        self._check_open = check_open
        self._versions = Versions()
        self._changes = Changes()
        self._is_reviewed = True
        self._is_held_up = False
        self._stop_review: Stop = nothing
        self._stop_warning: Stop = nothing
        self._catalog: tuple[list[bytes], Catalog] = [], Catalog([])

    def _link_changed(self) -> None:
        # Every rank has news at about the same time, and a review looks at them all.
        if self._is_reviewed:
            self._is_reviewed = False
            self._stop_review = self._check_open().call_later(0, self._review)
        self._changes.announce()

    def _held_up(self) -> bool:
        return self._is_held_up

    def _review(self) -> None:
        if self._is_reviewed:
            return
        self._stop_review()
        self._is_reviewed, versions = True, self._versions
        self._is_held_up = any(link.is_silent and link.needs is not None for link in self.links)
        offers = [link.contact and link.contact.offer for link in self.links]
        versions.update(offers)
        if versions.restarted is None:
            self._stop_warning()
            self._stop_warning = nothing
        elif self._stop_warning is nothing:
            warn = partial(_warn_of_restart, self.links[versions.restarted].address)
            self._stop_warning = self._check_open().call_later(QUIET_SECONDS, warn)
        if versions.newest is not None and len(offers) > 1:
            started = max(offer.run.started for offer in offers if offer)
            for link in self.links:
                if link.partners_started != started:
                    link.partners_started = started
                    link.report_now()

    async def ask(self, patience: Patience) -> None:
        """Afterwards `find` gives nothing older than what had been published before this call."""
        for link in self.links:
            link.ask()
        with patience.for_a_version(is_asking=True):
            for link in self.links:
                await self._until(partial(_has_settled, link))

    async def find(self, wanted: Callable[[Edition], bool], patience: Patience) -> Found | None:
        def is_there() -> bool:
            self._check_open()
            self._review()
            if failure := next(filter(None, (link.failure for link in self.links)), None):
                raise fresh(failure)
            newest = self._versions.newest
            return bool(newest and wanted(newest) and all(x.has_answered for x in self.links))

        if not is_there():
            if not patience.waits:
                return None
            with patience.for_a_version():
                await self._changes.until(is_there)
        assert self._versions.newest is not None
        return Found(self._versions.newest, [x.contact for x in self.links if x.contact])

    async def until_there_is_room(self) -> None:
        """Until no publisher would replace its newest snapshot under a reader."""
        for link in self.links:
            await self._until(partial(_has_room, link))

    async def _until(self, condition: Callable[[], bool]) -> None:
        await self._changes.until(lambda: self._check_open() and condition())

    async def catalog(self, found: Found) -> Catalog:
        version = found.edition.version
        digests = [contact.offer.held[version].manifest for contact in found.contacts]
        if digests != self._catalog[0]:
            manifests: list[list[_wire.Entry]] = [[] for _ in digests]

            async def fetch(rank: int) -> None:
                manifests[rank] = await self.links[rank].manifest(found.contacts[rank], version)

            await run_all(*(partial(fetch, rank) for rank in range(len(digests))))
            self._catalog = digests, await off_loop(partial(Catalog, manifests))
        return self._catalog[1]

    @contextmanager
    def needing(self, version: int) -> Iterator[None]:
        """Ask the publishers to keep that version, for as long as bytes move."""
        for link in self.links:
            link.needs = version
        self.set_busy(True)
        try:
            yield
        finally:
            for link in self.links:
                link.needs = None
                link.report_now()
            self._is_held_up = False
            self.set_busy(False)

    def set_busy(self, is_busy: bool) -> None:
        for link in self.links:
            link.set_busy(is_busy)

    def report(self, version: int) -> None:
        for link in self.links:
            link.version = version
            link.report_now()

    async def flush(self) -> None:
        """Give the last reports a moment to arrive."""
        with anyio.move_on_after(_wire.HEARTBEAT_SECONDS):
            for link in self.links:
                await link.flush()

    def close(self) -> None:
        self._stop_review()
        self._stop_warning()
        self._is_reviewed = False  # so that no link starts another
        self._changes.announce()


def _has_settled(link: Link) -> bool:
    return link.has_answered or link.is_silent


def _has_room(link: Link) -> bool:
    return link.contact is None or not link.contact.offer.is_crowded


def _warn_of_restart(address: str) -> None:
    log(
        "warning",
        "one rank has restarted, so the newest version is of two runs; waiting for a newer one",
        address=address,
    )
