"""Reading one publisher's share of a version, from it or from a relay, and lending it on."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio

import aiordma
from aiordma import rpc

from .._connection import addons
from .._loop import Changes, despite_cancellation, off_loop, run_all
from . import _shards, _wire
from ._link import Contact, Link, Lost, as_lost
from ._plan import Chunk, Share
from ._relay import Relays

_AT_ONCE = {"shm": 1, "verbs": 4, "tcp": 6}  # chunks
_SECONDS_TO_ASK = 0.05


class Download:
    """Its `hold` must run beside all its other calls.

    A chunk counts as done only after a read of it has succeeded, and a source revokes its grant
    before it changes a byte. So every chunk that is done is of this version, whoever sent it.
    """

    def __init__(self, link: Link, contact: Contact, version: int, chunks: int) -> None:
        self._link = link
        self._contact = contact
        self._version = version
        self._total = chunks
        self._ticket = secrets.token_bytes(16)
        self._chunks: list[Chunk] = []
        self._route: _wire.Route | None = None
        self._done = 0  # from the first
        self._done_beyond: set[int] = set()
        self._failed = b""  # the ticket of a relay that did not serve
        self._failure: Exception | None = None
        self._changes = Changes()
        self._from_relay: set[anyio.CancelScope] = set()
        self._lent: dict[aiordma.Grant, aiordma.Connection] = {}
        self._is_lost = self._is_closed = self._has_lent = False

    async def hold(self, group: bytes | None = None, relays: Relays | None = None) -> None:
        """Lease the snapshot, and follow the publisher's routes, until cancelled or it is lost."""
        conn, client, offer, _ = self._contact
        self._link.progress = lambda: (self._ticket, self._done, self._failed)
        relay = None
        try:
            if relays is not None and (relay := await relays.describe(conn, self._ticket)):
                relays.lenders[self._ticket] = self
            want = _wire.Want(offer.run.id, self._version, self._ticket, self._total, group, relay)
            with as_lost():
                async with client.stream(_wire.READ, want) as routes:
                    async for route in routes:
                        self._follow(route)
        except Lost:
            pass
        except aiordma.Error as error:
            self._failure = error
        finally:
            self._link.progress = None
            if relays is not None:
                relays.lenders.pop(self._ticket, None)
            self._is_lost = True
            self._follow(self._route)

    def _follow(self, route: _wire.Route | None) -> None:
        if self._is_lost or (route and self._route and route.source != self._route.source):
            for scope in self._from_relay:
                scope.cancel()
        self._route = route
        self._changes.announce()

    async def until_leased(self) -> None:
        await self._changes.until(lambda: self._route or self._is_lost)
        self._current_route()

    def _current_route(self) -> _wire.Route:
        if self._is_lost or self._route is None:
            raise self._failure or Lost
        return self._route

    async def read(self, share: Share, relays: Relays) -> None:
        """It can be called for several shares in turn, if no relay is used."""
        first, self._chunks = self._done, share.chunks
        remaining = enumerate(share.chunks, first)

        async def work() -> None:
            for index, chunk in remaining:
                parts, stand_ins = chunk.memory()
                await self._read_chunk(index, chunk, parts, relays)
                if stand_ins:
                    await _assign_all([pair[::-1] for pair in stand_ins])
                self._done_beyond.add(index)
                while self._done in self._done_beyond:
                    self._done_beyond.remove(self._done)
                    self._done += 1
                self._changes.announce()

        await run_all(*[work] * _AT_ONCE[self._contact.conn.transport])
        if self._done >= self._total:
            self._link.needs = None
            if self._route and self._route.source:  # which waits for this download to end
                self._link.report_now()

    async def _read_chunk(self, index: int, chunk: Chunk, parts: list[Any], relays: Relays) -> None:
        while (source := self._current_route().source) and source.ticket != self._failed:
            self._from_relay.add(scope := anyio.CancelScope())
            try:
                with scope, as_lost():
                    if (conn := await relays.reach(source, self._contact)) is None:
                        break
                    return await self._borrow(conn, source.ticket, index, parts)
            except (Lost, rpc.RemoteError):  # the publisher serves until it has named another
                self._failed = source.ticket
                self._link.report_now()
            finally:
                self._from_relay.remove(scope)
        with as_lost():
            snapshot = self._current_route().snapshot
            await addons.read_runs(self._contact.conn, snapshot, parts, chunk.runs())

    async def _borrow(
        self, conn: aiordma.Connection, ticket: bytes, index: int, parts: list[Any]
    ) -> None:
        async with rpc.Client(conn).stream(_wire.LEND, (ticket, index)) as remotes:
            remote = await anext(remotes, None)
            if remote is None or len(remote) != sum(part.nbytes for part in parts):
                raise Lost
            await conn.read(remote, parts)
        self._link.chunks_relayed += 1

    # As a relay.

    @asynccontextmanager
    async def lend(
        self, conn: aiordma.Connection, index: int
    ) -> AsyncIterator[aiordma.RemoteBuffer]:
        self._has_lent = True
        await self._changes.until(
            lambda: index < self._done or index in self._done_beyond or self._is_closed
        )
        self._check_open()
        parts, stand_ins = self._chunks[index].memory()
        if stand_ins:
            await _assign_all(stand_ins)
        self._check_open()
        self._lent[grant := await conn.expose(parts, "r")] = conn
        try:
            self._check_open()  # or `close` has missed this grant, and nobody may learn of it
            yield grant.remote
        finally:
            await addons.stop_reads(conn, grant)
            del self._lent[grant]

    def _check_open(self) -> None:
        if self._is_closed:
            raise Lost

    async def until_closed(self) -> None:
        await self._changes.until(lambda: self._is_closed)

    async def until_unread(self) -> None:
        """A reader that does not soon ask for a chunk may be unable to, and is not waited for."""

        def is_unread() -> bool:
            return self._is_lost or not (self._route and self._route.has_readers)

        if not (self._has_lent or is_unread()):
            with anyio.move_on_after(_SECONDS_TO_ASK + 3 * self._contact.dial_seconds):
                await self._changes.until(is_unread)
        if self._has_lent:
            await self._changes.until(is_unread)

    async def close(self) -> None:
        """When it ends, however that is, no reader can get a byte that is changed later."""
        self._is_closed, self._chunks = True, []
        self._changes.announce()
        if stops := [partial(addons.stop_reads, conn, grant) for grant, conn in self._lent.items()]:
            await despite_cancellation(partial(run_all, *stops))


async def _assign_all(pairs: list[tuple[Any, Any]]) -> None:
    def assign() -> None:
        for to, source in pairs:
            _shards.assign(to, source)

    await off_loop(assign, to_the_end=True)
