"""What the adapters for Ray and vLLM stand on, without either framework."""

import asyncio
import threading
import tracemalloc
from contextlib import asynccontextmanager

import anyio
import pytest

import aiordma
from aiordma._lending import Address, Borrower, Lender, Spares, new_ticket, spares

from ..support.helpers import KIB, LARGE, MIB, noise, scaled, until
from ..support.slow_link import run_on_slow_link

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
on_one_transport = pytest.mark.transports("tcp")


@asynccontextmanager
async def both_sides(patience=1000, config=None):
    lender, borrower = Lender(patience, config), Borrower(patience, config)
    address = await lender.listen("127.0.0.1")
    try:
        yield lender, borrower, address
    finally:
        await borrower.aclose()
        await lender.aclose()


@pytest.fixture
async def sides(configure):
    async with both_sides(config=configure()) as sides:
        yield sides


def lend(lender, ticket, data=b"data", **options):
    return asyncio.create_task(lender.lend(ticket, aiordma.register(data), **options))


async def read(borrower, address, ticket):
    async with borrower.borrow(address, ticket) as (conn, remote, _):
        return await conn.read(remote)


async def release(borrower, address, ticket):
    await borrower.claim(address, ticket, 1000)
    await borrower.release(address, ticket, 1000)


def messages_received(lender):
    return sum(conn.statistics().messages_received for conn in lender._server.connections.values())


@asynccontextmanager
async def frozen_in_a_thread(main):
    """Runs `main(freeze)` on its own loop. Gives what that passes to `freeze`, which blocks."""
    passed, thaw = [], threading.Event()

    def freeze(value=None):
        passed.append(value)
        thaw.wait()

    running = asyncio.create_task(asyncio.to_thread(lambda: asyncio.run(main(freeze))))
    try:
        await until(lambda: passed or running.done())
        yield passed[0]
    finally:
        thaw.set()
        await running


@on_asyncio
@pytest.mark.sample
async def test_a_loan_is_read_until_it_is_released(sides):
    lender, borrower, address = sides
    early = asyncio.create_task(read(borrower, address, ticket := new_ticket()))
    await until(lambda: messages_received(lender))
    lending = lend(lender, ticket, data := bytearray(noise(LARGE)), detail=b"detail")
    assert await early == data
    async with borrower.borrow(address, ticket) as (conn, remote, detail):
        await release(borrower, address, ticket)
        with pytest.raises(aiordma.AccessError, match="no longer holds"):
            await read(borrower, address, ticket)
        assert (await conn.read(remote), detail, lending.done()) == (data, b"detail", False)
    assert await lending
    with pytest.raises(aiordma.AccessError):
        await conn.read(remote)


@on_asyncio
@on_one_transport
async def test_a_loan_ends_with_its_lease_or_an_earlier_release(sides):
    lender, borrower, address = sides
    assert await lend(lender, new_ticket(), lease=0.01) is False
    await release(borrower, address, ticket := new_ticket())
    assert await lend(lender, ticket) is True


@on_asyncio
@on_one_transport
async def test_a_loan_is_renewed_until_its_last_claim_is_released(sides):
    lender, borrower, address = sides
    lending = lend(lender, ticket := new_ticket(), lease=1000)
    await until(lambda: ticket in lender._loans)
    for _ in range(2):
        await borrower.claim(address, ticket, 0.2)
    offer = lender._loans[ticket].on_offer
    for _ in range(2):
        await until(lambda before=offer.deadline: offer.deadline > before)
        assert await read(borrower, address, ticket) == b"data"
        await borrower.release(address, ticket, 1000)
    assert await lending
    assert not borrower._claims


@on_asyncio
@on_one_transport
async def test_renewing_and_reading_cannot_make_a_loan_last_for_ever(sides):
    lender, borrower, address = sides
    await release(borrower, address, new_ticket())  # which dials
    await borrower.claim(address, ticket := new_ticket(), 0.01)
    lending = lend(lender, ticket, lease=0.05)
    with anyio.fail_after(30), pytest.raises(aiordma.AccessError, match="no longer holds"):
        while True:
            await read(borrower, address, ticket)
            await anyio.sleep(0.01)
    assert await lending is False


@on_asyncio
@on_one_transport
async def test_tickets_of_earlier_lenders_on_the_port_are_refused_over_one_connection(sides):
    lender, borrower, address = sides
    for run in ("earlier", "earliest"):
        with pytest.raises(aiordma.AccessError):
            await read(borrower, Address(address.host, address.port, run), new_ticket())
    assert len(lender._server.connections) == 1


@on_asyncio
async def test_a_frozen_borrower_holds_no_loan_and_reads_no_later_bytes(configure):
    async def borrow(freeze):
        borrower = Borrower(1000, config)
        async with borrower.borrow(address, ticket) as (conn, remote, _):
            freeze()
            with pytest.raises(aiordma.Error):
                await conn.read(remote)
        await borrower.aclose()

    async with both_sides(0.3, config := configure()) as (lender, _, address):
        lending = lend(lender, ticket := new_ticket())
        async with frozen_in_a_thread(borrow):
            await lender.end(ticket)
            await until(lending.done)


@on_asyncio
@on_one_transport
async def test_a_read_from_a_frozen_lender_fails(configure):
    async def serve(freeze):
        async with both_sides(config=config) as (_, _, address):
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(dial(address), loop))
            freeze(address)

    async def dial(address):
        await release(borrower, address, new_ticket())

    loop, borrower = asyncio.get_running_loop(), Borrower(0.1, config := configure())
    async with frozen_in_a_thread(serve) as address:
        with pytest.raises(aiordma.TransferError, match=r"no byte for 0\.1 s"):
            await read(borrower, address, new_ticket())
        await borrower.aclose()


async def read_slowly(nbytes, lease):
    """One loan is read for longer than a lease, while another waits its turn."""
    async with both_sides(lease) as (lender, borrower, address):
        loans = {new_ticket(): noise(nbytes), new_ticket(): b"queued"}
        await release(borrower, address, new_ticket())  # which dials
        lendings = [lend(lender, ticket, data, lease=lease) for ticket, data in loans.items()]
        for ticket in loans:
            await borrower.claim(address, ticket, lease)
        began = anyio.current_time()
        for ticket, data in loans.items():
            assert await read(borrower, address, ticket) == data
            await borrower.release(address, ticket, lease)
        return await asyncio.gather(*lendings), anyio.current_time() - began


@pytest.mark.parametrize(
    ("nbytes", "lease"), [(1536 * KIB, 1.5), pytest.param(15 * MIB, 3, marks=pytest.mark.long)]
)
def test_a_slow_link_ends_no_loan_and_carries_its_bytes_once(nbytes, lease):
    (released, seconds), carried = run_on_slow_link(read_slowly, nbytes, lease)
    assert released == [True, True]
    assert seconds > 1.75 * lease
    assert nbytes < carried < 1.25 * nbytes


@on_asyncio
@on_one_transport
async def test_ten_times_the_loans_cost_ten_times_the_messages_and_memory(configure):
    async def use(borrower, address, ticket):
        await borrower.claim(address, ticket, 1000)
        assert await read(borrower, address, ticket) == b"data"
        await borrower.release(address, ticket, 1000)

    async def cost(count):
        # With few queues, so that the readers outnumber them.
        async with both_sides(config=configure(max_queues=24)) as (lender, borrower, address):
            await release(borrower, address, new_ticket())
            tickets = [new_ticket() for _ in range(count)]
            tracemalloc.start()
            try:
                lendings = [lend(lender, ticket) for ticket in tickets]
                await asyncio.gather(*(use(borrower, address, each) for each in tickets), *lendings)
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
            (conn,) = lender._server.connections.values()
            assert not (lender._loans or borrower._claims or conn._grants.live)
            return messages_received(lender), peak

    few, many = await cost(scaled(20)), await cost(10 * scaled(20))
    assert all(large < 12 * small for small, large in zip(few, many, strict=True))


@on_asyncio
async def test_a_spare_is_used_again_if_it_fits_and_is_not_kept_for_good(monkeypatch):
    monkeypatch.setattr(spares, "_KEEP_SECONDS", 0.01)
    pool = Spares()
    pool.give_back(buffer := pool.take(6000))
    assert pool.take(2000) is not buffer
    assert pool.take(5000) is buffer
    assert pool.take(5000) is not buffer
    pool.give_back(buffer)
    pool.give_back(larger := pool.take(7000))
    assert len(larger) == 7000
    await until(lambda: not any(pool._by_size.values()))
