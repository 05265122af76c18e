"""`byte_stream`, alone and under TLS."""

import ssl

import anyio
import pytest
import trustme
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSStream

from aiordma.streams import byte_stream

from .support.helpers import KIB, LARGE, background, noise, round_trip

pytestmark = pytest.mark.anyio


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


async def test_bytes_flow_both_ways_with_half_close(make_pair):
    pair = await make_pair(max_message=100 * KIB)
    near, far = map(byte_stream, pair)
    assert isinstance(near, ByteStream)
    assert near.extra(SocketAttribute.remote_address) == far.extra(SocketAttribute.local_address)
    async with background(read_all, far) as received:
        for part in (b"", b"a", noise(LARGE)):
            await near.send(part)
        await near.send_eof()
        assert await received() == b"a" + noise(LARGE)
    with pytest.raises(anyio.ClosedResourceError):
        await near.send(b"")
    await far.send(b"still open")
    await far.aclose()
    assert await near.receive(3) == b"sti"
    assert await read_all(byte_stream(pair[0])) == b"ll open"


async def test_errors_are_anyios(pair):
    near, far = map(byte_stream, pair)
    async with background(near.receive) as waiting:
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(anyio.BusyResourceError):
            await near.receive()
        await near.aclose()
        assert isinstance(await waiting(), anyio.ClosedResourceError)
    await round_trip(*pair)
    with pytest.raises(anyio.BrokenResourceError):
        await far.send(b"unread")
    with pytest.raises(anyio.EndOfStream):
        await far.receive()
    with pytest.raises(KeyError):
        async with byte_stream(pair[0], "cut short"):
            raise KeyError
    with pytest.raises(anyio.BrokenResourceError):
        await byte_stream(pair[1], "cut short").receive()


async def test_a_cancelled_receive_takes_nothing(pair):
    near, far = map(byte_stream, pair)
    await near.send(b"ab")
    assert await far.receive(1) == b"a"
    with anyio.CancelScope() as scope:
        scope.cancel()
        await far.receive()
    assert scope.cancelled_caught and await far.receive() == b"b"


async def test_tls_runs_over_it(pair):
    authority, secret = trustme.CA(), b"attack at dawn" * 9000
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("node1").configure_cert(server)
    authority.configure_trust(client)
    near, far = map(byte_stream, pair)
    on_the_wire, send = [], near.send
    near.send = lambda data: on_the_wire.append(data) or send(data)

    async def serve():
        async with await TLSStream.wrap(far, server_side=True, ssl_context=server) as tls:
            return await read_all(tls)

    async with background(serve) as received:
        async with await TLSStream.wrap(near, hostname="node1", ssl_context=client) as tls:
            await tls.send(secret)
        assert await received() == secret
    assert b"attack" not in b"".join(on_the_wire)
