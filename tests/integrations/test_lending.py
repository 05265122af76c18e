"""What the adapters for Ray and vLLM stand on, without either framework."""

import asyncio

import pytest

import aiordma
from aiordma._lending import Address, Borrower, Lender, new_ticket

from ..support.helpers import LARGE, noise, until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
async def sides(configure):
    lender, borrower = Lender(1000, configure()), Borrower(configure())
    yield lender, borrower, await lender.listen("127.0.0.1")
    await borrower.aclose()
    await lender.aclose()


def lend(lender, ticket, data=b"data", **options):
    return asyncio.create_task(lender.lend(ticket, aiordma.register(data), **options))


@pytest.mark.sample
async def test_a_loan_is_read_until_it_is_released(sides):
    lender, borrower, address = sides
    early = asyncio.create_task(borrower.borrow(address, ticket := new_ticket()))
    await until(
        lambda: any(c.statistics().messages_received for c in lender._server.connections.values())
    )
    lending = lend(lender, ticket, data := bytearray(noise(LARGE)), detail=b"detail")
    conn, remote, detail = await early
    assert (await conn.read(remote), detail) == (data, b"detail")
    assert await borrower.borrow(address, ticket) == (conn, remote, detail)
    await borrower.release(address, ticket, 1000)
    assert await lending
    with pytest.raises(aiordma.AccessError):
        await conn.read(remote)
    with pytest.raises(aiordma.AccessError, match="no longer holds"):
        await borrower.borrow(address, ticket)


async def test_a_loan_ends_with_its_lease_or_an_earlier_release(sides):
    lender, borrower, address = sides
    assert await lend(lender, new_ticket(), lease=0.01) is False
    await borrower.release(address, ticket := new_ticket(), 1000)
    assert await lend(lender, ticket) is True


async def test_a_renewal_restarts_the_lease(sides):
    lender, borrower, address = sides
    lending = lend(lender, ticket := new_ticket(), lease=1000)
    await until(lambda: ticket in lender._loans)
    lasting, renewing = lender._loans[ticket].lasting, borrower.keep(address, ticket, 0.4)
    renewing = asyncio.create_task(renewing)
    for _ in range(2):
        await until(lambda before=lasting.deadline: lasting.deadline > before)
    renewing.cancel()
    await lender.end(ticket)
    assert await lending


async def test_a_later_lender_on_the_same_port_refuses_at_once(sides):
    _, borrower, address = sides
    with pytest.raises(aiordma.AccessError):
        await borrower.borrow(Address(address.host, address.port, "earlier"), new_ticket())
