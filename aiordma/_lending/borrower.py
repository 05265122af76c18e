"""`Borrower`: reaching loans, over connections that are kept between them."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

import anyio

import aiordma
from aiordma import rpc

from .._base.log import address_text
from . import wire

_RENEWALS = 4  # in the time of one lease


class Borrowed(NamedTuple):
    conn: aiordma.Connection
    remote: aiordma.RemoteBuffer
    detail: bytes


class _Link(NamedTuple):
    conn: aiordma.Connection
    client: rpc.Client


class Borrower:
    """One connection to each lender, which is dialled when first needed and after it is lost."""

    def __init__(self, config: aiordma.Config | None = None) -> None:
        self._config = config
        self._links: dict[wire.Address, asyncio.Task[_Link]] = {}

    async def borrow(self, address: wire.Address, ticket: str) -> Borrowed:
        """Raises `AccessError` if the loan has ended. A later read does too, once it has."""
        link = await self._link(address)
        lent = await link.client.call(wire.BORROW, wire.Claim(address.run, ticket))
        if lent.remote is None:
            lender = address_text((address.host, address.port))
            raise aiordma.AccessError(f"{lender} no longer holds it: it was freed, or has expired")
        return Borrowed(link.conn, lent.remote, lent.detail)

    async def keep(self, address: wire.Address, ticket: str, lease: float) -> None:
        """Renew a loan, until cancelled."""
        while True:
            with anyio.move_on_after(lease / _RENEWALS):
                await self._tell(address, wire.RENEW, ticket)
                await anyio.sleep_forever()

    async def release(self, address: wire.Address, ticket: str, lease: float) -> None:
        """End a loan. If the lender cannot be told, the lease ends it."""
        with anyio.move_on_after(lease):
            await self._tell(address, wire.RELEASE, ticket)

    async def aclose(self) -> None:
        while self._links:
            _, dialling = self._links.popitem()
            if not dialling.cancel() and _is_usable(dialling):
                dialling.result().conn.abort()

    async def _tell(
        self, address: wire.Address, method: rpc.Method[Any, None], ticket: str
    ) -> None:
        with suppress(aiordma.Error, ValueError):
            await (await self._link(address)).client.call(method, wire.Claim(address.run, ticket))

    async def _link(self, address: wire.Address) -> _Link:
        async def dial() -> _Link:
            conn = await aiordma.connect(address.host, address.port, config=self._config)
            return _Link(conn, rpc.Client(conn))

        if address not in self._links or not _is_usable(self._links[address]):
            self._links = {known: link for known, link in self._links.items() if _is_usable(link)}
            self._links[address] = asyncio.create_task(dial())
        return await asyncio.shield(self._links[address])  # others may wait for the same


def _is_usable(dialling: asyncio.Task[_Link]) -> bool:
    if not dialling.done():
        return True
    has_failed = dialling.cancelled() or dialling.exception() is not None
    return not has_failed and dialling.result().conn.is_connected
