"""Refusals past each limit, under a cap on memory."""

import os
from typing import Any

import anyio
import pytest

import aiordma
from aiordma._protocol import handshake
from aiordma._protocol.frames import HEADER, MSGPACK, Kind, pack

from ..support import roles
from ..support.helpers import MIB, round_trip

pytestmark = pytest.mark.anyio
on_hosts = pytest.mark.transports("shm", "tcp")
GIB = 1024 * MIB


@on_hosts
async def test_a_bomb_is_one_bad_message(spawn):
    peer = await spawn(roles.report_under_a_memory_cap)
    await peer.said()
    queue = peer.conn.queue("q", Any)
    claims = [kind + b"\xff" * 4 for kind in (b"\xdd", b"\xdf", b"\xc6", b"\xdb", b"\xc9")]
    for bomb in (
        b"\x91" * 100_000,
        b"\x81\x00" * 100_000,
        *claims,
        b"\xdc\xff\xff" * 900 + bytes(65536),
    ):
        peer.conn._session.outbox.post(pack(Kind.MESSAGE, 1, 0, bomb, MSGPACK))
        kind, text = await peer.said()
        assert kind == "MessageError" and not text.endswith(": "), text
    nested = []
    for _ in range(1_000_000):
        nested = [nested]
    with pytest.raises(aiordma.MessageError, match=r"recursion|Stack overflow"):
        await queue.send(nested)
    await queue.send([[1]])
    assert await peer.said() == ("list", "[[1]]")


@on_hosts
@pytest.mark.parametrize(
    "frames, cause",
    [
        (pack(Kind.BEGIN, 1, GIB + 1), "max_message is"),
        (HEADER.pack(Kind.MESSAGE, 0, 2**32 - 1, 1, 0), "max_message is"),
        (HEADER.pack(Kind.OPEN, 0, 2**32 - 1, 2, 0), "control frame"),
        (b"".join(pack(Kind.OPEN, n, 0, b"n") for n in range(2, 1026)), "max_queues"),
        (pack(Kind.BEGIN, 1, GIB), "out of memory"),
    ],
    ids=["announced", "framed", "control", "queues", "allowed but too large"],
)
async def test_a_peer_past_a_limit_loses_its_connection_and_nothing_else(spawn, frames, cause):
    peer = await spawn(roles.report_under_a_memory_cap)
    await peer.said()
    peer.conn.queue("q", Any)
    peer.conn._session.outbox.post(frames)
    kind, text = await peer.said()
    assert kind == "BrokenError" and cause in text
    assert await peer.exit_code() == 0


async def test_clients_that_stall_or_overreach_delay_nobody(monkeypatch, logs):
    monkeypatch.setattr("aiordma._connection.listener._MAX_UNAUTHENTICATED", 20)
    config = aiordma.Config(secret="s", connect_timeout=200, max_connections=1)
    hello = handshake.PREAMBLE + handshake.encode(handshake.Hello(bytes(32), True, True))
    async with aiordma.listen(port=0, config=config) as listener:
        stalled = [await anyio.connect_tcp("127.0.0.1", listener.port) for _ in range(60)]
        for number, stream in enumerate(stalled[-19:]):
            await stream.send(hello[: 1 + 5 * number])
        async with await anyio.connect_tcp("127.0.0.1", listener.port) as greedy:
            await greedy.send(handshake.PREAMBLE + b"\xff" * 4)
            assert [data async for data in greedy] == [handshake.PREAMBLE]
        async with aiordma.connect("127.0.0.1", listener.port, config=config) as conn:
            async with await listener.accept() as accepted:
                await round_trip(conn, accepted)
        assert "4294967295 bytes is over 16384" in logs()[0]["reason"]
    for stream in stalled:
        await stream.aclose()


@pytest.mark.transports("shm")
async def test_a_peer_that_makes_the_wakeup_fd_block_cannot_stop_the_loop(pair):
    wakeup_fd = pair[1]._session.link._wakeup_fds[0].fileno()
    os.set_blocking(wakeup_fd, True)
    pair[1]._session.link._ring.woken()  # with nothing to read, as if the peer took it first
    await round_trip(*pair)
