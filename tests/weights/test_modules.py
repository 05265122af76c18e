"""A `torch.nn.Module` in `publish` and `update`, and a `state_dict()` that is not its memory."""

import copy

import numpy as np
import pytest

import aiordma
from aiordma import sync, weights

from ..support.helpers import background, until

pytestmark = [pytest.mark.anyio, pytest.mark.transports("tcp")]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["asyncio"])
def anyio_backend(request):
    return request.param


def network(torch):
    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6))
    net(torch.rand(3, 4))
    return net


def fused(torch, loader="joins", bias=True):
    """A layer whose state has its weight as two copies, `q` and `k`."""

    def split(module, state, prefix, _):
        state[f"{prefix}q"], state[f"{prefix}k"] = state.pop(f"{prefix}weight").clone().chunk(2)

    def join(state, prefix, *_):
        q, k = state.pop(f"{prefix}q"), state.pop(f"{prefix}k")
        k = k if loader == "joins" else layer.weight.detach()[3:]
        state[f"{prefix}weight"] = torch.cat([q, k])

    layer = torch.nn.Linear(4, 6, bias=bias)
    layer._register_state_dict_hook(split)
    if loader:
        layer._register_load_state_dict_pre_hook(join)
    return layer


def assert_same(torch, one, other):
    values = [[*each.parameters(), *each.buffers()] for each in (one, other)]
    torch.testing.assert_close(*values, rtol=0, atol=0, check_device=False)


async def test_a_modules_tensors_are_filled_in_place(torch, publisher, subscribe):
    trained, served, subscriber = network(torch), network(torch), await subscribe()
    served.load_state_dict = None
    addresses = [each.data_ptr() for each in served.parameters()]
    await publisher.publish(trained, 1)
    assert await subscriber.update(served) == 1
    assert_same(torch, trained, served)
    assert addresses == [each.data_ptr() for each in served.parameters()]
    with pytest.raises(weights.MismatchError, match=r"lacks 5 of.*such as '1\.bias'"):
        await subscriber.update(served[:1], version=1)
    with pytest.raises(weights.MismatchError, match=r"'2\.weight' is not among"):
        await subscriber.update(served.append(torch.nn.Linear(1, 1)), version=1)


async def test_wrappers_play_no_part_in_the_names_of_tensors(torch, publisher, subscribe):
    class Compiled(torch.nn.Module):  # as `torch.compile` gives, which takes seconds to import
        def __init__(self, module):
            super().__init__()
            self._orig_mod = module

    forms = [
        lambda net: net,
        lambda net: Compiled(torch.nn.DataParallel(net)),
        lambda net: torch.nn.Sequential(Compiled(net[0]), torch.nn.DataParallel(net[1])),
        lambda net: torch.nn.DataParallel(Compiled(net)).state_dict(),
    ]
    subscriber = await subscribe()
    for version, publish_as in enumerate(forms):
        await publisher.publish(publish_as(trained := network(torch)), version)
        for update_as in forms:
            await subscriber.update(update_as(served := network(torch)), version=version)
            assert_same(torch, trained, served)
        if version < 3:
            assert list((await subscriber.fetch(version=0))[1]) == list(trained.state_dict())


@pytest.mark.parametrize("bias", [True, False])
async def test_tensors_that_a_hook_copies_need_the_module(torch, publisher, subscribe, bias):
    trained, served, subscriber = (
        fused(torch, bias=bias),
        fused(torch, bias=bias),
        await subscribe(),
    )
    await publisher.publish(trained, 1)
    with pytest.raises(weights.MismatchError, match=r"'q'.*is a copy.*pass the module"):
        await subscriber.update(served.state_dict())
    assert await subscriber.update(served) == 1
    assert_same(torch, trained, served)
    await subscriber.update(own := copy.deepcopy(fused(torch, bias=bias).state_dict()), version=1)
    torch.testing.assert_close(own, trained.state_dict())


async def test_tensors_of_the_programs_own_are_told_from_a_hooks_copies(
    torch, publisher, subscribe
):
    trained, served, subscriber = network(torch), network(torch), await subscribe()
    hooked = torch.nn.Sequential(fused(torch, bias=False), torch.nn.Linear(1, 1))
    hooked.parameters = None  # which a search of the program's modules must not rely on
    await publisher.publish({**trained.state_dict(), "step": torch.tensor(7)}, 1)
    state = served.state_dict()
    state["step"], state["0.bias"] = torch.tensor(0), state["0.bias"].clone()
    await subscriber.update(state)
    assert state.pop("step") == 7
    served.load_state_dict(state)
    assert_same(torch, trained, served)
    for state in hooked.state_dict(), dict(hooked.state_dict()):
        with pytest.raises(weights.MismatchError, match=r"'0\.q'.*is a copy"):
            await subscriber.update(state, version=1)


@pytest.mark.parametrize("kind", ["tensor", "array", None])
async def test_a_modules_extra_state_goes_with_its_tensors(torch, publisher, subscribe, kind):
    class Scaled(torch.nn.Linear):
        scale = 1.0

        def get_extra_state(self):
            return kind and (torch.tensor if kind == "tensor" else np.array)(self.scale)

        def set_extra_state(self, state):
            self.scale = float(state)

    trained, served = Scaled(2, 2), Scaled(2, 2)
    trained.scale = 2.0 if kind else 1.0
    await publisher.publish(trained, 1)
    await (await subscribe()).update(served)
    assert_same(torch, trained, served)
    assert served.scale == trained.scale
    if kind:
        with pytest.raises(weights.MismatchError, match=r"'_extra_state'.*is a copy"):
            await (await subscribe()).update(served.state_dict())


async def test_lazy_and_expanded_tensors_are_refused_by_name(torch, publisher, subscribe):
    with pytest.raises(aiordma.AccessError, match=r"'weight'.*no memory yet"):
        await publisher.publish(torch.nn.LazyLinear(2), 1)
    await publisher.publish({"w": torch.ones(3)}, 1)
    with pytest.raises(aiordma.AccessError, match="'w': it is expanded"):
        await (await subscribe()).update({"w": torch.zeros(1).expand(3)})


@pytest.mark.parametrize("loader", [None, "drops k"])
async def test_tensors_that_no_hook_takes_back_are_an_error(torch, publisher, subscribe, loader):
    await publisher.publish(fused(torch), 1)
    with pytest.raises(weights.MismatchError, match="load_state_dict does not take that back"):
        await (subscriber := await subscribe()).update(fused(torch, loader))
    assert subscriber.version is None


@pytest.mark.parametrize("form", ["module", "dict", "strided", "data"])
async def test_filled_tensors_tell_autograd(torch, publisher, subscribe, form):
    await publisher.publish(torch.nn.Linear(4, 4), 1)
    served = torch.nn.Linear(4, 4)
    if form == "strided":
        served.weight = torch.nn.Parameter(torch.rand(4, 4).T)
    elif form == "data":
        served._register_state_dict_hook(lambda _, s, *rest: s.update(weight=s["weight"].data))
    loss = served(torch.rand(4, requires_grad=True)).sum()
    await (await subscribe()).update(served.state_dict() if form in ("dict", "strided") else served)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


async def test_tensors_that_change_during_the_copy_are_not_published(torch, publisher, copying):
    trained, (held, began) = network(torch), copying
    held.acquire()
    async with background(publisher.publish, trained, 1) as publishing:
        await until(began.is_set)
        trained[0].bias.detach().add_(1)
        held.release()
        assert "'0.bias' was changed while" in str(await publishing())
    assert not publisher._snapshots


async def test_other_tensors_of_one_base_may_change_during_the_copy(torch, publisher, copying):
    banks, (held, began) = torch.zeros(2, 4), copying
    for version, rows in enumerate([[0], [0, 1]]):
        began.clear()
        held.acquire()
        state = {str(row): banks[row] for row in rows}
        async with background(publisher.publish, state, version) as publishing:
            await until(began.is_set)
            banks[1] += 1
            held.release()
            assert isinstance(await publishing(), RuntimeError) == (1 in rows)


async def test_tensors_that_are_buffers_come_from_the_first_rank(torch, ranks):
    (publishers, subscriber), layers = await ranks(2), [torch.nn.Module() for _ in range(3)]
    for value, layer in enumerate(layers, 1):
        for name in "abcdefgh":
            layer.register_buffer(name, torch.tensor(value))
    for publisher, layer in zip(publishers, layers, strict=False):
        await publisher.publish(layer, 1)
    await subscriber.update(layers[2].state_dict())
    assert_same(torch, layers[0], layers[2])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("make", [network, fused])
def test_the_blocking_twins_take_modules_of_tensors(torch, configure, make, device):
    trained, served = make(torch).to(device), make(torch).to(device)
    with (
        sync.Publisher(port=0, config=configure()) as publisher,
        sync.Subscriber(f"127.0.0.1:{publisher.port}", config=configure()) as subscriber,
        torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else torch.no_grad(),
    ):
        assert subscriber.update(served, wait=False) is None
        for step in (1, 2):
            if device == "cuda":
                torch.cuda._sleep(200_000_000)  # the step is still running when it is published
            for parameter in trained.parameters():
                parameter.detach().add_(step)
            publisher.publish(trained, step)
            assert subscriber.update(served, wait=False) == step
            assert_same(torch, trained, served)
        if make is fused:
            with pytest.raises(weights.MismatchError, match="pass the module"):
                subscriber.update(fused(torch, bias=False).to(device).state_dict())
