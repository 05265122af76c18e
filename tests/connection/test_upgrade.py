"""`upgrade`, over streams that the program already has."""

import asyncio
import pickle
import socket
import ssl

import anyio
import msgspec
import pytest
import trustme
from anyio.streams.tls import TLSStream

import aiordma
from aiordma._transports.link import Declined

from ..support.helpers import (
    LARGE,
    background,
    noise,
    open_fds,
    round_trip,
    until,
)

pytestmark = pytest.mark.anyio


async def _stream_pair(kind):
    sockets = socket.socketpair()
    if kind == "asyncio":
        return [await asyncio.open_connection(sock=sock) for sock in sockets]
    near, far = [await anyio.abc.UNIXSocketStream.from_socket(sock) for sock in sockets]
    if kind == "anyio":
        return near, far
    authority = trustme.CA()
    client, server = ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(client)
    authority.issue_cert("localhost").configure_cert(server)
    async with background(lambda: TLSStream.wrap(far, ssl_context=server)) as accepted:
        return await TLSStream.wrap(
            near, hostname="localhost", ssl_context=client
        ), await accepted()


@pytest.mark.parametrize("ending", ["aclose", "abort"])
async def test_upgrade(configure, transport, loop_name, ending):
    async def upgrade(stream, initiator):
        return await aiordma.upgrade(stream, initiator=initiator, config=configure())

    for kind in ["anyio", "tls"] + ["asyncio"] * (loop_name != "trio"):
        streams = await _stream_pair(kind)
        async with background(upgrade, streams[1], False) as accepted:
            near, far = await upgrade(streams[0], True), await accepted()
        assert near.transport == transport
        out, back = near.queue("q", bytes), far.queue("q", bytes)
        out.send_nowait(b"a")
        out.send_nowait(b"b")
        assert [await back.recv(), await back.recv()] == [b"a", b"b"]
        await out.send(noise(LARGE // 4))
        assert await back.recv() == noise(LARGE // 4)
        async with far.expose(noise(LARGE // 4), "r") as grant:
            assert bytes(await near.read(grant.remote)) == noise(LARGE // 4)
        await near.aclose() if ending == "aclose" else near.abort()
        with pytest.raises(aiordma.EndOfQueue if ending == "aclose" else aiordma.BrokenError):
            await back.recv()
        await far.aclose()
        await anyio.wait_all_tasks_blocked()


@pytest.mark.transports("strict")
@pytest.mark.parametrize("naming", [(), ("near",), ("far",), ("near", "far")], ids="+".join)
async def test_over_tls_verbs_is_taken_only_if_both_name_it(transport, monkeypatch, naming, logs):
    async def on_another_host(handshake):
        raise Declined("the peer is on another host")

    async def upgrade(stream, side):
        settings = {"transports": "shm,verbs,tcp"} if side in naming else {}
        config = pickle.loads(pickle.dumps(aiordma.Config(**settings)))
        config = msgspec.structs.replace(config, spin=0)
        return await aiordma.upgrade(stream, initiator=side == "near", config=config)

    monkeypatch.setattr("aiordma._transports.shm.rendezvous.open_link", on_another_host)
    streams = await _stream_pair("tls")
    async with background(upgrade, streams[1], "far") as accepted:
        near, far = await upgrade(streams[0], "near"), await accepted()
    await round_trip(near, far)
    assert near.transport == ("verbs" if len(naming) == 2 else "tcp")
    assert ["the stream has TLS" in each["reasons"] for each in logs()] == [True] * (
        len(naming) < 2
    )
    await near.aclose()
    await far.aclose()
    await anyio.wait_all_tasks_blocked()


async def test_upgrade_needs_exactly_one_initiator():
    before = open_fds()
    near, far = await _stream_pair("anyio")
    async with background(lambda: aiordma.upgrade(far, initiator=True)) as other:
        with pytest.raises(aiordma.ConnectError, match="exactly one"):
            await aiordma.upgrade(near, initiator=True)
        assert isinstance(await other(), aiordma.ConnectError)
    await until(lambda: open_fds() <= before)
    with pytest.raises(TypeError, match="ByteStream"):
        await aiordma.upgrade(object(), initiator=True)
