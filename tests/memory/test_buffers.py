"""The life of a `Buffer`, and of the memory behind it."""

import copy
import gc
import mmap
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import aiordma
from aiordma._memory import borrow
from aiordma._memory.finding import directory

from ..support.helpers import KIB, MIB, background, filled, noise
from ..support.kinds import array_over
from ..support.processes import in_child
from ..support.seccomp import deny_system_call

pytestmark = pytest.mark.anyio


def is_mapped(address):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return any(line.startswith(f"{address:x}-") and "memfd:aiordma" in line for line in lines)


def assert_outlives_close(over):
    with filled(noise(KIB)) as buffer:
        address, thing = buffer._address, over(buffer)
    assert is_mapped(address)
    del buffer
    assert is_mapped(address) and bytes(thing.tolist()) == noise(KIB)
    del thing
    assert not is_mapped(address)


def test_memory_outlives_an_array_that_holds_no_view():
    assert_outlives_close(array_over)
    assert_outlives_close(lambda buffer: array_over(memoryview(buffer)))


def test_memory_outlives_tensors_made_of_it():
    torch = pytest.importorskip("torch")
    assert_outlives_close(lambda buffer: torch.frombuffer(buffer, dtype=torch.uint8))


def test_an_ordinary_close_frees_at_once():
    with aiordma.allocate(KIB) as buffer, open("/dev/zero", "rb", buffering=0) as zeros:
        zeros.readinto(buffer)
        assert bytes(buffer) == np.frombuffer(buffer, "u1").tobytes() == bytes(KIB)
        assert is_mapped(buffer._address)
    assert not is_mapped(buffer._address)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_buffer_cannot_be_copied_or_pickled(duplicate):
    with aiordma.allocate(KIB) as buffer, memoryview(buffer) as view:
        for memory in (buffer, view.obj):
            with pytest.raises(TypeError, match="cannot be copied or pickled"):
                duplicate(memory)


@pytest.mark.parametrize("last", [0, 1])
def test_leaving_by_an_exception_closes_after_the_last_use(last):
    with pytest.raises(KeyError), aiordma.allocate(KIB) as buffer:
        ends = [memoryview(buffer).release, borrow(buffer, write=True).close]
        raise KeyError
    for _ in range(2):  # the second time must not count for the other use
        ends[1 - last]()
    assert "closed" not in repr(buffer)
    ends[last]()
    assert "closed" in repr(buffer) and not is_mapped(buffer._address)


def test_a_mapping_cannot_be_closed_while_an_array_over_it_is_in_use():
    mapping = mmap.mmap(-1, KIB)
    with aiordma.register(array_over(mapping)), pytest.raises(BufferError):
        mapping.close()
    mapping.close()


def test_registered_tensors_whose_storage_has_gone():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(KIB)
    buffer = aiordma.register(tensor)
    with borrow(buffer, write=True) as loan:
        assert loan.is_intact() and directory.containing(buffer._address, 8) is buffer
        tensor.untyped_storage().resize_(0)
        assert not loan.is_intact() and directory.containing(buffer._address, 8) is None
    tensor.untyped_storage().resize_(4 * KIB)  # often at the same address, but on other pages
    for use in (memoryview, lambda memory: borrow(memory, write=False)):
        with pytest.raises(aiordma.AccessError, match="register it again"):
            use(buffer)
    buffer.close()
    with borrow(aiordma.register(tensor), write=True) as loan:
        assert loan.is_intact()


@pytest.mark.transports("shm")
async def test_tensors_over_a_closed_mapping_are_refused(pair):
    torch = pytest.importorskip("torch")
    queue, mapping = pair[0].queue("q", torch.Tensor), mmap.mmap(-1, 64 << 20)
    tensor = torch.frombuffer(mapping, dtype=torch.uint8)
    mapping.close()
    with pytest.raises(aiordma.MessageError, match="mapping was closed"):
        queue.send_nowait(tensor)


def test_dropped_buffers_are_not_searched_for_ever(monkeypatch):
    looks = []

    class Counted(weakref.ref):
        def __call__(self):
            looks.append(None)
            return super().__call__()

    monkeypatch.setattr("aiordma._memory.finding.weakref", type("weakref", (), {"ref": Counted}))
    whole = np.zeros((2001, 64), "u1")
    buffers = [aiordma.register(row) for row in whole[:-1]]
    del buffers
    gc.collect()
    looks.clear()
    for _ in range(100):
        borrow(whole[-1], write=False).close()
    assert 0 < len(looks) <= 3 * len(whole)


FEW_FDS = """
import asyncio, os, resource, aiordma

async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    buffers = [aiordma.allocate(64) for _ in range(2000)]
    async with aiordma.listen("127.0.0.1", 0) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port)
        far = await listener.accept()
    for buffer in (buffers[0], buffers[-1]):
        async with far.expose(buffer, "w") as grant:
            await near.write(grant.remote, b"x" * 64)
        assert bytes(buffer) == b"x" * 64
    near.abort(), far.abort()
    try:
        while True:
            os.dup(0)
    except OSError:
        print(near.transport, len(aiordma.allocate(64)))

asyncio.run(main())
"""


def test_allocate_leaves_fds_for_connections():
    command = [sys.executable, "-c", FEW_FDS]
    child = subprocess.run(command, input="", capture_output=True, text=True, timeout=200)
    assert child.stdout == "shm 64\n", child.stderr
    assert child.stderr.count("ulimit -n") == 1


async def without_memfds():
    deny_system_call("memfd_create")
    config, buffer = aiordma.Config(transports="shm"), filled(noise(4 * MIB))
    async with (
        aiordma.listen(port=0, config=config) as listener,
        aiordma.connect("127.0.0.1", listener.port, config=config) as near,
        await listener.accept() as far,
        far.expose(buffer, "r") as grant,
        background(far.queue("q", memoryview).send, buffer),
    ):
        assert await near.read(grant.remote) == noise(4 * MIB)
        assert await near.queue("q", memoryview).recv() == noise(4 * MIB)
    assert not is_mapped(buffer._address)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_allocate_and_shm_work_where_seccomp_denies_memfds():
    await in_child("asyncio", without_memfds)
