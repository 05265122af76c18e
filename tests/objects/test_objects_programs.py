"""Servers that are short of file descriptors or fork, the HTTP gateway, and a real model."""

import asyncio
import errno
import itertools
import json
import os
import resource
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

import aiordma
from aiordma.objects import DirectoryStore, ObjectClient, ObjectService, _fd_budget, _wire

from ..support.helpers import MIB, background, noise, until
from ..support.programs import expect, run, serving, started

DEEP = "d/" * 62


async def read_whole(client, key):
    """Unlike a short `get`, it makes the server hold the file open."""
    async with client.open(key) as reader:
        await reader.readinto(data := bytearray(reader.size))
    return data


@pytest.fixture
async def dial_limited(tmp_path):
    """Makes clients of a server in another process, which has 1,024 file descriptors."""
    (tmp_path / DEEP).mkdir(parents=True)
    for key in ("k", DEEP + "k"):
        (tmp_path / key).write_bytes(b"data")
    with serving(tmp_path) as server:
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        opened = []

        async def dial():
            config = aiordma.Config(transports="shm", connect_timeout=60)
            opened.append(await aiordma.connect(server.option.partition("=")[2], config=config))
            return ObjectClient(opened[-1])

        dial.open_fds = lambda: len(os.listdir(f"/proc/{server.pid}/fd"))
        yield dial
        for conn in opened:
            conn.abort()
        await anyio.lowlevel.checkpoint()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("work", ["get", "put", "deep"])
async def test_operations_wait_in_order_for_fds(dial_limited, work):
    done = []

    async def operate(client, number):
        folder = DEEP if work == "deep" else ""
        if work == "get" or (work == "deep" and number % 8):
            assert await read_whole(client, folder + "k") == b"data"
        else:
            await client.put(key := f"{folder}{number}/k", b"new")
            assert (await client.stat(key)).size == 3
            assert await client.list(key) == [key]
            await client.delete(key)
        done.append(number)

    clients = [await dial_limited() for _ in range(12)]
    async with anyio.create_task_group() as tasks:
        for number in range(12 * 128):
            tasks.start_soon(operate, clients[number // 128], number)
        await until(lambda: done)
        late = await dial_limited()
        assert await late.get("k") == b"data"
    assert await late.list() == [DEEP + "k", "k"]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_open_readers_hold_up_others_only_when_fds_run_out(dial_limited):
    clients = [await dial_limited() for _ in range(16)]

    async def hold(client):
        async with client.open("k") as reader:
            await release.wait()
            assert await reader.readinto(bytearray(4)) == 4

    release = anyio.Event()
    async with anyio.create_task_group() as tasks, AsyncExitStack() as readers:
        while dial_limited.open_fds() < 1024 - 40:
            await readers.enter_async_context(clients[0].open("k"))
            clients.append(clients.pop(0))
        for client in clients:
            assert await read_whole(client, "k") == b"data"
        for client in clients * 6:
            tasks.start_soon(hold, client)
        await until(lambda: dial_limited.open_fds() >= 1024 - 26)
        late = await dial_limited()
        assert (await late.stat(DEEP + "k")).size == 4
        async with background(read_whole, late, "k") as reading:
            for _ in range(20):  # each takes the server longer than opening a file would
                await late.stat(DEEP + "k")
            assert not reading.done()
            await readers.aclose()
            assert await reading() == b"data"
        release.set()


def test_waiting_for_fds_is_linear_and_cancellable_on_any_loop(tmp_path, monkeypatch):
    (tmp_path / "k").write_bytes(b"data")
    store, checks = DirectoryStore(tmp_path), []
    monkeypatch.setattr(_fd_budget._Budget, "_free", lambda _: checks.append(None) or 0)
    monkeypatch.setattr(_fd_budget, "_RECHECK_SECONDS", 1000)

    async def main():
        order = []

        async def read(number):
            async with store.open("k", None):
                order.append(number)

        async with anyio.create_task_group() as patient, store.open("k", None):
            async with anyio.create_task_group() as hasty:
                for number in range(1000):
                    (hasty if number % 10 else patient).start_soon(read, number)
                await anyio.wait_all_tasks_blocked()
                hasty.cancel_scope.cancel()
            assert not order
        assert sorted(order) == list(range(0, 1000, 10))

    for backend in ("asyncio", "trio", "asyncio"):
        checks.clear()
        anyio.run(main, backend=backend)
        assert len(checks) < 3000


def test_a_forked_child_does_not_wait_for_its_parents_waiters(tmp_path):
    program = """
import asyncio, os, sys
from aiordma.objects import DirectoryStore, _fd_budget, _wire
store = DirectoryStore(sys.argv[1])
_fd_budget._Budget._free = lambda _: 0
async def replace():
    async with asyncio.timeout(60), store.create("k", None) as upload:
        await upload.commit(_wire.Put("k", False, False))
asyncio.run(replace())
held = store.open("k", None)
(loop := asyncio.new_event_loop()).run_until_complete(held.__aenter__())
with store._folder._reshaping:
    if not os.fork():
        asyncio.run(replace())
        os._exit(0)
assert os.wait()[1] == 0
loop.run_until_complete(held.__aexit__(None, None, None))
"""
    run("-c", program, str(tmp_path))


def test_a_change_survives_running_out_of_fds_at_any_step(tmp_path, monkeypatch):
    store, real_open = DirectoryStore(tmp_path), os.open
    monkeypatch.setattr(_fd_budget, "_RECHECK_SECONDS", 0)

    def failing_open(*args, **options):
        if next(opens) in failing:
            raise OSError(errno.EMFILE, "Too many open files")
        return real_open(*args, **options)

    async def main():
        async with store.create("a/b/c", None) as upload:
            await upload.commit(_wire.Put("a/b/c", False, False))
        assert (await store.scan(_wire.Scan("", True, True, True, 100))).entries == ["a/b/c"]
        await store.delete("a/b/c")

    monkeypatch.setattr(os, "open", failing_open)
    for number in itertools.count():
        opens, failing = itertools.count(), [number]
        anyio.run(main)
        assert os.listdir(tmp_path) == []
        if next(opens) <= number:
            break
    failing = range(1 << 30)
    monkeypatch.setattr(_fd_budget, "_GIVE_UP_SECONDS", 0)
    with pytest.raises(OSError, match="ulimit -n"):
        anyio.run(main)


def test_the_gateway_example(tmp_path):
    (tmp_path / "in").write_bytes(data := noise(5 * MIB))
    with started("examples/http_gateway.py", "serve", tmp_path, "--port=0") as gateway:
        port = "--port=" + expect(gateway, r"port (\d+)")[1]
        run("examples/http_gateway.py", "put", "a b/ü?", tmp_path / "in", port)
        result = run("examples/http_gateway.py", "get", "a b/ü?", tmp_path / "out", port)
    assert result.stdout.startswith(f"200: {len(data)} bytes over shm")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "a b/ü?").read_bytes() == data


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.transports("shm", "tcp", "strict")
async def test_the_gateway_answers_4xx_for_a_bad_descriptor_and_5xx_for_a_failed_transfer(
    configure, tmp_path_factory, monkeypatch
):
    from aiohttp.test_utils import TestClient, TestServer

    from examples.http_gateway import DESCRIPTOR, gateway

    (folder := tmp_path_factory.mktemp("objects")).joinpath("k").write_bytes(b"0123456789")
    service, memory = ObjectService(DirectoryStore(folder)), bytearray(10)
    async with (
        aiordma.serve(service, port=0, config=configure()) as server,
        TestClient(TestServer(gateway(service, server))) as http,
        aiordma.connect("127.0.0.1", server.port, config=configure()) as conn,
    ):

        async def status(descriptor, path="/k", verb="GET"):
            async with http.request(verb, path, headers={DESCRIPTOR: str(descriptor)}) as response:
                return response.status

        good, revoked = [await conn.expose(memory, "w") for _ in range(2)]
        await revoked.revoke()
        await until(lambda: server.connections)
        foreign = str(good.remote).replace(conn.id, "0" * 32)
        for descriptor in ("", "nonsense", foreign, revoked.remote, good.remote[:9]):
            assert await status(descriptor) == 400
        assert await status(good.remote, verb="PUT") == 400
        assert await status(good.remote, "/gone") == 404
        assert await status(good.remote, "/k?offset=11") == 416
        assert (await status(good.remote, "/k?offset=8"), memory) == (200, b"89" + bytes(8))

        loop = asyncio.get_running_loop()

        async def abort():
            conn.abort()

        def cut_the_connection(*arguments, preadv=os.preadv):
            asyncio.run_coroutine_threadsafe(abort(), loop).result()
            return preadv(*arguments)

        monkeypatch.setattr(os, "preadv", cut_the_connection)
        assert await status(good.remote) == 502


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.transports("shm", "tcp", "strict")
async def test_one_of_distilgpt2s_tensors_is_fetched_by_range(pair):
    import huggingface_hub
    import safetensors
    import torch

    path = Path(huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    blob, name = path.resolve(), "transformer.h.3.mlp.c_fc.weight"
    client = ObjectClient(pair[0])
    async with background(ObjectService(DirectoryStore(blob.parent), read_only=True), pair[1]):
        length = int.from_bytes(await client.get(blob.name, length=8), "little")
        entry = json.loads(bytes(await client.get(blob.name, offset=8, length=length)))[name]
        (start, end), tensor = entry["data_offsets"], torch.empty(entry["shape"])
        await client.get(blob.name, into=tensor, offset=8 + length + start, length=end - start)
    with safetensors.safe_open(path, "pt") as reference:
        assert torch.equal(tensor, reference.get_tensor(name))


SERVER_PROGRAM = """
import asyncio, os, sys, threading, aiordma
from aiordma.objects import DirectoryStore, ObjectClient, ObjectService

async def main(data):
    async with aiordma.serve(service, port=0) as server:
        async with aiordma.connect("127.0.0.1", server.port) as conn:
            await ObjectClient(conn).put("k", [data])  # a list passes through a disk buffer
            print(bytes(await ObjectClient(conn).get("k")), flush=True)
    return service._disk_buffers._free[-1]

service = ObjectService(DirectoryStore(sys.argv[1]))
buffer = asyncio.run(main(b"parent"))
"""
THEN_FORK = """
if os.fork() == 0:
    asyncio.run(main(b"child"))
    os._exit(0)
os.wait()
print(bytes(buffer[:6]))
"""
THEN_END_THE_MAIN_THREAD = """
def later():
    threading.main_thread().join()
    asyncio.run(main(b"later"))

threading.Thread(target=later).start()
"""


def test_a_forked_server_has_buffers_and_threads_of_its_own(tmp_path):
    output = run("-c", SERVER_PROGRAM + THEN_FORK, tmp_path).stdout
    assert output.split() == ["b'parent'", "b'child'", "b'parent'"]


def test_a_server_outlives_the_main_thread(tmp_path):
    output = run("-c", SERVER_PROGRAM + THEN_END_THE_MAIN_THREAD, tmp_path).stdout
    assert output.split() == ["b'parent'", "b'later'"]
