"""Filling a tensor tells autograd, as `copy_` does."""

import gc
import weakref

import anyio
import pytest

import aiordma

from ..support.gpus import StandIn
from ..support.helpers import MIB, background, cancellers, noise, round_trip

pytestmark = pytest.mark.anyio


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def forward(torch, weight):
    """A loss whose gradient needs `weight` as it is now."""
    return (torch.ones_like(weight).requires_grad_() * weight).sum()


def assert_refused(loss):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


FORMS = {
    "itself": lambda weight: weight,
    "detached": lambda weight: weight.detach(),
    "views": lambda weight: [weight[:4], bytearray(), weight[4:]],
    "registered": aiordma.register,
    "registered views": lambda weight: aiordma.register([weight[:4], weight[4:]]),
    "a list of registered views": lambda weight: [aiordma.register([weight[:4], weight[4:]])],
    "a view of a registered one": lambda weight: memoryview(aiordma.register(weight)),
    "an array": lambda weight: weight.detach().numpy(),
}


async def test_every_call_that_fills_tensors_stops_a_backward_pass(pair, torch):
    near, far = pair
    values = torch.arange(8.0)

    async def read(into):
        async with far.expose(values, "r") as grant:
            await near.read(grant.remote, into)

    async def read_pages(into):
        async with far.expose(values, "r") as grant:
            await near.read_pages(grant.remote, into, [(0, 0), (1, 1)], 16)

    async def expose(into):
        async with near.expose(into, "w") as grant:
            await far.write(grant.remote, values)

    async def recv(into):
        await far.queue("q", bytes).send(values)
        await near.queue("q", bytes).recv(into=into)

    shared = aiordma.allocate(32)
    for call in (read, read_pages, expose, recv):
        for form in FORMS.values():
            for memory in torch.zeros(8), torch.frombuffer(shared, dtype=torch.float32).zero_():
                weight = torch.nn.Parameter(memory)
                loss = forward(torch, weight)
                await call(form(weight))
                assert torch.equal(weight, values)
                assert_refused(loss)


async def test_tensors_that_are_not_filled_are_left_alone(pair, torch):
    near, far = pair
    layers = [torch.zeros(4) for _ in range(3)]
    losses = [forward(torch, layer) for layer in layers]
    async with far.expose(bytearray(48), "rw") as grant, near.expose(layers, "r") as readable:
        await near.write(grant.remote, layers)
        await far.read(readable.remote, notify=1)
        await readable.notified()
        await near.read_pages(grant.remote, aiordma.register(layers), [(1, 0)], 16)
    with anyio.move_on_after(0.01):
        await near.queue("q", torch.Tensor).recv(into=layers[0])
    losses[0].backward()
    losses[2].backward()
    assert_refused(losses[1])


async def test_tensors_that_are_saved_while_they_are_being_filled(pair, torch):
    near, far = pair
    weight = torch.zeros(MIB // 2)
    async with near.expose(weight, "w") as grant:
        loss = forward(torch, weight)
        await far.write(grant.remote, noise(8), notify=1)
        await grant.notified()
        assert_refused(loss)
        loss = forward(torch, weight)
        await far.write(grant.remote, noise(8))
    assert_refused(loss)

    queue = near.queue("q", dict[str, torch.Tensor])
    async with background(lambda: queue.recv(into={"w": weight})) as outcome:
        await round_trip(near, far)
        loss = forward(torch, weight)
        await far.queue("q", dict[str, torch.Tensor]).send({"w": torch.ones(MIB // 2)})
        assert (await outcome())["w"] is weight
    assert_refused(loss)


async def test_a_grant_leaves_alone_the_tensors_that_were_not_written_since_a_tag(pair, torch):
    near, far = pair
    layers = [torch.zeros(4) for _ in range(3)]
    async with near.expose(layers, "rw") as grant:
        losses = [forward(torch, layer) for layer in layers]
        await far.write(grant.remote[16:], noise(8))
        await far.read(grant.remote, notify=1)
        await grant.notified()
        after_the_tag = forward(torch, layers[1])
    assert_refused(losses.pop(1))
    for loss in (*losses, after_the_tag):
        loss.backward()


async def test_a_grant_of_tensors_that_nobody_writes_to_changes_nothing(pair, torch):
    near, far = pair
    unwritten, written = torch.zeros(4), torch.zeros(4)
    before = forward(torch, unwritten)
    async with near.expose(unwritten, "rw") as grant, near.expose(written, "w") as other:
        await far.read(grant.remote)
        await far.write(other.remote, noise(8))
        await round_trip(far, near)
        late = forward(torch, written)
        await far.write(other.remote, noise(8))
    before.backward()
    assert_refused(late)


async def test_tensors_whose_writes_have_no_tag(pair, torch):
    near, far = pair
    layers = [torch.zeros(4) for _ in range(3)]
    before = forward(torch, layers[1])
    async with near.expose(layers, "w") as grant:
        await far.write(grant.remote, noise(8), notify=1)
        await grant.notified()
        losses = [forward(torch, layer) for layer in layers]
        await far.write(grant.remote[16:], noise(8))
        await round_trip(far, near)
        assert_refused(before)
        await far.write([grant.remote[32:]], noise(8))
        await round_trip(far, near)
        losses[0].backward()
        assert_refused(losses[1])
        assert_refused(losses[2])


@pytest.mark.transports("tcp")
async def test_a_cancelled_read_into_tensors(pair, torch, loop_name):
    near, far = pair
    weight = torch.zeros(8 * MIB)
    async with far.expose(torch.ones(8 * MIB), "r") as grant:
        for iterations in range(1, 100):
            version = weight._version
            finished = await cancellers(loop_name)[0](
                lambda: near.read(grant.remote, weight), iterations
            )
            if weight[0]:
                break
    assert weight[0] and not finished
    assert weight._version > version


@pytest.mark.transports("strict")
async def test_inference_and_gpu_tensors(pair, torch, monkeypatch):
    near, far = pair
    gpu = StandIn(monkeypatch, "staged")
    with torch.inference_mode():
        frozen = torch.zeros(4)
    async with far.expose(torch.ones(8), "r") as grant:
        for form in list, aiordma.register:
            on_gpu = gpu.tensor(torch.zeros(4))
            gpu.values(on_gpu)
            loss = forward(torch, on_gpu)
            await near.read(grant.remote, form([frozen, on_gpu]))
            assert frozen.all() and gpu.values(on_gpu).all()
            assert_refused(loss)


def test_tensors_that_hold_their_own_buffer_are_collected(torch):
    tensor = torch.zeros(4)
    tensor.buffer = aiordma.register(tensor)
    buffer = weakref.ref(tensor.buffer)
    del tensor
    gc.collect()
    assert buffer() is None
