"""A verbs connection outlives the failure of any one card, even the one that carries its frames."""

import errno
import gc
import itertools
import os
import random
import socket
import subprocess
import threading
import time
import warnings
from contextlib import suppress
from functools import partial

import anyio
import pytest

import aiordma
from aiordma import Config, VerbsConfig
from aiordma._protocol.frames import OVERHEAD
from aiordma._protocol.handshake import No, Ready, encode
from aiordma._rdma import binding
from aiordma._rdma import sysfs as real_sysfs
from aiordma._transports.verbs.failover import Move
from aiordma._transports.verbs.pipe import RING_BYTES

from ..conftest import LOOPS
from ..connection.test_upgrade import _stream_pair
from ..support import strict_card
from ..support.fabric import V2, add_device
from ..support.helpers import KIB, MIB, background, noise, open_fds, round_trip, until
from ..support.load import under_load
from ..support.processes import in_child
from ..support.tracing import Interruption, at_each_line

pytestmark = pytest.mark.anyio

# For slow tests whose subject is the same on every loop.
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def verbs(devices, **settings):
    return Config(transports="verbs", verbs=VerbsConfig(devices=devices, **settings))


@pytest.fixture
def cards(sysfs, monkeypatch):
    monkeypatch.setattr(strict_card, "PATIENCE_IF_UNPLUGGED", 0.2)
    for subnet, name in enumerate("abc"):
        add_device(sysfs, name, [(f"10.0.{subnet}.1", V2)])


def carrier(conn):
    return conn.statistics().paths[0].device


def failovers(*conns):
    return [conn.statistics().failovers for conn in conns]


def frame_qp(conn):
    return conn._session.link._channel.queue_pair.qp


def card(conn, name):
    return next(r.device.context for r in conn._session.link._rails if r.near.device == name)


def fail_queue_pairs(context):
    with context.lock:
        for qp in list(context.qps):
            qp.fail()


def path_warnings(logs):
    return [entry["path"] for entry in logs() if entry["event"] == "an RDMA path failed"]


async def exchange(near, far):
    """Messages that are sent before either side can know of a fault."""
    for conn in (near, far):
        await conn.queue("q", int).send_many(range(50))
    for conn in (near, far):
        assert [await conn.queue("q", int).recv() for _ in range(50)] == list(range(50))
    await round_trip(near, far)


@pytest.mark.parametrize("name", "ab")
async def test_load_goes_on_when_either_card_falls_silent(cards, join, logs, name):
    near, far = await join(verbs("a,b"))
    async with under_load(near, far):
        strict_card.unplugged.add(name)
    # On a busy host the load's revocations replace lanes before those on "b" can time out.
    grant = await far.expose(aiordma.allocate(2 * MIB), "w")
    with anyio.fail_after(30):
        while not (paths := path_warnings(logs)):
            await near.write(grant.remote, noise(2 * MIB))
    assert failovers(near, far) == [int(name == "a")] * 2
    assert carrier(near) == carrier(far) != name
    # One from each end, though an end need not notice the loss of a card that only has lanes.
    assert [path[0] for path in paths + path_warnings(logs)] in ([name] * 2, ["b"])
    await near.aclose()


@on_one_loop
async def test_lanes_that_were_replaced_still_take_the_cards_in_turn(cards, join):
    near, far = await join(verbs("a,b"))
    grant, data = await far.expose(aiordma.allocate(2 * MIB), "w"), aiordma.allocate(2 * MIB)
    await near.write(grant.remote, data)
    far._session.link.direct._responder.fence()  # as for a revocation that is confirmed late
    lanes = near._session.link.direct.lanes
    await until(lambda: lanes.resets == sum(lane.is_ready for lane in lanes.lanes.values()) == 4)

    before = [path.transferred_bytes for path in near.statistics().paths]
    await near.write(grant.remote, data)
    after = [path.transferred_bytes for path in near.statistics().paths]
    assert after == [nbytes + MIB for nbytes in before]
    await near.aclose()


@pytest.mark.parametrize("seed", range(int(os.environ.get("AIORDMA_TEST_FAULT_SEEDS", 1))))
async def test_nothing_is_lost_or_doubled_wherever_faults_fall(cards, join, seed):
    dice = random.Random(seed)
    near, far = await join(verbs("a,b,c", cq_depth=128), verbs("a,b,c", cq_depth=1000))
    async with under_load(near, far, seed=seed) as advances:
        for _ in range(8):
            name, before = carrier(near), failovers(near)[0]
            noticing = dice.choice([[near], [far], [near, far], None])
            with card(near, name).lock:
                if noticing is None:
                    strict_card.unplugged.add(name)  # so packets and acknowledgements are lost
                for conn in noticing or ():
                    frame_qp(conn).fail()
            if noticing is None:
                for _ in range(dice.randrange(30)):
                    await anyio.lowlevel.checkpoint()
                fail_queue_pairs(card(near, name))
                strict_card.unplugged.clear()
            await until(lambda before=before: min(failovers(near, far)) > before)
            if dice.random() < 0.5:  # again, while what was lost is being sent again
                frame_qp(dice.choice([near, far])).fail()
                await until(lambda before=before: min(failovers(near, far)) > before + 1)
            await advances()
    await far.aclose()


@pytest.mark.parametrize("unread_before", [0, 1, 3])
async def test_what_is_sent_again_may_wrap_round_the_ring(cards, join, unread_before):
    near, far = await join(verbs("a,b"))
    out, back = (conn.queue("q", bytes) for conn in (near, far))
    pipe = near._session.link._channel.pipe
    await round_trip(near, far)
    for gap in (0, 1, 500):  # left at the ring's end, where the next message is cut
        while (room := RING_BYTES - pipe.written % RING_BYTES) > 16 * KIB or room < 8 * KIB:
            await out.send(bytes(4 * KIB))
            await back.recv()
        sizes = [room - gap - 3 * KIB, KIB, KIB, KIB, 2 * KIB, 3 * KIB]
        messages = [noise(size - OVERHEAD, number) for number, size in enumerate(sizes)]
        for message in messages[: 4 - unread_before]:
            out.send_nowait(message)
        await until(lambda: far._session.link._channel.pipe.read == pipe.written)
        frame_qp(far).fail()
        for message in messages[4 - unread_before :]:
            out.send_nowait(message)
        assert pipe.written % RING_BYTES == 5 * KIB - gap
        assert [await back.recv() for _ in messages] == messages
        await round_trip(near, far)  # those may arrive before this end has finished its move
    assert failovers(near, far) == [3, 3]


@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("step", ["register", "create_qp", "connect", "post_recvs", "post"])
async def test_a_second_fault_during_the_move_leads_to_a_third_card(
    cards, join, monkeypatch, step, sides
):
    near, far = await join(verbs("a,b,c"))
    kind = strict_card.Context if step in ("register", "create_qp") else strict_card.QP
    original, victims = getattr(kind, step), []

    def faulty(self, *arguments):
        # Making a queue pair is tried twice, the second time with no inline sends.
        most = sides * (2 if step == "create_qp" else 1)
        if getattr(self, "context", self).name == "b" and len(victims) < most:
            victims.append(self)
            raise OSError(errno.EIO, "the card is gone")
        return original(self, *arguments)

    monkeypatch.setattr(kind, step, faulty)
    strict_card.unplugged.add("a")
    frame_qp(near).fail()
    await exchange(near, far)
    assert victims and carrier(near) == carrier(far) == "c"


async def test_a_queue_pair_that_fails_before_the_move_has_ended(cards, join, monkeypatch):
    def dies_at_once(qp, ids, post=strict_card.QP.post_recvs):
        post(qp, ids)
        if qp.context.name == "b":
            qp.fail()

    near, far = await join(verbs("a,b,c"))
    monkeypatch.setattr(strict_card.QP, "post_recvs", dies_at_once)
    frame_qp(near).fail()
    await exchange(near, far)
    assert carrier(near) == carrier(far) == "c"


async def test_a_silent_second_card_is_passed_over(cards, join):
    near, far = await join(verbs("a,b,c"))
    strict_card.unplugged.update("ab")
    await exchange(near, far)
    assert carrier(near) == "c" and failovers(near, far) == [2, 2]


async def test_with_no_path_left_it_breaks_after_what_had_arrived(cards, join):
    near, far = await join(verbs("a,b,c"))
    await near.queue("q", str).send("arrived")
    await round_trip(near, far)
    strict_card.unplugged.update("abc")
    await near.queue("q", str).send("lost")
    with anyio.fail_after(60):
        await far.wait_closed()
        assert await far.queue("q", str).recv() == "arrived"
        for conn in (near, far):
            with pytest.raises(aiordma.BrokenError, match=r"RDMA path.* failed.*other path"):
                await conn.queue("q", str).recv()
    assert failovers(near, far) == [2, 2]


async def test_one_side_may_have_a_single_card(cards, join):
    near, far = await join(verbs("a,b"), verbs("c"))
    async with under_load(near, far):
        strict_card.unplugged.add(dead := carrier(near))
    assert carrier(near) != dead and carrier(far) == "c"


@pytest.mark.parametrize("name", "ab")
async def test_a_card_that_is_removed_is_left_alone(cards, join, monkeypatch, name):
    near, far = await join(verbs("a,b"))
    removed = card(near, name)

    def refuse(kind, method):
        original = getattr(kind, method)

        def refusing(self, *arguments):
            if getattr(self, "context", self) is removed:
                raise OSError(errno.EIO, "Input/output error")
            return original(self, *arguments)

        monkeypatch.setattr(kind, method, refusing)

    async with under_load(near, far):
        strict_card.unplugged.add(name)
        for method in ("register", "create_cq", "create_qp"):
            refuse(strict_card.Context, method)
        for method in ("poll", "clear"):
            refuse(strict_card.CQ, method)
        for cq in removed.cqs:
            os.eventfd_write(cq.fd, 1)  # and never cleared, so a loop that kept watching would spin
    assert carrier(near) != name
    assert not removed.cqs and not removed.qps


@pytest.mark.parametrize("lost", ["goodbye", "farewell"])
async def test_closing_delivers_across_a_fault(cards, join, lost):
    near, far = await join(verbs("a,b"))
    back = far.queue("q", int)
    if lost == "goodbye":
        strict_card.unplugged.add("a")
    else:
        far._session.on_stop.append(lambda error: strict_card.unplugged.add("a"))
    await near.queue("q", int).send_many(range(100))
    await near.aclose()
    assert [number async for number in back] == list(range(100))
    # The other end may get the frame, and close, before it has counted the move.
    assert failovers(near if lost == "goodbye" else far) == [1]


async def test_aborting_at_any_point_of_a_move_frees_everything(cards, join):
    async def abort_after(iterations):
        near, far = await join(verbs("a,b"))
        frame_qp(near).fail()
        for _ in range(iterations):
            await anyio.sleep(0.0001)
        has_moved = failovers(near, far) == [1, 1]
        one, other = (near, far) if iterations % 2 else (far, near)
        one.abort()
        with anyio.fail_after(60), pytest.raises(aiordma.BrokenError):
            await other.queue("q", int).recv()
        await one.aclose()
        await other.aclose()
        return has_moved

    await abort_after(0)
    gc.collect()
    fds, pinned = open_fds(), aiordma.statistics().pinned_bytes
    for iterations in itertools.count():
        if await abort_after(iterations):
            break
    with anyio.fail_after(60):
        await until(lambda: open_fds() <= fds and aiordma.statistics().pinned_bytes <= pinned)


async def test_revoking_does_not_wait_for_the_move(cards, join, monkeypatch):
    near, far = await join(verbs("a,b"))
    page = aiordma.allocate(KIB)
    grant = await far.expose(page, "w")
    await near.write(grant.remote, b"first")
    stream, go_on = near._session.link._stream, anyio.Event()

    async def slow_send(data, send=stream.send):
        await go_on.wait()
        await send(data)

    monkeypatch.setattr(stream, "send", slow_send)
    strict_card.held.set()
    async with background(near.write, grant.remote, b"late!") as writing:
        await until(lambda: near.statistics().transfers)
        frame_qp(far).fail()
        await grant.revoke()
        assert failovers(near, far) == [0, 0]
        strict_card.held.clear()
        go_on.set()
        assert isinstance(await writing(), aiordma.AccessError)
    await round_trip(near, far)
    assert bytes(page)[:5] == b"first"


@pytest.mark.parametrize("size", [200 * KIB, 2 * MIB], ids=["in pieces", "direct"])
async def test_what_is_cancelled_during_a_move_never_arrives(cards, join, monkeypatch, size):
    near, far = await join(verbs("a,b"))
    out, back = (conn.queue("q", bytes) for conn in (near, far))
    memory = aiordma.allocate(8 * MIB)
    remote = (await far.expose(memory, "w")).remote
    await near.write(remote, bytes(8 * MIB))
    await round_trip(near, far)
    stream, is_moving, go_on = near._session.link._stream, anyio.Event(), anyio.Event()

    async def slow_send(data, send=stream.send):
        is_moving.set()
        await go_on.wait()
        await send(data)

    monkeypatch.setattr(stream, "send", slow_send)
    strict_card.unplugged.add("a")
    await out.send(b"before")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(out.send, noise(size))
        tasks.start_soon(near.write, remote, noise(8 * MIB, 1))
        await is_moving.wait()
        tasks.start_soon(out.send, b"small")
        await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    strict_card.unplugged.clear()  # so that anything still queued on it would land
    go_on.set()
    await near.write(remote, noise(8 * MIB, 2))
    await out.send(b"after")
    assert [await back.recv(), await back.recv()] == [b"before", b"after"]
    assert bytes(memory) == noise(8 * MIB, 2) and failovers(near, far) == [1, 1]


@on_one_loop
async def test_a_card_that_stays_dead_is_tried_ever_less_often(cards, join):
    near, far = await join(verbs("a,b"))
    rail, data = near._session.link._rails[1], aiordma.allocate(4 * MIB)
    remote = (await far.expose(aiordma.allocate(4 * MIB), "w")).remote

    async def next_rest():
        rail.resting_until = 0  # as if the last were over
        while not rail.resting_until:
            await near.write(remote, data)
        return round(rail.resting_until - time.monotonic(), -1)

    strict_card.unplugged.add("b")
    assert [await next_rest() for _ in range(5)] == [30, 60, 120, 240, 240]
    strict_card.unplugged.clear()
    rail.resting_until = 0
    while not near.statistics().paths[1].transferred_bytes:
        await near.write(remote, data)
    strict_card.unplugged.add("b")
    assert await next_rest() == 30


async def test_a_transfer_is_not_blamed_for_cards_that_it_does_not_use(cards, join, monkeypatch):
    near, far = await join(verbs("a,b,c"))
    everywhere = (await far.expose(aiordma.allocate(KIB), "w")).remote

    def refuse(kind, method):
        original = getattr(kind, method)

        def refusing(self, *arguments):
            if getattr(self, "context", self).name != "a":
                raise OSError(errno.EIO, "Input/output error")
            return original(self, *arguments)

        monkeypatch.setattr(kind, method, refusing)

    await (small := aiordma.allocate(KIB)).pin()
    refuse(strict_card.Context, "register")
    refuse(strict_card.QP, "connect")
    only_on_a = (await far.expose(memory := aiordma.allocate(20 * MIB), "w")).remote

    # If the large write filled the lanes first, the small one would get no turn to open others.
    def connect_later(*arguments, connect=strict_card.QP.connect):
        both_are_waiting.wait(60)
        connect(*arguments)

    both_are_waiting = threading.Event()
    monkeypatch.setattr(strict_card.QP, "connect", connect_later)
    strict_card.held.set()
    async with background(near.write, only_on_a, noise(20 * MIB)) as large_write:
        await until(lambda: near.statistics().lanes)
        async with background(near.write, everywhere, small) as small_write:
            await until(lambda: len(near._session.link._lanes.scheduler.waiting) == 2)
            both_are_waiting.set()
            await until(lambda: near.statistics().lane_resets >= 2 * VerbsConfig().lanes)
            strict_card.held.clear()
            assert [await large_write(), await small_write()] == [None, None]
    assert bytes(memory) == noise(20 * MIB)


async def test_writes_on_the_first_card_are_read_back_too(cards, join, monkeypatch):
    """Their tag may be sent again through another card, which is not ordered behind them."""
    chains = []

    def recording(qp, chain, post=strict_card.QP.post):
        chains.append((qp.context.name, [work[1] for work in chain]))
        post(qp, chain)

    near, far = await join(verbs("a,b"))
    remote = (await far.expose(aiordma.allocate(8 * MIB), "w")).remote
    monkeypatch.setattr(strict_card.QP, "post", recording)
    for _ in range(2):
        await near.write(remote, bytes(8 * MIB))
    endings = {(name, codes[-1]) for name, codes in chains if codes[0] == binding.WRITE}
    assert endings == {("a", binding.READ), ("b", binding.READ)}


async def blocked_until_told(conn, pipe):
    await conn.queue("q", str).send("blocking")
    pipe.recv()
    await conn.queue("q", str).send(await conn.queue("q", str).recv())
    await conn.wait_closed()


@on_one_loop
@pytest.mark.transports("strict")
async def test_a_busy_peer_is_waited_for(transport, sysfs, spawn):
    add_device(sysfs, "card1", [("10.0.1.1", V2)])
    peer = await spawn(blocked_until_told, verbs=VerbsConfig(devices="card0,card1"), peer_timeout=2)
    queue = peer.conn.queue("q", str)
    assert await queue.recv() == "blocking"
    frame_qp(peer.conn).fail()
    await queue.send("still there?")
    with anyio.move_on_after(3):  # longer than peer_timeout
        await peer.conn.wait_closed()
    assert peer.conn.is_connected and failovers(peer.conn) == [0]
    peer.tell()
    assert await queue.recv() == "still there?"
    assert failovers(peer.conn) == [1]


async def test_a_move_gives_a_silent_host_no_extra_time(cards, join, monkeypatch):
    near, far = await join(verbs("a,b"))
    streams, allowed = [conn._session.link._stream for conn in (near, far)], []

    def user_timeout(stream):
        return stream._raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)

    async def recording(stream, send, data):
        allowed.append(user_timeout(stream))
        await send(data)

    for stream in streams:  # either may notice first
        monkeypatch.setattr(stream, "send", partial(recording, stream, stream.send))
    usual = user_timeout(streams[0])
    strict_card.unplugged.add("a")
    await exchange(near, far)
    assert allowed[0] <= usual - 100  # ms, of the 200 that the card took to give up
    assert list(map(user_timeout, streams)) == [usual] * 2


@pytest.mark.parametrize(
    "nonsense",
    [
        b"GET / HTTP/1.1\r\n",
        b"\1\0\0\0\xc1",
        encode(Ready()),
        encode(No("no", "transport")),
        encode(Move(1 << 40, 0, [])),
        encode(Move(1, 0, [])),
        encode(Move(-1, 0, [])),
        encode(Move(0, 0, [])) * 3,
    ],
    ids=range(8),
)
async def test_nonsense_on_the_socket_ends_the_connection(cards, join, logs, nonsense):
    near, far = await join(verbs("a,b"))
    far._session.link._failover._begin = lambda reason: None
    await far._session.link._stream.send(nonsense)
    with anyio.fail_after(60), pytest.raises(aiordma.BrokenError, match="broke the protocol"):
        await near.queue("q", int).recv()


@pytest.mark.parametrize("kind", ["anyio", "tls"])
async def test_an_upgraded_stream_serves_as_the_socket(cards, kind):
    async def upgrade(stream, initiator):
        return await aiordma.upgrade(stream, initiator=initiator, config=verbs("a,b"))

    streams = await _stream_pair(kind)
    async with background(upgrade, streams[1], False) as accepted:
        near, far = await upgrade(streams[0], True), await accepted()
    async with near, far:
        frame_qp(far).fail()
        await exchange(near, far)
        assert failovers(near, far) == [1, 1]
    await anyio.wait_all_tasks_blocked()


async def interrupted_moves():
    async def scenario(near, far, lines):
        queues = [conn.queue("q", int) for conn in (near, far)]
        received = [], []
        with lines.next():
            frame_qp(far).fail()
            with suppress(Interruption, aiordma.BrokenError):
                for number, queue in itertools.product(range(3), queues):
                    await queue.send(number)
                for _ in range(3):
                    for queue, numbers in zip(queues, received, strict=True):
                        numbers.append(await queue.recv())
            assert all(numbers == [0, 1, 2][: len(numbers)] for numbers in received)

    await at_each_line(scenario, False, transports="verbs", verbs=VerbsConfig(devices="a,b"))


async def test_an_interruption_of_a_move_at_worst_breaks_it(cards, loop_name, monkeypatch):
    monkeypatch.setenv("AIORDMA_TEST_ALARM", "1")  # an OSError, which a move must not swallow
    monkeypatch.setenv("AIORDMA_TEST_LINES", f"{list(LOOPS).index(loop_name)}/{len(LOOPS)}")
    await in_child(loop_name, interrupted_moves)


async def forks_while_moving():
    async with aiordma.listen(port=0, config=verbs("a,b")) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port, config=verbs("a,b"))
        far = await listener.accept()
    async with near, far:
        frame_qp(near).fail()
        while failovers(near, far) != [1, 1]:
            with warnings.catch_warnings(action="ignore"):  # of forking beside threads
                child = os.fork()
            if not child:
                near.abort()
                os._exit(near.is_connected)
            assert os.waitpid(child, 0)[1] == 0
            await anyio.lowlevel.checkpoint()
        await exchange(near, far)


async def test_a_forked_child_cannot_disturb_a_move(cards, loop_name):
    await in_child(loop_name, forks_while_moving)


@pytest.mark.guest
@pytest.mark.device
async def test_load_goes_on_as_each_link_is_taken_down(join, logs):
    interfaces = {"rxe0": "eth0", "rxe1": "spare"}

    async def set_link(device, state):
        subprocess.run(["ip", "link", "set", interfaces[device], state], check=True)
        await until(lambda: (real_sysfs.ports(device)[0].state == "ACTIVE") == (state == "up"))

    near, far = await join(verbs("rxe0,rxe1"))
    async with under_load(near, far) as advances:
        for count in (1, 2):
            device = carrier(near)
            try:
                await set_link(device, "down")
                await advances()
                assert carrier(near) == carrier(far) != device
                assert failovers(near, far) == [count, count]
                assert [path.partition(":")[0] for path in path_warnings(logs)] == [device] * 2
            finally:
                with anyio.CancelScope(shield=True):
                    await set_link(device, "up")
    await near.aclose()
