"""Versions, scans, copies, exclusive puts and short gets, with each store."""

import os
import random

import anyio
import pytest

from aiordma.objects import ChangedError, DirectoryStore, RangeError

from ..support.helpers import KIB, noise
from .conftest import CHUNK

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("size", [8, 2 * CHUNK + 8])
async def test_a_version_reads_one_object_or_raises(served, store, size):
    async with served(store) as client:
        await client.put("key", data := noise(size))
        version = (await client.stat("key")).version
        assert await client.get("key", version=version) == data
        assert await client.get("key", offset=3, length=4, version=version) == data[3:7]
        async with client.open("key", version=version) as reader:
            assert reader.version == version
        for change in (lambda: client.put("key", bytes(size)), lambda: client.delete("key")):
            await change()
            with pytest.raises(ChangedError):
                await client.get("key", into=(into := bytearray(b"x" * size)), version=version)
            assert into == b"x" * size


@pytest.mark.transports("shm")
async def test_every_put_has_a_version_of_its_own(served, store):
    async with served(store) as client:
        versions = set()
        for _ in range(40):
            await client.put("key", b"same")
            versions.add((await client.stat("key")).version)
        assert len(versions) == 40


@pytest.mark.transports("shm")
async def test_a_file_keeps_its_version_until_any_program_changes_it(served, folder):
    (folder / "key").write_bytes(b"old")
    async with served(DirectoryStore(folder)) as client:
        version = (await client.stat("key")).version
    async with served(DirectoryStore(folder)) as client:
        assert await client.get("key", version=version) == b"old"
        (folder / "key").write_bytes(b"other")
        with pytest.raises(ChangedError):
            await client.get("key", version=version)
    assert os.listdir(folder) == ["key"]


async def test_short_gets_give_what_long_ones_do(served, store):
    async def get(size):
        assert await client.get("key", length=size) == data[:size]
        assert await client.get("key", offset=len(data) - size) == data[len(data) - size :]

    async with served(store) as client:
        await client.put("key", data := noise(140 * KIB))
        async with anyio.create_task_group() as tasks:
            for size in (0, 1, 64 * KIB, *range(124 * KIB - 1, 124 * KIB + 2), 128 * KIB):
                tasks.start_soon(get, size)
        with pytest.raises(RangeError):
            await client.get("key", offset=len(data), length=1)
        with pytest.raises(KeyError):
            await client.get("other")
        with pytest.raises(ValueError, match="into"):
            await client.get("key", into=bytearray(9), length=10)


async def test_scan(served, store):
    async def keys(*prefix, **options):
        return [(info.key, info.size) async for info in client.scan(*prefix, **options)]

    async with served(store) as client:
        assert await keys() == []
        for key in (names := ["a-b", "a/b", "a/c/d", "a0", "é/f"]):
            await client.put(key, key.encode())
        assert await keys() == [(key, len(key.encode())) for key in names]
        assert await keys("a", recursive=False) == [("a-b", 3), ("a/", 0), ("a0", 2)]
        assert await keys("a/", recursive=False) == [("a/b", 3), ("a/c/", 0)]
        assert await keys("a/b/") == await keys("../") == []
        assert await anext(client.scan("a0")) == await client.stat("a0")


@pytest.mark.transports("shm")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_scan_of_many_pages_lists_each_key_once(served, store, monkeypatch):
    for name, value in (("_client._PAGE", 40), ("_client._FIRST_PAGE", 1), ("_scanning._RUN", 3)):
        monkeypatch.setattr(f"aiordma.objects.{name}", value)
    choose = random.Random(1).choices
    names = {"/".join([*choose(["a", "a.b", "z"], k=n % 4), f"a-{n % 9}"]) for n in range(120)}
    async with served(store) as client:
        for key in names:
            await client.put(key, b"")
        assert [info.key async for info in client.scan()] == sorted(names)
        assert await client.list("a") == sorted(key for key in names if key.startswith("a"))
        top = sorted({"".join(key.partition("/")[:2]) for key in names})
        assert [info.key async for info in client.scan(recursive=False)] == top


async def test_copy(served, store):
    async with served(store) as client:
        for data in (b"", noise(6 * CHUNK + 1)):
            await client.put("source", data)
            await client.copy("source", "source")
            await client.copy("source", "in/folder")
            await client.put("source", b"later")
            assert await client.get("in/folder") == data
        with pytest.raises(KeyError, match="absent"):
            await client.copy("absent", "source")
        assert await client.get("source") == b"later"


async def test_one_of_many_exclusive_puts_wins(served, store):
    async def put(data):
        try:
            await client.put("lock", data, exclusive=True)
            won.append(data)
        except FileExistsError:
            pass

    async with served(store) as client:
        won = []
        async with anyio.create_task_group() as tasks:
            for number in range(6):
                tasks.start_soon(put, bytes([number]))
        assert [await client.get("lock")] == won
        assert await client.list() == ["lock"]
