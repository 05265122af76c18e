"""The owner's statistics count what the peer reads and writes."""

import pytest

import aiordma

from ..support.helpers import KIB, until

pytestmark = pytest.mark.anyio


def by_peer(figures):
    return figures.bytes_read_by_peer, figures.bytes_written_by_peer


@pytest.mark.parametrize("make", [aiordma.allocate, bytearray])
async def test_the_owner_counts_the_peers_transfers(pair, make):
    near, far = pair
    before = by_peer(aiordma.statistics().transports[far.transport])
    async with far.expose(make(64 * KIB), "rw") as grant:
        for times in (1, 2):
            await near.read(grant.remote)
            await until(lambda times=times: by_peer(far.statistics()) == (times * 64 * KIB, 0))
        await near.write_pages(grant.remote, bytes(2 * KIB), [(0, 7), (1, 3)], KIB)
    assert by_peer(far.statistics()) == (128 * KIB, 2 * KIB)

    await near.queue("q", memoryview).send(bytes(300 * KIB))
    await far.queue("q", memoryview).recv()
    await near.write((await far.expose(make(KIB), "w")).remote, bytes(KIB))
    await near.aclose()
    await far.wait_closed()
    assert (by_peer(near.statistics()), by_peer(far.statistics())) == ((0, 0), (128 * KIB, 3 * KIB))
    read, written = by_peer(aiordma.statistics().transports[far.transport])
    assert (read - before[0], written - before[1]) == (128 * KIB, 3 * KIB)
