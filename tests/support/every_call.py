"""Puts each kind of memory through each call. It prints a case first, so that a crash names it."""

import faulthandler
import os
import re
import sys
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import anyio
import numpy as np
import structlog

import aiordma
from aiordma import rpc
from aiordma._memory.parts import is_in_parts, parts_of
from aiordma.objects import MemoryStore, ObjectClient, ObjectService
from aiordma.pipeline import Pipeline, Stage

from . import fabric, kinds, strict_card
from .helpers import KIB, SLOW, noise

# The large one is over the limits for an inline call and for a message that is not direct.
SIZES = [8 * KIB] if SLOW else [8 * KIB, 264 * KIB]
PAGE = 4 * KIB
ASK = rpc.Method("ask", Any, Any)
ASK_BYTES = rpc.Method("ask bytes", bytes, bytes)


def is_tensor(thing):
    return isinstance(thing, getattr(sys.modules.get("torch"), "Tensor", ()))


def contents(thing):
    if is_in_parts(thing):
        return b"".join(map(contents, parts_of(thing)))
    if is_tensor(thing):
        flat = thing.detach().resolve_neg().contiguous().view(-1)
        return flat.view(sys.modules["torch"].uint8).clone().numpy().tobytes()
    return np.asarray(thing).tobytes() if isinstance(thing, np.ndarray) else bytes(thing)


def arrived(received, sent):
    if is_tensor(sent) or isinstance(sent, np.ndarray):
        assert (received.dtype, received.shape) == (sent.dtype, sent.shape)
    return contents(received)


class Calls:
    """A source's call returns the bytes that arrived. A destination's is given those to deliver."""

    async def open(self, stack, config):
        async def serve(handler):
            server = await stack.enter_async_context(
                aiordma.serve(handler, "127.0.0.1", 0, config=config)
            )
            return f"127.0.0.1:{server.port}"

        async def dial(address):
            return await stack.enter_async_context(aiordma.connect(address, config=config))

        async def answer(request):
            self.request = request
            return self.reply

        async with aiordma.listen("127.0.0.1", 0, config=config) as listener:
            self.near = await dial(f"127.0.0.1:{listener.port}")
            self.far = await stack.enter_async_context(await listener.accept())
        self.window = aiordma.allocate(max(SIZES))
        self.remote = (await self.far.expose(self.window, "rw")).remote
        service = rpc.Service()
        service.handle(ASK)(answer)
        service.handle(ASK_BYTES)(answer)
        self.rpc = rpc.Client(await dial(await serve(service)))
        self.objects = ObjectClient(await dial(await serve(ObjectService(MemoryStore()))))
        stage = await serve(Stage(lambda: self.step, Any))
        self.new_pipeline = partial(Pipeline, stage, Any, config=config)
        self.pipeline = await stack.enter_async_context(self.new_pipeline())

    def step(self, item):
        self.request = item
        return self.reply

    async def through_queue(self, how, kind, item):
        out, back = self.near.queue(str(kind), kind), self.far.queue(str(kind), kind)
        if how == "send_nowait":
            try:
                out.send_nowait(item)
            except aiordma.QueueFull:
                await out.send(item)
        else:
            await (out.send(item) if how == "send" else out.send_many([item]))
        return await back.recv()

    async def raw(self, how, kind, thing):
        return bytes(await self.through_queue(how, kind, thing))

    async def untyped(self, how, thing):
        return arrived((await self.through_queue(how, Any, {"key": [thing]}))["key"][0], thing)

    async def typed(self, how, thing):
        kind = np.ndarray if isinstance(thing, np.ndarray) else memoryview
        kind = sys.modules["torch"].Tensor if is_tensor(thing) else kind
        received = await self.through_queue(how, dict[str, list[kind]], {"key": [thing]})
        return arrived(received["key"][0], thing)

    async def rpc_request(self, thing):
        self.reply = None
        await self.rpc.call(ASK, {"key": [thing]})
        return arrived(self.request["key"][0], thing)

    async def rpc_reply(self, thing):
        self.reply = {"key": [thing]}
        return arrived((await self.rpc.call(ASK, None))["key"][0], thing)

    async def rpc_raw_request(self, thing):
        self.reply = b""
        await self.rpc.call(ASK_BYTES, thing)
        return self.request

    async def rpc_raw_reply(self, thing):
        self.reply = thing
        return await self.rpc.call(ASK_BYTES, b"")

    async def pipeline_item(self, thing):
        self.reply = None
        await self.pipeline.run({"key": [thing]})
        return arrived(self.request["key"][0], thing)

    async def pipeline_output(self, thing, *, ends_it):
        self.reply = {"key": [thing]}
        async with AsyncExitStack() as stack:
            line = (
                await stack.enter_async_context(self.new_pipeline()) if ends_it else self.pipeline
            )
            return arrived((await line.run(None))["key"][0], thing)

    async def expose(self, thing):
        async with self.far.expose(thing, "r") as grant:
            return bytes(await self.near.read(grant.remote))

    async def write(self, thing):
        await self.near.write(self.remote, thing)
        return bytes(self.window)[: self.size]

    async def write_pages(self, thing):
        await self.near.write_pages(self.remote, thing, self.pages(), PAGE)
        return bytes(self.window)[: self.size]

    async def put(self, thing):
        await self.objects.put("key", thing)
        return bytes(await self.objects.get("key"))

    async def expose_for_writing(self, thing, data):
        async with self.far.expose(thing, "w") as grant:
            await self.near.write(grant.remote, data)

    async def register_and_read(self, thing, data):
        with aiordma.register(thing) as buffer:
            await self.read(buffer, data)

    async def read(self, thing, data):
        memoryview(self.window)[: len(data)] = data
        await self.near.read(self.remote[: len(data)], thing)

    async def read_pages(self, thing, data):
        memoryview(self.window)[: len(data)] = data
        await self.near.read_pages(self.remote, thing, self.pages(), PAGE)

    async def get(self, thing, data):
        await self.objects.put("key", data)
        await self.objects.get("key", into=thing)

    async def readinto(self, thing, data):
        await self.objects.put("key", data)
        async with self.objects.open("key") as reader:
            await reader.readinto(thing)

    def pages(self):
        return [(page, page) for page in range(self.size // PAGE)]

    def sources(self, kind):
        """Each call, with its expectation and the errors by which it may refuse."""
        message = aiordma.MessageError, rpc.RemoteError
        field = kind.field and rf"{kind.field}.* at `\$\['key'\]\[0\]`"
        if self.size > min(SIZES):  # only the calls that take another path for it
            yield partial(self.untyped, "send"), field, message
            yield self.rpc_request, field, message
            yield self.rpc_reply, field, message
            return
        for how in ("send",) if SLOW else ("send", "send_nowait", "send_many"):
            yield partial(self.raw, how, bytes), kind.raw, message
            yield partial(self.raw, how, memoryview), kind.raw, message
            yield partial(self.untyped, how), field, message
            yield partial(self.typed, how), field, message
        for call in (self.expose, self.write, self.write_pages, self.put)[: 2 if SLOW else None]:
            yield call, kind.source, ValueError
        if not SLOW:  # these add nothing that depends on the device
            for call in (self.rpc_request, self.rpc_reply, self.pipeline_item):
                yield call, field, message
            if not field or self.near.transport != "verbs":  # a refusal costs a new connection
                yield partial(self.pipeline_output, ends_it=bool(field)), field, aiordma.Error
            yield self.rpc_raw_request, kind.raw, message
            yield self.rpc_raw_reply, kind.raw, message

    def destinations(self):
        if self.size > min(SIZES):
            return
        yield from (self.expose_for_writing, self.read)
        if not SLOW:
            yield from (self.register_and_read, self.read_pages, self.get, self.readinto)


async def expect(case, call, cause, errors):
    """Whether the call went through."""
    print(case, flush=True)
    try:
        with anyio.fail_after(120):
            await call()
    except errors as error:
        if cause is None or not re.search(cause, str(error)):
            raise
        return False
    assert cause is None, f"it should have been refused: {cause}"
    return True


async def try_kind(calls, name, kind, size):
    async def send(call):
        assert await call(thing) == data

    def label(call):
        words = [call.func.__name__, *call.args] if isinstance(call, partial) else [call.__name__]
        return f"{name}, {size} bytes: {' '.join(map(str, words))}"

    calls.size, data = size, noise(size)
    thing = kind.make(data)
    for call, cause, errors in calls.sources(kind):
        if cause and cause.startswith(kinds.NO_FIELD):
            continue
        memoryview(calls.window)[:size] = bytes(size)
        await expect(label(call), partial(send, call), cause, errors)
    for seed, call in enumerate(calls.destinations(), 1):
        data = noise(size, seed)
        if await expect(label(call), partial(call, thing, data), kind.destination, ValueError):
            assert contents(thing) == data


async def try_a_sharded_model(calls):
    state = kinds.sharded_state()
    tensor = sys.modules["torch"].Tensor
    send = partial(calls.through_queue, "send", dict[str, tensor])
    advice = r"DTensor.*to_local\(\).*full_tensor\(\).*'0.weight'"
    await expect("a sharded model", partial(send, state), advice, aiordma.MessageError)
    for remedy in ("to_local", "full_tensor"):
        plain = {key: getattr(value, remedy)() for key, value in state.items()}
        received = await send(plain)
        assert all(received[key].equal(plain[key]) for key in state)


async def main(family, transport):
    structlog.configure(processors=[], logger_factory=structlog.ReturnLoggerFactory())
    if family == "tensors":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        kinds.start_one_rank()
    async with AsyncExitStack() as stack:
        await (calls := Calls()).open(stack, aiordma.Config(transports=transport))
        for name, kind in getattr(kinds, family)().items():
            for size in SIZES:
                await try_kind(calls, name, kind, size)
        if family == "tensors":
            await try_a_sharded_model(calls)
    assert strict_card.violations == []
    print("done")


if __name__ == "__main__":
    faulthandler.enable()
    fabric.install_from_environment()
    anyio.run(main, *sys.argv[1:])
