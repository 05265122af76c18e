"""With no settings, hosts of each real shape get the right cards. They are simulated."""

import errno
import gc
import os
import subprocess
import threading
from collections import Counter

import anyio
import msgspec
import pytest

import aiordma
from aiordma import Config
from aiordma._base.errors import ProtocolError
from aiordma._memory import place
from aiordma._rdma import memlock, topology
from aiordma._rdma import sysfs as real_sysfs
from aiordma._transports.verbs import history, side_by_side
from aiordma._transports.verbs.rail import Readdress

from ..support import gpus, strict_card
from ..support.fabric import V1, V2
from ..support.helpers import (
    KIB,
    MIB,
    background,
    lend_everything,
    noise,
    open_fds,
    round_trip,
    until,
)
from ..support.hosts import (
    FRONT_END,
    Host,
    gpu_address,
    gpu_host,
    hold_memory,
    pinned_on,
    placed,
)
from ..support.interrupting import CANCELLED, Interruption
from ..support.processes import Peer

pytestmark = pytest.mark.anyio

VERBS = {"transports": "verbs"}
OR_TCP = {"transports": "verbs,tcp"}
FAST = {f"mlx5_{n}" for n in range(8)}
GPU_2, GPU_5 = gpu_address(2), gpu_address(5)


@pytest.fixture(params=["asyncio"])
def anyio_backend(request):
    """Few of these tests depend on the loop."""
    return request.param


on_trio_too = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


@pytest.fixture
def be(sysfs, monkeypatch):
    """Makes this process that host."""
    monkeypatch.setattr(strict_card, "PATIENCE_IF_UNPLUGGED", 0.2)

    def be(host):
        monkeypatch.setattr(real_sysfs, "ROOT", host.root)
        return host

    return be


@pytest.fixture
async def called_by(be, monkeypatch):
    """Starts processes on another host, which dial this one and hold memory for it."""
    peers, conns = [], []

    async def called_by(host, count=1):
        monkeypatch.setenv("AIORDMA_TEST_SYSFS", str(host.root))
        async with aiordma.listen(port=0, config=Config(**VERBS)) as listener:
            for _ in range(count):
                peers.append(Peer(hold_memory, (), listener.port, Config(**VERBS), "asyncio"))
                with anyio.fail_after(60):
                    conns.append(await listener.accept())
        return conns[-1] if count == 1 else conns

    yield called_by
    for peer in peers:
        peer.close()
    for conn in conns:
        conn.abort()
    await anyio.lowlevel.checkpoint()


def pairs(conn):
    return {(path.device, path.peer_device) for path in conn.statistics().paths}


def carried(conn):
    paths = conn.statistics().paths
    return +Counter({(p.device, p.peer_device): p.transferred_bytes for p in paths})


def cards(*numbers):
    return {f"mlx5_{n}" for n in numbers}


def twins(names):
    return {(name, name) for name in names}


async def write_to_peer(conn, here, there, nbytes=2 * MIB):
    """The pairs that carried it, and the cards that it was pinned on here and there."""
    before, source = carried(conn), placed(nbytes, here)
    memoryview(source)[:] = noise(nbytes, 7)
    await conn.queue("orders", tuple[int, int | str]).send((nbytes, there))
    await conn.write(await conn.queue("offers", aiordma.RemoteBuffer).recv(), source, notify=7)
    pinned_there = await conn.queue("pinned", set[str]).recv()
    used = carried(conn) - before
    assert used.total() == nbytes
    return set(used), pinned_on(source), pinned_there


async def write(near, far, source, destination, seed=1):
    memoryview(source)[:] = noise(len(source), seed)
    async with far.expose(destination, "w") as grant:
        await near.write(grant.remote, source)
    assert bytes(destination) == noise(len(source), seed)


async def stripes_over(near, far, place, expected):
    """Lanes open one by one, so the first write may end before the last has opened."""
    source, destination = placed(4 * MIB, place), placed(4 * MIB, place)
    with anyio.fail_after(20):
        while set(carried(near)) < twins(expected):
            await write(near, far, source, destination)
    assert set(carried(near)) == twins(expected)
    assert pinned_on(source) == pinned_on(destination) == expected


# Which cards are paired.


async def test_cards_are_paired_by_subnet_and_the_front_end_is_left_out(sysfs, be, called_by, logs):
    be(gpu_host(sysfs))
    subnets = [3, 7, 0, 5, 1, 6, 2, 4]  # it is cabled differently
    conn = await called_by(gpu_host(sysfs, 2, subnets=subnets))
    assert pairs(conn) == {(f"mlx5_{subnet}", f"mlx5_{n}") for n, subnet in enumerate(subnets)}
    used, _, _ = await write_to_peer(conn, GPU_5, gpu_address(3))
    assert used == {("mlx5_5", "mlx5_3")}
    assert logs() == []


async def test_the_front_end_serves_with_a_warning_if_nothing_else_works(sysfs, be, join, logs):
    be(gpu_host(sysfs))
    strict_card.unplugged.update(FAST)
    near, far = await join(Config(**OR_TCP))
    assert pairs(near) == twins([FRONT_END])
    await write(near, far, placed(MIB, 0), placed(MIB, 0))
    assert carried(near).total() == MIB
    warnings = logs()
    assert ["slow RDMA card" in each["event"] for each in warnings] == [True, True]  # each side's
    assert "25 Gb/s" in warnings[0]["card"] and warnings[0]["fastest"] == "400 Gb/s"


async def test_a_lone_fast_card_has_the_front_end_as_its_spare(sysfs, be, join, logs):
    be(Host(sysfs).add_front_end()).add_roce("fast", "10.0.0.1/24", network="fast")
    near, far = await join(Config(**VERBS))
    source, destination = placed(2 * MIB, 0), placed(2 * MIB, 0)
    await write(near, far, source, destination)
    assert set(carried(near)) == twins(["fast"]) and logs() == []
    strict_card.unplugged.add("fast")
    await write(near, far, source, destination, seed=2)
    assert carried(near)[FRONT_END, FRONT_END] == 2 * MIB
    assert any("slow RDMA card" in each["event"] for each in logs())


async def test_routed_cards_are_all_usable_whatever_their_names(sysfs, be, called_by):
    be(gpu_host(sysfs, routed=True))
    names = [6, 2, 7, 0, 4, 1, 5, 3]
    conn = await called_by(gpu_host(sysfs, 2, routed=True, names=names, subnets=range(8, 16)))
    assert pairs(conn) == {(here, there) for here in FAST for there in FAST}
    for n in range(8):
        here, there = f"mlx5_{n}", f"mlx5_{names[7 - n]}"
        found = await write_to_peer(conn, gpu_address(n), gpu_address(7 - n), 64 * KIB)
        assert found == ({(here, there)}, {here}, {there})


@pytest.mark.parametrize("managers", [(1, 2), (1, 1)], ids=["told apart", "alike"])
async def test_only_infiniband_cards_on_one_fabric_are_paired(sysfs, be, called_by, managers):
    def host(number, storage):
        host = Host(sysfs, number)
        for n in range(10):
            fabric, lid = "storage" if n in storage else "compute", 16 * number + n
            host.add_infiniband(f"mlx5_{n}", fabric, lid, n * 8 // 10, managers[n in storage])
        return host

    be(host(1, storage=(2, 7)))
    conn = await called_by(host(2, storage=(0, 9)))
    found = pairs(conn)
    assert len(found) == 10
    assert {here for here, _ in found} == {there for _, there in found} == cards(*range(10))
    assert {there for here, there in found if here in cards(2, 7)} == cards(0, 9)
    await write_to_peer(conn, 0, 0, 4 * MIB)


async def test_a_container_uses_the_cards_that_it_may_open(sysfs, be, join, logs):
    host = be(Host(sysfs))
    for n in range(10):
        error = 0 if n in (3, 8) else errno.EPERM
        host.add_roce(f"mlx5_{n}", f"10.0.{n}.1/24", network=f"rail {n}", open_error=error)
    near, far = await join(Config(**VERBS))
    assert pairs(near) == twins(cards(3, 8))
    assert "cannot be opened" in near.statistics().paths_declined["mlx5_0:1"]
    await stripes_over(near, far, 0, cards(3, 8))
    assert logs() == []


async def test_a_bond_is_used_in_place_of_its_members(sysfs, be, join):
    host = be(Host(sysfs))
    host.add_bond("bond0", ["eth0", "eth1"], speed=200_000)
    host.add_roce("mlx5_bond_0", "10.0.0.1/24", 100, interface="bond0")  # one member's rate
    for n in (0, 1):
        host.add_roce(f"mlx5_{n}", "10.0.0.1/24", 100, interface=f"eth{n}")
    host.add_roce("other", "10.0.1.1/24", 200)
    near, far = await join(Config(**VERBS))
    assert near.statistics().paths_declined["mlx5_1"] == "it is a member of mlx5_bond_0"
    await stripes_over(near, far, 0, {"mlx5_bond_0", "other"})


UNFIT = {
    "max_rd_atomic is 0": {"max_rd_atomic": 0},
    "largest message is 0": {"max_transfer": 0},
    "queue pair: Operation not supported": {"has_rc": False},
    "iWARP": {},
}


@pytest.mark.parametrize("reason", UNFIT)
async def test_an_unfit_device_is_passed_over_with_the_reason(sysfs, be, join, logs, reason):
    host = be(Host(sysfs))
    host.add_roce("odd", "10.0.0.1/24", **UNFIT[reason])
    if reason == "iWARP":
        (host.root / "odd/node_type").write_text("4: RNIC\n")
    near, far = await join(Config(**OR_TCP))
    await round_trip(near, far)
    assert near.transport == "tcp" and reason in near.declined["verbs"]
    assert [each["event"] for each in logs()] == ["falling back to TCP"]
    host.add_roce("plain", "10.0.1.1/24")
    near, _ = await join(Config(**OR_TCP))
    assert pairs(near) == twins(["plain"]) and reason in near.statistics().paths_declined["odd:1"]
    assert logs() == []


async def test_a_lone_path_may_wait_long_for_a_thread(sysfs, be, join, monkeypatch):
    """As when hundreds connect at once. It must not be taken for a dead path."""

    async def connect(channel, *arguments, connect=side_by_side.FrameChannel.connect):
        await anyio.sleep(0.6)
        await connect(channel, *arguments)

    be(Host(sysfs)).add_roce("mlx5_0", "10.0.0.1/24")
    monkeypatch.setattr(side_by_side, "patience", lambda *_: 0.5)
    monkeypatch.setattr(side_by_side.FrameChannel, "connect", connect)
    near, _ = await join(Config(**VERBS))
    assert pairs(near) == twins(cards(0)) and not near.statistics().paths_declined


@pytest.mark.parametrize(
    ("plan", "complaint"),
    [
        ({"test": ((0, 99),)}, "not offered"),
        ({"test": ((0, 0), (0, 0))}, "cannot exist"),
        ({"rails": ((0, 0),)}, "not passed its test"),
    ],
)
async def test_a_plan_that_makes_no_sense_is_refused(sysfs, be, join, monkeypatch, plan, complaint):
    async def lead(trial, undo):
        await trial._handshake.swap(side_by_side.Plan(**plan))
        await trial._handshake.receive(side_by_side.Ends)

    async def follow(trial, follow=side_by_side._Trial.follow):
        with pytest.raises(ProtocolError, match=complaint) as caught:
            await follow(trial)
        refusals.append(caught.type)
        raise caught.value

    be(gpu_host(sysfs))
    refusals = []
    monkeypatch.setattr(side_by_side._Trial, "lead", lead)
    monkeypatch.setattr(side_by_side._Trial, "follow", follow)
    with pytest.raises(aiordma.ConnectError):
        await join(Config(**VERBS))
    assert refusals
    await until(lambda: not strict_card.contexts)


# Which cards some memory uses.


async def test_gpus_whose_cards_do_not_meet_take_the_owners_rail(sysfs, be, called_by):
    be(gpu_host(sysfs))
    conn = await called_by(gpu_host(sysfs, 2))
    assert await write_to_peer(conn, GPU_5, GPU_2) == (twins(cards(2)), cards(2), cards(2))
    assert await write_to_peer(conn, GPU_5, 1, 4 * MIB) == (
        twins(cards(5)),
        cards(5),
        cards(4, 5, 6, 7),
    )


async def test_gpu_tensors_take_the_card_under_their_switch(sysfs, be, join, monkeypatch):
    import torch

    be(gpu_host(sysfs, routed=True))
    gpu = gpus.StandIn(monkeypatch, "dma-buf")
    near, far = await join(Config(**VERBS))
    source, destination = gpu.tensor(torch.arange(MIB)), gpu.tensor(torch.zeros(MIB, dtype=int))
    gpu.values(source)
    monkeypatch.setattr(place, "_pci_address", lambda index: GPU_2)
    async with far.expose(destination, "w") as grant:
        monkeypatch.setattr(place, "_pci_address", lambda index: GPU_5)
        await near.write(grant.remote, source)
    assert torch.equal(gpu.values(destination), torch.arange(MIB))
    assert carried(near) == {("mlx5_5", "mlx5_2"): 8 * MIB}


def test_gpus_that_share_a_switch_split_its_cards(sysfs, be):
    host = be(Host(sysfs))
    for n in (0, 1):
        host.add_gpu(n, switch=0)
        host.add_roce(f"mlx5_{n}", f"10.0.{n}.1/24", switch=0)
    host.add_gpu(4, switch=4)
    host.add_roce("mlx5_2", "10.0.2.1/24", switch=5)
    nearest = [
        topology.current().nearest([gpu_address(n)], sorted(cards(0, 1, 2))) for n in (0, 1, 4)
    ]
    assert nearest == [["mlx5_0"], ["mlx5_1"], ["mlx5_2"]]


@on_trio_too
async def test_host_memory_is_striped_over_its_nodes_cards(sysfs, be, join):
    be(gpu_host(sysfs))
    near, far = await join(Config(**VERBS))
    await stripes_over(near, far, 1, cards(4, 5, 6, 7))
    await (ahead := placed(4 * MIB, 0)).pin()
    assert pinned_on(ahead) == cards(0, 1, 2, 3)
    await write(near, far, small := placed(64 * KIB, 0), placed(64 * KIB, 0))
    assert len(pinned_on(small)) == 1 and pinned_on(small) < cards(0, 1, 2, 3)


async def test_pinning_before_any_connection_takes_the_same_cards(sysfs, be):
    be(gpu_host(sysfs))
    with placed(4 * MIB, 1) as on_node, placed(MIB, GPU_2) as on_gpu:
        await on_node.pin()
        await on_gpu.pin()
        assert (pinned_on(on_node), pinned_on(on_gpu)) == (cards(4, 5, 6, 7), cards(2))


def test_the_kernel_says_where_memory_is(sysfs, be, monkeypatch):
    be(Host(sysfs))
    monkeypatch.setattr(topology.current(), "node_of_cpu", dict.fromkeys(range(4096), 99))
    with aiordma.allocate(MIB) as memory:
        assert place.of_host_memory(memory._address, MIB) == {99}  # untouched, so this thread's
        memoryview(memory)[:] = noise(MIB)
        found = place.of_host_memory(memory._address, MIB)
        with open("/proc/self/numa_maps") as maps:
            line = next(line for line in maps if int(line.split()[0], 16) == memory._address)
    nodes = {int(word[1:].partition("=")[0]) for word in line.split() if word[0] == "N"}
    assert found <= nodes if place._nodes_of([id(line)]) else found == {99}


async def test_eight_processes_spread_over_the_cards(sysfs, be, called_by):
    be(gpu_host(sysfs))
    conns = await called_by(gpu_host(sysfs, 2), count=8)
    assert {conn.statistics().paths[0].peer_device for conn in conns} == FAST
    small = [(await write_to_peer(conn, 0, 0, KIB))[2] for conn in conns]
    assert Counter(card for (card,) in small) == dict.fromkeys(cards(0, 1, 2, 3), 2)


async def test_a_tight_limit_means_one_card_and_no_copies(sysfs, be, join, logs, monkeypatch):
    be(gpu_host(sysfs))
    monkeypatch.setattr(strict_card, "memlock_limit", 8 * MIB)
    buffers = placed(3 * MIB, 0), placed(3 * MIB, 1)
    for seed in range(3):
        near, far = await join(Config(**VERBS))
        await buffers[1].pin()
        await write(near, far, *buffers, seed)
        assert carried(near) == {("mlx5_0", "mlx5_0"): 3 * MIB}
    assert logs() == []


async def test_further_cards_get_only_half_of_a_larger_limit(sysfs, be, join, logs, monkeypatch):
    be(gpu_host(sysfs))
    monkeypatch.setattr(memlock, "_TIGHT", 0)
    monkeypatch.setattr(strict_card, "memlock_limit", 26 * MIB)
    near, far = await join(Config(**VERBS))
    buffers = [placed(4 * MIB, 0) for _ in range(4)]
    await write(near, far, buffers[1], buffers[0])
    await write(near, far, buffers[3], buffers[2])
    assert [len(pinned_on(buffer)) for buffer in buffers] == [3, 1, 1, 1]
    assert carried(near).total() == 8 * MIB and logs() == []


# Faults and changes.


@on_trio_too
async def test_dead_paths_are_tried_side_by_side_and_remembered(sysfs, be, join, monkeypatch):
    def connect(qp, *arguments, connect=strict_card.QP.connect):
        if qp.context.name not in dead:
            return connect(qp, *arguments)
        waiting.append(threading.get_ident())
        given_up.wait(60)  # it outlasts the handshake, which must not wait for it
        raise OSError(errno.ETIMEDOUT, "Connection timed out")

    host, dead, waiting, given_up = be(Host(sysfs)), cards(0, 1, 2), [], threading.Event()
    for n in range(5):
        host.add_card(f"mlx5_{n}", [(f"10.0.{n}.1", V2)], 400, network=f"rail {n}")
    monkeypatch.setattr(strict_card.QP, "connect", connect)
    try:
        async with background(join, Config(**VERBS)) as joined:
            with anyio.fail_after(20):
                await until(lambda: len(waiting) >= 6)  # so the loop runs, with all under way
            near, far = await joined()
        assert pairs(near) == twins(cards(3, 4)) and threading.get_ident() not in waiting
        waiting.clear()
        near, far = await join(Config(**VERBS))
        assert pairs(near) == twins(cards(3, 4)) and waiting == []
        assert all("failed lately" in why for why in near.statistics().paths_declined.values())
    finally:
        given_up.set()
    dead.clear()
    later = history.time.monotonic() + 31
    monkeypatch.setattr(history, "time", type("Clock", (), {"monotonic": lambda: later}))
    near, far = await join(Config(**VERBS))
    assert pairs(near) == twins(cards(*range(5)))
    await round_trip(near, far)


async def test_a_lone_dead_path_is_remembered_unless_it_is_the_only_way(
    sysfs, be, join, monkeypatch
):
    def connect(qp, *arguments):
        tries.append(qp)
        raise OSError(errno.ETIMEDOUT, "Connection timed out")

    be(Host(sysfs)).add_card("card", [("10.0.0.1", V2)], 400)
    tries = []
    with monkeypatch.context() as patches:
        patches.setattr(strict_card.QP, "connect", connect)
        assert (await join(Config(**OR_TCP)))[0].transport == "tcp" and tries
        tries.clear()
        near, _ = await join(Config(**OR_TCP))
        assert "failed lately" in near.declined["verbs"] and tries == []
    assert (await join(Config(**VERBS)))[0].transport == "verbs"


def stall_until_unplugged(monkeypatch, after):
    """Lanes stop at about that many bytes, so a transfer cannot end before the test's fault."""

    def send_next(qp, send_next=strict_card.QP._send_next):
        length = qp.unsent[0][1][4]
        if length > 4 * KIB and sum(sent) >= after and not strict_card.unplugged:
            return False
        if went := send_next(qp):
            sent.append(length)
        return went

    sent = []
    monkeypatch.setattr(strict_card.QP, "_send_next", send_next)


@on_trio_too
@pytest.mark.parametrize("lost", ["mlx5_5", "mlx5_2"], ids=["the writer's", "the owner's"])
async def test_a_transfer_moves_when_its_only_card_fails(sysfs, be, join, monkeypatch, lost):
    be(gpu_host(sysfs, routed=True))
    monkeypatch.setattr(strict_card, "PATIENCE", 1)
    near, far = await join(Config(**VERBS))
    source, destination = placed(6 * MIB, GPU_5), placed(6 * MIB, GPU_2)
    memoryview(source)[:] = noise(6 * MIB)
    stall_until_unplugged(monkeypatch, after=4 * MIB)
    async with far.expose(destination, "rw") as grant:
        async with background(near.write, grant.remote, source) as written:
            await until(lambda: carried(near))
            strict_card.unplugged.add(lost)
            assert await written() is None
        assert bytes(destination) == noise(6 * MIB)
        assert await near.read(grant.remote) == noise(6 * MIB)
    assert carried(near).total() == 12 * MIB  # so none of it was copied
    assert cards(5) < pinned_on(source) <= cards(4, 5, 6, 7)
    assert cards(2) < pinned_on(destination) <= cards(0, 1, 2, 3)


async def test_a_transfer_that_cannot_move_starts_again_in_frames(sysfs, be, join, monkeypatch):
    be(gpu_host(sysfs))
    near, far = await join(Config(**VERBS))
    number = (int(near.statistics().paths[0].device[-1]) + 1) % 8  # not the frames' card
    source, destination = (placed(6 * MIB, gpu_address(number)) for _ in range(2))
    memoryview(source)[:] = noise(6 * MIB)
    stall_until_unplugged(monkeypatch, after=4 * MIB)
    async with far.expose(destination, "w") as grant:
        async with background(near.write, grant.remote, source) as written:
            await until(lambda: carried(near))
            monkeypatch.setattr(strict_card, "memlock_limit", 0)
            strict_card.unplugged.add(f"mlx5_{number}")
            assert await written() is None
    assert bytes(destination) == noise(6 * MIB)
    assert 0 < carried(near).total() < 6 * MIB


async def test_revoking_ends_a_transfer_that_waits_for_a_new_key(sysfs, be, join, monkeypatch):
    def register(context, *arguments, register=strict_card.Context.register):
        asked.set()
        revoked.wait(60)
        return register(context, *arguments)

    be(gpu_host(sysfs))
    near, far = await join(Config(**VERBS))
    number = (int(near.statistics().paths[0].device[-1]) + 1) % 8
    source, destination = (placed(KIB, gpu_address(number)) for _ in range(2))
    grant = await far.expose(destination, "w")
    await near.write(grant.remote, source)
    asked, revoked = threading.Event(), threading.Event()
    monkeypatch.setattr(strict_card.Context, "register", register)
    strict_card.unplugged.add(f"mlx5_{number}")
    memoryview(source)[:] = noise(KIB)
    async with background(near.write, grant.remote, source) as written:
        await until(asked.is_set)
        await grant.revoke()
        revoked.set()
        assert isinstance(await written(), aiordma.AccessError)
    await until(lambda: not near._session.link.direct.lanes.stranded)
    assert bytes(destination) == bytes(KIB)


async def test_large_messages_leave_a_failed_card(sysfs, be, join, monkeypatch):
    async def send(seed):
        await near.queue("q", memoryview).send(noise(512 * KIB, seed))
        assert await far.queue("q", memoryview).recv() == noise(512 * KIB, seed)

    # Or a ring that has grown would take them whole.
    monkeypatch.setattr("aiordma._transports.verbs.link._LARGEST_WHOLE", 0)
    be(gpu_host(sysfs))
    near, far = await join(Config(**VERBS))
    lend_everything(near)
    await send(0)
    ((card, _),) = carried(far)
    strict_card.unplugged.add(card)
    for seed in (1, 2, 3):
        await send(seed)
    assert carried(far).total() >= 3 * 512 * KIB  # one may have gone in frames


@pytest.mark.parametrize("address", ["10.0.1.1", "10.0.1.9"], ids=["moved", "replaced"])
@pytest.mark.parametrize("changer", ["writer", "owner"])
async def test_lanes_and_connections_follow_the_gid_table(sysfs, be, join, logs, address, changer):
    host = be(Host(sysfs))
    for name in ("writer", "owner"):
        host.add_roce(name, f"10.0.1.{1 if name == changer else 2}/24", network="fast")
    configs = [Config(**VERBS, verbs=aiordma.VerbsConfig(devices=n)) for n in ("writer", "owner")]
    pair = await join(*configs)
    host.set_gids(changer, {2: None, 3: None, 4: (address, V1), 5: (address, V2)})
    for near, far in (pair, await join(*configs)):
        await write(near, far, placed(KIB, 0), placed(KIB, 0))
        changed, other = (near, far) if changer == "writer" else (far, near)
        path = changed.statistics().paths[0]
        assert (path.gid_index, path.address) == (5, address)
        assert other.statistics().paths[0].peer_address == address
        assert carried(near).total() == KIB and not near.statistics().lane_resets
    assert logs() == []


async def test_an_address_that_comes_later_is_noticed(sysfs, be, join):
    host = be(Host(sysfs))
    host.add_card("card", [("fe80::1", V1), ("fe80::1", V2)], 400, network="fast")
    assert (await join(Config(**VERBS)))[0].statistics().paths[0].address == "fe80::1"
    host.set_gids("card", {2: ("10.0.0.1", V1), 3: ("10.0.0.1", V2)})
    assert (await join(Config(**VERBS)))[0].statistics().paths[0].gid_index == 3


async def test_a_new_address_for_no_rail_ends_the_connection(sysfs, be, join, logs):
    be(Host(sysfs)).add_roce("card", "10.0.0.1/24")
    near, far = await join(Config(**VERBS))
    near._session.link.direct._tell_peer(msgspec.msgpack.encode(Readdress(1, bytes(16))))
    with pytest.raises(aiordma.BrokenError, match="path that does not exist"):
        await far.queue("q", bytes).recv()
    logs("error")


# Costs.


async def test_devices_and_topology_are_read_once(sysfs, be, join, monkeypatch):
    def read(path, read=real_sysfs.read):
        files.append(str(path).partition("/ports/1/")[2].partition("/")[0] or str(path))
        return read(path)

    be(gpu_host(sysfs))
    await join(Config(**VERBS))
    files, opened = [], set(strict_card.contexts)
    monkeypatch.setattr(real_sysfs, "read", read)
    await join(Config(**VERBS))
    # On each side, each port's state, its four addresses and the free entry after those.
    assert Counter(files) == {"state": 2 * 9, "gids": 2 * 9 * 5}
    assert strict_card.contexts == opened


async def test_completion_queues_take_turns_on_the_vectors(sysfs, be, join):
    be(Host(sysfs)).add_roce("card", "10.0.0.1/24")
    for _ in range(2):  # each end is too deep to share a queue
        await join(Config(**VERBS, verbs=aiordma.VerbsConfig(cq_depth=4096)))
    (context,) = (each for each in strict_card.contexts if each.name == "card" and each.cqs)
    assert sorted(cq.vector for cq in context.cqs) == [0, 1, 2, 3]


async def test_closing_and_cancelling_free_every_card(sysfs, be, join):
    async def connect_and_write():
        async with aiordma.listen(port=0, config=Config(**VERBS)) as listener:
            async with aiordma.connect("127.0.0.1", listener.port, config=Config(**VERBS)) as near:
                async with await listener.accept() as far:
                    await write(near, far, placed(4 * MIB, 0), placed(4 * MIB, 1))

    def is_free():
        gc.collect()  # a cancellation's traceback holds the buffers
        return strict_card.contexts <= before and open_fds() <= fds

    be(gpu_host(sysfs, routed=True))
    await join(Config(transports="tcp"))
    fds, before, at = open_fds(), set(strict_card.contexts), 2
    while await Interruption(at=at).run(connect_and_write) is CANCELLED:
        at += 1 + at // 3
    assert at > 20
    await until(is_free)


# On Soft-RoCE.


@pytest.fixture
def two_devices(monkeypatch):
    monkeypatch.delenv("AIORDMA_VERBS_DEVICES")


@pytest.mark.guest
@pytest.mark.device
async def test_software_devices_are_spares_and_not_stripes(two_devices, join):
    near, far = await join(Config(**VERBS))
    assert pairs(near) == twins(["rxe0", "rxe1"])
    await write(near, far, source := placed(2 * MIB, 0), placed(2 * MIB, 0))
    assert pinned_on(source) == {"rxe0"} and carried(near).total() == 2 * MIB
    context = near._session.link._rails[0].device.context
    assert context.vectors == os.cpu_count()


@pytest.mark.guest
@pytest.mark.device
async def test_real_lanes_follow_an_address_and_then_leave_its_card(two_devices, join, monkeypatch):
    def ip_addr(*words):
        subprocess.run(["ip", "addr", *words, "dev", "spare"], check=True)

    async def gid_table_has(address, wanted=True):
        def addresses():
            return {gid.address for gid in real_sysfs.ports("rxe1")[0].gids}

        with anyio.fail_after(20):
            await until(lambda: (address in addresses()) == wanted)

    # As if they were cards, each on a NUMA node of its own.
    layout = topology.current()
    monkeypatch.setattr(layout, "software", set())
    monkeypatch.setattr(layout, "cards", {f"rxe{n}": topology.Slot((), n) for n in (0, 1)})
    monkeypatch.setattr("aiordma._rdma.inventory.Inventory.rate", lambda *_: 100)
    config = Config(**VERBS, verbs=aiordma.VerbsConfig(timeout=14))
    # Connections take turns at the cards, so one of these has its frames on the one that stays.
    both = [await join(config) for _ in range(2)]
    ((near, far),) = (ends for ends in both if ends[0].statistics().paths[0].device == "rxe0")
    source, destination = placed(256 * KIB, 1), placed(256 * KIB, 1)
    try:
        ip_addr("add", "203.0.113.1/24")
        await gid_table_has("203.0.113.1")
        ip_addr("del", "198.51.100.1/24")
        await gid_table_has("198.51.100.1", False)
        await write(near, far, source, destination)
        assert carried(near) == {("rxe1", "rxe1"): 256 * KIB}
        assert "203.0.113.1" in {path.address for path in near.statistics().paths}
        ip_addr("del", "203.0.113.1/24")
        await gid_table_has("203.0.113.1", False)
        await write(near, far, source, destination, seed=2)
        assert carried(near)["rxe0", "rxe0"] == 256 * KIB
    finally:
        ip_addr("flush", "to", "203.0.113.0/24")
        ip_addr("replace", "198.51.100.1/24")
