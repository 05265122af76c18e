"""TCP through proxies and balancers, and over links that are slow, lossy or dead."""

import os
import statistics
import subprocess
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

import anyio
import pytest

import aiordma

from ..support import bulk, roles
from ..support.bulk import SIZE, check, lanes, on_loop, open_lanes, over_tcp, proxied, same, used
from ..support.helpers import KIB, LARGE, MIB, background, noise, round_trip, until
from ..support.processes import Peer
from ..support.proxy import Proxy
from ..support.slow_link import carried, run_on_slow_link

pytestmark = pytest.mark.anyio


async def one_socket_serves(near, far, proxy):
    await bulk.check_together((bulk.write, near, far), (bulk.send, far, near))
    assert proxy.frames.passed > 2 * SIZE and lanes(near) == lanes(far) == 0
    assert len(proxy.routes) < 20


@on_loop("trio")
async def test_a_busy_connection_outlives_an_idle_limit():
    """Only small messages go, one way, until the proxy has closed the lanes."""
    async with proxied() as (near, far, proxy):
        await open_lanes(near, far)
        proxy.idle_limit = 1
        while proxy.open_lanes:
            await check(bulk.send, near, far, size=64)
            await anyio.sleep(0.02)
        assert proxy.lanes[0].timed_out and proxy.watch.is_open
        await check(bulk.write, near, far)


@on_loop("uvloop")
@pytest.mark.parametrize("how", ["reset", pytest.param("closed", marks=pytest.mark.long)])
async def test_losing_only_the_watch_socket_breaks_nothing(how):
    async with proxied() as (near, far, proxy):
        if how == "reset":
            proxy.watch.reset()
        else:
            proxy.watch.up.source_ended = proxy.watch.down.source_ended = True
        await until(lambda: not proxy.watch.is_open)
        await round_trip(near, far)
        await bulk.check_together((bulk.write, near, far), (bulk.send, far, near))
        await near.aclose()


@on_loop("asyncio")
async def test_a_side_that_alone_loses_the_watch_socket_goes_on_though_its_peer_keeps_talking():
    async def chatter():
        while True:
            await check(bulk.send, far, near, size=64)
            await anyio.sleep(0.1)

    async with proxied(over_tcp(peer_timeout=2)) as (near, far, proxy), background(chatter):
        proxy.watch.hold()
        proxy.watch.cut_off_sender()  # the dialler, since neither has anything held
        await until(lambda: not near._session.link._pipe.is_sending)
        with anyio.fail_after(20):
            await round_trip(near, far)


@on_loop("asyncio")
async def test_behind_a_balancer_the_sockets_that_reach_the_peer_serve():
    def greet(route):
        if route.number % 2:
            route.port = other.port

    async with aiordma.listen(port=0, config=over_tcp()) as other:
        async with proxied(greet=greet) as (near, far, proxy):
            await bulk.check_together((bulk.write, near, far), (bulk.send, far, near))
            astray = proxy.routes[1::2]
            assert len(astray) >= 2 and not used(astray)
            await until(lambda: lanes(near) >= 2)
            assert near.statistics().lanes_declined is None
            await until(lambda: not any(route.is_open for route in astray))


@on_loop("asyncio")
async def test_a_lane_that_could_be_had_opens_again_though_others_were_refused(monkeypatch):
    def greet(route):
        if route.number >= 3 and any(lane is not route for lane in proxy.open_lanes):
            route.reset()

    monkeypatch.setattr("aiordma._transports.tcp.opener._SHORTEST_REST", 1000)
    async with proxied(greet=greet) as (near, far, proxy):
        await check(bulk.write, near, far)
        await until(lambda: near.statistics().lanes_declined)
        proxy.lanes[0].reset()
        await until(lambda: not (lanes(near) or proxy.open_lanes))
        await check(bulk.write, near, far)
        assert len(used(proxy.lanes)) == 2


@on_loop("asyncio")
@pytest.mark.parametrize("first", [1, 2], ids=["watch", "lanes"])
@pytest.mark.parametrize("fate", ["refused", "reset", "unanswered", "astray"])
async def test_one_socket_serves_if_no_other_can_be_had(fate, first):
    def greet(route):
        if route.number >= first and fate == "astray":
            route.port = other.port
        elif route.number >= first:
            route.reset() if fate == "reset" else route.hold()

    options = {"most": first} if fate == "refused" else {"greet": greet}
    async with aiordma.listen(port=0, config=over_tcp()) as other:
        async with proxied(**options) as (near, far, proxy):
            await one_socket_serves(near, far, proxy)
            assert fate == "refused" or proxy.lanes


@on_loop("uvloop")
async def test_behind_a_proxy_one_socket_serves_once_the_listener_has_closed(port):
    async with aiordma.listen(port=port, config=over_tcp()) as listener:
        with Proxy(port) as proxy:
            async with aiordma.connect("127.0.0.1", proxy.port, config=over_tcp()) as near:
                async with await listener.accept() as far:
                    await listener.aclose()
                    await one_socket_serves(near, far, proxy)


async def send_and_exit(conn, pipe, sizes):
    for size in sizes:
        await conn.queue("q", bytes).send(noise(size))
    os._exit(0)


@asynccontextmanager
async def proxied_peer(role, *arguments, config, **options):
    async with aiordma.listen(port=0, config=config) as listener:
        with (
            Proxy(listener.port, **options) as proxy,
            closing(Peer(role, arguments, proxy.port, config, "asyncio")) as peer,
        ):
            conn = await listener.accept()
            try:
                yield peer, conn, proxy
            finally:
                conn.abort()


@on_loop("asyncio")
@pytest.mark.parametrize("sockets", [1, 2, 99])
async def test_messages_arrive_though_their_sender_exits_at_once(sockets):
    """The frames are slowed, so the end of the other sockets overtakes them."""

    def greet(route):
        if route.number == 0:
            route.slow(30e6)

    sizes, options = [100, 4 * MIB, *[64 * KIB] * 16, 1], {"greet": greet, "most": sockets}
    async with proxied_peer(send_and_exit, sizes, config=over_tcp(), **options) as (peer, conn, _):
        for size in sizes:
            assert same(await conn.queue("q", bytes).recv(), noise(size))
        with pytest.raises(aiordma.BrokenError):
            await conn.queue("q", bytes).recv()
        assert await peer.exit_code() == 0


@on_loop("uvloop")
async def test_with_no_watch_socket_a_busy_peer_is_not_dead():
    async def send_all():
        for _ in range(count):
            await conn.queue("q", bytes).send(noise(256 * KIB))

    config, count = over_tcp(peer_timeout=2, queue_bytes=256 * MIB), LARGE // (256 * KIB)
    async with proxied_peer(roles.block_then_echo, config=config, most=1) as (peer, conn, proxy):
        assert await peer.said() == "blocked"
        async with background(send_all) as sending:
            with anyio.move_on_after(2.7):
                await conn.wait_closed()
            assert conn.is_connected and proxy.frames.down.wants_to_write() and not sending.done()
            peer.tell()
            for _ in range(count):
                assert same(await conn.queue("q", bytes).recv(), noise(256 * KIB))


async def block_between_writes(conn, pipe):
    async with conn.expose(memory := bytearray(LARGE), "w") as grant:
        await conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
        await grant.notified()
        pipe.send("blocked")
        pipe.recv()
        await grant.notified()
        pipe.send(same(memory, noise(LARGE, 1)))


@pytest.mark.long
@on_loop("asyncio")
async def test_a_busy_peers_lanes_are_not_taken_for_stalled():
    config = over_tcp(peer_timeout=2)
    async with proxied_peer(block_between_writes, config=config) as (peer, conn, _):
        remote = await conn.queue("offers", aiordma.RemoteBuffer).recv()
        await conn.write(remote, noise(SIZE), notify=0)
        assert await peer.said() == "blocked"
        async with background(partial(conn.write, remote, noise(LARGE, 1), notify=1)) as writing:
            with anyio.move_on_after(3):
                await conn.wait_closed()
            assert lanes(conn) >= 2 and bulk.lane_resets(conn) == 0 and not writing.done()
            peer.tell()
            assert await writing() is None and await peer.said()


async def fall_silent():
    """Gives what each side's calls raise, when one of them goes on sending."""

    async def keep_sending():
        while True:
            await near.queue("q", bytes).send(b"anybody?")
            await anyio.sleep(0.1)

    async with proxied(over_tcp(peer_timeout=2), most=1) as (near, far, proxy):
        await round_trip(near, far)
        await bulk.until_quiet(proxy)  # or it would send its last packet again, and so be heard
        proxy.frames.lose_packets(1)
        with anyio.fail_after(30):  # left to itself, the kernel would try for a quarter of an hour
            async with (
                background(keep_sending) as sending,
                background(far.queue("q", bytes).recv) as receiving,
            ):
                return [type(await each()).__name__ for each in (sending, receiving)]


def test_with_no_watch_socket_a_silent_host_is_noticed():
    assert run_on_slow_link(fall_silent).value == ["BrokenError"] * 2


def retransmissions():
    lines = Path("/proc/net/snmp").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(values[names.index("RetransSegs")])


async def over_capped_and_lossy_flows():
    def greet(route):
        route.slow(8e6)
        route.lose_packets(0.02)

    async with proxied(greet=greet) as (near, far, proxy):
        for move in (bulk.write, bulk.read, bulk.send):
            await check(move, near, far, size=12 * MIB)
        return len(used(proxy.lanes)), retransmissions()


def test_capped_flows_that_lose_packets_get_more_lanes():
    lanes_used, resent = run_on_slow_link(over_capped_and_lossy_flows, rate="10gbit").value
    assert lanes_used > 2 and resent > 0


async def carried_during_round_trips(tcp_lanes, move):
    """Gives the bytes that the link carried during each, beside bulk."""
    shaping = "tc qdisc change dev lo root tbf rate 80mbit burst 32kb latency 2ms"
    subprocess.run(shaping.split(), check=True)
    config, counts = over_tcp(tcp_lanes=tcp_lanes), []
    async with (
        aiordma.listen(port=0, config=config) as listener,
        aiordma.connect("127.0.0.1", listener.port, config=config) as near,
        await listener.accept() as far,
        background(check, getattr(bulk, move), near, far) as moving,
    ):
        while not moving.done():
            before = carried()
            await round_trip(near, far)
            counts.append(carried() - before)
            await anyio.sleep(0.005)
        assert await moving() is None
    return counts


@pytest.mark.parametrize("tcp_lanes", [16, 0])
@pytest.mark.parametrize(
    "move", ["write", *(pytest.param(move, marks=pytest.mark.long) for move in ("read", "send"))]
)
def test_a_small_message_does_not_wait_behind_bulk(move, tcp_lanes):
    counts = run_on_slow_link(carried_during_round_trips, tcp_lanes, move).value
    assert len(counts) >= 10 and statistics.median(counts) < 256 * KIB, counts
