"""A subscriber's connection to one publisher, which it keeps up for as long as it is open."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import anyio

import aiordma
from aiordma import rpc

from .._base import services
from .._base.backoff import Backoff
from .._base.errors import VersionError
from .._base.log import log
from .._connection import addons
from .._connection.keeping import Redialler
from .._connection.stalls import when_stalled
from .._loop import Changes, off_loop, run_all
from . import _wire

_LONGEST_DELAY = 0.5  # seconds between two dials
QUIET_SECONDS = 5.0  # a publisher may be away this long before a warning says so


class Lost(Exception):
    """The snapshot that was being read has been replaced, or its publisher has gone."""


@contextmanager
def as_lost() -> Iterator[None]:
    try:
        yield
    except aiordma.Error as error:
        if isinstance(error, ValueError | rpc.RemoteError):  # it would only happen again
            raise
        raise Lost from None


class Contact(NamedTuple):
    """One connection to a publisher, and what that last offered."""

    conn: aiordma.Connection
    client: rpc.Client
    offer: _wire.Offer
    dial_seconds: float


class Link:
    """`changed` is called when `contact`, `failure`, `is_silent` or `has_answered` is new.

    Args:
        is_held_up: Whether the call under way waits for a silent publisher. It then stops its
            heartbeats, so that the others do not keep a snapshot for it, or wait for it, for ever.

    Attributes:
        failure: Why dialling again would be of no use, for now.
        is_silent: The last dial or report has had no answer for a long time.
        version, needs, partners_started: What the publisher is told. See `Report`.
        progress: Gives the state of the download that is under way, if any.
    """

    def __init__(
        self,
        address: str,
        config: aiordma.Config,
        changed: Callable[[], object],
        is_held_up: Callable[[], bool],
    ) -> None:
        self.address = address
        self.contact: Contact | None = None
        self.failure: aiordma.ConnectError | None = None
        self.is_silent = self._is_busy = False
        self.version: int | None = None
        self.needs: int | None = None
        self.partners_started: float | None = None
        self.progress: Callable[[], tuple[bytes, int, bytes]] | None = None
        self.chunks_relayed = 0
        self._config = config
        self._changed = changed
        self._is_held_up = is_held_up
        self._news = Changes()
        self._queued = self._delivered = 0  # how many times there was something to report
        self._question = 0  # the value of `_queued` at the last `ask`
        self._serial = 0  # of the publisher's offer, when it last answered
        self._manifest: tuple[bytes, list[_wire.Entry]] = b"", []

    def report_now(self) -> None:
        self._queued += 1
        self._news.announce()

    def set_busy(self, is_busy: bool) -> None:
        """Whether to send heartbeats."""
        self._is_busy = is_busy
        self._news.announce()

    def ask(self) -> None:
        """Find out what the publisher holds now, dialling it at once if need be."""
        self.report_now()
        self._question = self._queued

    @property
    def has_answered(self) -> bool:
        """Whether `contact` is no older than the last `ask`."""
        is_behind = self.contact is not None and self.contact.offer.serial < self._serial
        return self._delivered >= self._question and not is_behind

    async def flush(self) -> None:
        await self._news.until(lambda: self.contact is None or self._delivered == self._queued)

    async def manifest(self, contact: Contact, version: int) -> list[_wire.Entry]:
        if (digest := contact.offer.held[version].manifest) != self._manifest[0]:
            with as_lost():
                encoded = await contact.client.call(_wire.MANIFEST, digest)
            if not encoded:
                raise Lost
            self._manifest = digest, await off_loop(partial(_wire.decode_manifest, encoded))
        return self._manifest[1]

    async def keep_up(self) -> None:
        dialler = Redialler(self.address, self._config, Backoff(_LONGEST_DELAY))
        away_since, has_warned = anyio.current_time(), False
        while True:
            began, queued = anyio.current_time(), self._queued
            error = await dialler.visit(partial(self._visit, began))
            final = aiordma.AuthError, VersionError, _NotAPublisher
            self.failure = error if isinstance(error, final) else None
            now, was_up = anyio.current_time(), self.contact is not None
            if was_up:
                away_since, has_warned = now, False
            self.contact, self._delivered = None, max(self._delivered, queued)
            self.is_silent = not was_up and now - began > self._config.connect_timeout / 2
            self._news.announce()
            self._changed()
            if not has_warned and now - away_since > QUIET_SECONDS:
                log("warning", "waiting for a publisher", address=self.address, why=str(error))
                has_warned = True
            await dialler.pause(partial(self._news.until, lambda: not self.has_answered))

    async def _visit(self, began: float, conn: aiordma.Connection) -> None:
        """It ends only by an error."""
        if reason := addons.wrong_service(conn, services.RPC):
            raise _NotAPublisher(f"{reason.rpartition(', not ')[0]}, not a weights Publisher")
        if not addons.service_of(conn):  # a publisher's handshake always names one
            raise self._not_a_publisher()
        await self._follow(conn, rpc.Client(conn), anyio.current_time() - began)

    def _not_a_publisher(self) -> aiordma.ConnectError:
        return _NotAPublisher(f"the server at {self.address} is not a Publisher")

    async def _follow(self, conn: aiordma.Connection, client: rpc.Client, seconds: float) -> None:
        async def take(offers: AsyncIterator[_wire.Offer]) -> None:
            async for offer in offers:
                self.contact = Contact(conn, client, offer, seconds)
                self._changed()
            raise aiordma.BrokenError("the publisher has closed")

        try:
            async with client.stream(_wire.OFFERS, None) as offers:
                if (first := await anext(offers, None)) is None:
                    raise aiordma.BrokenError("the publisher has closed")
                self.contact, self.failure = Contact(conn, client, first, seconds), None
                self._serial, self.is_silent = 0, False
                self._changed()
                await run_all(partial(take, offers), partial(self._report, conn, client))
        except rpc.RemoteError:
            raise self._not_a_publisher() from None

    async def _report(self, conn: aiordma.Connection, client: rpc.Client) -> None:
        while True:
            queued, progress = self._queued, self.progress() if self.progress else ()
            report = _wire.Report(self.version, self.needs, self.partners_started, *progress)
            stop = when_stalled(conn, self._config.peer_timeout, self._fall_silent)
            try:
                serial = await client.call(_wire.REPORT, report)
            finally:
                stop()
            is_awaited = self.is_silent or self._delivered < self._question
            if self._delivered < self._question:
                self._serial = serial
            self._delivered, self.is_silent = queued, False
            self._news.announce()
            if is_awaited:
                self._changed()
            await self._until_due()

    def _fall_silent(self) -> None:
        self.is_silent = True
        self._changed()

    async def _until_due(self) -> None:
        def has_news() -> bool:
            return self._queued != self._delivered

        while not has_news():
            await self._news.until(lambda: has_news() or self._is_busy)
            with anyio.move_on_after(_wire.HEARTBEAT_SECONDS):
                await self._news.until(has_news)
            if self._is_busy and not self._is_held_up():
                return


class _NotAPublisher(aiordma.ConnectError):
    pass
