"""`aiordma objects`, the HTTP gateway, and a real model's weights."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest

import aiordma
from aiordma.objects import DirectoryStore, ObjectClient, ObjectService

from .support.helpers import MIB, background, noise, until
from .support.programs import cli, expect, run, started

OBJECTS = sys.executable, "-m", "aiordma", "objects"


@contextmanager
def serving(folder, *options):
    with started(*OBJECTS[1:], "serve", folder, "--listen=127.0.0.1:0", *options) as server:
        server.option = "--server=127.0.0.1:" + expect(server, r"port (\d+)")[1]
        yield server


def test_files_and_pipes_go_there_and_back(tmp_path):
    (store := tmp_path / "store").mkdir()
    (tmp_path / "in").write_bytes(data := noise(40 * MIB + 1))
    with serving(store) as server:
        at = server.option
        cli("objects", "put", "a b/模型", tmp_path / "in", at)
        subprocess.run([*OBJECTS, "put", "pi\x1bpe", "-", at], input=data, check=True)
        subprocess.run([*OBJECTS, "put", "empty", "-", at], input=b"", check=True)
        assert cli("objects", "ls", at).stdout == "a b/模型\nempty\npi\\x1bpe\n"
        assert str(len(data)) in cli("objects", "ls", "-l", "a", at).stdout
        assert subprocess.check_output([*OBJECTS, "get", "pi\x1bpe", "-", at]) == data
        for key in ("a b/模型", "empty"):
            cli("objects", "get", key, tmp_path, at)
        assert ((tmp_path / "模型").read_bytes(), (tmp_path / "empty").read_bytes()) == (data, b"")
        cli("objects", "rm", "a b/模型", "empty", at)
        assert "no object 'empty'" in cli("objects", "rm", "empty", at, status=1).stderr
        server.terminate()
        assert server.wait() == 0
    assert os.listdir(store) == ["pi\x1bpe"]


def test_a_terminal_gets_a_progress_bar_and_a_read_only_server_refuses(tmp_path):
    (tmp_path / "k").write_bytes(bytes(MIB))
    ours, theirs = pty.openpty()
    with serving(tmp_path, "--read-only") as server, open(ours, "rb", 0) as terminal:
        subprocess.run([*OBJECTS, "get", "k", os.devnull, server.option], stderr=theirs, check=True)
        assert b"100%  1 MiB" in terminal.read(4096)
        refusal = cli("objects", "put", "k", os.devnull, server.option, status=1)
        assert "cannot put 'k': the store is read-only" in refusal.stderr
    os.close(theirs)


@pytest.mark.parametrize("victim", ["server", "client"])
def test_a_failed_get_leaves_the_old_file_and_nothing_else(tmp_path, victim):
    (store := tmp_path / "store").mkdir()
    (out := tmp_path / "out").mkdir()
    (out / "k").write_text("old")
    with open(store / "k", "wb") as sparse:
        sparse.truncate(64 << 30)
    with serving(store) as server, started(*OBJECTS[1:], "get", "k", out, server.option) as client:
        anyio.run(until, lambda: len(os.listdir(out)) == 2)
        server.kill() if victim == "server" else client.send_signal(signal.SIGTERM)
        assert client.wait() == 1
    assert {path.name: path.read_text() for path in out.iterdir()} == {"k": "old"}


def test_streams_are_appended_to_and_can_be_interrupted(tmp_path):
    (tmp_path / "k").write_bytes(bytes(MIB))
    (log := tmp_path / "log").write_bytes(b"precious")
    with serving(tmp_path) as server, open(log, "ab") as output:
        subprocess.run([*OBJECTS, "get", "k", "/dev/stdout", server.option], stdout=output)
        with started(*OBJECTS[1:], "get", "k", "-", server.option) as stalled:
            stalled.stdout.read(1)
            stalled.terminate()
            assert stalled.wait() == 1
    assert log.read_bytes() == b"precious" + bytes(MIB)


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

        token = anyio.lowlevel.current_token()

        def cut_the_connection(*arguments, preadv=os.preadv):
            anyio.from_thread.run_sync(conn.abort, token=token)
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


def test_another_kind_of_listener_is_found_out():
    with started("-m", "aiordma", "bench", "--listen", "127.0.0.1:0") as listener:
        at = "--server=127.0.0.1:" + expect(listener, r"port (\d+)")[1]
        result = cli("objects", "ls", at, status=1, AIORDMA_CONNECT_TIMEOUT="2")
    assert "is it an object server?" in result.stderr


SERVER_PROGRAM = """
import asyncio, os, sys, threading, aiordma
from aiordma.objects import DirectoryStore, ObjectClient, ObjectService

async def main(data):
    async with aiordma.serve(service, port=0) as server:
        async with aiordma.connect("127.0.0.1", server.port) as conn:
            await ObjectClient(conn).put("k", data)
            print(bytes(await ObjectClient(conn).get("k")), flush=True)
    return service._pool._free[-1]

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
