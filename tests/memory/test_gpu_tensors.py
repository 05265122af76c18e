"""GPU memory in every call, on a simulated GPU and, where there is one, on a real GPU."""

import random
from functools import partial
from typing import Any

import pytest

import aiordma
from aiordma._protocol.frames import MAX_RANGE
from aiordma.cli import doctor, host
from aiordma.cli.measure import Meter
from aiordma.cli.partner import follow_orders
from aiordma.objects import MemoryStore, ObjectClient, ObjectService

from ..support import gpus
from ..support.helpers import KIB, LARGE, SLOW, background, cancellers, noise

pytestmark = pytest.mark.anyio
SIZE = LARGE // 4 + 5


@pytest.fixture(params=["staged", "direct", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch, transport):
    import torch  # noqa: F401

    monkeypatch.setattr("aiordma._memory.staging.CHUNK", LARGE // 16)
    if request.param == "real":
        return gpus.Real()
    direct = "dma-buf" if request.node.callspec.params["transport"] == "strict" else "peermem"
    reachable = request.param == "direct" and transport == "verbs"
    return gpus.StandIn(monkeypatch, direct if reachable else "staged")


def values(size, seed=0):
    import torch

    return torch.frombuffer(bytearray(noise(size, seed)), dtype=torch.uint8)


def same(first, second):
    return first.dtype == second.dtype and first.equal(second)


def paths_of(gpu):
    return [gpu.path] if gpu.path else ["staged", "dma-buf", "peermem"]


def took_its_path(conn, gpu):
    return conn.statistics().gpu_path in paths_of(gpu)


async def test_tensors_are_sent_after_their_kernels(gpu, pair):
    import torch

    out, into = (conn.queue("q", dict[str, Any]) for conn in pair)
    small = torch.arange(6.0).to(torch.bfloat16).reshape(2, 3)
    out.send_nowait({"small": gpu.tensor(small)})
    assert same((await into.recv())["small"], small)
    message = {"small": small, "scalar": torch.tensor(7), "large": values(SIZE)}
    async with background(into.recv) as received:
        await out.send({name: gpu.tensor(each) for name, each in message.items()} | {"cpu": small})
        arrived = await received()
    assert all(same(arrived[name], each) for name, each in (message | {"cpu": small}).items())
    assert took_its_path(pair[0], gpu)
    await pair[0].queue("raw", bytes).send(gpu.tensor(values(99)))
    assert await pair[1].queue("raw", bytes).recv() == noise(99)


@pytest.mark.parametrize("owner_on_gpu", [False, True])
async def test_tensors_are_written_and_read(gpu, pair, owner_on_gpu):
    (near, far), zeros = pair, values(SIZE) * 0
    owned = gpu.tensor(zeros) if owner_on_gpu else aiordma.allocate(SIZE)
    async with far.expose(owned, "rw") as grant:
        await near.write(grant.remote, gpu.tensor(values(SIZE)), notify=1)
        await grant.notified()
        assert bytes(gpu.values(owned).numpy() if owner_on_gpu else owned) == noise(SIZE)
        into = gpu.tensor(values(SIZE, 1))
        await near.read(grant.remote[3:], into[1:])
        assert same(gpu.values(into)[1:-2], values(SIZE)[3:])
        assert await near.read(grant.remote[:9]) == noise(SIZE)[:9]
    assert took_its_path(near, gpu) and (took_its_path(far, gpu) or not owner_on_gpu)
    if isinstance(gpu, gpus.StandIn):
        assert gpu.largest_bounce <= max(SIZE - 1, MAX_RANGE)
        assert bool(gpu.flushes) == (gpu.path != "staged")


async def test_pages_of_registered_tensors(gpu, pair):
    (near, far), count = pair, 300
    order = random.Random(0).sample(range(count), count)
    source, cache, back = (gpu.tensor(values(count * KIB, seed)) for seed in range(3))
    with aiordma.register(source) as registered, aiordma.register(cache) as owned:
        assert registered.device == str(source.device) and len(registered) == count * KIB
        with pytest.raises(BufferError, match="on a GPU"):
            memoryview(registered)
        async with far.expose(owned, "rw") as grant:
            await near.write_pages(grant.remote, registered, enumerate(order), KIB)
            await near.read_pages(grant.remote, back, enumerate(order), KIB)
    assert same(gpu.values(cache).view(count, KIB)[order], values(count * KIB).view(count, KIB))
    assert same(gpu.values(back), values(count * KIB))


async def test_tensors_are_left_alone_after_a_cancel_or_a_revoke(gpu, pair, loop_name):
    (near, far), owned, into = pair, gpu.tensor(values(SIZE)), gpu.tensor(values(SIZE))
    for cancel in cancellers(loop_name):
        for iterations in (2, 9) if SLOW else (1, 2, 4, 9, 20):
            async with far.expose(owned, "rw") as grant:
                await cancel(partial(near.read, grant.remote, into), iterations)
                async with background(near.write, grant.remote, noise(SIZE)) as write:
                    await grant.revoke()
                    assert not isinstance(await write(), aiordma.BrokenError)
            assert same(gpu.values(owned), values(SIZE)) and same(gpu.values(into), values(SIZE))


@pytest.mark.transports("tcp")
async def test_tensors_on_a_failed_gpu_do_not_hold_up_closing(pair, monkeypatch, logs):
    gpu = gpus.StandIn(monkeypatch, "staged")

    def fail(event):
        raise RuntimeError("CUDA error: device-side assert triggered")

    grant = await pair[1].expose(gpu.tensor(values(SIZE)), "rw")
    monkeypatch.setattr(gpus.Event, "synchronize", fail)
    with pytest.raises(aiordma.BrokenError):
        await pair[0].write(grant.remote, noise(SIZE))
    await pair[1].wait_closed()
    await grant.revoke()
    assert len(logs("error")) == 1


@pytest.mark.transports("strict")
async def test_tensors_are_staged_with_gpudirect_off(make_pair, monkeypatch):
    gpu = gpus.StandIn(monkeypatch, "dma-buf")
    gpu.driver.cuMemGetHandleForAddressRange = lambda *_: pytest.fail("it tried to pin")
    monkeypatch.setenv("AIORDMA_VERBS_GPUDIRECT", "off")
    near, far = await make_pair()
    source, owned = gpu.tensor(values(SIZE)), gpu.tensor(values(SIZE, 1))
    await aiordma.register(source).pin()
    async with far.expose(owned, "w") as grant:
        await near.write(grant.remote, source)
    assert same(gpu.values(owned), values(SIZE))
    async with background(far.queue("q", type(source)).recv) as received:
        await near.queue("q", type(source)).send(source)
        assert same(await received(), values(SIZE))
    assert near.statistics().gpu_path == far.statistics().gpu_path == "staged"


@pytest.mark.transports("strict")
async def test_tensors_that_cannot_be_flushed_are_never_reported_in_place(pair, monkeypatch):
    (near, far), gpu = pair, gpus.StandIn(monkeypatch, "dma-buf")
    failed_flush = partial(pytest.raises, aiordma.TransferError, match="may not see")
    grant = await far.expose(gpu.tensor(values(SIZE)), "rw")
    await near.write(grant.remote, noise(SIZE), notify=7)
    gpu.driver.can_flush = False
    with failed_flush():
        await near.read(grant.remote, gpu.tensor(values(SIZE)))
    with failed_flush():
        await grant.notified()
    gpu.driver.can_flush = True
    assert await grant.notified() == 7
    gpu.driver.can_flush = False
    with failed_flush():
        await grant.revoke()
    with pytest.raises(aiordma.AccessError):
        await near.write(grant.remote, b"late")
    with failed_flush():
        async with far.expose(gpu.tensor(values(SIZE)), "w"):
            pass
    async with far.expose(gpu.tensor(values(SIZE)), "r"):
        pass


async def test_tensors_that_a_generator_refills_are_copied_on_the_gpu(gpu, pair):
    tensor = gpu.tensor(values(SIZE))

    def refilled():
        yield tensor
        gpu.values(tensor)  # ends the kernels so far, as the copy is among them
        yield tensor.zero_()

    out, back = (conn.queue("q", type(tensor)) for conn in pair)
    async with background(out.send_many, refilled()):
        assert same(await back.recv(), values(SIZE))
        assert not (await back.recv()).any()


async def test_tensors_as_objects(gpu, pair):
    client, into = ObjectClient(pair[0]), gpu.tensor(values(SIZE, 1))
    async with background(ObjectService(MemoryStore()), pair[1]):
        await client.put("k", gpu.tensor(values(SIZE)))
        async with client.open("k") as reader:
            await reader.readinto(into)
    assert same(gpu.values(into), values(SIZE))


@pytest.mark.transports("shm", "strict")
async def test_bench_moves_tensors_at_both_ends(gpu, pair, monkeypatch):
    import torch

    with pytest.raises(ValueError, match="there is no GPU 99"):
        host.check_gpu(99)
    if isinstance(gpu, gpus.StandIn):
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, _: gpu.tensor(tensor))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "simulated")
    async with background(follow_orders, pair[1], 0):
        meter = Meter(pair[0], 0.001, gpu=0)
        assert (await meter.expect_partner(60)).memory.startswith("GPU 0, ")
        await meter.check_transfers(32, 16 * KIB)
        assert await meter.rate(512 * KIB) > 0 < await meter.paged_transfers(4, KIB, "read")
    assert all(took_its_path(conn, gpu) for conn in pair)


@pytest.mark.transports("strict", "verbs")
async def test_doctor_and_pin_say_how_tensors_travel(gpu, pair, monkeypatch):
    tensor = gpu.tensor(values(KIB))
    monkeypatch.setattr(doctor, "_gpu_tensor", lambda: tensor)
    finding = await doctor._gpu_path(aiordma.Config())
    assert any(path in finding.fact for path in paths_of(gpu))
    if "staged" in finding.fact and aiordma.VerbsConfig().gpudirect:
        with pytest.raises(aiordma.RegistrationError, match=r"GPU memory.*nvidia-peermem"):
            await aiordma.register(tensor).pin()
