"""Memory in several parts: wherever a call takes memory, it takes a list too."""

import itertools
import random
from functools import partial

import numpy as np
import pytest

import aiordma
from aiordma import AccessError, MessageError
from aiordma._protocol import frames, prefaces
from aiordma._remote_memory.serving import FrameServer

from ..support import gpus
from ..support.helpers import (
    KIB,
    MIB,
    SLOW,
    background,
    cancellers,
    filled,
    noise,
    round_trip,
    until,
)

pytestmark = pytest.mark.anyio


def joined(parts):
    return b"".join(map(bytes, parts))


def fill(parts, data):
    for part in parts:
        memoryview(part)[:], data = data[: len(part)], data[len(part) :]
    return parts


def cuts(rng, size):
    """Ranges that cover `size`, some of them empty."""
    points = [rng.choice([0, *[rng.randint(0, size)] * 5]) for _ in range(rng.randrange(7))]
    return list(itertools.pairwise(sorted([0, size, *points, *points[:1]])))


def parts_holding(rng, data):
    """`data` in parts of every kind: neighbours in one allocation, in either order, or apart."""
    size = len(data)
    slab, array = memoryview(aiordma.allocate(size)), np.zeros(size, "u1")
    shareable = [
        lambda start, end: slab[start:end],
        lambda start, end: aiordma.allocate(end - start),
    ]
    private = [
        lambda start, end: array[size - end : size - start],
        lambda start, end: bytearray(end - start),
        lambda start, end: aiordma.register(bytearray(end - start)),
    ]
    makers = rng.choice([shareable, shareable + private])  # shm is direct only for the first
    return fill([rng.choice(makers)(*each) for each in cuts(rng, size)], data)


def given_as(rng, parts):
    return rng.choice(
        [list, tuple, aiordma.register, lambda p: [aiordma.register(p[:2]), *p[2:]]],
    )(parts)


async def test_transfers_in_parts_match_plain_bytes(pair):
    (near, far), rng = pair, random.Random(0)
    for step in range(8 if SLOW else 32):
        size = rng.choice([50, 5000, 5000, 150_000])
        models = [bytearray(noise(size, step * 3 + n)) for n in range(rng.choice([1, 2]))]
        owned = [parts_holding(rng, model) for model in models]
        grants = [await far.expose(given_as(rng, parts), "rw") for parts in owned]
        # Disjoint ranges of the grants in any order, and where each of their bytes lies.
        ranges = [(n, *each) for n in range(len(models)) for each in cuts(rng, size)]
        ranges = rng.sample(ranges, len(ranges) - rng.randrange(2) * (len(ranges) > 1))
        remote = [grants[n].remote[start:end] for n, start, end in ranges]
        there = bytearray().join(models[n][start:end] for n, start, end in ranges)
        write, paged = step & 1, step & 2
        here = bytearray(noise(len(there) + (0 if write else rng.randrange(9)), step * 3 + 2))
        parts = parts_holding(rng, here)
        tag = step if len({n for n, _, _ in ranges}) == 1 else None
        if paged:
            page = rng.randint(size // 40, size // 4)
            numbers = range(len(there) // page)
            count = len(numbers) * 3 // 4
            pages = list(zip(rng.sample(numbers, count), rng.sample(numbers, count), strict=True))
            call = partial(near.write_pages if write else near.read_pages, pages=pages)
            await call(remote, given_as(rng, parts), page_size=page, notify=tag)
        else:
            page, pages = len(there), [(0, 0)]
            await (near.write if write else near.read)(remote, given_as(rng, parts), notify=tag)
        for pair_of_pages in pages:
            ours, theirs = (slice(n * page, (n + 1) * page) for n in pair_of_pages)
            if write:
                there[theirs] = here[ours]
            else:
                here[ours] = there[theirs]
        for n, start, end in ranges:
            models[n][start:end], there = there[: end - start], there[end - start :]
        if tag is not None:
            assert await grants[ranges[0][0]].notified() == tag
        assert joined(parts) == here, step
        assert list(map(joined, owned)) == models, step
        for grant in grants:
            await grant.revoke()


async def test_empty_parts_and_lists(pair):
    near, far = pair
    for tag, nothing in enumerate(([], [bytearray(), np.zeros((0, 3))], aiordma.register([]))):
        async with far.expose(nothing, "rw") as grant:
            assert len(grant.remote) == 0
            await near.write([grant.remote] * 2, nothing, notify=tag)
            assert await near.read_pages(grant.remote, nothing, [], 8, notify=9) is nothing
            assert [await grant.notified(), await grant.notified()] == [tag, 9]
        await near.write([], nothing)
        assert await near.read([]) == b""
        await near.queue("q", bytes).send(nothing)
        assert await far.queue("q", bytes).recv() == b""
    with pytest.raises(AccessError, match="source has 1 bytes, and the remote range 0"):
        await near.write([], [b"x"])


@pytest.mark.parametrize("shareable", [True, False])
async def test_a_thousand_parts(pair, monkeypatch, shareable):
    (near, far), count, size = pair, 1000, 24
    slabs = [(aiordma.allocate if shareable else bytearray)(2 * count * size) for _ in range(3)]
    owned, source, into = (
        [memoryview(slab)[2 * n * size :][:size] for n in range(count)] for slab in slabs
    )
    data = noise(count * size)
    async with far.expose(owned, "rw") as grant, far.expose(owned[:2], "r") as short:
        if near.transport == "verbs" or (near.transport == "shm" and shareable):
            assert len(grant._key) > 8 * count
            monkeypatch.delattr(FrameServer, "_check")  # so that only direct access works
        await near.write(grant.remote, fill(source, data))
        assert joined(owned) == data
        backwards = [grant.remote[n * size :][:size] for n in reversed(range(count))]
        await near.read(backwards, into[::-1])
        assert joined(into) == data
        assert await near.read(grant.remote) == data
        assert await near.read(short.remote) == data[: 2 * size]
    for slab in slabs:
        assert not np.frombuffer(slab, "u1").reshape(count, 2, size)[:, 1].any()


@pytest.mark.transports("shm")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_grants_key_may_be_longer_than_any_other_preface(pair, monkeypatch):
    (near, far), slab = pair, aiordma.allocate(160_000)
    async with far.expose(
        [memoryview(slab)[n : n + 1] for n in range(0, len(slab), 2)], "w"
    ) as grant:
        assert len(grant._key) > prefaces.MAX_PREFACE
        monkeypatch.delattr(FrameServer, "_check")  # so that only direct access works
        await near.write(grant.remote, data := noise(80_000))
    assert bytes(slab)[::2] == data


async def test_parts_beyond_the_limit_of_keys_still_move(pair, monkeypatch):
    monkeypatch.setattr(frames, "MAX_GRANTED_PARTS", 3)
    (near, far), layers = pair, [aiordma.allocate(KIB) for _ in range(2)]
    for seed in range(2):  # revoking gives the room back
        async with far.expose(layers, "w") as first, far.expose(layers, "r") as second:
            assert (bool(first._key), second._key) == (near.transport != "tcp", b"")
            await near.write(first.remote, noise(2 * KIB, seed))
            assert await near.read(second.remote) == noise(2 * KIB, seed)


async def test_a_read_notifies_once_the_owner_may_reuse_the_memory(pair):
    (near, far), size = pair, 100 * KIB
    for make, paged in itertools.product((aiordma.allocate, bytearray), (False, True)):
        owned, into = fill([make(size), make(size)], noise(2 * size)), bytearray(2 * size)
        paging = ([(1, 1), (0, 0)], size) if paged else ()
        read = partial(near.read_pages if paged else near.read, notify=2**32 - 1)
        async with far.expose(owned, "r") as grant:
            async with background(read, grant.remote, into, *paging) as reading:
                assert await grant.notified() == 2**32 - 1
                fill(owned, bytes(2 * size))
                assert await reading() is into
        assert into == noise(2 * size)


async def test_mistakes_name_the_part_and_move_nothing(pair):
    near, far = pair
    owned, good, strided = aiordma.allocate(64), bytearray(b"12345678"), np.zeros((4, 4), "u1").T
    grant = await far.expose(owned, "rw")
    remote, other = grant.remote, (await far.expose(owned, "r")).remote
    (closed := aiordma.allocate(8)).close()
    (closed_list := aiordma.register([good])).close()
    constant = aiordma.register([good, bytearray(), b"constant"])
    send = near.queue("q", bytes).send
    for call, kind, cause in [
        (lambda: near.write(remote, [good, "text"]), TypeError, "part 1 .* not str"),
        (lambda: near.write(remote, [good, [good]]), TypeError, "part 1 .* not list"),
        (lambda: near.write(remote, [good, b"", strided]), ValueError, "part 2 .* contiguous"),
        (lambda: near.write(remote, closed_list), aiordma.ClosedError, "closed"),
        (lambda: near.write(remote, [good, closed]), aiordma.ClosedError, "part 1 .* closed"),
        (lambda: near.write(remote, [good, closed_list]), aiordma.ClosedError, "part 1 .* closed"),
        (lambda: near.read(remote[:9], [good, b"x"]), ValueError, "part 1 .* read-only"),
        (lambda: near.read(remote[:9], constant), ValueError, "part 2 .* read-only"),
        (lambda: far.expose([good, b"x"], "w"), ValueError, "part 1 .* read-only"),
        (lambda: near.read(remote, [good, good]), ValueError, "`into` has 16 bytes"),
        (lambda: near.write([remote[:4], remote[:3]], [good]), AccessError, "range 7"),
        (lambda: near.write([remote, str(remote)], good), TypeError, "part 1 of `remote`.* str"),
        (lambda: near.write([remote, other], good), AccessError, "part 1 of `remote`.* writing"),
        (lambda: near.write({remote}, good), TypeError, "list of them, not set"),
        (lambda: near.write_pages(remote, [good] * 2, [(0, 0), (3, 1)], 5), ValueError, "page 3"),
        (lambda: near.read([remote[:4], other[:4]], good, notify=1), ValueError, "one grant"),
        (lambda: near.read([remote[:4], other[:0]], good, notify=1), ValueError, "one grant"),
        (lambda: send([good, 7]), MessageError, "part 1 .* not int"),
        (lambda: send([good, strided]), MessageError, "part 1 .* contiguous"),
        (lambda: send([good, closed]), MessageError, "part 1 .* closed"),
        (lambda: send([good, closed_list]), MessageError, "part 1 .* closed"),
        (lambda: send(closed_list), MessageError, "closed"),
    ]:
        with pytest.raises(kind, match=cause):
            await call()
    with pytest.raises(ValueError, match=r"part 1 .* contiguous; receive into") as caught:
        aiordma.register([good, strided])
    await near.write(remote, b"", notify=2)
    assert await grant.notified() == 2
    assert (bytes(owned), good) == (bytes(64), b"12345678")
    constant.close()
    good.clear()  # which a view that was left behind would prevent
    assert caught.value.__traceback__ is not None


async def test_a_registered_list_is_one_buffer_with_no_view(pair):
    (near, far), head, tail = pair, bytearray(b"head"), filled(b"tail")
    buffer = aiordma.register(parts := [head, tail])
    parts.clear()
    assert isinstance(buffer, aiordma.Buffer) and (len(buffer), buffer.device) == (8, "cpu")
    for view in (memoryview, bytes, np.frombuffer):
        with pytest.raises((BufferError, TypeError), match="made of a list"):
            view(buffer)
    async with far.expose(buffer, "r") as grant:
        for each in (buffer, tail):
            with pytest.raises(BufferError, match="in use"):
                each.close()
        assert await near.read(grant.remote) == b"headtail"
    async with far.expose(head, "r") as grant:  # a part outlives its list
        buffer.close()
        buffer.close()
        assert await near.read(grant.remote) == b"head"
    with pytest.raises(aiordma.ClosedError):
        await far.expose(buffer, "r")
    tail.close()
    head.clear()


@pytest.mark.transports("strict", "verbs")
async def test_parts_of_one_allocation_are_pinned_together_and_once(pair, monkeypatch):
    def pinned(device, address, length, *rest, pin=aiordma._memory.pins.Pinned, **options):
        lengths.append(length)
        return pin(device, address, length, *rest, **options)

    (near, far), lengths = pair, []
    array, apart = np.zeros(MIB, "u1"), bytearray(7)
    parts = [array[200:300], apart, array[:100], array[-9:]]
    remote = (await far.expose(aiordma.allocate(KIB), "rw")).remote
    monkeypatch.setattr(aiordma._memory.pins, "Pinned", pinned)
    await near.write(remote, parts)
    assert sorted(lengths) == [7, 9, 300]
    lengths.clear()
    with aiordma.register(parts) as buffer:
        await buffer.pin()
        assert sorted(lengths) == [7, 9, 300]
        for memory in (buffer, parts, parts[0]):
            await near.write(remote, memory)
            await (await far.expose(memory, "w")).revoke()
    assert len(lengths) == 3


BUSY = 128 * KIB if SLOW else MIB  # in each part, so that a transfer takes several steps


@pytest.mark.parametrize("make", [aiordma.allocate, bytearray])
async def test_revoking_one_grant_of_a_list_ends_the_transfer(pair, make):
    near, far = pair
    doomed, kept = ([make(BUSY) for _ in range(2)] for _ in range(2))
    other = await far.expose(kept, "rw")
    for call in (near.write, near.read):
        grant, local = await far.expose(doomed, "rw"), [bytearray(2 * BUSY), bytearray(2 * BUSY)]
        async with background(call, [other.remote, grant.remote], local) as moving:
            await until(lambda: near.statistics().transfers or moving.done())
            await grant.revoke()
            fill(doomed, b"n" * 2 * BUSY)
            assert isinstance(await moving(), AccessError | list | None)
        assert b"n" not in joined(local) and joined(doomed) == b"n" * 2 * BUSY
        fill(doomed, bytes(2 * BUSY))
        local[0].clear()
        await round_trip(near, far)
        with pytest.raises(AccessError, match="revoked"):
            await near.write([other.remote[:1], grant.remote], b"xx")
    assert await near.read(other.remote[:1]) == b"\0"


async def test_a_cancelled_transfer_is_done_with_every_part(pair, loop_name):
    (near, far), size = pair, BUSY // 4
    owned = [[aiordma.allocate(size), aiordma.allocate(size)], [bytearray(size), bytearray(size)]]
    remote = [(await far.expose(parts, "rw")).remote for parts in owned]
    moments = itertools.cycle([1, 2, 3, 5, 8, 13, 30])
    for cancel in cancellers(loop_name) * (1 if SLOW else 3):
        local = [bytearray(b"w" * size), filled(b"w" * 3 * size)]
        await cancel(partial(near.write, remote, local), next(moments))
        await near.write(remote, b"r" * 4 * size)
        await cancel(partial(near.read, remote, local), next(moments))
        fill(local, bytes(4 * size))
        assert await near.read(remote) == b"r" * 4 * size
        assert joined(local) == bytes(4 * size)
        local[0].clear()
        local[1].close()


async def test_a_part_that_is_freed_meanwhile_is_not_touched(pair):
    near, far = pair
    kept, freed = np.zeros(KIB, "u1"), np.zeros(200 * KIB, "u1")
    remote = (await far.expose(aiordma.allocate(201 * KIB), "rw")).remote
    registered, grant = aiordma.register([kept, freed]), await far.expose([kept, freed], "rw")
    await near.write(grant.remote, b"before")
    if near.transport == "verbs":  # a card would go on using the pages that it pinned
        with pytest.raises(ValueError, match="cannot resize"):
            freed.resize(1, refcheck=False)
        await grant.revoke()
        registered.close()
        registered, grant = aiordma.register([kept, freed]), await far.expose(kept, "r")
    freed.resize(1, refcheck=False)
    for call in (near.write, near.read, lambda _, memory: near.expose(memory, "r")):
        with pytest.raises(AccessError, match=r"part 1 .* freed, resized or moved"):
            await call(remote, registered)
    with pytest.raises(MessageError, match=r"part 1 .* freed, resized or moved"):
        await near.queue("q", bytes).send(registered)
    assert await near.read(grant.remote[:6]) == b"before"
    if near.transport != "verbs":
        for call in (near.read, near.write):
            with pytest.raises(AccessError):
                await call(grant.remote, bytearray(201 * KIB))
    await grant.revoke()
    registered.close()


async def test_tensors_from_allocate_are_found_anew_for_each_grant(pair):
    torch = pytest.importorskip("torch")
    near, far = pair
    for round in range(3):  # each may get the addresses that the last one freed
        buffers = [aiordma.allocate(KIB) for _ in range(3)]
        layers = [torch.frombuffer(buffer, dtype=torch.int8) for buffer in buffers]
        halves = [layer[KIB // 2 :] for layer in layers]
        for number, parts in enumerate([layers, layers, layers[::-1], halves]):
            data = random.Random(4 * round + number).randbytes(sum(map(len, parts)))
            async with far.expose(parts, "w") as grant:
                await near.write(grant.remote, data)
                with pytest.raises(BufferError):
                    buffers[1].close()
            assert joined(part.numpy() for part in parts) == data
        for unusable in (layers[1][::2], layers[1]._neg_view()):
            with pytest.raises(AccessError, match=r"part 1 .*(not contiguous|lazy view)"):
                await far.expose([layers[0], unusable], "w")
        del layers, halves, parts, unusable
        for buffer in buffers:
            buffer.close()


@pytest.mark.parametrize("kind", [bytes, memoryview])
async def test_a_list_is_one_message_on_a_queue_of_bytes(pair, kind):
    rng, (out, back) = random.Random(1), (conn.queue("q", kind) for conn in pair)
    for seed, size in enumerate([9, 5000, 70_000, 300_000] + [MIB + 9] * (not SLOW)):
        await out.send(given_as(rng, parts_holding(rng, noise(size, seed))))
        assert bytes(await back.recv()) == noise(size, seed)
    for size in (5, 200):  # more parts than one system call takes
        data = noise(1500 * size)
        await out.send([data[n : n + size] for n in range(0, len(data), size)])
        assert bytes(await back.recv()) == data
    await pair[0].queue("lists", list[bytes]).send([b"still", b"a list"])
    assert await pair[1].queue("lists", list[bytes]).recv() == [b"still", b"a list"]


@pytest.mark.parametrize("form", [list, aiordma.register])
async def test_a_list_that_a_generator_refills_is_copied(make_pair, form):
    out, back = (conn.queue("q", bytes) for conn in await make_pair(queue_bytes=128 * KIB))
    parts = [np.zeros(40 * KIB, "u1"), aiordma.allocate(40 * KIB)]
    memory = form(parts)

    def refilled():
        for seed in range(4):
            fill(parts, noise(80 * KIB, seed))
            yield memory

    async with background(out.send_many, refilled()):
        for seed in range(4):
            assert await back.recv() == noise(80 * KIB, seed)


@pytest.fixture
def gpu(request, monkeypatch, transport):
    import torch  # noqa: F401

    monkeypatch.setattr("aiordma._memory.staging.CHUNK", 4 * KIB)
    if request.param == "real":
        return gpus.Real()
    return gpus.StandIn(monkeypatch, request.param if transport == "verbs" else "staged")


def on_gpus(*more):
    return pytest.mark.parametrize("gpu", ["staged", "direct", *more], indirect=True)


def tensor_of(data):
    import torch

    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def values_of(gpu, parts):
    return joined(p if isinstance(p, bytearray) else gpu.values(p).numpy() for p in parts)


@on_gpus(pytest.param("real", marks=pytest.mark.cuda))
async def test_tensors_on_a_gpu_and_host_memory_in_one_list(gpu, pair):
    for form in (list, aiordma.register):
        await _move_mixed_lists(gpu, pair, form)


async def _move_mixed_lists(gpu, pair, form):
    def mixed(seed, first, second):
        data = noise(size, seed)
        slab = gpu.tensor(tensor_of(data[second:] + data[:first]))
        return [slab[-first:], bytearray(data[first:second]), slab[:0], slab[:-first]]

    (near, far), size, page = pair, 15_000, 1500
    source, owned, into = mixed(0, 5000, 5100), mixed(1, 1, 9000), mixed(2, 7000, 7001)
    mirrored = [(n, 9 - n) for n in range(10)]
    async with far.expose(form(owned), "rw") as grant:
        await near.write_pages(grant.remote, form(source), mirrored, page, notify=1)
        await grant.notified()
        expected = joined(noise(size)[n * page :][:page] for _, n in mirrored)
        assert values_of(gpu, owned) == expected
        await near.read([grant.remote[4000:], grant.remote[:4000]], form(into))
        assert values_of(gpu, into) == expected[4000:] + expected[:4000]
    staged = [conn.statistics().gpu_path == "staged" for conn in pair]
    assert gpu.path is None or staged == [gpu.path == "staged"] * 2
    await near.queue("q", bytes).send(form(mixed(3, 6000, 6500)))
    assert await far.queue("q", bytes).recv() == noise(size, 3)


@on_gpus()
@pytest.mark.transports("strict")
@pytest.mark.parametrize("form", [list, aiordma.register, lambda parts: parts[0]])
async def test_tensors_wait_for_the_stream_that_is_named(gpu, pair, form):
    def late(seed):
        """Memory that a kernel on `side` has yet to fill."""
        parts[:] = [gpu.tensor(tensor_of(noise(KIB, seed)), side), bytearray()]
        return form(parts)

    (near, far), side, parts, pages = pair, gpus.Stream(), [], ([(0, 0)], KIB)
    gpu.tensor(tensor_of(b"unrelated"))
    remote = (await far.expose(window := aiordma.allocate(KIB), "rw")).remote
    for seed, (call, paging) in enumerate([(near.write, ()), (near.write_pages, pages)]):
        await call(remote, late(seed), *paging, stream=side)
        assert bytes(window) == noise(KIB, seed)
    for call, paging in [(near.read, ()), (near.read_pages, pages)]:
        await call(remote, late(2), *paging, stream=side)
        side.record_event().synchronize()
        assert bytes(parts[0].numpy()) == bytes(window)
    async with far.expose(late(3), "r", stream=side) as grant:
        assert await near.read(grant.remote) == noise(KIB, 3)
    await near.queue("q", bytes).send(late(4), stream=side)
    assert await far.queue("q", bytes).recv(stream=side) == noise(KIB, 4)
    assert gpu.current_stream(None).work, "it waited for the current stream too"
    with pytest.raises(TypeError, match="stream must be"):
        await near.write(remote, late(5), stream="side")


@on_gpus()
@pytest.mark.transports("strict")
async def test_tensors_whose_storage_is_freed_meanwhile_are_not_touched(gpu, pair):
    near, far = pair
    remote = (await far.expose(aiordma.allocate(2 * KIB), "rw")).remote
    for make, index in itertools.product((gpu.tensor, lambda tensor: tensor.clone()), (0, 1)):
        parts = [make(tensor_of(noise(KIB))) for _ in range(2)]
        registered, grant = aiordma.register(parts), await far.expose(parts, "rw")
        if grant._key:  # a card would go on using the pages that it pinned
            with pytest.raises(BufferError, match="revoke the grant first"):
                parts[index].untyped_storage().resize_(0)
            await grant.revoke()
        parts[index].untyped_storage().resize_(0)
        for memory in (parts, registered, [registered]):
            with pytest.raises(AccessError, match=rf"part {index} .* freed"):
                await near.write(remote, memory)
            with pytest.raises(MessageError, match=rf"part {index} .* freed"):
                await near.queue("q", bytes).send(memory)
        if not grant._key:
            for call in (near.read, near.write):
                with pytest.raises(AccessError):
                    await call(grant.remote, bytearray(2 * KIB))
        await grant.revoke()
        registered.close()
