"""The object service and its client, with each store."""

import errno
import gc
import os
import signal
import threading
from contextlib import aclosing, nullcontext
from functools import partial

import anyio
import numpy as np
import pytest

import aiordma
from aiordma import rpc
from aiordma._base.partial_file import PartialFile
from aiordma._connection import addons
from aiordma._connection.stalls import move_on_if_stalled
from aiordma.objects import (
    ChangedError,
    DirectoryStore,
    MemoryStore,
    ObjectClient,
    ObjectService,
    RangeError,
    StoreError,
    _memory,
    _wire,
)

from ..support import roles
from ..support.helpers import KIB, LARGE, SLOW, background, cancellers, noise, scaled, until
from .conftest import CHUNK, files_open_in, once
from .roles import freeze_in_a_put

pytestmark = pytest.mark.anyio


async def test_objects_in_lists(served):
    async def chunks():
        yield [data[:1], data[1:9]]
        yield aiordma.register([data[9:99], b"", data[99:]])

    data = noise(9 * KIB)
    async with served(MemoryStore(), buffer_size=4 * KIB) as client:
        for form, source in ((list, [data[:7], data[7:]]), (aiordma.register, chunks())):
            await client.put("key", source)
            parts = [bytearray(5), np.zeros(KIB, "u4"), aiordma.allocate(6 * KIB)]
            into = form(parts)
            assert await client.get("key", into=into) is into
            assert b"".join(parts) == data + bytes(KIB + 5)
            async with client.open("key", offset=3) as reader:
                assert await reader.readinto(form(parts[:2])) == 4 * KIB + 5
                assert await reader.readinto(form(parts[2:])) == 5 * KIB - 8
            assert b"".join(parts) == data[3:] + data[-3:] + bytes(KIB + 5)
        with pytest.raises(ValueError, match="`into` has 4101 bytes") as caught:
            await client.get("key", into=[head := bytearray(5), parts[1]])
        head.clear()  # which a view in the traceback would prevent
        assert caught.value.__traceback__ is not None
        with pytest.raises(ValueError, match=r"part 1 .* read-only"):
            await client.get("key", into=[head, data])


@pytest.mark.sample
async def test_objects_of_every_size_and_their_ranges(served, store):
    async with served(store) as client:
        for size in (0, 1, CHUNK, CHUNK + 1, LARGE + 3):
            await client.put("k", data := noise(size, size))
            assert (await client.stat("k")).size == size
            assert await client.get("k") == data
            assert await client.get("k", offset=size) == b""
        for offset, length in [(0, 0), (1, 1), (CHUNK - 1, 2), (5, 11 * CHUNK), (LARGE, None)]:
            assert await client.get("k", offset=offset, length=length) == data[offset:][:length]
        before = client.conn.statistics().bytes_received
        assert await client.get("k") == data
        assert client.conn.statistics().bytes_received - before < KIB, "a long get uses a grant"


async def test_get_writes_only_the_start_of_the_callers_memory(served, store):
    data = np.arange(600.0)
    async with served(store) as client:
        await client.put("k", data.reshape(20, 30))
        for into in (bytearray(5000), aiordma.allocate(5000), np.zeros((25, 25), "M8[s]")):
            view = await client.get("k", into=into)
            assert view == data.tobytes()
            assert np.frombuffer(aiordma.register(into), "u1").tobytes() == bytes(view) + bytes(200)


async def test_keys_are_listed_and_deleted(served, store):
    keys = ["a b/ü ñ", "a b/模型/😀.bin", "a.b", "a\nb", "-rf", "..a", *map(str, range(scaled(70)))]
    async with served(store) as client:
        for key in keys:
            await client.put(key, key.encode())
        assert await client.list() == sorted(keys)
        assert await client.list("a b/") == await client.list("a ") == keys[:2]
        assert await client.list("../") == await client.list("/") == []
        for key in keys[:2]:
            assert await client.get(key) == key.encode()
            await client.delete(key)
        await client.put("a b", b"the name is free again")
        assert await client.list("a b") == ["a b"]


async def test_each_mistake_has_its_own_error(served, store):
    short = bytearray(9)
    async with served(store) as client:
        await client.put("k", b"0123456789")
        for call in (client.get, client.stat, client.delete):
            for key in ("gone", "k/below"):
                with pytest.raises(KeyError, match=f"no object '{key}'"):
                    await call(key)
        for key in ("", "/etc/passwd", "../k", "a/../k", "a//b", "a/", "\0", "\ud800", "x" * 256):
            with pytest.raises(ValueError, match="cannot be a key"):
                await client.put(key, b"")
        for where in ({"offset": 11}, {"offset": 5, "length": 6}):
            with pytest.raises(RangeError, match="past the end of 'k', which has 10 bytes"):
                await client.get("k", **where)
        with pytest.raises(RangeError):
            await client.get("k", offset=-1)
        with pytest.raises(ValueError, match="`into` has 9 bytes, and 10"):
            await client.get("k", into=short)
        with pytest.raises(ValueError, match="read-only"):
            await client.get("k", into=bytes(10))
        with pytest.raises(TypeError, match="not str"):
            await client.put("k", "text")
        assert (short, await client.get("k")) == (bytes(9), b"0123456789")
    async with served(store, read_only=True) as client:
        for call in (partial(client.put, "k", b""), partial(client.delete, "k")):
            with pytest.raises(PermissionError, match="read-only"):
                await call()
        assert await client.list() == ["k"]


async def test_many_transfers_share_a_small_pool_and_never_see_a_mix(served, store):
    versions = [noise(3 * CHUNK + number, number) for number in range(4)]

    async def work(number):
        if number % 3:
            assert await ObjectClient(client.conn).get("k") in versions
        else:
            await client.put("k", versions[number % 4])

    async with served(store, buffers=2) as client:
        await client.put("k", versions[0])
        async with anyio.create_task_group() as tasks:
            for number in range(scaled(40)):
                tasks.start_soon(work, number)
            for _ in range(0 if SLOW else 300):  # more than may be in flight
                tasks.start_soon(client.stat, "k")
        assert len(client.service._disk_buffers._free) <= 2


async def test_streams_in_both_directions(served, store):
    data, window, parts = noise(3 * CHUNK), bytearray(CHUNK + 7), []

    async def chunks(fail):
        for start in range(0, len(data), CHUNK):
            yield data[start : start + CHUNK]
        if fail:
            raise EOFError

    async with served(store) as client:
        await client.put("k", chunks(False))
        with pytest.raises(EOFError):
            await client.put("other", chunks(True))
        async with client.open("k", offset=1) as reader:
            await client.put("k", b"newer")
            while count := await reader.readinto(window):
                parts.append(window[:count])
        assert (reader.size, b"".join(parts)) == (len(data) - 1, data[1:])
        assert await client.list() == ["k"]


async def test_cancelling_leaves_a_whole_object_and_no_litter(served, store, folder, loop_name):
    old, new = noise(2 * CHUNK, 1), noise(3 * CHUNK, 2)
    async with served(store) as client:
        await client.put("k", old)
        for cancel in cancellers(loop_name):
            for iterations in (0, 1, 5, 30) if SLOW else (0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89):
                await cancel(partial(client.put, "k", new), iterations)
                await cancel(partial(client.get, "k"), iterations)
        assert await client.get("k") in (old, new)
        await until(lambda: not files_open_in(folder))
        assert set(os.listdir(folder)) <= {"k"}


async def test_a_cancelled_put_cannot_overwrite_a_later_one(served, folder, monkeypatch):
    go, begun, publish = threading.Event(), [], PartialFile.publish

    def first_is_slow(*arguments, **options):
        begun.append(arguments)
        if len(begun) == 1:
            go.wait()
        publish(*arguments, **options)

    monkeypatch.setattr(PartialFile, "publish", first_is_slow)
    monkeypatch.setattr("aiordma.objects._folder.Folder._reshaping", nullcontext())
    async with served(DirectoryStore(folder)) as client:
        async with background(client.put, "k", b"cancelled"):
            await until(lambda: begun)
        async with background(client.put, "k", b"later") as later:
            lock = client.service._key_lock("k")
            await until(lambda: later.done() or lock._waiting)
            go.set()
            await later()
        await until(lambda: not files_open_in(folder))
        assert await client.get("k") == b"later"


@pytest.mark.transports("shm")
async def test_copies_that_nest_operations_do_not_run_out_of_queues(served):
    async def copy(number):
        async def chunks():
            yield window[: await reader.readinto(window)]

        async with client.open("k") as reader:
            window = bytearray(9)
            await client.put(str(number), chunks())

    async with served(MemoryStore()) as client:
        await client.put("k", b"abc")
        async with anyio.create_task_group() as tasks:
            for number in range(150):
                tasks.start_soon(copy, number)
        assert await client.get("149") == b"abc"


async def test_shutdown_lets_running_operations_finish(served):
    async def chunks():
        async with client.open("k") as reader:
            tasks.start_soon(client.server.shutdown, 200)
            await client.server.wait_closing()
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(StoreError, match="shutting down") as caught:
                await client.stat("k")
            assert caught.value.errno == errno.ESHUTDOWN
            yield window[: await reader.readinto(window)]

    store, window = MemoryStore(), bytearray(5)
    async with served(store) as client:
        await client.put("k", b"abc")
        async with anyio.create_task_group() as tasks:
            await client.put("copy", chunks())
        await client.conn.wait_closed()
        with pytest.raises(aiordma.BrokenError):
            await client.stat("k")
    async with served(store) as client:
        assert await client.get("copy") == b"abc"


async def test_no_key_reaches_outside_the_folder(served, folder, monkeypatch):
    (root := folder / "root").mkdir()
    (outside := folder / "root2").mkdir()
    (outside / "secret").write_text("secret")
    (root / "plain").write_text("plain")
    (root / "alias").symlink_to("plain")
    (root / "file").symlink_to(outside / "secret")
    (root / "door").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "fifo")
    # As a client would that skipped its own check.
    monkeypatch.setattr("aiordma.objects._client.checked_key", str)
    async with served(DirectoryStore(root)) as client:
        for key in ("file", "door/secret", "door/new/x", "../root2/secret", f"{outside}/secret"):
            for call in (client.get, client.stat, client.delete, partial(client.put, data=b"x")):
                with pytest.raises(ValueError, match=r"leads out of the folder|cannot be a key"):
                    await call(key)
        for key in ("fifo", "loop"):
            with pytest.raises(KeyError):
                await client.get(key)
        assert await client.get("alias") == b"plain"
        (root / "latest").symlink_to(".")
        assert await client.list("latest/p") == ["latest/plain"]
        with pytest.raises(StoreError, match=r"'door/' is left out: .* leads out"):
            await anext(client.scan("door/", strict=True))
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"secret": "secret"}


async def test_objects_are_plain_files_and_durable(served, folder, monkeypatch):
    synced, fsync = [], os.fsync

    def record(fd):
        path = os.readlink(f"/proc/self/fd/{fd}").removeprefix(str(folder))
        synced.append("file" if os.path.isfile(fd) else path)
        fsync(fd)

    monkeypatch.setattr(os, "fsync", record)
    async with served(DirectoryStore(folder)) as client:
        await client.put("a/b", b"one")
        assert synced == ["file", "file", "/a", ""], "before and after it is put in place"
        (folder / "a/b").chmod(0o600)
        await client.put("a/b", b"two")
        assert (folder / "a/b").read_bytes() == b"two"
        assert (folder / "a/b").stat().st_mode & 0o777 == 0o600
        (folder / "empty").mkdir()
        await client.put("empty", b"")
        for key in ("a", "a/b/c"):
            with pytest.raises(ValueError, match="both a file and a folder"):
                await client.put(key, b"")
        async with client.open("a/b") as reader:
            os.truncate(folder / "a/b", 1)
            with pytest.raises(StoreError, match="changed the file"):
                await reader.readinto(bytearray(3))


async def test_a_full_disk_keeps_the_old_object(served, folder, monkeypatch, logs):
    async with served(DirectoryStore(folder)) as client:
        await client.put("k", b"old")
        with open("/dev/full", "wb") as full:
            monkeypatch.setattr(os, "pwrite", lambda fd, data, at: os.write(full.fileno(), data))
            with pytest.raises(StoreError, match="cannot put 'k': No space left") as caught:
                await client.put("k", noise(4 * CHUNK))
        assert caught.value.errno == errno.ENOSPC
        assert (await client.get("k"), os.listdir(folder)) == (b"old", ["k"])
    assert [entry["event"] for entry in logs()] == ["the store failed"]


async def test_a_client_killed_during_a_put_leaves_the_old_object(spawn, folder):
    (folder / "k").write_bytes(b"old")
    peer = await spawn(roles.put_for_ever)
    async with background(ObjectService(DirectoryStore(folder)), peer.conn) as service:
        await peer.said()
        assert files_open_in(folder)
        peer.signal(signal.SIGKILL)
        assert await service() is None
    assert not files_open_in(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"k": b"old"}


async def test_a_server_killed_during_a_put_leaves_no_litter(spawn, folder):
    (folder / "k").write_bytes(b"old")
    peer = await spawn(roles.serve_folder, folder)

    async def chunks():
        yield b"new"
        peer.signal(signal.SIGKILL)
        await peer.exit_code()
        yield b"more"

    with pytest.raises(aiordma.BrokenError):
        async with aclosing(chunks()) as data:
            await ObjectClient(peer.conn).put("k", data)
    DirectoryStore(folder)  # for a file system that needed a name for it
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"k": b"old"}


@pytest.mark.transports("shm", "tcp")
async def test_a_stopped_client_cannot_keep_the_disk_buffers(spawn, served, folder, monkeypatch):
    monkeypatch.setattr("aiordma.objects._mover._PATIENCE", 0.05)
    (folder / "k").write_bytes(data := noise(LARGE))
    peer = await spawn(roles.get_but_block, LARGE, cross_memory=False)
    async with served(DirectoryStore(folder), buffers=1) as client:
        async with background(client.service, peer.conn):
            await peer.said()
            await until(lambda: peer.conn.statistics().transfers)
            assert await client.get("k") == data
            peer.tell()
            assert await peer.said() is True


async def test_an_array_of_objects_is_not_written_over(served):
    async with served(MemoryStore()) as client:
        await client.put("k", bytes(8))
        with pytest.raises(ValueError, match="pointers"):
            await client.get("k", into=np.array([object()]))


@pytest.mark.transports("tcp")
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_frozen_client_loses_its_files_only_when_others_need_them(
    spawn, served, folder, monkeypatch, logs
):
    (folder / "k").write_bytes(data := noise(LARGE))
    peer = await spawn(roles.get_but_block, LARGE, peer_timeout=0.2)
    async with served(DirectoryStore(folder)) as client:
        async with background(client.service, peer.conn) as service:
            await peer.said()
            await until(lambda: peer.conn.statistics().transfers)
            with move_on_if_stalled(peer.conn, 0.4):
                await service()
            assert peer.conn.is_connected
            monkeypatch.setattr("aiordma.objects._fd_budget._Budget._free", lambda _: 0)
            assert await client.get("k") == data
            await service()
    assert "dropped a frozen client" in logs()[-1]["event"]


@once
async def test_a_client_that_only_pauses_keeps_its_files(served, folder, monkeypatch):
    async def chunks():
        yield b"a"
        monkeypatch.setattr("aiordma.objects._fd_budget._Budget._free", lambda _: 0)
        tasks.start_soon(client.put, "waits", b"")
        await until(lambda: len(echoes) > 2)
        yield b"b"

    echoes, echo = [], addons.echo
    monkeypatch.setattr(addons, "echo", lambda conn: echoes.append(conn) or echo(conn))
    async with served(DirectoryStore(folder), {"peer_timeout": 0.2}) as client:
        async with anyio.create_task_group() as tasks:
            await client.put("k", chunks())
        assert (await client.get("k"), await client.list()) == (b"ab", ["k", "waits"])


@pytest.mark.transports("tcp")
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("in_parts", [False, True])
async def test_a_frozen_client_loses_its_unfinished_put(spawn, monkeypatch, logs, in_parts):
    monkeypatch.setattr("aiordma.objects._visit._FROZEN_SECONDS", 0.05)
    monkeypatch.setattr(_memory, "_Object", Tracked := type("Tracked", (_memory._Object,), {}))
    peer = await spawn(freeze_in_a_put, in_parts, peer_timeout=0.2)
    await ObjectService(MemoryStore())(peer.conn)
    assert "dropped a client that froze" in logs()[-1]["event"]
    gc.collect()
    assert not any(type(each) is Tracked for each in gc.get_objects())


@once
async def test_what_is_left_unfinished_is_closed(served, folder):
    async def chunks():
        yield b"half"
        await anyio.sleep_forever()

    (folder / "k").write_bytes(b"abc")
    async with served(DirectoryStore(folder)) as client:
        async with client.open("k") as reader, background(client.put, "other", chunks()):
            await until(lambda: len(files_open_in(folder)) == 2)
        with pytest.raises(aiordma.ClosedError, match="block has been left"):
            await reader.readinto(bytearray(3))
        with pytest.raises(RangeError):
            await client.open("k", offset=4).__aenter__()
        await until(lambda: not files_open_in(folder))
        async with client.open("k") as reader:
            await reader.readinto(bytearray(3))
            assert not files_open_in(folder), "the last read closes it"
        async with client.open("k"):
            client.conn.abort()
            await until(lambda: not files_open_in(folder))


@once
@pytest.mark.parametrize("is_replaced", [False, True])
async def test_a_last_read_that_was_cancelled_can_be_repeated(served, monkeypatch, is_replaced):
    async def cancel_and_peek(self, get, peek=_memory._Object.peek):
        scope.cancel()
        return await peek(self, get)

    async with served(MemoryStore()) as client:
        await client.put("k", b"abc")
        async with client.open("k", offset=1) as reader:
            with monkeypatch.context() as patch, anyio.CancelScope() as scope:
                patch.setattr(_memory._Object, "peek", cancel_and_peek)
                await reader.readinto(bytearray(2))
            assert scope.cancelled_caught
            if is_replaced:
                await client.put("k", b"xyz")
            with pytest.raises(ChangedError) if is_replaced else nullcontext():
                assert (await reader.readinto(into := bytearray(2)), into) == (2, b"bc")


@once
async def test_copies_do_not_each_hold_a_file_and_wait_for_another(served, folder, monkeypatch):
    monkeypatch.setattr("aiordma.objects._fd_budget._Budget._free", lambda _: 0)
    async with served(DirectoryStore(folder)) as client:
        await client.put("k", b"abc")
        await client.copy("k", "copy")
        assert await client.get("copy") == b"abc"


@once
async def test_a_get_follows_an_object_that_grows_meanwhile(served, monkeypatch):
    async def peek_and_replace(get):
        got = await MemoryStore.peek(store, get)
        await client.put("k", larger)
        return got

    store, larger = MemoryStore(), noise(300 * KIB)
    monkeypatch.setattr(store, "peek", peek_and_replace)
    async with served(store) as client:
        for into in (None, bytearray(len(larger))):
            await client.put("k", bytes(200 * KIB))
            assert await client.get("k", into=into) == larger
        await client.put("k", bytes(200 * KIB))
        with pytest.raises(ValueError, match="`into` has"):
            await client.get("k", into=(into := bytearray(len(larger) - 1)))
        assert not any(into)


@once
async def test_a_handler_that_never_answers_is_a_connect_error(configure):
    async with (
        aiordma.serve(aiordma.Connection.wait_closed, port=0, config=configure()) as server,
        aiordma.connect("127.0.0.1", server.port, config=configure(connect_timeout=1)) as conn,
        background((client := ObjectClient(conn)).put, "k", b"") as put,
        background(client.list) as listing,
        background(client.open("k").__aenter__) as opening,
    ):
        for outcome in (put, listing, opening):
            assert isinstance(await outcome(), aiordma.ConnectError)


@once
async def test_it_shares_a_connection_with_the_programs_own_service(pair):
    (service := rpc.Service()).handle(upper := rpc.Method("upper", str, str), threads=1)(str.upper)
    async with background(service, pair[1]), background(ObjectService(MemoryStore()), pair[1]):
        for text in "abc":
            await ObjectClient(pair[0]).put(text, b"")
            assert await rpc.Client(pair[0]).call(upper, text) == text.upper()
        assert await ObjectClient(pair[0]).list() == list("abc")


@once
async def test_each_request_of_a_batch_has_its_own_outcome(served, store):
    async with served(store) as client:
        puts = [_wire.Put(key, False, False, memoryview(b"abc")) for key in ("a", "../b", "c")]
        stored = await client._server.call(_wire.PUT, puts)
        assert [outcome and outcome.kind for outcome in stored] == [None, "key", None]
        gets = [_wire.Get(key, 0, None, None, room) for key, room in [("a", 3), ("b", 3), ("c", 2)]]
        fits, missing, too_long = await client._server.call(_wire.GET, gets)
        assert (fits.data, missing.kind, too_long) == (b"abc", "missing", _wire.Got(3))


@once
@pytest.mark.parametrize("size", [8, 80_000])
async def test_filling_tensors_tells_autograd(served, size):
    import torch

    async def read(into):
        async with client.open("k") as reader:
            await reader.readinto(into)

    async with served(MemoryStore()) as client:
        await client.put("k", torch.zeros(size))
        for fill in (lambda into: client.get("k", into=into), read):
            for form in (lambda tensor: tensor, lambda tensor: [tensor], aiordma.register):
                into = form(weight := torch.ones(size, requires_grad=True))
                loss = (weight * weight).sum()
                await fill(into)
                assert not weight.any()
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
