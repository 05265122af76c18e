"""Grants that are narrowed to some pages."""

import pytest

import aiordma
from aiordma._connection import addons
from aiordma._protocol.frames import NUMBER, RANGE, Kind, pack

from ..support.helpers import filled, noise, until

pytestmark = pytest.mark.anyio

PAGE, PERIOD, GRANTED = 512, 8, [7, 0, 3, 4]
DATA = noise(3 * PERIOD * PAGE)
MASK = addons.PageMask.of(PAGE, PERIOD, GRANTED)


async def test_only_the_pages_in_the_mask_can_be_read(pair):
    owner, peer = pair
    async with await addons.expose_for_reading(owner, filled(DATA), MASK) as grant:
        remote, into = grant.remote, bytearray(PAGE)
        for page in range(3 * PERIOD):
            if page % PERIOD in GRANTED:
                await peer.read_pages(remote, into, [(0, page)], PAGE)
                assert into == DATA[page * PAGE :][:PAGE]
            else:
                with pytest.raises(aiordma.AccessError, match="not granted"):
                    await peer.read_pages(remote, into, [(0, page)], PAGE)
        assert await peer.read(remote[7 * PAGE : 9 * PAGE]) == DATA[7 * PAGE : 9 * PAGE]
        for beyond in (remote, remote[: PAGE + 1], [remote[:1], remote[3 * PAGE - 1 : 4 * PAGE]]):
            with pytest.raises(aiordma.AccessError, match="not granted"):
                await peer.read(beyond)


@pytest.mark.transports("tcp")
async def test_the_owner_holds_a_peer_to_the_mask(pair):
    owner, peer = pair
    grant = await addons.expose_for_reading(owner, DATA, MASK)
    peer._session.outbox.post(pack(Kind.READ, grant._serial, 1, RANGE.pack(PAGE - 1, 2)))
    await until(lambda: not owner.is_connected)
    assert "beyond its grant" in str(addons.close_reason(owner))


@pytest.mark.transports("tcp")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("length", [b"\1", NUMBER.pack(16), NUMBER.pack(2**64 - 1)])
async def test_a_malformed_mask_breaks_the_connection(pair, length):
    owner, peer = pair
    owner._session.outbox.post(pack(Kind.PREFACE, payload=bytes(16)))
    owner._session.outbox.post(pack(Kind.GRANT, 1, 50, bytes(16) + length, 1))
    await until(lambda: not peer.is_connected)
    assert "malformed" in str(addons.close_reason(peer))
