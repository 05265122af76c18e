"""Grants, reads, writes and revoking."""

import gc
import mmap
import random

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import RemoteBuffer

from ..support.helpers import (
    KIB,
    LARGE,
    MIB,
    background,
    filled,
    noise,
    round_trip,
    scaled,
    until,
)

pytestmark = pytest.mark.anyio

MEMORIES = {
    "allocated": aiordma.allocate,
    "view": lambda size: np.frombuffer(aiordma.allocate(size + 100), "u1")[77 : 77 + size],
    "registered": lambda size: aiordma.register(np.zeros(size, "u1")),
    "plain": bytearray,
}


@pytest.fixture(params=MEMORIES)
def memory(request):
    return MEMORIES[request.param]


async def test_write_and_read(pair, memory):
    near, far = pair
    exposed, into = memory(LARGE), memory(LARGE)
    async with far.expose(exposed, "rw") as grant:
        await far.queue("offers", RemoteBuffer).send(grant.remote)
        remote = await near.queue("offers", RemoteBuffer).recv()
        assert (len(remote), remote.connection_id) == (LARGE, near.id)
        await near.write(remote, noise(LARGE))
        assert bytes(exposed) == noise(LARGE)
        await near.write(remote[10:][5:100], b"short", notify=2**32 - 1)
        assert await grant.notified() == 2**32 - 1
        assert await near.read(remote, into) is into
        assert bytes(into) == noise(LARGE)[:15] + b"short" + noise(LARGE)[20:]
        assert await near.read(remote[-3:]) == noise(LARGE)[-3:]
    assert near.statistics().bytes_written == LARGE + 5


async def test_empty_memory(pair):
    near, far = pair
    async with far.expose(aiordma.allocate(0), "rw") as grant:
        await near.write(grant.remote, b"", notify=0)
        await near.write_pages(grant.remote, b"", [], 4096, notify=1)
        assert [await grant.notified(), await grant.notified()] == [0, 1]
        assert await near.read(grant.remote) == b""


async def test_pages(pair, memory):
    near, far = pair
    count, size = scaled(3000), 512
    shuffle = random.Random(1).sample
    pages = list(zip(shuffle(range(count), count), shuffle(range(2 * count), count), strict=True))
    source = np.frombuffer(noise(count * size), "u1").reshape(count, size)
    expected = np.zeros((2 * count + 1, size), "u1")
    for here, there in pages:
        expected[there + 1] = source[here]
    exposed = memory(expected.size)
    async with far.expose(exposed, "rw") as grant:
        await near.write_pages(grant.remote[size:], source, pages, size, notify=9)
        assert await grant.notified() == 9
        assert bytes(exposed) == expected.tobytes()
        into = np.zeros_like(source)
        await near.read_pages(grant.remote[size:], into, np.array(pages), size)
        assert (into == source).all()


@pytest.mark.transports("shm")
@pytest.mark.parametrize("dtype", ["i4", "i8"])
async def test_an_array_of_pages_is_checked_before_a_byte_moves(pair, dtype):
    near, far = pair
    async with far.expose(exposed := bytearray(b"......"), "w") as grant:
        for page, cause in [((2, 0), "local page 2"), ((0, -1), "remote page -1")]:
            with pytest.raises(ValueError, match=f"{cause} is out of range"):
                await near.write_pages(grant.remote, b"abcd", np.array([(0, 0), page], dtype), 2)
        await near.write_pages(grant.remote, b"abcd", np.array([(1, 1), (0, 2)], dtype), 2)
    assert exposed == b"..cdab"


async def test_transfers_run_side_by_side_in_both_directions(pair):
    size, count = 5 * KIB, 80
    buffers = [aiordma.allocate(size * count), bytearray(size * count)]
    grants = [await conn.expose(buffer, "rw") for conn, buffer in zip(pair, buffers, strict=True)]

    async def there_and_back(conn, remote, n):
        await conn.write(remote[n * size :], noise(size, n))
        assert await conn.read(remote[n * size : (n + 1) * size]) == noise(size, n)

    async with anyio.create_task_group() as tasks:
        for n in range(count):
            tasks.start_soon(there_and_back, pair[0], grants[1].remote, n)
            tasks.start_soon(there_and_back, pair[1], grants[0].remote, n)
    assert bytes(buffers[0]) == buffers[1] == b"".join(noise(size, n) for n in range(count))


async def test_bad_descriptors_move_nothing_and_the_connection_goes_on(make_pair):
    near, far = await make_pair()
    _, unrelated = await make_pair()
    buffer = filled(noise(KIB))
    good = (await far.expose(buffer, "rw")).remote
    revoked = await far.expose(buffer, "rw")
    await revoked.revoke()
    await round_trip(near, far)

    def altered(index, text):
        fields = str(good).split(".")
        fields[index] = text
        return RemoteBuffer.parse(".".join(fields))

    for remote, cause in [
        (revoked.remote, "revoked"),
        ((await unrelated.expose(buffer, "rw")).remote, "another connection"),
        (altered(2, "999"), "never granted"),
        (altered(3, "0" * 32), "never granted"),
        (altered(4, "1"), "ends past the 1024 bytes"),
    ]:
        with pytest.raises(aiordma.AccessError, match=cause):
            await near.write(remote, b"x")
        with pytest.raises(aiordma.AccessError, match=cause):
            await near.read(remote)
    with pytest.raises(aiordma.AccessError, match="does not allow writing"):
        await near.write((await far.expose(buffer, "r")).remote, b"x")
    with pytest.raises(aiordma.AccessError, match="does not allow reading"):
        await near.read((await far.expose(buffer, "w")).remote)
    with pytest.raises(aiordma.AccessError, match="source has 3 bytes"):
        await near.write(good[:2], b"xxx")
    assert await near.read(good) == noise(KIB)


async def test_a_descriptor_is_stale_after_its_owner_restarts_on_the_same_port(configure, port):
    remotes = []
    for _ in range(2):
        async with aiordma.listen(port=port, config=configure()) as listener:
            async with aiordma.connect("127.0.0.1", port, config=configure()) as conn:
                owner, buffer = await listener.accept(), aiordma.allocate(KIB)
                remotes.append((await owner.expose(buffer, "w")).remote)
                if len(remotes) == 2:
                    with pytest.raises(aiordma.AccessError):
                        await conn.write(remotes[0], b"stale")
            await owner.aclose()
            assert bytes(buffer) == bytes(KIB)


async def test_unusable_local_memory_is_refused_before_anything_moves(pair):
    near, far = pair
    buffer = aiordma.allocate(4 * KIB)
    remote = (await far.expose(buffer, "rw")).remote
    ones = b"\x01" * 2 * KIB
    for call, cause in [
        (lambda: far.expose(b"constant", "w"), "read-only"),
        (lambda: far.expose(np.zeros((4, 4)).T, "r"), "not contiguous"),
        (lambda: far.expose(np.array([None]), "r"), "pointers"),
        (lambda: near.read(remote[:1], b"x"), "read-only"),
        (lambda: near.read(remote, bytearray(1)), "`into` has 1 bytes"),
        (lambda: near.write(remote, memoryview(ones)[::2]), "not contiguous"),
        (lambda: near.write_pages(remote, ones, [(0, 0), (2, 1)], KIB), "local page 2"),
        (lambda: near.write_pages(remote, ones, [(0, 0), (1, 4)], KIB), "remote page 4"),
        (lambda: near.write_pages(remote, ones, [(0, 0), (-1, 1)], KIB), "local page -1"),
        (lambda: near.write_pages(remote, ones, [(0, 2**70)], KIB), "remote page"),
        (lambda: near.write_pages(remote, ones, [(0, 0)], 0), "page_size"),
        (lambda: near.write(remote, ones, notify=2**32), "notify"),
        (lambda: far.expose(buffer, "x"), "access must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await call()
    await round_trip(near, far)
    assert bytes(buffer) == bytes(4 * KIB)


async def test_overlapping_grants_are_revoked_alone(pair):
    near, far = pair
    buffer = aiordma.allocate(KIB)
    whole, part = await far.expose(buffer, "w"), await far.expose(memoryview(buffer)[100:], "w")
    await near.write(whole.remote, b"a")
    async with background(whole.notified) as waiting:
        await whole.revoke()
        await whole.revoke()
        assert isinstance(await waiting(), aiordma.ClosedError)
    with pytest.raises(aiordma.AccessError):
        await near.write(whole.remote, b"b")
    await near.write(part.remote, b"c")
    assert bytes(buffer)[:101] == b"a" + bytes(99) + b"c"


@pytest.mark.parametrize("kind", ["read", "write"])
async def test_revoking_ends_a_running_transfer_and_spares_the_others(pair, memory, kind):
    near, far = pair
    doomed, kept = memory(2 * LARGE), memory(LARGE)
    grant, other = await far.expose(doomed, "rw"), await far.expose(kept, "w")
    await near.write(other.remote, b"opens the lanes")
    local = bytearray(2 * LARGE) if kind == "read" else b"x" * (2 * LARGE)
    async with (
        background(getattr(near, kind), grant.remote, local) as moving,
        background(near.write, other.remote, noise(LARGE)) as innocent,
    ):
        await until(lambda: near.statistics().transfers)
        await grant.revoke()
        memoryview(doomed)[:] = b"n" * len(doomed)
        outcome = await moving()
        assert isinstance(outcome, aiordma.AccessError) or outcome in (None, local)
        assert await innocent() is None
    assert b"n" not in local
    assert bytes(doomed) == b"n" * len(doomed)
    assert bytes(kept) == noise(LARGE)


async def test_unread_notifications_hold_up_the_writer(pair):
    near, far = pair
    grant = await far.expose(aiordma.allocate(1), "w")

    async def notify():
        for tag in range(1100):
            await near.write(grant.remote, b"", notify=tag)

    async with background(notify) as notifying:
        await until(lambda: len(grant._tags) == 1024)
        await round_trip(near, far)
        assert not notifying.done()
        assert [await grant.notified() for _ in range(1100)] == list(range(1100))


async def test_reused_addresses_always_show_the_current_memory(pair):
    near, far = pair
    sizes = random.Random(2)
    for n in range(scaled(120)):
        data = noise(sizes.choice([1, 4096, 70_000, 200_000]) + sizes.randrange(50), n)
        array = np.frombuffer(filled(data), "u1") if n % 2 else np.frombuffer(data, "u1").copy()
        async with far.expose(array, "r") as grant:
            assert bytes(await near.read(grant.remote)) == data
        del array


async def test_a_read_only_mapping_can_be_a_source_and_be_exposed(pair, tmp_path):
    near, far = pair
    (tmp_path / "file").write_bytes(noise(300 * KIB))
    with open(tmp_path / "file", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    async with far.expose(mapped, "r") as grant:
        assert bytes(await near.read(grant.remote)) == noise(300 * KIB)
    async with far.expose(buffer := aiordma.allocate(300 * KIB), "w") as grant:
        await near.write(grant.remote, mapped)
    assert bytes(buffer) == noise(300 * KIB)
    await near.queue("q", bytes).send(mapped)
    assert await far.queue("q", bytes).recv() == noise(300 * KIB)
    mapped.close()


@pytest.mark.transports("shm", "tcp")
async def test_offsets_are_64_bit(pair):
    near, far = pair
    buffer = aiordma.allocate(5 << 30)  # only the touched pages take memory
    async with far.expose(buffer, "rw") as grant:
        await near.write(grant.remote[(4 << 30) + 1 :], b"far out")
        await near.read_pages(grant.remote, buffer, [((9 << 29) // 8, (4 << 30) // 8)], 8)
    assert memoryview(buffer)[9 << 29 :][:8] == b"\0far out"


async def test_a_buffer_cannot_be_closed_while_in_use(pair):
    buffer = aiordma.allocate(KIB)
    await buffer.pin()
    assert (len(buffer), buffer.device, buffer._address % mmap.PAGESIZE) == (KIB, "cpu", 0)
    async with pair[0].expose(buffer, "r"):
        with pytest.raises(BufferError, match="1 grants"):
            buffer.close()
    with memoryview(buffer), pytest.raises(aiordma.Error, match="1 views"):
        buffer.close()
    buffer.close()
    buffer.close()
    with pytest.raises(aiordma.ClosedError):
        await pair[0].expose(buffer, "r")
    with pytest.raises(ValueError, match="closed"):
        memoryview(buffer)


@pytest.mark.transports("shm")
async def test_the_peer_lets_go_of_a_buffer_that_its_owner_dropped(pair):
    near, far = pair
    async with far.expose(aiordma.allocate(MIB), "w") as grant:
        await near.write(grant.remote, b"x")
        assert len(near._session.link.direct._mappings._mapped) == 1
    del grant
    gc.collect()
    await until(lambda: not near._session.link.direct._mappings._mapped)
