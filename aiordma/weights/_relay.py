"""Passing chunks between subscribers: listening for readers, and dialling relays."""

import hmac
import ipaddress
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress
from typing import NamedTuple, Protocol

import anyio
import msgspec

import aiordma
from aiordma import rpc

from .._base.address import Address, parse_peer_address
from .._base.log import address_text, log, printable
from .._base.secret import secret_of
from .._connection.keeping import Dial
from .._loop import Semaphore
from . import _wire
from ._link import Contact, Lost

_EVERY_ADDRESS = "", "0.0.0.0", "::"
_KEPT_CONNECTIONS = 16
_CLOSE_SECONDS = 1.0
_DIAL_SECONDS = 0.5  # the least that a download waits for a relay, before it reads around it
_UNREACHABLE = "cannot reach another replica's relay, so this one reads from the publisher"


class Lender(Protocol):
    def lend(
        self, conn: aiordma.Connection, index: int
    ) -> AbstractAsyncContextManager[aiordma.RemoteBuffer]: ...
    async def until_closed(self) -> None: ...


class _Kept(NamedTuple):
    dial: Dial[aiordma.Connection]
    due: float  # when downloads stop waiting for it, and it goes on in the background


class Relays:
    """One subscriber's part in the chains.

    Its listeners have a secret of their own, which a peer can know only if it has both the
    program's secret and a key that only publishers are told.

    Attributes:
        lenders: The downloads that may be read now, by ticket.
    """

    def __init__(self, address: Address | None, config: aiordma.Config) -> None:
        """With no `address`, it listens on whichever reaches each publisher."""
        self.lenders: dict[bytes, Lender] = {}
        self._address = address
        self._config = config
        self._key = secrets.token_bytes(32)
        self._service = rpc.Service()
        self._service.handle(_wire.LEND)(self._lend)
        self._servers: dict[Address, aiordma.Server] = {}
        self._listening = Semaphore(1)
        self._dials: dict[tuple[str, bytes], _Kept] = {}  # the latest used is last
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
        kept = self._dials.pop(name := (relay.address, relay.key), None)
        try:
            if kept is None or (kept.dial.conn and not kept.dial.is_usable):
                kept = self._dial(relay, publisher)
            self._dials[name] = kept
            with anyio.CancelScope(deadline=kept.due):
                return await kept.dial.result()
        except (aiordma.Error, ValueError) as error:
            self._warn(_UNREACHABLE, relay=printable(relay.address), why=str(error))
            raise Lost from None
        self._is_cut_off = True
        why = "no answer; open the port in `relay=`, or give relay=False to every replica"
        self._warn(_UNREACHABLE, relay=printable(relay.address), why=why)
        return None

    def _dial(self, relay: _wire.Relay, publisher: Contact) -> _Kept:
        def connected(conn: aiordma.Connection) -> aiordma.Connection:
            self._is_cut_off = False
            return conn

        host, port = parse_peer_address(relay.address)
        address = address_text((_in_zone_of(publisher.conn, host), port))
        patience = 0 if self._is_cut_off else max(_DIAL_SECONDS, 3 * publisher.dial_seconds)
        dial = Dial(address, self._config_for(relay.key), connected)
        return _Kept(dial, anyio.current_time() + patience)

    def _warn(self, event: str, **fields: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log("warning", event, **fields)

    def trim(self) -> None:
        """Call it between updates. A relay that failed is dialled again in the next."""
        self._dials = {name: kept for name, kept in self._dials.items() if kept.dial.is_usable}
        connected = [name for name, kept in self._dials.items() if kept.dial.conn]
        for name in connected[:-_KEPT_CONNECTIONS]:
            self._dials.pop(name).dial.abort()

    async def aclose(self) -> None:
        for kept in self._dials.values():
            kept.dial.abort()
        for server in self._servers.values():
            server._exit_at_once()
        for server in self._servers.values():
            await server.__aexit__(aiordma.ClosedError)


def _in_zone_of(conn: aiordma.Connection, host: str) -> str:
    """A link-local `host` is on the same link as the publisher."""
    zone = conn.local_address[0].partition("%")[2]
    is_link_local = ":" in host and ipaddress.ip_address(host).is_link_local
    return f"{host}%{zone}" if zone and is_link_local else host
