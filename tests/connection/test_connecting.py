"""Dialling, listening and the handshake, and each way that they fail."""

import resource
import socket
import subprocess
import sys

import anyio
import pytest

import aiordma
from aiordma import Config
from aiordma._protocol import handshake

from ..support.helpers import ask, background, echo, round_trip, until
from ..support.programs import NO_NETWORK, run

pytestmark = pytest.mark.anyio


async def test_shm_is_the_default_on_one_host(join, logs):
    near, far = await join(Config())
    assert (near.transport, near.declined, far.declined, logs()) == ("shm", {}, {}, [])


async def test_falling_back_to_tcp_warns_once_with_the_reason(sysfs, join, logs):
    near, _ = await join(Config(transports="verbs, tcp"))
    assert near.transport == "tcp"
    (warning,) = logs()
    assert "no RDMA device" in warning["reasons"]
    assert "no RDMA device" in near.declined["verbs"]
    await join(Config(transports="tcp"))
    assert logs() == []
    near, _ = await join(Config(), Config(transports="tcp"))
    assert "the peer allows only tcp" in near.declined["shm"]
    assert len(logs()) == 1
    with pytest.raises(aiordma.ConnectError, match="verbs: there is no RDMA device"):
        await join(Config(transports=("verbs",)))
    with pytest.raises(aiordma.ConnectError, match="the peer allows only tcp"):
        await join(Config(transports="shm"), Config(transports="tcp"))


async def test_the_secret(configure, logs):
    async with aiordma.serve(echo, port=0, config=configure(secret="sesame")) as server:
        for secret in ("wrong", None):
            with pytest.raises(aiordma.AuthError, match="secrets differ"):
                await aiordma.connect("127.0.0.1", server.port, config=configure(secret=secret))
        config = configure(secret=b"sesame")
        async with aiordma.connect(f"aiordma://localhost:{server.port}", config=config) as conn:
            assert await ask(conn) == "hi"
    assert "sesame" not in str(logs())


async def test_a_recorded_handshake_has_no_secret_and_cannot_be_replayed(logs):
    config, recording = Config(secret="sesame", transports="shm"), bytearray()

    class Recorder(anyio.streams.stapled.StapledByteStream):
        async def send(self, item):
            recording.extend(item)
            await super().send(item)

    async with aiordma.serve(echo, port=0, config=config) as server:
        stream = await anyio.connect_tcp("127.0.0.1", server.port)
        async with aiordma.upgrade(Recorder(stream, stream), initiator=True, config=config) as conn:
            assert await ask(conn) == "hi"
        assert b"sesame" not in recording
        async with await anyio.connect_tcp("127.0.0.1", server.port) as replay:
            await replay.send(recording)
            assert b"the secrets differ" in b"".join([data async for data in replay])


NOT_AIORDMA = [
    (b"HTTP/1.1 400 Bad Request\r\n", "not aiordma: it began with b'HTTP"),
    (handshake.MAGIC + b"\x01\x00", f"1 and this side version {handshake.VERSION}; upgrade both"),
    (handshake.PREAMBLE + b"\xff" * 4, "over 16384"),
    (handshake.PREAMBLE + b"\x01\0\0\0\xc1", "malformed"),
    (b"", "within connect_timeout"),
]


@pytest.mark.parametrize(("words", "cause"), NOT_AIORDMA)
async def test_dialling_another_protocol(words, cause):
    async def answer():
        async with await listener.listeners[0].accept() as stream:
            await stream.send(words) if words else None
            await anyio.sleep_forever()

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        port = listener.extra(anyio.abc.SocketAttribute.local_port)
        async with background(answer):
            with pytest.raises(aiordma.ConnectError, match=cause):
                config = Config(connect_timeout=10 if words else 0.1)
                await aiordma.connect("127.0.0.1", port, config=config)


@pytest.mark.parametrize(("words", "cause"), NOT_AIORDMA)
async def test_a_listener_goes_on_after_a_client_of_another_protocol(words, cause, logs):
    config = Config(connect_timeout=10 if words else 2)
    async with aiordma.serve(echo, port=0, config=config) as server:
        async with await anyio.connect_tcp("127.0.0.1", server.port) as stream:
            await stream.send(words) if words else None
            async with aiordma.connect("127.0.0.1", server.port) as conn:
                assert await ask(conn) == "hi"
            answer = b"".join([data async for data in stream])
        assert answer == (handshake.PREAMBLE if words else b"")
    assert cause in logs()[0]["reason"]


async def test_nobody_listening_and_a_port_in_use():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(aiordma.ConnectError, match="is an aiordma listener running"):
            await aiordma.connect("127.0.0.1", reserved.getsockname()[1])
        with pytest.raises(OSError, match=r"cannot listen on 127.0.0.1:\d+: Address already"):
            await aiordma.listen(port=reserved.getsockname()[1])


async def test_a_port_that_drops_packets_is_not_blamed_on_the_other_end():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        with socket.create_connection(full.getsockname()):  # so that Linux ignores further ones
            with pytest.raises(
                aiordma.ConnectError, match=r"nothing answered at that port.*firewall"
            ):
                await aiordma.connect(*full.getsockname(), config=Config(connect_timeout=0.1))


async def test_a_link_local_address_without_its_zone_is_named():
    with pytest.raises(aiordma.ConnectError, match=r"needs its interface, as .\[fe80::a%eth0\]"):
        await aiordma.connect("fe80::a")


def test_an_address_keeps_its_zone():
    script = """if True:
        import os
        from aiordma import sync
        os.system("ip address add fe80::a/64 dev lo nodad")
        with sync.listen("[fe80::a%lo]:7471"), sync.connect("[fe80::a%lo]:7471") as conn:
            sync.listen(conn.local_address[0], 0).close()
            print(*conn.peer_address)
    """
    assert run("-c", script, wrapper=NO_NETWORK).stdout == "fe80::a%lo 7471\n"


async def test_listening_beyond_loopback_without_a_secret_warns(logs):
    for host, insecure, warnings in [("localhost", True, 0), ("0.0.0.0", False, 0), ("", True, 1)]:
        async with aiordma.listen(host, 0, config=Config(insecure=insecure)):
            assert len(logs()) == warnings


async def test_closing_a_listener_spares_accepted_connections(configure):
    listener = await aiordma.listen(port=0, config=configure())
    near, unaccepted = [
        await aiordma.connect("127.0.0.1", listener.port, config=configure()) for _ in range(2)
    ]
    far = await anext(listener)
    await listener.aclose()
    await unaccepted.wait_closed()
    await round_trip(near, far)
    assert [conn async for conn in listener] == []
    with pytest.raises(aiordma.ClosedError):
        await listener.accept()
    await near.aclose()
    await far.aclose()


async def test_max_connections(configure):
    async with aiordma.serve(echo, port=0, config=configure(max_connections=1)) as server:
        for _ in range(2):
            async with aiordma.connect("127.0.0.1", server.port, config=configure()):
                with pytest.raises(aiordma.ConnectError, match=r"max_connections \(1\)"):
                    await aiordma.connect("127.0.0.1", server.port, config=configure())
            await until(lambda: not server.connections)


async def test_a_connection_that_ended_unaccepted_counts_and_keeps_its_messages():
    async with aiordma.listen(port=0, config=Config(max_connections=1)) as listener:
        async with aiordma.connect("127.0.0.1", listener.port) as conn:
            await conn.queue("q", str).send("kept")
        await until(lambda: not listener._admitted)
        with pytest.raises(aiordma.ConnectError, match="max_connections"):
            await aiordma.connect("127.0.0.1", listener.port)
        assert await (await listener.accept()).queue("q", str).recv() == "kept"
        await (await aiordma.connect("127.0.0.1", listener.port)).aclose()


async def test_out_of_fds_the_listener_backs_off_and_recovers(logs):
    limits, warnings = resource.getrlimit(resource.RLIMIT_NOFILE), []
    async with aiordma.serve(echo, port=0) as server:
        with socket.create_connection(("127.0.0.1", server.port)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                await until(lambda: warnings.extend(logs()) or warnings)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        async with aiordma.connect("127.0.0.1", server.port) as conn:
            assert await ask(conn) == "hi"
    assert "ulimit -n" in warnings[0]["event"]


def test_a_program_that_never_closes_still_ends_quietly():
    script = """if True:
        import asyncio, aiordma, trio
        async def main():
            listener = await aiordma.listen(port=0)
            conn = await aiordma.connect("127.0.0.1", listener.port)
            await conn.queue("q", bytes).send(b"")
        asyncio.run(main())
        trio.run(main)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
