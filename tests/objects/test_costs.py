"""Work, memory and bytes on the link grow no faster than the job. Nothing is timed."""

import os
import sys
import tempfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest

import aiordma
from aiordma.objects import DirectoryStore, MemoryStore, ObjectClient, ObjectService
from aiordma.objects import _mover as mover
from aiordma.objects._wire import Put

from ..support.helpers import KIB, MIB, noise, until
from ..support.slow_link import carried, run_on_slow_link
from .conftest import once

pytestmark = pytest.mark.anyio


@contextmanager
def counting_calls():
    """Each call of a function in this thread, and each step of a generator."""
    calls = [0]

    def count(frame, event, argument):
        calls[0] += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


async def list_all(client):
    return len(await client.list())


async def scan_all(client):
    return len([info async for info in client.scan()])


async def walk(client, prefix=""):
    keys = [info.key async for info in client.scan(prefix, recursive=False)]
    return sum([await walk(client, key) if key.endswith("/") else 1 for key in keys])


@once
@pytest.mark.parametrize("listing", [list_all, scan_all, walk])
async def test_listing_a_memory_store_is_linear(served, monkeypatch, listing):
    monkeypatch.setattr("aiordma.objects._client._PAGE", KIB)
    work = []
    for count in (300, 3000):
        store = MemoryStore()
        for number in range(count):
            async with store.create(key := f"{number // 10:05}/{number}", None) as upload:
                await upload.commit(Put(key, False, False))
        async with served(store) as client:
            with counting_calls() as calls:
                assert await listing(client) == count
        work += calls
    assert work[1] < 12 * work[0]


@once
async def test_a_scan_reads_each_folder_once_and_then_forgets_it(served, folder, monkeypatch):
    monkeypatch.setattr("aiordma.objects._client._PAGE", 200)
    for number in range(600):
        (folder / (name := "ab"[number % 2])).mkdir(exist_ok=True)
        (folder / name / str(number)).touch()
    store, reads, scandir = DirectoryStore(folder), [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda fd: reads.append(fd) or scandir(fd))
    async with served(store) as client:
        assert (await list_all(client), len(reads), store._scanner.listings) == (600, 3, {})
        await anext(client.scan())
        await client.put("a/!", b"")
        assert (await anext(client.scan())).key == "a/!", "a new scan reads the folder again"
        for module in ("_directory", "_scanning"):
            monkeypatch.setattr(f"aiordma.objects.{module}.KEEP_SECONDS", 0.01)
        await anext(left_early := client.scan())
        await until(lambda: not store._scanner.listings)
        assert len([info async for info in left_early]) == 600


@once
async def test_work_is_linear_in_the_calls_made_at_once(served):
    async def use(key):
        await client.put(key, data)
        assert await client.get(key) == data
        await client.copy(key, key + ".copy")
        await client.delete(key)

    work, data = [], bytes(128 * KIB)
    async with served(MemoryStore()) as client:
        for count in (30, 300):
            with counting_calls() as calls:
                async with anyio.create_task_group() as tasks:
                    for number in range(count):
                        tasks.start_soon(use, str(number))
            work += calls
    assert work[1] < 13 * work[0]


@once
async def test_a_file_of_any_size_passes_through_the_same_memory(served, folder):
    peaks = []
    async with served(DirectoryStore(folder), buffer_size=256 * KIB) as client:
        for memory in map(bytearray, (2 * MIB, 20 * MIB)):
            tracemalloc.start()
            await client.put("k", memory)
            await client.get("k", into=memory)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert len(client.service._disk_buffers._free) <= 4
    assert peaks[1] < peaks[0] + 512 * KIB


@once
@pytest.mark.parametrize(("seconds", "largest"), [(0, 64 * KIB), (1000, 512 * KIB)])
async def test_a_slow_client_gets_small_chunks(served, folder, monkeypatch, seconds, largest):
    def preadv(fd, buffers, *arguments, real=os.preadv):
        sizes.append(len(buffers[0]))
        return real(fd, buffers, *arguments)

    (folder / "k").write_bytes(data := noise(4 * MIB))
    monkeypatch.setattr(mover, "_CHUNK_SECONDS", seconds)
    monkeypatch.setattr(os, "preadv", preadv)
    async with served(DirectoryStore(folder), buffer_size=512 * KIB) as client:
        sizes = []
        assert await client.get("k") == data
    assert (max(sizes), sum(sizes)) == (largest, len(data))


async def get_and_put(clients, size, settings):
    """The link's bytes for each byte of the gets, and of the puts."""

    async def get(client, key):
        assert await client.get("k") == data

    async def put(client, key):
        await client.put(key, data)
        assert Path(folder, key).read_bytes() == data

    vars(mover).update(settings)
    data, ratios = noise(size), []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k").write_bytes(data)
        async with aiordma.serve(ObjectService(DirectoryStore(folder)), port=0) as server:
            conns = [await aiordma.connect("127.0.0.1", server.port) for _ in range(clients)]
            for operation in (get, put):
                before = carried()
                async with anyio.create_task_group() as tasks:
                    for conn in conns:
                        tasks.start_soon(operation, ObjectClient(conn), conn.id)
                ratios.append((carried() - before) / (clients * size))
            for conn in conns:
                await conn.aclose()
    return ratios


@pytest.mark.parametrize(
    ("rate", "clients", "size", "settings"),
    [
        ("4mbit", 1, 900 * KIB, {"_PATIENCE": 1.5, "_LEAST_CHUNK": MIB}),  # a chunk takes longer
        pytest.param("4mbit", 2, 4 * MIB, {}, marks=pytest.mark.long),
        pytest.param("100mbit", 8, 24 * MIB, {}, marks=pytest.mark.long),
    ],
)
def test_a_slow_link_carries_the_bytes_about_once(rate, clients, size, settings):
    ratios = run_on_slow_link(get_and_put, clients, size, settings, rate=rate).value
    assert all(1 < ratio < 1.2 for ratio in ratios), ratios
