"""A busy direction of a verbs link gets a deep ring, and gives it up when idle."""

import errno
import os
import threading
import time
import warnings
from functools import partial
from types import SimpleNamespace

import anyio
import msgspec
import pytest

import aiordma
from aiordma import Config, VerbsConfig
from aiordma._base.errors import ProtocolError
from aiordma._protocol.frames import OVERHEAD, VOID, Kind, pack
from aiordma._rdma import memlock
from aiordma._transports.verbs import deep_rings
from aiordma._transports.verbs.pipe import RING_BYTES
from aiordma._transports.verbs.rail import Grow, Grown, Shrink

from ..support import strict_card
from ..support.fabric import V2, add_device
from ..support.helpers import KIB, MIB, SLOW, background, noise, round_trip, until
from ..support.processes import in_child

pytestmark = [pytest.mark.anyio, pytest.mark.transports("strict", "verbs")]
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])
strict_only = pytest.mark.transports("strict")

IDLE = 2 * RING_BYTES


@pytest.fixture(autouse=True)
def _no_limit_and_no_clock(monkeypatch):
    monkeypatch.setattr(memlock, "limit", lambda: None)
    monkeypatch.setattr(deep_rings, "_PERIOD", 1000)


@pytest.fixture
async def two_cards(transport, request, join, logs):
    names = "rxe0,rxe1"
    if request.node.callspec.params["transport"] == "strict":
        add_device(request.getfixturevalue("sysfs"), "card1", [("10.0.1.1", V2)])
        names = "card0,card1"
    elif not SLOW:
        pytest.skip("it needs the two devices of the test VM")
    return await join(Config(transports="verbs", verbs=VerbsConfig(devices=names)))


def link(conn):
    return conn._session.link


def pinned(*conns):
    return [conn.statistics().pinned_bytes for conn in conns]


def is_deep(conn):
    return link(conn).max_whole > RING_BYTES


async def stream(near, far, sizes=(100 * KIB,) * 6):
    """The default is just enough to count as busy."""
    messages = [noise(size, number) for number, size in enumerate(sizes)]
    async with background(near.queue("q", bytes).send_many, messages) as sent:
        for message in messages:
            assert await far.queue("q", bytes).recv() == message
        assert await sent() is None


async def grow(near, far):
    with anyio.fail_after(60):
        while not is_deep(near):
            await stream(near, far)


def pass_a_quiet_period(conn):
    rings = link(conn)._rings
    rings._stop_timer()
    rings._shrink_if_idle(link(conn)._channel.pipe.bulk_bytes)


async def fail_over(near, far):
    moves = near.statistics().failovers + 1
    for conn in (near, far):
        link(conn)._channel.queue_pair.qp.fail()
    await until(lambda: all(conn.statistics().failovers == moves for conn in (near, far)))


async def test_a_busy_direction_grows_and_an_idle_one_leaves_nothing(pair, monkeypatch):
    near, far = pair
    idle = aiordma.statistics().pinned_bytes
    await stream(near, far, [100 * KIB])
    assert pinned(near, far) == [IDLE, IDLE]
    await grow(near, far)
    (size,) = {each - IDLE for each in pinned(near, far)}
    assert aiordma.statistics().pinned_bytes - idle >= 2 * size >= 2 * MIB and not is_deep(far)
    await stream(near, far, [1, 200 * KIB + 1, 9000, 33 * KIB, 0] * (size // (200 * KIB)))
    rings, timers = link(near)._rings, []

    def recording(seconds, callback):
        timers.append(callback)
        return near._session.driver.call_later(0, callback)

    rings._stop_timer()
    with monkeypatch.context() as patch:
        patch.setattr(rings, "_driver", SimpleNamespace(call_later=recording))
        rings._shrink_if_idle(0)
        await until(lambda: pinned(near, far) == [IDLE, IDLE])
    assert len(timers) == 1 and not is_deep(near)
    await until(lambda: aiordma.statistics().pinned_bytes <= idle)
    await grow(near, far)
    await near.aclose()
    await far.aclose()
    assert pinned(near, far) == [0, 0] and aiordma.statistics().pinned_bytes <= idle - 2 * IDLE


@on_one_loop
@strict_only
@pytest.mark.parametrize(("rate", "size"), [(1, 0), (25, 1068 * KIB), (400, 4 * MIB)])
async def test_the_slower_port_sets_the_size(transport, sysfs, join, rate, size):
    add_device(sysfs, "card1", [("10.0.0.2", V2)])
    (sysfs / "card1/ports/1/rate").write_text(f"{rate} Gb/sec")
    near, far = await join(
        *(Config(transports="verbs", verbs=VerbsConfig(devices=f"card{n}")) for n in (0, 1))
    )
    await (grow(near, far) if size else stream(near, far, [100 * KIB] * 20))
    assert pinned(near, far) == [IDLE + size] * 2
    assert (link(near).max_whole > MIB) == (rate == 400)


@on_one_loop
async def test_frames_that_were_cut_for_a_deep_ring_get_through_without_it(pair):
    near, far = pair
    await grow(near, far)
    out, back = (conn.queue("q", bytes) for conn in pair)
    message, outbox = noise(link(near).max_whole), near._session.outbox
    frame = out._sender.flow.frame(message)
    pass_a_quiet_period(near)
    await until(lambda: pinned(near, far) == [IDLE, IDLE])
    link(near)._channel.pipe.after_bulk(1 << 40, id)
    assert not outbox.sent_at_once(*frame)
    out._sender.flow.charge(1, len(message))
    await outbox.send(*frame)
    assert link(near)._channel.pipe.try_send(b"") == 1  # so none of it is left with this loop
    await out.send(b"next")
    assert [await back.recv(), await back.recv()] == [message, b"next"]


@on_one_loop
async def test_transfers_in_frames_suit_sides_of_unlike_depth(pair, monkeypatch):
    near, far = pair
    await grow(near, far)
    monkeypatch.setattr(link(far).direct, "export", lambda *_: b"")
    async with far.expose(bytearray(600 * KIB), "rw") as grant:
        await near.write(grant.remote, noise(600 * KIB))
        assert await near.read(grant.remote) == noise(600 * KIB)
    assert not near.statistics().paths[0].transferred_bytes


@strict_only
@on_one_loop
async def test_a_sender_finds_room_without_its_loop_unless_a_message_waits(transport, spawn):
    def send_without_the_loop():
        time.sleep(0.0005)
        return pipe.try_send(pack(Kind.SYNC, payload=bytes(30 * KIB))[:-1] + VOID)

    peer = await spawn(speaks_when_told)
    while not is_deep(peer.conn):
        await peer.conn.queue("q", bytes).send(bytes(30 * KIB))
    pipe = link(peer.conn)._channel.pipe
    await peer.conn.queue("q", bytes).send_eof()
    assert await peer.conn.queue("words", str).recv() == "quiet"
    sent, deadline = 0, time.monotonic() + 60
    while sent < 200:  # which is more than the ring holds
        sent += send_without_the_loop()
        assert time.monotonic() < deadline
    peer.tell()
    peer.pipe.recv()
    assert sum(send_without_the_loop() for _ in range(200)) < 150
    assert await peer.conn.queue("words", str).recv() == "spoken"


async def speaks_when_told(conn, pipe):
    memlock.limit = lambda: None
    async for _ in conn.queue("q", bytes):
        pass
    await conn.queue("words", str).send("quiet")
    await anyio.to_thread.run_sync(pipe.recv)
    await conn.queue("words", str).send("spoken")
    pipe.send(None)
    await conn.wait_closed()


@strict_only
@on_one_loop
async def test_the_twin_stays_pinned_while_the_card_may_read_it_again(pair):
    near, far = pair
    await grow(near, far)
    qp, acknowledgements = link(near)._channel.queue_pair.qp, []
    qp._answered = lambda *answer: acknowledgements.append(answer)
    await stream(near, far, [20 * KIB])
    pass_a_quiet_period(near)
    await round_trip(near, far)
    assert pinned(far) == [IDLE] < pinned(near)
    with qp.context.lock:
        del qp._answered
        for answer in acknowledgements:
            qp._answered(*answer)
    await until(lambda: pinned(near) == [IDLE])


@on_one_loop
async def test_a_device_has_a_bound_for_all_connections(make_pair, monkeypatch):
    monkeypatch.setattr(deep_rings, "_DEVICE_BYTES", 2700 * KIB)
    first, second = await make_pair(), await make_pair()
    await grow(*first)
    await stream(*second)
    await until(lambda: link(second[0])._rings._stop_timer is not deep_rings.nothing)
    assert pinned(*first, *second) == [IDLE + 336 * KIB, IDLE + 292 * KIB, IDLE, IDLE]
    await stream(*second)
    for conn in first:
        await conn.aclose()
    link(second[0])._rings._watch()  # as when its period is over
    await grow(*second)


@on_one_loop
@pytest.mark.parametrize("obstacle", ["8 MiB", "half is used", "sender fails", "receiver fails"])
async def test_it_does_without_memory_that_it_cannot_have(pair, monkeypatch, logs, obstacle):
    def pin(device, memory, access, pin=deep_rings.pin_now):
        if obstacle == ("receiver fails" if access else "sender fails"):
            raise OSError(errno.ENOMEM, "no memory")
        return pin(device, memory, access)

    near, far = pair
    limit = {"8 MiB": 8 * MIB, "half is used": 1024 * MIB}.get(obstacle)
    monkeypatch.setattr(memlock, "limit", lambda: limit)
    monkeypatch.setattr(memlock, "used", lambda: 0 if obstacle == "8 MiB" else 512 * MIB)
    monkeypatch.setattr(deep_rings, "pin_now", pin)
    await stream(near, far)
    await until(lambda: link(near)._rings._stop_timer is not deep_rings.nothing)
    await stream(near, far)
    assert pinned(near, far) == [IDLE, IDLE] and not logs()
    assert not link(near)._rails[0].device.deep_rings


@on_one_loop
async def test_what_a_deep_ring_held_is_sent_again_after_a_move(two_cards):
    near, far = two_cards
    out, back = (conn.queue("q", bytes) for conn in two_cards)
    messages = [noise(size, size) for size in (200 * KIB, 10, 130 * KIB, 5000, 100 * KIB)]
    for _ in range(2):
        await grow(near, far)
        await grow(far, near)
        await round_trip(near, far)
        old = [link(conn)._rings for conn in two_cards]
        out.send_nowait(messages[0])
        link(far)._channel.queue_pair.qp.fail()
        for message in messages[1:]:
            out.send_nowait(message)
        await fail_over(near, far)
        assert [await back.recv() for _ in messages] == messages
        assert pinned(near, far) == [IDLE, IDLE] and not is_deep(near)
        assert not any(rings.pinned_bytes for rings in old)


@on_one_loop
@pytest.mark.parametrize("step", ["twin", "grow", "ring", "grown", "shrink"])
async def test_a_move_may_come_at_any_step(two_cards, monkeypatch, step):
    near, far = two_cards
    reached, go_on = threading.Event(), threading.Event()

    def pin(device, memory, access, pin=deep_rings.pin_now):
        if step == ("ring" if access else "twin"):
            reached.set()
            go_on.wait(60)
        return pin(device, memory, access)

    def signal(sender, receiver, message):
        if step == type(message).__name__.lower():
            link(receiver)._channel.queue_pair.qp.fail()  # so that it arrives after the move
            reached.set()
        link(sender)._signal(message)

    link(near)._rings._signal = partial(signal, near, far)
    link(far)._rings._signal = partial(signal, far, near)
    monkeypatch.setattr(deep_rings, "pin_now", pin)
    device = link(near)._rails[0].device
    if step == "shrink":
        await grow(near, far)
        pass_a_quiet_period(near)
    while not reached.is_set():
        await stream(near, far)
    if step in ("twin", "ring"):
        await fail_over(near, far)
    go_on.set()
    await until(lambda: near.statistics().failovers and not device.deep_rings)
    await grow(near, far)
    await stream(near, far)
    pass_a_quiet_period(near)
    await until(lambda: pinned(near, far) == [IDLE, IDLE])


@strict_only
@on_one_loop
async def test_a_send_that_the_card_refuses_half_way_arrives_once(two_cards, monkeypatch):
    def post(chain):
        monkeypatch.setattr(qp, "post", refuse)
        strict_card.QP.post(qp, chain)

    def refuse(chain):
        raise OSError(errno.EIO, "the card is gone")

    near, far = two_cards
    await grow(near, far)
    await round_trip(near, far)
    qp = link(near)._channel.queue_pair.qp
    monkeypatch.setattr(qp, "post", post)
    await stream(near, far, [250 * KIB, 1])
    assert near.statistics().failovers == 1


@strict_only
@on_one_loop
@pytest.mark.parametrize(
    "lies",
    [[Grow(0, MIB)] * 2, [Shrink(0)], [Grow(0, MIB), Shrink(0)], [Grown(0, MIB)]],
    ids=["grow twice", "shrink none", "shrink too soon", "unasked"],
)
async def test_signals_out_of_turn_end_the_connection(pair, lies):
    far = pair[1]
    device = link(far)._rails[0].device
    with pytest.raises(ProtocolError, match="out of turn"):
        for lie in lies:
            link(far).direct.signalled(msgspec.msgpack.encode(lie))
    far.abort()
    await until(lambda: not device.deep_rings)


@strict_only
@on_one_loop
async def test_a_peer_gets_no_larger_ring_by_asking_or_answering(make_pair):
    near, far = await make_pair()
    link(near)._rings._awaits_answer = True
    link(near)._rings._answered = id
    link(near)._signal(Grow(0, 1 << 60))
    await until(lambda: pinned(far) == [IDLE + 4 * MIB])
    near, far = await make_pair()
    link(far)._rings._signal = lambda _: link(far)._signal(Grown(0, 8 * MIB))
    with anyio.fail_after(60), pytest.raises(aiordma.BrokenError, match="not asked for"):
        while True:
            await near.queue("q", bytes).send(bytes(RING_BYTES // 3 - OVERHEAD))


@strict_only
@on_one_loop
async def test_closing_waits_for_a_ring_that_is_being_pinned(pair, monkeypatch):
    def pin(*arguments, pin=deep_rings.pin_now):
        reached.set()
        go_on.wait(60)
        return pin(*arguments)

    reached, go_on, device = threading.Event(), threading.Event(), link(pair[0])._rails[0].device
    monkeypatch.setattr(deep_rings, "pin_now", pin)
    await stream(*pair)
    await until(reached.is_set)
    threading.Timer(0.1, go_on.set).start()
    await pair[0].aclose()
    assert not device.deep_rings


async def forks_while_deep():
    memlock.limit, deep_rings._PERIOD = lambda: None, 1000
    async with aiordma.listen(port=0, config=Config(transports="verbs")) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port, config=Config(transports="verbs"))
        far = await listener.accept()
    async with near, far:
        await grow(near, far)
        near.queue("q", bytes).send_nowait(noise(200 * KIB))
        with warnings.catch_warnings(action="ignore"):  # of forking beside threads
            child = os.fork()
        if not child:
            near.abort()
            far.abort()
            os._exit(any(pinned(near, far)))
        assert os.waitpid(child, 0)[1] == 0
        assert await far.queue("q", bytes).recv() == noise(200 * KIB)
        await stream(near, far)
        assert is_deep(near)


@on_one_loop
async def test_a_forked_child_leaves_deep_rings_alone(transport, loop_name):
    await in_child(loop_name, forks_while_deep)
