"""`upgrade`, over streams that the program already has."""

import asyncio
import socket
import ssl

import anyio
import pytest
import trustme
from anyio.streams.tls import TLSStream

import aiordma

from ..support.helpers import (
    LARGE,
    background,
    noise,
    open_fds,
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
