"""`Borrower`: reaching loans, over connections that are kept between them."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import anyio

import aiordma
from aiordma import rpc

from .._base.log import address_text
from .._connection import addons
from .._connection.keeping import Dial
from .._connection.stalls import move_on_if_stalled
from .._loop import Semaphore
from . import wire

_RENEWALS = 4  # in the time of one lease


class Borrowed(NamedTuple):
    conn: aiordma.Connection
    remote: aiordma.RemoteBuffer
    detail: bytes


class _Link(NamedTuple):
    conn: aiordma.Connection
    client: rpc.Client
    places: Semaphore  # for streams, each of which takes one of the connection's queues


class _Claims(NamedTuple):
    """The loans of one lender that are being kept, and how many users each has."""

    users: Counter[str]
    renewing: asyncio.Task[None]


class Borrower:
    """One connection to each lender, which is dialled when first needed and after it is lost.

    Args:
        patience: Seconds that a lender may move no byte before a read of its loan fails.
    """

    def __init__(self, patience: float, config: aiordma.Config | None = None) -> None:
        self._patience, self._config = patience, config
        self._links: dict[object, Dial[_Link]] = {}
        self._claims: dict[wire.Address, _Claims] = {}

    @asynccontextmanager
    async def borrow(
        self, address: wire.Address, ticket: str, config: aiordma.Config | None = None
    ) -> AsyncIterator[Borrowed]:
        """The loan lasts as long as the block does, if bytes keep moving.

        Args:
            config: For dialling a lender that has a secret of its own.

        Raises:
            AccessError: the loan has ended.
            TransferError: the lender has stalled.
        """
        lender = address_text((address.host, address.port))
        conn, client, places = await self._link(address, config)
        with move_on_if_stalled(conn, self._patience):
            async with places, client.stream(wire.BORROW, wire.Claim(address.run, ticket)) as items:
                if (lent := await anext(items, None)) is None:
                    problem = "no longer holds it: it was freed, or has expired"
                    raise aiordma.AccessError(f"{lender} {problem}")
                yield Borrowed(conn, lent.remote, lent.detail)
                return
        raise aiordma.TransferError(f"{lender} has moved no byte for {self._patience:g} s")

    async def claim(self, address: wire.Address, ticket: str, lease: float) -> None:
        """Have a loan renewed until `release` has been called as often. It returns at once."""
        if address not in self._claims:
            renewing = asyncio.create_task(self._renew(address, lease))
            self._claims[address] = _Claims(Counter(), renewing)
        self._claims[address].users[ticket] += 1

    async def release(self, address: wire.Address, ticket: str, lease: float) -> None:
        """Undo a `claim`. The last ends the loan, or else its lease does, if the lender is away."""
        users, renewing = self._claims[address]
        users[ticket] -= 1
        if users[ticket]:
            return
        del users[ticket]
        if not users:
            del self._claims[address]
            renewing.cancel()
        with anyio.move_on_after(lease):
            await self._tell(address, wire.RELEASE, wire.Claim(address.run, ticket))

    async def aclose(self) -> None:
        while self._claims:
            self._claims.popitem()[1].renewing.cancel()
        while self._links:
            self._links.popitem()[1].abort()

    async def _renew(self, address: wire.Address, lease: float) -> None:
        while True:
            # The answer may be behind many seconds of data, so the next call does not wait for it.
            with anyio.move_on_after(lease / _RENEWALS):
                claims = [wire.Claim(address.run, each) for each in self._claims[address].users]
                await self._tell(address, wire.RENEW, claims)
                await anyio.sleep_forever()

    async def _tell(
        self, address: wire.Address, method: rpc.Method[Any, None], request: object
    ) -> None:
        with suppress(aiordma.Error, ValueError):
            await (await self._link(address)).client.call(method, request)

    async def _link(self, address: wire.Address, config: aiordma.Config | None = None) -> _Link:
        # Without the run, or old tickets could open a connection for each restart of a lender.
        name = (lender := address_text((address.host, address.port))), config
        if name not in self._links or not self._links[name].is_usable:
            self._links = {known: link for known, link in self._links.items() if link.is_usable}
            self._links[name] = Dial(lender, config or self._config, _link_over)
        return await self._links[name].result()


def _link_over(conn: aiordma.Connection) -> _Link:
    return _Link(conn, rpc.Client(conn), Semaphore(max(addons.max_queues(conn) // 2, 1)))
