"""Passing chunks between subscribers: listening for readers, and dialling relays."""

import hmac
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec

import aiordma
from aiordma import rpc

from .._base.address import Address
from .._base.log import address_text
from .._loop import Semaphore
from . import _wire

_EVERY_ADDRESS = "", "0.0.0.0", "::"
_KEPT_CONNECTIONS = 16
_CLOSE_SECONDS = 1.0


class Lender(Protocol):
    def lend(
        self, conn: aiordma.Connection, index: int
    ) -> AbstractAsyncContextManager[aiordma.RemoteBuffer]: ...
    async def until_closed(self) -> None: ...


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
        self._dialled: dict[tuple[str, bytes], aiordma.Connection] = {}  # the latest used is last

    def _config_for(self, key: bytes) -> aiordma.Config:
        own = self._config.secret or b""
        secret = hmac.digest(key, own.encode() if isinstance(own, str) else own, "sha256")
        patience = min(_CLOSE_SECONDS, self._config.close_timeout)
        return msgspec.structs.replace(self._config, secret=secret, close_timeout=patience)

    async def listen(self, address: Address) -> int:
        async with self._listening:
            if address not in self._servers:
                config = self._config_for(self._key)
                self._servers[address] = await aiordma.serve(self._service, *address, config=config)
        return self._servers[address].port

    async def describe(self, publisher: aiordma.Connection, ticket: bytes) -> _wire.Relay:
        """How other subscribers of that publisher can reach a download."""
        host, port = self._address or (publisher.local_address[0], 0)
        port = await self.listen((host, port))
        host = publisher.local_address[0] if host in _EVERY_ADDRESS else host
        return _wire.Relay(address_text((host, port)), self._key, ticket)

    async def _lend(self, asked: tuple[bytes, int]) -> AsyncIterator[aiordma.RemoteBuffer]:
        """The chunk stays lent until its reader leaves the stream, or the download ends."""
        if (lender := self.lenders.get(asked[0])) is None:
            raise aiordma.ClosedError("that download has ended")
        async with lender.lend(rpc.context().connection, asked[1]) as remote:
            yield remote
            await lender.until_closed()

    async def dial(self, relay: _wire.Relay) -> aiordma.Connection:
        """The caller must not dial one relay twice at once."""
        conn = self._dialled.pop(name := (relay.address, relay.key), None)
        if conn is None or not conn.is_connected:
            if conn is not None:
                conn.abort()
            conn = await aiordma.connect(relay.address, config=self._config_for(relay.key))
            if (twin := self._dialled.pop(name, None)) is not None:  # another download's
                conn.abort()
                conn = twin
        self._dialled[name] = conn
        return conn

    def trim(self) -> None:
        """Call it between updates."""
        for name in list(self._dialled)[:-_KEPT_CONNECTIONS]:
            self._dialled.pop(name).abort()

    async def aclose(self) -> None:
        for conn in self._dialled.values():
            conn.abort()
        for server in self._servers.values():
            server._exit_at_once()
        for server in self._servers.values():
            await server.__aexit__(aiordma.ClosedError)
