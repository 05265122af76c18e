"""What is particular to verbs: choosing a path, work requests, pinning and lanes."""

import subprocess
import time

import anyio
import pytest

import aiordma
from aiordma import Config, VerbsConfig
from aiordma._base.raw import start_of
from aiordma._rdma import sysfs as real_sysfs
from aiordma._rdma.regions import Pinned

from ..support import strict_card
from ..support.fabric import V1, V2, add_device
from ..support.helpers import (
    KIB,
    LARGE,
    MIB,
    background,
    filled,
    lend_everything,
    noise,
    round_trip,
    until,
)

pytestmark = pytest.mark.anyio
on_verbs = pytest.mark.transports("strict", "verbs")


def verbs(connect_timeout=None, **settings):
    timeout = {"connect_timeout": connect_timeout} if connect_timeout else {}
    return Config(transports="verbs", verbs=VerbsConfig(**settings), **timeout)


async def move_64_kib_each_way(near, far):
    for sender, receiver in ((near, far), (far, near)):
        await sender.queue("q", bytes).send(noise(64 * KIB))
        assert await receiver.queue("q", bytes).recv() == noise(64 * KIB)
        async with receiver.expose(noise(64 * KIB), "r") as grant:
            assert await sender.read(grant.remote) == noise(64 * KIB)


@pytest.mark.parametrize(
    ("tables", "indexes"),
    [
        ([[("fe80::1", V1), ("fe80::1", V2), ("10.0.0.1", V1), ("10.0.0.1", V2)]] * 2, [3, 3]),
        ([[("fe80::1", V2), ("fd00::1", V1), ("fd00::1", V2)]] * 2, [2, 2]),
        ([[None, ("::", V2), ("10.0.0.1", V2)], [("10.0.0.2", V2)]], [2, 0]),
        ([[("fe80::1", V2), *[None] * 99, ("10.0.0.1", V2)]] * 2, [100, 100]),
        ([[("10.0.0.1", V2), ("127.0.0.1", V2)]] * 2, [1, 1]),
        ([[("10.0.0.1", V2), ("fd00::1", V2)], [("fd00::2", V2), ("fe80::2", V2)]], [1, 0]),
        ([[("fe80::1", V1), ("fe80::1", V2)]] * 2, [1, 1]),
    ],
)
async def test_the_routable_roce_v2_gid_is_chosen(sysfs, join, tables, indexes):
    for name, table in zip("ab", tables, strict=True):
        add_device(sysfs, name, table)
    pair = await join(verbs(devices="a"), verbs(devices="b"))
    assert [conn.statistics().paths[0].gid_index for conn in pair] == indexes


async def test_infiniband_goes_by_lid_and_never_pairs_with_roce(sysfs, join):
    add_device(sysfs, "ib", [("fe80::1", V1)], link_layer="InfiniBand", lid=7)
    add_device(sysfs, "roce")
    near, _ = await join(verbs(devices="ib"))
    assert near.statistics().paths[0].peer_address == "LID 7"
    with pytest.raises(aiordma.ConnectError, match=r"InfiniBand.*RoCE"):
        await join(verbs(devices="ib"), verbs(devices="roce"))


async def test_infiniband_uses_a_global_route_where_it_must(sysfs, join, monkeypatch):
    def needs_one(qp, route, *rest, connect=strict_card.QP.connect):
        if route.gid_index is None:
            raise OSError(22, "Invalid argument")
        connect(qp, route, *rest)

    add_device(sysfs, "ib", [("fe80::1", V1)], link_layer="InfiniBand", lid=7)
    near, _ = await join(verbs(gid_index=0), verbs())
    assert near.statistics().paths[0].peer_address == "fe80::1"
    monkeypatch.setattr(strict_card.QP, "connect", needs_one)
    near, _ = await join(verbs())
    assert near.statistics().paths[0].peer_address == "fe80::1"


async def test_both_sides_use_the_smaller_mtu(sysfs, join):
    add_device(sysfs, "a")
    add_device(sysfs, "b")
    strict_card.mtus["b"] = 1024
    pair = await join(verbs(devices="a"), verbs(devices="b"))
    assert [conn.statistics().paths[0].mtu for conn in pair] == [1024, 1024]
    await move_64_kib_each_way(*pair)


async def test_the_first_port_that_reaches_the_peer_is_used(sysfs, join):
    add_device(sysfs, "a", state="1: DOWN")
    add_device(sysfs, "b", [("10.0.1.1", V2)])
    add_device(sysfs, "c", [("10.0.2.1", V2)])
    strict_card.unplugged.add("b")
    near, far = await join(verbs(connect_timeout=3))
    statistics = near.statistics()
    assert [path.device for path in statistics.paths] == ["c"]
    assert statistics.paths_declined.pop("a:1") == "the port is DOWN"
    assert "did not arrive" in statistics.paths_declined["b:1 (10.0.1.1) to b:1 (10.0.1.1)"]
    await move_64_kib_each_way(near, far)


@on_verbs
async def test_a_setting_that_matches_nothing_is_named(transport, join):
    for settings, cause in [
        ({"devices": "mlx9"}, "mlx9: no such device"),
        ({"port": 9}, "it has no port 9"),
        ({"gid_index": 99}, "no GID at index 99"),
    ]:
        with pytest.raises(aiordma.ConnectError, match=cause):
            await join(verbs(), verbs(**settings))


@on_verbs
async def test_every_setting_reaches_the_queue_pair(transport, join):
    chosen = {"port": 1, "gid_index": 1, "mtu": 512, "lanes": 3, "cq_depth": 128}
    passed = {"service_level": 1, "traffic_class": 32, "hop_limit": 9, "pkey_index": 0}
    config = verbs(**chosen, **passed, timeout=19, retry_count=5, max_rd_atomic=2)
    near, far = await join(config, verbs())
    await move_64_kib_each_way(near, far)
    for n in range(300):
        await far.queue("many", int).send(n)
    assert [await near.queue("many", int).recv() for _ in range(300)] == list(range(300))
    statistics, qp = near.statistics(), near._session.link._channel.queue_pair.qp
    assert (statistics.lanes, statistics.paths[0].gid_index) == (3, 1)
    expected = {"path_mtu": 2, "timeout": 19, "retry_cnt": 5, "max_rd_atomic": 2}
    if statistics.binding == "pyverbs":
        found = qp._raw.query(0x1FFFFF)[0]
        assert {name: getattr(found, name) for name in expected} == expected
        assert found.ah_attr.traffic_class == 32  # on RoCE the kernel replaces the hop limit
    elif statistics.binding == "ibverbs":
        found = qp.query(0x1FFFFF)
        assert {name: found[name] for name in expected} == expected
        assert found["ah_attr"]["grh"]["traffic_class"] == 32
    else:
        assert (qp.route.mtu, qp.route.timeout, qp.route.max_rd_atomic) == (512, 19, 2)
        assert qp.route.global_fields() == {"sgid_index": 1, "hop_limit": 9, "traffic_class": 32}
        assert qp.route.address_fields()["sl"] == 1


@pytest.mark.guest
@pytest.mark.device
async def test_the_two_bindings_talk_to_each_other(join):
    pair = await join(verbs(binding="pyverbs"), verbs(binding="ibverbs"))
    assert [conn.statistics().binding for conn in pair] == ["pyverbs", "ibverbs"]
    await move_64_kib_each_way(*pair)


@on_verbs
async def test_one_work_request_for_a_message_or_a_batch(pair):
    out, back = (conn.queue("q", bytes) for conn in pair)
    await round_trip(*pair)
    before = pair[0].statistics().work_requests
    for _ in range(200):
        await out.send(bytes(64))
        await back.send(await back.recv())
        await out.recv()
    await out.send_many([bytes(64)] * 100)
    assert pair[0].statistics().work_requests - before == 201
    assert pair[0].statistics().pinned_bytes <= 256 * KIB


@on_verbs
async def test_senders_that_were_waiting_go_as_one_work_request(make_pair):
    pair = await make_pair(queue_bytes=8 * KIB)
    out, back = (conn.queue("q", bytes) for conn in pair)
    await out.send(bytes(8 * KIB))
    async with background(out.send, b"a"), background(out.send, b"b"), background(out.send, b"c"):
        await round_trip(*pair)
        before = pair[0].statistics().work_requests
        assert {await back.recv() for _ in range(4)} == {bytes(8 * KIB), b"a", b"b", b"c"}
    assert pair[0].statistics().work_requests - before == 1


@on_verbs
async def test_a_large_message_goes_straight_from_a_buffer_that_is_pinned_once(
    make_pair, monkeypatch
):
    def recording(region, device, address, *rest, pin=Pinned.__init__, **options):
        addresses.append(address)
        pin(region, device, address, *rest, **options)

    source, addresses = filled(noise(LARGE)), []
    monkeypatch.setattr(Pinned, "__init__", recording)
    for near, far in (await make_pair(), await make_pair()):
        back = far.queue("q", memoryview)
        await lend_everything(near).queue("q", memoryview).send(memoryview(source)[1:])
        assert bytes(await back.recv()) == noise(LARGE)[1:]
        assert far.statistics().paths[0].transferred_bytes == LARGE - 1
    start = start_of(memoryview(source))
    assert sum(start <= address < start + LARGE for address in addresses) == 1


@on_verbs
async def test_a_bad_key_resets_a_lane_and_spares_the_rest(transport, join):
    near, far = await join(verbs(lanes=1))
    good, bad = aiordma.allocate(LARGE), aiordma.allocate(KIB)
    remotes = [(await far.expose(buffer, "w")).remote for buffer in (good, bad)]
    await near.write(remotes[0], b"opens the lanes")
    bad._pins.unpin()
    async with background(near.write, remotes[1], b"x") as guilty:
        await near.write(remotes[0], noise(LARGE))
        assert isinstance(await guilty(), aiordma.TransferError)
    assert bytes(good) == noise(LARGE)
    assert near.statistics().lane_resets == 1
    await round_trip(near, far)


@on_verbs
async def test_a_failure_of_the_path_alone_shows_on_the_next_send(transport, join):
    near, far = await join(verbs(timeout=12))
    far._session.link._channel.pipe.hold()
    far._session.link._channel.queue_pair.qp.fail()
    await near.queue("q", bytes).send(b"into the void")
    with pytest.raises(aiordma.BrokenError, match="RDMA path failed"):
        await near.queue("q", bytes).recv()


@pytest.mark.transports("strict")
async def test_work_held_in_the_card_cannot_land_after_revoke(pair):
    near, far = pair
    page = aiordma.allocate(KIB)
    grant = await far.expose(page, "w")
    await near.write(grant.remote, b"first")
    strict_card.held.set()
    async with background(near.write, grant.remote, b"late!") as writing:
        await until(lambda: near.statistics().transfers)
        await grant.revoke()
        strict_card.held.clear()
        assert isinstance(await writing(), aiordma.AccessError)
    await round_trip(near, far)
    assert bytes(page)[:5] == b"first"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_lane_holds_little_unless_the_loop_is_late_to_refill_it(sysfs, join):
    def in_flight():
        with strict_card.device._lock:
            return sum(work[4] for _, work, _ in queue_pair.qp.unsent + queue_pair.qp.unanswered)

    async def be_late(seconds):
        while in_flight():
            time.sleep(0.001)
        time.sleep(seconds)
        near._session.link.poll()
        await anyio.lowlevel.checkpoint()

    async def write_for_ever():
        while True:
            await near.write(remote, source)

    add_device(sysfs, "slow")
    (sysfs / "slow/ports/1/rate").write_text("1 Gb/sec")
    near, far = await join(verbs(lanes=1))
    source, remote = aiordma.allocate(16 * MIB), (await far.expose(bytearray(16 * MIB), "w")).remote
    await near.write(remote, memoryview(source)[:1])
    ((lane, queue_pair),) = near._session.link._lanes._queue_pairs.items()
    strict_card.held.set()
    async with background(write_for_ever):
        await until(in_flight)
        assert in_flight() == 256 * KIB
        strict_card.held.clear()
        with anyio.fail_after(60):
            while lane.allowed_bytes <= 256 * KIB:
                await be_late(0)
            while lane.allowed_bytes > 256 * KIB:  # it cannot tell this from a link that is slow
                await be_late(0.4)


@pytest.mark.transports("strict")
async def test_memory_above_the_largest_region_is_refused_and_copied(pair, logs):
    near, far = pair
    seam = strict_card.MAX_REGION
    buffer = aiordma.allocate(seam + MIB)
    with pytest.raises(aiordma.RegistrationError, match="largest region is 96 MiB"):
        await buffer.pin()
    for _ in range(2):
        async with far.expose(buffer, "w") as grant:
            await near.write(grant.remote[seam - 4 :], b"the seam")
    assert memoryview(buffer)[seam - 4 : seam + 4] == b"the seam"
    assert len(logs()) == 1


async def _stripe_then_fail(pair, fail_second_device):
    near, far = pair
    destination = aiordma.allocate(8 * MIB)
    remote = (await far.expose(destination, "w")).remote
    await near.write(remote, b"opens the lanes")
    await round_trip(near, far)
    await near.write(remote, noise(8 * MIB, 1))
    assert bytes(destination) == noise(8 * MIB, 1)
    assert all(path.transferred_bytes >= MIB for path in near.statistics().paths)
    assert len(near.statistics().paths) == 2
    async with background(near.write, remote, noise(8 * MIB, 2)) as writing:
        await until(lambda: near.statistics().transfers)
        fail_second_device()
        assert await writing() is None
    assert bytes(destination) == noise(8 * MIB, 2)
    await near.write(remote, noise(8 * MIB, 3))
    assert bytes(destination) == noise(8 * MIB, 3)
    assert near.statistics().lane_resets


async def test_striping_goes_on_when_a_card_is_unplugged(sysfs, join, monkeypatch):
    monkeypatch.setattr(strict_card, "PATIENCE_IF_UNPLUGGED", 0.2)
    add_device(sysfs, "a", [("10.0.1.1", V2)])
    add_device(sysfs, "b", [("10.0.2.1", V2)])
    await _stripe_then_fail(
        await join(verbs(devices="a,b")), lambda: strict_card.unplugged.add("b")
    )


@pytest.mark.guest
@pytest.mark.device
async def test_striping_goes_on_when_a_device_loses_its_address(join):
    def ip_addr(change):
        subprocess.run(["ip", "addr", change, "198.51.100.1/24", "dev", "spare"], check=True)

    pair = await join(verbs(devices="rxe0,rxe1"))
    try:
        await _stripe_then_fail(pair, lambda: ip_addr("del"))
    finally:
        ip_addr("replace")


@pytest.mark.device
def test_devices_describes_a_real_device():
    device = next(d for d in aiordma.devices() if d.ports[0].state == "ACTIVE")
    assert device.bus in ("PCI", "Thunderbolt", "virtual")
    assert device.max_region >= MIB
    assert device.ports[0].mtu in (256, 512, 1024, 2048, 4096)
    assert device.ports[0].gids and device.ports[0].rate > 0


def test_devices_reads_sysfs(sysfs):
    assert aiordma.devices() == []
    add_device(sysfs, "card", [None, ("10.0.0.1", V2)])
    (device,) = aiordma.devices()
    assert (device.name, device.bus, device.max_region) == ("card", "virtual", 96 * MIB)
    assert device.ports == (
        real_sysfs.Port(
            1, "ACTIVE", "Ethernet", 100, 0, (real_sysfs.Gid(1, "10.0.0.1", V2, ""),), 4096
        ),
    )
    (sysfs / "card/device").mkdir()
    assert aiordma.devices()[0].bus == "PCI"
    (sysfs / "card/device/removable").write_text("removable\n")
    assert aiordma.devices()[0].bus == "Thunderbolt"
