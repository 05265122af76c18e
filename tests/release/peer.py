"""One end of a connection between two builds: `peer.py listen|ADDRESS SCENARIO...`.

It uses only the first release's public API, except where it asks `IS_NEW`. Each end checks what
arrives against values of its own making, since an echo would hide a mistake made in both
directions. It prints each scenario that passed, and then where its aiordma modules came from.
"""

import asyncio
import errno
import itertools
import os
import random
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import aiordma
from aiordma import rpc
from aiordma.objects import DirectoryStore, MemoryStore, ObjectClient, ObjectService, RangeError
from aiordma.pipeline import Pipeline, Stage, StageError

TRANSPORT = os.environ["AIORDMA_TRANSPORTS"]
# Above queue_bytes, the link's ring and an object server's buffer. Emulated verbs are slow, so
# their test lowers queue_bytes.
LARGE = (512 << 10 if TRANSPORT == "verbs" else 5 << 20) + 3
PAGE = 4096


def noise(size, seed=0):
    block = random.Random(seed).randbytes(min(size, 65521))  # a prime, so no shift hides in it
    return (block * (size // 65521 + 1))[:size]


def same(array, expected):
    return array.dtype == expected.dtype and np.array_equal(array, expected)


@contextmanager
def raises(kind, /, **attributes):
    try:
        yield
    except kind as error:
        assert {name: getattr(error, name) for name in attributes} == attributes, repr(error)
    else:
        raise AssertionError(f"no {kind.__name__}")


async def meet(conn):
    """Wait until the peer has come this far too."""
    await conn.queue("meet", bytes).send(b"")
    await conn.queue("meet", bytes).recv()


@asynccontextmanager
async def offering(conn, service):
    """Serve on a port of its own, and tell the peer where. It serves until the two `meet`."""
    async with aiordma.serve(service, port=0) as server:
        await conn.queue("addresses", str).send(f"127.0.0.1:{server.port}")
        yield
        await meet(conn)


async def offered(conn):
    return await conn.queue("addresses", str).recv()


class Batch(msgspec.Struct):
    step: int
    hidden: np.ndarray
    notes: dict[str, Any]


ARRAYS = [
    np.arange(24, dtype="f4").reshape(2, 3, 4).T,
    np.arange(5, dtype=">i2"),
    np.array(1 + 2j),
    np.zeros((0, 3), "f2"),
    np.array([True, False]),
    np.array(["a", "模型"]),
    np.array([1, 2], "M8[ns]"),
    np.array([(1, [2.5, 3])], [("id", "u1"), ("at", "f8", 2)]),
    np.arange(40_000, dtype="u8"),
]
NOTES = {"text": "模型", "nested": [1, 2.5, None, {"bytes": b"\0"}]}
SIZES = [0, 1, 4096, 32_769, 300_000, LARGE]


async def _send_messages(conn):
    for size in SIZES:
        await conn.queue("bytes", bytes).send(noise(size, size))
    await conn.queue("bytes", bytes).send_eof()
    await conn.queue("many", int).send_many(range(300))
    for number in range(10):  # each needs credit back
        await conn.queue("narrow", int, capacity=1).send(number)
    for step, array in enumerate(ARRAYS):
        await conn.queue("arrays", np.ndarray).send(array)
        await conn.queue("structs", Batch).send(Batch(step, array, NOTES))
    await conn.queue("untyped", dict[str, Any]).send({"array": ARRAYS[0], "scalar": np.int32(7)})
    await conn.queue("mistyped", str).send("text")
    await conn.queue("closed", str).send("last")
    await conn.queue("closed", str).aclose()
    with raises(LookupError):
        async with conn.queue("aborted", str):
            raise LookupError


async def _receive_messages(conn):
    assert [m async for m in conn.queue("bytes", bytes)] == [noise(size, size) for size in SIZES]
    for name, count in (("many", 300), ("narrow", 10)):
        assert [await conn.queue(name, int).recv() for _ in range(count)] == list(range(count))
    for step, array in enumerate(ARRAYS):
        assert same(await conn.queue("arrays", np.ndarray).recv(), array)
        batch = await conn.queue("structs", Batch).recv()
        assert (batch.step, batch.notes) == (step, NOTES) and same(batch.hidden, array)
    untyped = await conn.queue("untyped", dict[str, Any]).recv()
    assert same(untyped["array"], ARRAYS[0]) and untyped["scalar"] == 7
    with raises(aiordma.MessageError):
        await conn.queue("mistyped", int).recv()
    async with conn.queue("closed", str) as queue:
        assert [text async for text in queue] == ["last"]
    async with conn.queue("aborted", str) as queue:
        with raises(aiordma.BrokenError):
            await queue.recv()


class _Prefixed:
    """Gives each direction queue names of its own."""

    def __init__(self, conn, prefix):
        self.queue = lambda name, kind, **options: conn.queue(f"{prefix} {name}", kind, **options)


async def queues(conn, listens):
    await asyncio.gather(
        _send_messages(_Prefixed(conn, listens)), _receive_messages(_Prefixed(conn, not listens))
    )


PAGES = [(0, 7), (2, 1), (1, 100)]  # local, remote


async def _own(conn, memory):
    offers, view = conn.queue("offers", aiordma.RemoteBuffer), memoryview(memory)
    view[:] = noise(LARGE)
    async with conn.expose(memory, "rw") as grant, conn.expose(memory, "r") as read_only:
        await offers.send_many([grant.remote, read_only.remote])
        assert await grant.notified() == 2**32 - 1
        expected = bytearray(noise(LARGE, 1))
        expected[5:7] = b"hi"
        for local, remote in PAGES:
            expected[remote * PAGE : (remote + 1) * PAGE] = noise(3 * PAGE, 2)[local * PAGE :][
                :PAGE
            ]
        assert bytes(view) == expected
        assert await grant.notified() == 7
    await meet(conn)  # the peer now tries the revoked grant
    await meet(conn)
    assert bytes(view) == expected


async def _borrow(conn):
    offers = conn.queue("offers", aiordma.RemoteBuffer)
    remote, read_only = await offers.recv(), await offers.recv()
    assert bytes(await conn.read(read_only)) == (initial := noise(LARGE))
    assert await conn.read(remote[9:19], into=bytearray(10)) == initial[9:19]
    pages = await conn.read_pages(remote, bytearray(3 * PAGE), PAGES, PAGE)
    assert pages == b"".join(initial[page * PAGE :][:PAGE] for _, page in sorted(PAGES))
    with raises(aiordma.AccessError):
        await conn.write(read_only, b"no")
    await conn.write(remote, noise(LARGE, 1))
    await conn.write(remote[5:], b"hi")
    await conn.write_pages(remote, noise(3 * PAGE, 2), PAGES, PAGE, notify=2**32 - 1)
    await conn.write(remote[5:], b"hi", notify=7)
    await meet(conn)
    with raises(aiordma.AccessError):
        await conn.write(remote, b"too late")
    with raises(aiordma.AccessError):
        await conn.read(read_only)
    await meet(conn)


async def transfers(conn, listens):
    """Each side owns in turn. On shm, only allocated memory is written directly."""
    for make in (aiordma.allocate, bytearray):
        for owns in (listens, not listens):
            await (_own(conn, make(LARGE)) if owns else _borrow(conn))


IS_NEW = hasattr(aiordma.VerbsConfig(), "relaxed_ordering")
CUTS = [0, 5, 5, 3 * PAGE + 1, 70_000, 100_000]


def in_parts(make, data):
    parts = [make(end - start) for start, end in itertools.pairwise(CUTS)]
    for part, start in zip(parts, CUTS, strict=False):
        memoryview(part)[:] = data[start : start + len(part)]
    return parts


async def _use_parts(conn, make):
    """Today's end: it owns a list, and then moves lists through the release's grants."""
    offers, size = conn.queue("offers", aiordma.RemoteBuffer), CUTS[-1]
    owned = in_parts(make, noise(size))
    async with conn.expose(owned, "rw") as grant:
        await offers.send(grant.remote)
        assert await grant.notified() == 1
        assert b"".join(owned) == noise(size, 1)
    remote, read_only = await offers.recv(), await offers.recv()
    for call, paging in ((conn.read, ()), (conn.read_pages, ([(0, 0)], PAGE))):
        try:
            await call(read_only, owned, *paging, notify=2)
        except aiordma.AccessError as error:
            assert "lacks `notify` on a read-only grant" in str(error)
        else:
            raise AssertionError("no AccessError")
    assert b"".join(owned) == noise(size, 1)
    await conn.read([read_only[:9], remote[9:]], owned)
    assert b"".join(owned) == noise(size, 2)
    await conn.read(remote, owned, notify=3)
    await conn.write([remote[:PAGE], remote[PAGE:]], in_parts(make, noise(size, 3)), notify=4)
    await meet(conn)
    await conn.queue("joined", bytes).send(owned)


async def _face_parts(conn, make):
    offers, size = conn.queue("offers", aiordma.RemoteBuffer), CUTS[-1]
    remote = await offers.recv()
    assert bytes(await conn.read(remote)) == noise(size)
    await conn.write(remote[4 * PAGE :], noise(size, 1)[4 * PAGE :])
    await conn.write_pages(remote, noise(size, 1), [(n, n) for n in (3, 0, 2, 1)], PAGE, notify=1)
    memoryview(memory := make(size))[:] = noise(size, 2)
    async with conn.expose(memory, "rw") as grant, conn.expose(memory, "r") as read_only:
        await offers.send_many([grant.remote, read_only.remote])
        assert [await grant.notified(), await grant.notified()] == [3, 4]
        assert bytes(memory) == noise(size, 3)
        await meet(conn)
    assert await conn.queue("joined", bytes).recv() == noise(size, 2)


async def parts(conn, listens):
    for make in (aiordma.allocate, bytearray):
        await (_use_parts if IS_NEW else _face_parts)(conn, make)


async def concurrent_messages(conn, listens):
    """Today's sender has several large messages in flight on a queue, and the release has one."""
    sizes = [LARGE, 300_000, 5, 40_000, 300_000, LARGE]
    for kind in (bytes, memoryview):
        queue = conn.queue(f"concurrent {kind.__name__}", kind)
        sends = asyncio.gather(*(queue.send(noise(n, seed)) for seed, n in enumerate(sizes)))
        for seed, size in enumerate(sizes):
            assert bytes(await queue.recv()) == noise(size, seed), seed
        await sends


async def into_and_ties(conn, listens):
    """A release sends no preface and takes no ties."""
    queue, array = conn.queue("tied", list[np.ndarray]), np.frombuffer(noise(LARGE), "u1")
    options = {"into": [np.zeros_like(array), np.zeros_like(array)]} if IS_NEW else {}
    _, received = await asyncio.gather(queue.send([array, array]), queue.recv(**options))
    assert all(same(each, array) for each in [*received, *options.get("into", ())])
    assert len(received) == 2 and not np.shares_memory(*received)


async def newer_calls(conn, listens):
    """The release serves, and is asked for what it lacks."""
    for service in (_service(), ObjectService(MemoryStore())):
        if not IS_NEW:
            async with offering(conn, service):
                continue
        async with aiordma.connect(await offered(conn)) as to_service:
            if isinstance(service, rpc.Service):
                with raises(rpc.Unavailable):
                    async with rpc.Client(to_service).stream(
                        rpc.Stream("fail", None, int), None
                    ) as items:
                        await anext(items)
            else:
                await (client := ObjectClient(to_service)).put("key", b"old")
                assert (await client.stat("key")).version is None
                for call in (
                    lambda: anext(client.scan()),
                    partial(client.copy, "key", "other"),
                    partial(client.get, "key", version="1"),
                    partial(client.put, "key", b"new", exclusive=True),
                ):
                    with raises(OSError, errno=errno.ENOSYS):
                        await call()
                assert await client.get("key") == b"old"
        await meet(conn)


async def descriptors(conn, listens):
    texts = conn.queue("texts", list[str])
    async with conn.expose(noise(100, listens), "r") as grant:
        await texts.send([str(grant.remote), str(grant.remote[10:30])])
        whole_text, part_text = await texts.recv()
        whole, part = map(aiordma.RemoteBuffer.parse, (whole_text, part_text))
        assert (len(whole), len(part), whole.connection_id) == (100, 20, conn.id)
        assert (str(whole), str(whole[10:30]), whole[10:30]) == (whole_text, part_text, part)
        assert bytes(await conn.read(part)) == noise(100, not listens)[10:30]
        await meet(conn)


async def tensors(conn, listens):
    import torch

    dtypes = torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64
    ours = {str(dtype): torch.arange(60_000).reshape(200, 300).to(dtype).T for dtype in dtypes}
    queue = conn.queue("tensors", dict[str, torch.Tensor])
    await queue.send(ours)
    theirs = await queue.recv()
    for name, tensor in ours.items():
        assert theirs[name].dtype == tensor.dtype and torch.equal(theirs[name], tensor)


REVERSE = rpc.Method("reverse", bytes, bytes, idempotent=True)
DOUBLE = rpc.Method("double", Batch, Batch)
FILL = rpc.Method("fill", aiordma.RemoteBuffer, None)
FAIL = rpc.Method("fail", None, None)
HANG = rpc.Method("hang", None, None)
WAIT_FOR = rpc.Method("wait for", str, None)
HAS_DEADLINE = rpc.Method("has deadline", None, bool)


def _service():
    service = rpc.Service(labels=["blue"])
    events = {"started": asyncio.Event(), "cancelled": asyncio.Event()}

    @service.handle(REVERSE)
    async def reverse(data):
        return data[::-1]

    @service.handle(DOUBLE, threads=2)
    def double(batch):
        return Batch(batch.step + 1, batch.hidden * 2, batch.notes)

    @service.handle(FILL)
    async def fill(remote):
        await rpc.context().connection.write(remote, b"filled")

    @service.handle(FAIL)
    async def fail(_):
        raise KeyError("as asked")

    @service.handle(HANG)
    async def hang(_):
        events["started"].set()
        try:
            await asyncio.Event().wait()
        finally:
            events["cancelled"].set()

    @service.handle(WAIT_FOR)
    async def wait_for(name):
        await events[name].wait()

    @service.handle(HAS_DEADLINE)
    async def has_deadline(_):
        return rpc.context().deadline is not None

    return service


async def _call(conn):
    call = rpc.Client(conn).call
    requests = [noise(size, size) for size in (0, 10, 65_000, 66_000, LARGE)]
    replies = await asyncio.gather(*(call(REVERSE, request) for request in requests))
    assert replies == [request[::-1] for request in requests]
    for array in (ARRAYS[0], ARRAYS[-1]):  # inline, and on a queue of its own
        batch = await call(DOUBLE, Batch(1, array, NOTES))
        assert (batch.step, batch.notes) == (2, NOTES) and same(batch.hidden, array * 2)
    async with conn.expose(memory := bytearray(6), "w") as grant:
        await call(FILL, grant.remote)
    assert memory == b"filled"
    assert await call(HAS_DEADLINE, None, timeout=60) and not await call(HAS_DEADLINE, None)
    with raises(rpc.RemoteError, kind="KeyError"):
        await call(FAIL, None)
    with raises(rpc.RemoteError, kind="UnknownMethod"):
        await call(rpc.Method("unheard of", None, None), None)
    hanging = asyncio.create_task(call(HANG, None))
    await call(WAIT_FOR, "started")
    hanging.cancel()
    await call(WAIT_FOR, "cancelled")


async def calls(conn, listens):
    if listens:
        async with offering(conn, _service()):
            joiner = _service()
            joining = asyncio.create_task(joiner.join(await offered(conn)))
        await joiner.shutdown()
        await joining
        return
    async with aiordma.connect(address := await offered(conn)) as to_service:
        await _call(to_service)
    async with rpc.Pool([address]) as pool:
        assert await pool.call(REVERSE, b"dialled", label="blue") == b"dellaid"
    async with rpc.Pool() as pool, offering(conn, pool.admit):
        await pool.wait_ready("blue")
        assert await pool.call(REVERSE, b"joined", label="blue") == b"denioj"


async def _use_store(client):
    async def chunks():
        yield b"one "
        yield noise(100_000)

    contents = {"a/empty": b"", "a/large": noise(LARGE), "模型": b"one " + noise(100_000)}
    for key, data in contents.items():
        await client.put(key, chunks() if key == "模型" else data)
    assert (await client.list(), await client.list("a/l")) == (list(contents), ["a/large"])
    for key, data in contents.items():
        info = await client.stat(key)
        assert (info.key, info.size, bytes(await client.get(key))) == (key, len(data), data)
    part = await client.get("a/large", into=aiordma.allocate(100), offset=7, length=50)
    assert bytes(part) == contents["a/large"][7:57]
    async with client.open("a/large") as reader:
        window, read = bytearray(1 << 20), b""
        while count := await reader.readinto(window):
            read += window[:count]
    assert read == contents["a/large"]
    with raises(RangeError):
        await client.get("a/large", offset=LARGE + 1)
    await client.delete("a/large")
    with raises(KeyError):
        await client.get("a/large")


async def _be_refused(client):
    with raises(PermissionError):
        await client.put("key", b"")


async def objects(conn, listens):
    if listens:
        with tempfile.TemporaryDirectory() as folder:
            for store, read_only in (
                (MemoryStore(), False),
                (DirectoryStore(folder), False),
                (MemoryStore(), True),
            ):
                async with offering(conn, ObjectService(store, read_only=read_only)):
                    pass
        return
    for use in (_use_store, _use_store, _be_refused):
        async with aiordma.connect(await offered(conn)) as to_service:
            await use(ObjectClient(to_service))
        await meet(conn)


def _start_doubling():
    def step(array):
        if not array.size:
            raise ZeroDivisionError
        return array * 2

    return step


async def pipelines(conn, listens):
    """The driver and the second stage dial, and the first stage listens, so both hops are mixed."""
    if listens:
        first = Stage(lambda: lambda array: array + 1, np.ndarray, next=await offered(conn))
        async with offering(conn, first):
            pass
        return
    async with (
        offering(conn, Stage(_start_doubling, np.ndarray)),
        Pipeline(await offered(conn), np.ndarray) as pipeline,
    ):
        items = [np.arange(size) for size in (1, 2, 3, 4, 5, LARGE // 8)]
        outputs = await asyncio.gather(*map(pipeline.run, items))
        assert all(same(out, (item + 1) * 2) for out, item in zip(outputs, items, strict=True))
        with raises(StageError, stage=2, kind="ZeroDivisionError"):
            await pipeline.run(np.arange(0))


async def main(where, *scenarios):
    if listens := where == "listen":
        async with aiordma.listen(port=0) as listener:
            print("port", listener.port, flush=True)
            conn = await listener.accept()
    else:
        conn = await aiordma.connect(where)
    async with conn:
        assert conn.transport == TRANSPORT
        if binding := os.environ.get("AIORDMA_VERBS_BINDING"):
            assert conn.statistics().binding == binding
        for scenario in scenarios:
            await globals()[scenario](conn, listens)
            await meet(conn)
            print(scenario)
        # The dialler closes first, and the listener must see a clean end.
        if listens:
            await (last := conn.queue("last", str)).send("ready")
            assert [text async for text in last] == ["goodbye"]
        else:
            await (last := conn.queue("last", str)).recv()
            await last.send("goodbye")


def _packages():
    """The folder of the package that each loaded aiordma module is in. There should be one."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "aiordma":
            depth = module.__name__.count(".") - (not hasattr(module, "__path__"))
            yield str(Path(module.__file__).parents[depth])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
    print(*set(_packages()), sep="\n")
