"""A subscriber's connection to one publisher, which it keeps up for as long as it is open."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import anyio

import aiordma
from aiordma import rpc

from .._base import services
from .._base.errors import VersionError
from .._base.log import log
from .._connection import addons
from .._loop import Changes, run_all
from . import _shards, _wire
from ._plan import Manifest

_FIRST_DELAY, _LONGEST_DELAY = 0.02, 0.5
_QUIET_SECONDS = 5.0  # a publisher may be away this long before a warning says so


class Lost(Exception):
    """The snapshot that was being read has been replaced, or its publisher has gone."""


class Contact(NamedTuple):
    """One connection to a publisher, and what that last offered."""

    conn: aiordma.Connection
    client: rpc.Client
    offer: _wire.Offer


class Link:
    """`changed` is called when `contact` or `failure` is new.

    Attributes:
        failure: Why dialling again would be of no use, for now.
        progress: Gives the state of the download that is under way, if any.
    """

    def __init__(self, address: str, config: aiordma.Config, changed: Callable[[], object]) -> None:
        self.address = address
        self.contact: Contact | None = None
        self.failure: aiordma.ConnectError | None = None
        self.version: int | None = None
        self.progress: Callable[[], tuple[bytes, int, bytes]] | None = None
        self._config = config
        self._changed = changed
        self._has_news, self._news = False, Changes()
        self._manifest: tuple[bytes, Manifest] = b"", {}

    def report_now(self) -> None:
        self._has_news = True
        self._news.announce()

    async def manifest(self, contact: Contact, version: int) -> Manifest:
        if (digest := contact.offer.manifests[version]) != self._manifest[0]:
            try:
                encoded = await contact.client.call(_wire.MANIFEST, digest)
            except (aiordma.BrokenError, aiordma.ClosedError, rpc.Unavailable):
                raise Lost from None
            if not encoded:
                raise Lost
            entries = await _shards.in_thread(_wire.decode_manifest, encoded)
            self._manifest = digest, {entry.name: entry for entry in entries}
        return self._manifest[1]

    async def keep_up(self) -> None:
        delay, away_since, has_warned = _FIRST_DELAY, anyio.current_time(), False
        while True:
            try:
                await self._visit()
            except aiordma.Error as error:
                reason = str(error)
                is_final = isinstance(error, aiordma.AuthError | VersionError | _NotAPublisher)
                self.failure = type(error)(reason) if is_final else None  # type: ignore[assignment]
            if self.contact is not None:
                delay, away_since, has_warned = _FIRST_DELAY, anyio.current_time(), False
            self.contact = None
            self._changed()
            if not has_warned and anyio.current_time() - away_since > _QUIET_SECONDS:
                log("warning", "waiting for a publisher", address=self.address, why=reason)
                has_warned = True
            await anyio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)

    async def _visit(self) -> None:
        """It ends only by an error."""
        conn = await aiordma.connect(self.address, config=self._config)
        try:
            if reason := addons.wrong_service(conn, services.RPC):
                raise _NotAPublisher(f"{reason.rpartition(', not ')[0]}, not a weights Publisher")
            client = rpc.Client(conn)
            await run_all(partial(self._follow, conn, client), partial(self._report, client))
        finally:
            conn.abort()

    async def _follow(self, conn: aiordma.Connection, client: rpc.Client) -> None:
        try:
            async with client.stream(_wire.OFFERS, None) as offers:
                async for offer in offers:
                    self.contact, self.failure = Contact(conn, client, offer), None
                    self._changed()
        except rpc.RemoteError:
            raise _NotAPublisher(f"the server at {self.address} is not a Publisher") from None
        raise aiordma.BrokenError("the publisher has closed")

    async def _report(self, client: rpc.Client) -> None:
        while True:
            self._has_news = False
            report = _wire.Report(self.version, *(self.progress() if self.progress else ()))
            with suppress(aiordma.Error):  # `_follow` says why
                await client.call(_wire.REPORT, report)
            with anyio.move_on_after(_wire.HEARTBEAT_SECONDS if self.progress else None):
                await self._news.until(lambda: self._has_news)


class _NotAPublisher(aiordma.ConnectError):
    pass
