"""After a fork, each process has all of its memory, and neither can change the other's."""

import ctypes
import mmap
import os
import resource
import threading
import time
import traceback
import warnings

import anyio
import numpy as np
import pytest

import aiordma
from aiordma._rdma import forks

from ..support import strict_card
from ..support.helpers import KIB, MIB, background, filled, noise
from ..support.kinds import array_over
from ..support.processes import in_child

pytestmark = pytest.mark.anyio
on_verbs = pytest.mark.transports("strict", "verbs")


@pytest.fixture(params=["asyncio"])
def anyio_backend(request):
    return request.param


def in_fork(function):
    """Run it in a forked child, where it must neither raise nor crash."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
        child = os.fork()
    if not child:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def assert_childs_writes_are_its_own(arrays, data):
    def overwrite():
        for array in arrays:
            assert array.tobytes() == data
            array[:] = 0
            in_fork(lambda array=array: array.fill(1))
            assert not array.any()

    in_fork(overwrite)
    assert all(array.tobytes() == data for array in arrays)


async def test_a_forked_childs_writes_are_its_own(pair):
    near, far = pair
    data, queue = noise(MIB), near.queue("q", np.ndarray)
    with filled(data) as closed:
        outliving = array_over(closed)
    allocated = np.frombuffer(filled(data), "u1")
    async with far.expose(allocated, "r") as grant, background(queue.send, allocated):
        received = await far.queue("q", np.ndarray).recv()
        read = np.frombuffer(await near.read(grant.remote), "u1")
        assert_childs_writes_are_its_own([outliving, allocated, received, read], data)
        allocated[:] = 7  # the parent's memory is still the one that the peer reaches
        assert await near.read(grant.remote) == b"\7" * MIB


def test_a_fork_copies_nothing_and_keeps_no_file_open():
    buffer = aiordma.allocate(32 * MIB)
    np.frombuffer(buffer, "u1")[:] = 1
    fd = buffer._pins.fd

    def look():
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt < len(buffer) // mmap.PAGESIZE
        assert not os.path.exists(f"/proc/self/fd/{fd}")

    in_fork(look)


def test_a_forked_child_shares_its_own_bytes_with_its_peers():
    buffer, config = filled(b"parent"), aiordma.Config(transports="shm")

    async def exchange():
        async with (
            aiordma.listen(port=0, config=config) as listener,
            aiordma.connect("127.0.0.1", listener.port, config=config) as near,
            await listener.accept() as far,
            far.expose(buffer, "rw") as grant,
        ):
            await near.write(grant.remote, b"child!")
            assert bytes(buffer) == await near.read(grant.remote) == b"child!"

    in_fork(lambda: anyio.run(exchange))
    assert bytes(buffer) == b"parent"


def as_nccl_does(transport):
    """Have libibverbs keep each registered page from children, or the simulated card."""
    if transport == "device":
        os.environ["RDMAV_USE_MADVISE"] = "1"  # or from release 51 it would not
        assert ctypes.CDLL("libibverbs.so.1").ibv_fork_init() == 0
        return
    register = strict_card.Context.register

    def withholding(context, address, length, access):
        start = address - address % mmap.PAGESIZE
        pages = ctypes.c_void_p(start), ctypes.c_size_t(address + length - start)
        assert ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTFORK) == 0
        time.sleep(0.01)
        return register(context, address, length, access)

    strict_card.Context.register = withholding


async def fork_beside_nccl(transport):
    as_nccl_does(transport)
    config, data = aiordma.Config(transports="verbs"), noise(300 * KIB)
    on_the_heap = [np.frombuffer(noise(100), "u1").copy() for _ in range(9)]
    async with (
        aiordma.listen(port=0, config=config) as listener,
        aiordma.connect("127.0.0.1", listener.port, config=config) as near,
        await listener.accept() as far,
    ):
        async with background(far.expose, on_the_heap[4], "rw") as exposed:
            while not exposed.done():  # so that some forks come during the registration
                assert_childs_writes_are_its_own(on_the_heap, noise(100))
                await anyio.sleep(0.001)
            remote = (await exposed()).remote
        await near.queue("q", np.ndarray).send(allocated := np.frombuffer(filled(data), "u1"))
        received = await far.queue("q", np.ndarray).recv()
        assert_childs_writes_are_its_own([allocated, received], data)
        assert_childs_writes_are_its_own(on_the_heap, noise(100))
        on_the_heap[4][:] = 7
        assert await near.read(remote) == b"\7" * 100


@on_verbs
async def test_a_forked_child_has_pinned_pages_after_ibv_fork_init(request, transport):
    is_real = request.node.get_closest_marker("device")
    await in_child("asyncio", fork_beside_nccl, "device" if is_real else "simulated")


async def transfer_on_an_old_kernel():
    forks.fork_is_safe = lambda: False
    config, data = aiordma.Config(transports="verbs"), noise(300 * KIB)
    ordinary, allocated = aiordma.register(bytearray(data)), filled(data)
    async with (
        aiordma.listen(port=0, config=config) as listener,
        aiordma.connect("127.0.0.1", listener.port, config=config) as near,
        await listener.accept() as far,
    ):
        rings = aiordma.statistics().pinned_bytes
        await ordinary.pin()
        await near.queue("q", memoryview).send(ordinary)
        assert await far.queue("q", memoryview).recv() == data
        async with far.expose(ordinary, "r") as grant:
            assert await near.read(grant.remote) == data
        assert aiordma.statistics().pinned_bytes <= rings
        async with far.expose(allocated, "r") as grant:
            in_fork(lambda: None)
            memoryview(allocated)[:] = noise(len(data), 1)
            assert bytes(await near.read(grant.remote, filled(data))) == noise(len(data), 1)
        assert near.statistics().paths[0].transferred_bytes == len(data)


@on_verbs
async def test_where_a_fork_would_corrupt_private_pages_only_shared_ones_are_pinned(transport):
    await in_child("asyncio", transfer_on_an_old_kernel)


@pytest.mark.parametrize(
    ("release", "status", "is_safe"),
    [("5.4.0-216-generic", 1, False), ("4.18.0-553.el8", 2, True), ("5.12.0", 0, True)],
)
def test_a_fork_is_safe_by_the_kernels_release_or_its_own_word(
    monkeypatch, release, status, is_safe
):
    library = type("Library", (), {"ibv_is_fork_initialized": lambda: status})
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", release, "", "")))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    assert forks.fork_is_safe.__wrapped__() == is_safe


def test_a_fork_does_not_inherit_a_lock_that_another_thread_holds(monkeypatch):
    inside, forked = threading.Event(), threading.Event()

    def insort(*arguments, **options):
        if not inside.is_set():
            inside.set()
            forked.wait()

    def allocate_in_time():
        thread = threading.Thread(target=aiordma.allocate, args=(1,))
        thread.start()
        thread.join(10)
        assert not thread.is_alive()

    monkeypatch.setattr("aiordma._memory.finding.bisect", type("bisect", (), {"insort": insort}))
    thread = threading.Thread(target=aiordma.allocate, args=(1,))
    thread.start()
    try:
        assert inside.wait(60)
        in_fork(allocate_in_time)
    finally:
        forked.set()
        thread.join()
