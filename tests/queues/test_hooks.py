"""Types of the program's own, carried by `enc_hook` and `dec_hook` on queues and in RPC."""

from contextlib import asynccontextmanager
from typing import Any

import anyio
import msgspec
import numpy as np
import pytest

import aiordma
from aiordma import rpc
from aiordma._base.hooks import Hooks
from aiordma._base.raw import address_of
from aiordma._queues.codec import Codec

from ..support.kinds import mapped

pytestmark = [pytest.mark.anyio, pytest.mark.transports("shm")]

SMALL, LARGE = 100, 1 << 20  # inside a call's envelope, and in pieces on a queue of its own


class Box:
    def __init__(self, inside):
        self.inside = inside


class Crate(msgspec.Struct):
    boxes: list[Box]
    beside: np.ndarray


BOXED = {"enc_hook": lambda box: box.inside, "dec_hook": lambda cls, inside: cls(inside)}


@asynccontextmanager
async def client_of(service, pair):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(service, pair[1])
        yield rpc.Client(pair[0])
        await service.shutdown()


@pytest.fixture(params=["queue", "rpc", "thread"])
async def carry(request, pair):
    """Sends an item as the given type, and returns what arrives. In RPC it comes back too."""

    async def by_queue(item, kind, **hooks):
        out, back = (conn.queue("q", kind, **hooks) for conn in pair)
        await out.send(item)
        return await back.recv()

    async def by_rpc(item, kind, **hooks):
        method, service = rpc.Method("m", kind, kind, **hooks), rpc.Service()

        async def echo(item):
            return item

        if request.param == "thread":
            service.handle(method, threads=1)(lambda item: item)
        else:
            service.handle(method)(echo)
        async with client_of(service, pair) as client:
            try:
                return await client.call(method, item)
            except aiordma.Error as error:
                failure = error  # raised outside, or the task group would wrap it
            finally:
                await service.shutdown()
        raise failure

    return by_queue if request.param == "queue" else by_rpc


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_a_hook_may_return_arrays(carry, size):
    array = np.random.default_rng(0).integers(0, 256, size, "u1")
    sent = Crate([Box(array), Box({"half": array[::2], "n": np.int8(3)}), Box(Box(4))], array[:5])
    got = await carry(sent, Crate, **BOXED)
    first, second, third = (box.inside for box in got.boxes)
    assert np.array_equal(first, array) and np.array_equal(second["half"], array[::2])
    assert (second["n"], third, got.beside.tolist()) == (3, 4, array[:5].tolist())


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_a_hook_may_return_tensors(carry, size):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.rand(size // 4))
    assert torch.equal((await carry(Box([weight]), Box, **BOXED)).inside[0], weight)


def refilling(size):
    """Hooks that send a box's number as one array, which is filled anew for each box."""
    scratch = np.empty(size, "u1")

    def fill(box):
        scratch[:] = box.inside
        return scratch

    return {"enc_hook": fill, "dec_hook": lambda cls, array: cls(np.unique(array).item())}


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_a_hook_may_refill_one_array_within_a_message(carry, size):
    """Its address is then the same each time, as if the boxes were tied."""
    got = await carry([Box(1), Box(2), Box(3)], list[Box], **refilling(size))
    assert [box.inside for box in got] == [1, 2, 3]


async def test_a_hook_may_refill_one_array_while_messages_wait(pair):
    hooks = refilling(LARGE)
    out, back = (conn.queue("q", Box, capacity=1, **hooks) for conn in pair)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(out.send_many, [Box(1), Box(2)])
        tasks.start_soon(out.send, Box(3))
        tasks.start_soon(out.send, Box(4))
        assert sorted([(await back.recv()).inside for _ in range(4)]) == [1, 2, 3, 4]


async def test_a_handler_may_refill_what_its_reply_holds(pair):
    method, service = rpc.Method("m", int, Box, **BOXED), rpc.Service()
    box, got = Box(np.empty(LARGE, "u1")), {}

    @service.handle(method)
    async def fill(number):
        box.inside[:] = number
        return box

    async def call(number):
        got[number] = np.unique((await client.call(method, number)).inside).tolist()

    async with client_of(service, pair) as client, anyio.create_task_group() as tasks:
        for number in range(4):
            tasks.start_soon(call, number)
    assert got == {number: [number] for number in range(4)}


def test_only_what_a_hook_could_change_is_copied():
    def is_copied(item, hook):
        addresses = []

        def noted(box):
            addresses.append(address_of(array := hook(box)))
            return {"array": array}

        message = Codec("q", Any, hooks=Hooks(noted)).encode(item)
        return address_of(message.parts[0]) != addresses[0]

    array = np.zeros(LARGE, "u1")
    assert not is_copied([Box(array)], lambda box: box.inside)
    assert not is_copied(Crate([Box({"a": [array]})], array), lambda box: box.inside["a"][0][1:])
    assert not is_copied(Box(array), lambda box: box.inside + 1)
    assert is_copied(Box(None), lambda box: array)
    assert is_copied(Box(Box(array)), lambda box: box.inside.inside)


async def test_a_subclass_of_an_array_goes_to_the_hook_if_the_type_names_it(carry):
    sent = np.ma.masked_array([1, 2, 3], [0, 1, 0])
    got = await carry(
        sent,
        np.ma.MaskedArray,
        enc_hook=lambda array: (array.data, array.mask),
        dec_hook=lambda cls, both: cls(*both),
    )
    assert got.tolist() == [1, None, 3]


def truncated_array():
    return mapped(bytes(8192), over=lambda pages: np.frombuffer(pages, "u1"), then="truncate")


def decline(*_):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ({"enc_hook": decline}, r"enc_hook does not take Box - at `\$\[0\]`"),
        ({"enc_hook": lambda box: {}["key"]}, "enc_hook raised KeyError for Box: 'key'"),
        ({"enc_hook": lambda box: box}, "(?i)recursion|Stack overflow"),
        ({"enc_hook": lambda box: truncated_array()}, "truncated"),
        ({"enc_hook": lambda box: [memoryview(b"abc")[::2]]}, "not contiguous"),
        ({"enc_hook": None}, "Box is not a type that a message can hold"),
        ({"dec_hook": decline}, r"dec_hook does not take Box - at `\$\[0\]`"),
        ({"dec_hook": lambda cls, n: n / 0}, "dec_hook raised ZeroDivisionError for Box"),
        ({"dec_hook": lambda cls, n: n}, "Expected `Box`, got `int`"),
        ({"dec_hook": None}, "there is no dec_hook to make a Box"),
    ],
)
@pytest.mark.parametrize("carry", ["queue", "rpc"], indirect=True)
async def test_a_hook_that_fails_is_named(carry, hooks, cause):
    with pytest.raises((aiordma.MessageError, rpc.RemoteError), match=cause):
        await carry([Box(1)], list[Box], **BOXED | hooks)


async def test_a_queue_goes_on_after_a_hook_fails(pair):
    out = pair[0].queue("q", Box, enc_hook=lambda box: 6 // box.inside)
    back = pair[1].queue("q", Box, dec_hook=lambda cls, n: cls(6 // (n - 1)))
    for unfit, cause in ((Box(0), "ZeroDivisionError"), (3, "expected Box, got int")):
        with pytest.raises(aiordma.MessageError, match=cause):
            await out.send(unfit)
    await out.send_many([Box(6), Box(2)])
    with pytest.raises(aiordma.MessageError, match="ZeroDivisionError"):
        await back.recv()
    assert (await back.recv()).inside == 3


async def test_hooks_are_checked_when_a_queue_is_opened(pair):
    with pytest.raises(TypeError, match=r"Box is not a Struct.* needs an enc_hook"):
        pair[0].queue("q", list[Box])
    with pytest.raises(TypeError, match="dec_hook is a function or None, not str"):
        rpc.Method("m", Box, None, dec_hook="decode")
    queue = pair[0].queue("q", Box, **BOXED)
    assert pair[0].queue("q", Box) is pair[0].queue("q", Box, **BOXED) is queue
    with pytest.raises(ValueError, match="not with this enc_hook"):
        pair[0].queue("q", Box, enc_hook=repr)
