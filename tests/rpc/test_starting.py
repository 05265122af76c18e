"""Peers that start their service late, or never."""

from functools import partial

import anyio
import pytest

import aiordma
from aiordma import rpc
from aiordma._base import services

from ..support import workers
from ..support.helpers import KIB, background
from ..support.workers import BYTES, HOLD, WHO, Stall, hurry

pytestmark = [pytest.mark.anyio, pytest.mark.transports("tcp")]


async def test_calls_to_a_plain_handler_give_up_and_never_run(pair):
    client, stall = rpc.Client(pair[0]), Stall("late")
    hurry(pair[0])
    for attempt in (
        partial(client.call, HOLD, "k"),
        partial(client.call, BYTES, bytes(100 * KIB)),
        client.stream(rpc.Stream("items", None, int), None).__aenter__,
    ):
        with pytest.raises(rpc.Unavailable, match="has not started the service") as caught:
            await attempt()
        assert isinstance(caught.value, aiordma.ConnectError)
    async with background(partial(client.call, WHO, None, timeout=60)) as patient:
        with pytest.raises(aiordma.ConnectError):
            await client.call(WHO, None)
        async with background(stall.service, pair[1]):
            assert (await patient(), await client.call(WHO, None)) == ("late", "late")
    assert stall.started == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_peer_whose_loop_is_blocked_is_waited_for(spawn):
    peer = await spawn(workers.load_then_work)
    hurry(peer.conn, connect_timeout=0.2)
    await peer.said()
    async with background(rpc.Client(peer.conn).call, WHO, None) as calling:
        await anyio.sleep(0.5)
        peer.tell(None)
        await peer.said()
        await anyio.sleep(0.5)
        peer.tell(None)
        assert await calling() == "loaded"


async def test_an_add_ons_service_shares_a_connection_with_the_programs(pair):
    class OtherClient(rpc.Client):
        _kind = services.OBJECTS

    ours, other = Stall("ours").service, Stall("other").service
    other._kind = services.OBJECTS
    async with background(ours, pair[1]), background(other, pair[1]):
        assert await OtherClient(pair[0]).call(WHO, None) == "other"
        assert await rpc.Client(pair[0]).call(WHO, None) == "ours"


async def test_joining_a_server_of_another_kind_raises(configure):
    async with aiordma.serve(Stall().service, port=0, config=configure()) as server:
        with pytest.raises(aiordma.ConnectError, match="runs an RPC Service, not an RPC Pool"):
            await rpc.Service().join(f"127.0.0.1:{server.port}", config=configure())
