"""Passing chunks between subscribers: listening for readers, and dialling relays."""

import hmac
import ipaddress
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Protocol

import msgspec

import aiordma
from aiordma import rpc

from .._base.address import Address, parse_peer_address
from .._base.log import address_text, log, printable
from .._base.secret import secret_of
from .._loop import Changes, Semaphore, current_driver
from . import _wire
from ._link import Contact, Lost

_EVERY_ADDRESS = "", "0.0.0.0", "::"
_KEPT_CONNECTIONS = 16
_CLOSE_SECONDS = 1.0
_DIAL_SECONDS = 0.5  # the least that a download waits for a relay, before it reads around it


class Lender(Protocol):
    def lend(
        self, conn: aiordma.Connection, index: int
    ) -> AbstractAsyncContextManager[aiordma.RemoteBuffer]: ...
    async def until_closed(self) -> None: ...


class _Dial:
    """One attempt to connect to a relay. It goes on in the background once it is overdue."""

    conn: aiordma.Connection | None = None
    is_overdue = has_failed = is_stale = False


class Relays:
    """One subscriber's part in the chains.

    Its listeners have a secret of their own, which a peer can know only if it has both the
    program's secret and a key that only publishers are told.

    Attributes:
        lenders: The downloads that may be read now, by ticket.
    """

    def __init__(
        self,
        address: Address | None,
        config: aiordma.Config,
        spawn: Callable[[Callable[[], Awaitable[None]]], object],
    ) -> None:
        """With no `address`, it listens on whichever reaches each publisher."""
        self.lenders: dict[bytes, Lender] = {}
        self._address = address
        self._config = config
        self._key = secrets.token_bytes(32)
        self._service = rpc.Service()
        self._service.handle(_wire.LEND)(self._lend)
        self._servers: dict[Address, aiordma.Server] = {}
        self._listening = Semaphore(1)
        self._spawn = spawn
        self._dials: dict[tuple[str, bytes], _Dial] = {}  # the latest used is last
        self._changes = Changes()
        self._is_cut_off = self._has_warned = False

    def _config_for(self, key: bytes) -> aiordma.Config:
        secret = hmac.digest(key, secret_of(self._config).value or b"", "sha256").hex()
        patience = min(_CLOSE_SECONDS, self._config.close_timeout)
        return msgspec.structs.replace(
            self._config, secret=secret, insecure=False, close_timeout=patience
        )

    async def listen(self, address: Address) -> int:
        async with self._listening:
            if address not in self._servers:
                config = self._config_for(self._key)
                self._servers[address] = await aiordma.serve(self._service, *address, config=config)
        return self._servers[address].port

    async def describe(self, publisher: aiordma.Connection, ticket: bytes) -> _wire.Relay | None:
        """How other subscribers of that publisher can reach a download, if they can."""
        host, port = self._address or (publisher.local_address[0], 0)
        try:
            port = await self.listen((host, port))
        except (aiordma.Error, OSError) as error:
            self._warn("cannot relay weights to other replicas", why=str(error))
            return None
        host = publisher.local_address[0] if host in _EVERY_ADDRESS else host
        # A zone names an interface of this host, so each reader adds its own.
        return _wire.Relay(address_text((host.partition("%")[0], port)), self._key, ticket)

    async def _lend(self, asked: tuple[bytes, int]) -> AsyncIterator[aiordma.RemoteBuffer]:
        """The chunk stays lent until its reader leaves the stream, or the download ends."""
        if (lender := self.lenders.get(asked[0])) is None:
            return
        with suppress(Lost):
            async with lender.lend(rpc.context().connection, asked[1]) as remote:
                yield remote
                await lender.until_closed()

    async def reach(self, relay: _wire.Relay, publisher: Contact) -> aiordma.Connection | None:
        """None while the relay is slow to answer, as when a firewall drops what is sent to it.

        Raises:
            Lost: it cannot be reached.
        """
        dial = self._dials.pop(name := (relay.address, relay.key), None)
        if dial is None or dial.is_stale or (dial.conn and not dial.conn.is_connected):
            if dial and dial.conn:
                dial.conn.abort()
            dial = _Dial()
            dial.is_overdue = self._is_cut_off
            self._spawn(partial(self._dial, dial, relay, publisher))
        self._dials[name] = dial
        await self._changes.until(lambda: dial.conn or dial.is_overdue or dial.has_failed)
        if dial.has_failed:
            raise Lost
        return dial.conn

    async def _dial(self, dial: _Dial, relay: _wire.Relay, publisher: Contact) -> None:
        def give_up(why: str) -> None:
            event = "cannot reach another replica's relay, so this one reads from the publisher"
            self._warn(event, relay=printable(relay.address), why=why)
            self._changes.announce()

        def overdue() -> None:
            dial.is_overdue = self._is_cut_off = True
            give_up("no answer; open the port in `relay=`, or give relay=False to every replica")

        patience = max(_DIAL_SECONDS, 3 * publisher.dial_seconds)
        stop = current_driver().call_later(patience, overdue)
        try:
            host, port = parse_peer_address(relay.address)
            address = address_text((_in_zone_of(publisher.conn, host), port))
            dial.conn = await aiordma.connect(address, config=self._config_for(relay.key))
            self._is_cut_off = False
            self._changes.announce()
        except (aiordma.Error, ValueError) as error:
            dial.has_failed = True
            give_up(str(error))
        finally:
            stop()

    def _warn(self, event: str, **fields: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log("warning", event, **fields)

    def trim(self) -> None:
        """Call it between updates. A relay that failed is dialled again in the next."""
        ended = [(name, dial) for name, dial in self._dials.items() if dial.conn or dial.has_failed]
        for _, dial in ended:
            dial.is_stale = dial.has_failed
        for name, dial in ended[:-_KEPT_CONNECTIONS]:
            del self._dials[name]
            if dial.conn:
                dial.conn.abort()

    async def aclose(self) -> None:
        for dial in self._dials.values():
            if dial.conn:
                dial.conn.abort()
        for server in self._servers.values():
            server._exit_at_once()
        for server in self._servers.values():
            await server.__aexit__(aiordma.ClosedError)


def _in_zone_of(conn: aiordma.Connection, host: str) -> str:
    """A link-local `host` is on the same link as the publisher."""
    zone = conn.local_address[0].partition("%")[2]
    is_link_local = ":" in host and ipaddress.ip_address(host).is_link_local
    return f"{host}%{zone}" if zone and is_link_local else host
