"""What a handler sets for its thread or context reaches no other call or stream."""

import contextlib
import contextvars
import threading
import time

import anyio
import pytest

from aiordma import rpc

from ..support.helpers import background, until

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm")]

STATE = rpc.Stream("state", str, list[str])
local, variable = threading.local(), contextvars.ContextVar("variable", default="")


async def read(stream):
    async with stream as items:
        return [item async for item in items]


async def side_by_side(client, method, *requests):
    results = {}

    async def run(request):
        results[request] = await read(client.stream(method, request))

    async with anyio.create_task_group() as tasks:
        for request in requests:
            tasks.start_soon(run, request)
    return results


async def test_each_generator_has_its_own_state_and_one_runs_at_a_time(pair):
    service, client, running, begun = rpc.Service(), rpc.Client(pair[0]), [], []

    @service.handle(STATE, threads=1)
    def state(name):
        yield [getattr(local, "name", ""), variable.get()]
        local.name = name
        variable.set(name)
        begun.append(threading.current_thread())
        for _ in range(5):
            running.append(name)
            time.sleep(0.001)
            seen = [local.name, variable.get(), *running]
            running.remove(name)
            yield seen

    async with background(service, pair[1]):
        results = await side_by_side(client, STATE, "a", "b", "c")
        results |= await side_by_side(client, STATE, "later")
    assert results == {name: [["", ""]] + [[name] * 3] * 5 for name in ("a", "b", "c", "later")}
    await until(lambda: not any(thread.is_alive() for thread in begun))


async def test_every_stream_and_call_has_what_the_initializer_set(pair):
    service, client, runs = rpc.Service(), rpc.Client(pair[0]), []
    once = rpc.Method("once", None, list[str])

    def initialize():
        runs.append(None)
        local.device = "cuda:1"
        variable.set("precise")

    def look(_):
        try:
            return [local.device, variable.get()]
        finally:
            variable.set("changed")

    @service.handle(STATE, threads=1, initializer=initialize)
    def state(_):
        yield look(None)
        yield from ([] for _ in range(5))

    service.handle(once, threads=1, initializer=initialize)(look)
    async with background(service, pair[1]):
        for _ in range(3):
            assert await client.call(once, None) == ["cuda:1", "precise"]
            assert (await read(client.stream(STATE, "")))[0] == ["cuda:1", "precise"]
        assert len(runs) == 2, "an initializer may be costly, so its thread is used again"
        for items in (await side_by_side(client, STATE, "a", "b", "c")).values():
            assert items[0] == ["cuda:1", "precise"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("initializer", [None, int])
async def test_tensors_are_not_changed_by_anothers_autocast_or_grad_mode(pair, initializer):
    import torch

    service, client = rpc.Service(), rpc.Client(pair[0])
    bare = rpc.Method("bare", None, bool)

    def describe():
        product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        return [str(product.dtype), str(product.requires_grad)]

    @service.handle(STATE, threads=1, initializer=initializer)
    def state(mode):
        with torch.autocast("cpu", enabled=mode == "cast"), torch.set_grad_enabled(mode != "cast"):
            yield from (describe() for _ in range(5))
        torch.set_grad_enabled(False)

    @service.handle(bare, threads=1, initializer=initializer)
    def switch_off(_):
        was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        return was_enabled

    async with background(service, pair[1]):
        for _ in range(2):
            assert await side_by_side(client, STATE, "cast", "plain") == {
                "cast": [["torch.bfloat16", "False"]] * 5,
                "plain": [["torch.float32", "True"]] * 5,
            }
            assert await client.call(bare, None)


async def test_an_async_handler_keeps_its_torch_modes_to_itself(pair):
    torch = pytest.importorskip("torch")
    service, client = rpc.Service(), rpc.Client(pair[0])
    once, weight = rpc.Method("once", str, list[str]), torch.ones(1, 1, requires_grad=True)
    modes = {
        "plain": (contextlib.nullcontext, "float32 True False"),
        "no_grad": (torch.no_grad, "float32 False False"),
        "inference": (torch.inference_mode, "float32 False True"),
        "cast": (lambda: torch.autocast("cpu"), "bfloat16 True False"),
        "half": (lambda: torch.autocast("cpu", torch.float16), "float16 True False"),
    }

    def describe():
        product = weight @ torch.ones(1, 1)
        dtype = str(product.dtype).removeprefix("torch.")
        return [f"{dtype} {product.requires_grad} {product.is_inference()}"]

    @service.handle(STATE)
    async def state(mode):
        with modes[mode][0]():
            for _ in range(200):
                yield describe()

    @service.handle(once)
    async def call(mode):
        with modes[mode][0]():
            await anyio.sleep_forever()

    async with background(service, pair[1]):
        for mode in modes:
            async with background(client.call, once, mode):
                results = await side_by_side(client, STATE, *reversed(modes))
                assert results == {name: [[seen]] * 200 for name, (_, seen) in modes.items()}
                assert describe() == [modes["plain"][1]]
    assert describe() == [modes["plain"][1]]
