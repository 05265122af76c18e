"""Memory that is used again stays pinned, but only for as long as it is surely the same memory.

A stale registration gives wrong bytes only on a real device, so registrations are counted too.
"""

import mmap
import os
import pickle
import threading
import weakref
from unittest.mock import Mock

import numpy as np
import pytest

import aiordma
from aiordma._memory import pins, reuse
from aiordma._memory.views import flat_view, start_of
from aiordma._rdma.binding import LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE
from aiordma._transports.verbs import link, references

from ..support import strict_card
from ..support.helpers import KIB, MIB, background, filled, round_trip, until

pytestmark = [pytest.mark.anyio, pytest.mark.transports("strict", "verbs")]

SIZE = 256 * KIB
UNMAPPED = 33 * MIB  # glibc gives this much back to the kernel when it is freed


class Watcher:
    """Moves memory in each way that pins it, and sees what is registered for that."""

    def __init__(self, pair, monkeypatch):
        self.near, self.far = pair
        self.made = []  # address, length and access
        pin = pins.Pinned

        def pinned(device, address, length, access, **options):
            self.made.append((address, length, access))
            return pin(device, address, length, access, **options)

        monkeypatch.setattr(pins, "Pinned", pinned)
        monkeypatch.setattr(reuse, "IDLE_SECONDS", 600)
        monkeypatch.setattr(references, "LEAST_ALONE", SIZE)
        monkeypatch.setattr(link, "_LARGEST_WHOLE", 0)  # or a deep ring would take them at once

    async def start(self):
        self.there = np.zeros(SIZE, "u1")
        self.remote = (await self.far.expose(self.there, "rw")).remote
        self.made.clear()
        self.before = aiordma.statistics().pinned_bytes
        return self

    def pinned(self):
        return aiordma.statistics().pinned_bytes - self.before

    def accesses(self, memory):
        """Of each registration that has been made at its start."""
        start = start_of(flat_view(memory))
        return [access & 7 for at, length, access in self.made if at <= start < at + length]

    async def send(self, memory):
        async with background(self.near.queue("q", memoryview).send, memory) as sent:
            received = bytes(await self.far.queue("q", memoryview).recv())
            assert await sent() is None
        return received

    async def move_each_way(self, array, value):
        """Twice, since a message is pinned only when it comes again."""
        for _ in range(2):
            array[:] = value = value + 1
            await self.near.write(self.remote, array)
            assert (self.there == value).all()
            assert await self.send(array) == bytes([value]) * SIZE
            self.there[:] = value + 100
            await self.near.read(self.remote, array)
            assert (array == value + 100).all()


@pytest.fixture
async def watcher(pair, monkeypatch):
    return await Watcher(pair, monkeypatch).start()


async def check_changes(watcher, make, changes):
    """`changes` are given a list of the only reference. Each must end the three registrations."""
    for change in changes:
        held = [make()]
        for value in (0, 10):
            watcher.made.clear()
            await watcher.move_each_way(held[0][:SIZE], value)
            assert len(watcher.accesses(held[0])) == (0 if value else 3), change.__name__
        pinned = watcher.pinned()
        change(held)
        assert watcher.pinned() <= pinned - 3 * SIZE, change.__name__
        await watcher.move_each_way(held[0][:SIZE], 20)


async def test_an_array_is_pinned_once_until_its_pages_change(watcher):
    def make():
        return np.zeros(UNMAPPED, "u1")

    def resized_and_back(held):
        array = held.pop()  # on Python 3.14, numpy takes the list's reference for a second one
        array.resize(1)
        array.resize(UNMAPPED, refcheck=False)
        held.append(array)

    def unpickled_into(held):
        held[0].__setstate__(pickle.loads(pickle.dumps(make().__reduce__()[2])))

    def freed_and_made_again(held):
        freeing = threading.Thread(target=held.clear)
        freeing.start()
        freeing.join()
        held.append(make())

    await check_changes(watcher, make, [resized_and_back, unpickled_into, freed_and_made_again])


async def test_tensors_are_pinned_once_until_their_pages_change(watcher):
    torch = pytest.importorskip("torch")

    def make():
        return torch.empty(UNMAPPED, dtype=torch.uint8)

    def resized_and_back_by_compiled_code(held):
        for size in (0, UNMAPPED):
            torch.ops.inductor.resize_storage_bytes_(held[0], size)

    def grown(held):
        held[0].resize_(SIZE).resize_(UNMAPPED + 1)

    def shared(held):
        held[0].share_memory_()

    def pointed_elsewhere(held):
        held[0].set_()
        held[0].set_(make())

    changes = [resized_and_back_by_compiled_code, grown, shared, pointed_elsewhere]
    await check_changes(watcher, make, changes)


async def test_memory_that_may_change_unseen_is_pinned_for_each_use(watcher):
    with mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE) as mapping:
        for memory in (bytearray(SIZE), mapping):
            await watcher.move_each_way(np.frombuffer(memory, "u1"), 0)
            mapping.madvise(mmap.MADV_DONTNEED)
            await watcher.move_each_way(np.frombuffer(memory, "u1"), 10)
            assert len(watcher.accesses(memory)) == 8  # messages are copied instead
            watcher.made.clear()


async def test_kept_pins_survive_the_first_write_to_a_page_but_not_a_fork(watcher):
    array = np.zeros(UNMAPPED, "u1")[:SIZE]
    for _ in range(2):
        await watcher.near.write(watcher.remote, array)
        await watcher.send(array)
    await watcher.move_each_way(array, 0)
    assert len(watcher.accesses(array)) == 3
    pinned = watcher.pinned()
    if not (child := os.fork()):
        os._exit(0)
    assert watcher.pinned() <= pinned - 3 * SIZE  # or the kernel would have copied them
    await watcher.move_each_way(array, 10)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.transports("strict")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_storage_that_is_resized_under_kept_pins_is_not_delivered(watcher):
    torch = pytest.importorskip("torch")
    tensor, queue = torch.empty(UNMAPPED, dtype=torch.uint8), watcher.near.queue("q", memoryview)
    for _ in range(2):
        await watcher.send(tensor[:SIZE])
    strict_card.held.set()
    async with background(queue.send, tensor[:SIZE]) as sent:
        await round_trip(watcher.near, watcher.far)
        for size in (0, UNMAPPED):  # which usually gives it the same address
            tensor.untyped_storage().resize_(size)
        strict_card.held.clear()
        assert isinstance(await sent(), aiordma.MessageError)


async def test_no_key_outlives_its_grant_and_a_messages_key_only_reads(watcher):
    array = np.ones(SIZE, "u1")
    for access in "rw":
        async with watcher.near.expose(array, access):
            assert watcher.pinned() == SIZE
        assert watcher.pinned() == 0
    with filled(bytes(array)) as buffer:
        async with watcher.near.expose(buffer, "w"):
            for _ in range(3):
                assert await watcher.send(buffer) == bytes(array)
        assert watcher.accesses(buffer) == [7, REMOTE_READ]
    assert not any(access & REMOTE_WRITE for _, _, access in watcher.made[3:])


async def test_kept_pins_end_when_idle_and_with_the_connection(watcher, monkeypatch):
    monkeypatch.setattr(reuse, "IDLE_SECONDS", 0.01)
    array = np.ones(SIZE, "u1")
    await watcher.near.write(watcher.remote, array)
    await until(lambda: watcher.pinned() == 0 and not reuse._keeping)
    monkeypatch.setattr(reuse, "IDLE_SECONDS", 600)
    await watcher.near.write(watcher.remote, array)
    assert watcher.pinned() == SIZE and not weakref.getweakrefcount(array)
    await watcher.near.aclose()
    await watcher.far.wait_closed()
    await until(lambda: watcher.pinned() == -watcher.before)


@pytest.mark.transports("strict")
async def test_kept_pins_are_bounded_and_give_way(watcher, monkeypatch, logs):
    monkeypatch.setattr(reuse.memlock, "limit", lambda: 2 * (watcher.before + 3 * SIZE))
    arrays = [np.ones(SIZE, "u1") for _ in range(5)]
    for array in arrays * 2:
        await watcher.near.write(watcher.remote, array)
    assert [len(watcher.accesses(array)) for array in arrays] == [1, 1, 1, 2, 2]
    with aiordma.allocate(SIZE) as buffer:
        await watcher.send(buffer)
        assert watcher.accesses(buffer) == []
    aiordma._rdma.regions.finish_unpinning()
    monkeypatch.setattr(strict_card, "memlock_limit", strict_card.pinned())
    with aiordma.allocate(3 * SIZE) as buffer:
        await buffer.pin()
    assert logs() == []


@pytest.mark.transports("strict")
async def test_arrays_that_are_pinned_together_keep_to_the_bound(watcher, monkeypatch):
    monkeypatch.setattr(reuse.memlock, "limit", lambda: 2 * (watcher.before + SIZE))
    arrays = [np.ones(SIZE, "u1") for _ in range(watcher.before // SIZE + 3)]
    await watcher.near.write([watcher.remote] * len(arrays), arrays)
    assert 0 < watcher.pinned() <= watcher.before + SIZE


@pytest.mark.transports("strict")
async def test_what_goes_by_reference_is_what_repays_its_pinning(watcher, monkeypatch, logs):
    async def by_reference(*messages):
        went = []
        for message in messages:
            before = watcher.far.statistics().paths[0].transferred_bytes
            assert await watcher.send(message) == bytes(message)
            went.append(watcher.far.statistics().paths[0].transferred_bytes > before)
        return went

    monkeypatch.setattr(references, "LEAST_ON_HUGE_PAGES", 2 * SIZE)
    monkeypatch.setattr(references, "_has_huge_pages", lambda: True)
    assert await by_reference(np.ones(2 * SIZE, "u1"), *[bytes(SIZE)] * 2) == [True, False, False]
    watcher.made.clear()
    slices = list(np.ones((2, SIZE), "u1"))
    assert await by_reference(*slices * 2) == [False, False, True, True]
    assert watcher.accesses(slices[1]) == [REMOTE_READ]
    large = memoryview(aiordma.allocate(32 * SIZE))
    assert await by_reference(large[:SIZE], large[-SIZE:]) == [False, True]

    monkeypatch.setattr(strict_card.Context, "register", refuse := Mock(side_effect=OSError(1, "")))
    assert await by_reference(*(filled(bytes(SIZE)) for _ in range(3))) == [False] * 3
    assert await by_reference(slices[0]) == [True]
    assert refuse.call_count == 1 and len(logs()) == 1


async def test_pages_pin_only_what_they_move(watcher):
    page, each = 4 * KIB, 512  # in a layer
    layers = [np.zeros(each * page, "u1") for _ in range(3)] + [bytearray(each * page)]
    chosen = [3 * each + 400, each - 1, each, 300, 3 * each + 2, 3 * each + 1]
    pages = list(zip(chosen, range(len(chosen)), strict=True))
    expected = np.arange(1, len(chosen) + 1, dtype="u1").repeat(page)
    watcher.there[: len(expected)] = expected
    await watcher.near.read_pages(watcher.remote, layers, pages, page)
    assert sum(length for _, length, _ in watcher.made) == len(expected)
    whole = np.frombuffer(b"".join(layers), "u1").reshape(-1, page)
    assert (whole[chosen].ravel() == expected).all() and whole.sum() == expected.sum()
    watcher.there[:] = 0
    await watcher.near.write_pages(watcher.remote, layers, pages, page)
    assert (watcher.there[: len(expected)] == expected).all()
    assert sum(length for _, length, _ in watcher.made) == 2 * len(expected)


async def test_a_waiting_recv_pins_its_array_once(watcher):
    out, back = watcher.near.queue("arrays", np.ndarray), watcher.far.queue("arrays", np.ndarray)
    source, into = np.frombuffer(aiordma.allocate(SIZE), "u1"), np.zeros(SIZE, "u1")
    for value in (1, 2, 3):
        source[:] = value
        async with background(lambda: back.recv(into=into)) as received:
            await round_trip(watcher.near, watcher.far)
            await out.send(source)
            assert await received() is into and (into == value).all()
    assert [access & 7 for _, _, access in watcher.made] == [REMOTE_READ, LOCAL_WRITE]


@pytest.mark.transports("strict")
@pytest.mark.parametrize("kind", ["array", "registered", "allocated"])
async def test_a_cancelled_sends_memory_is_free_at_once_but_stays_registered(watcher, kind, logs):
    array = np.ones(SIZE, "u1")
    buffer = aiordma.register(array) if kind == "registered" else aiordma.allocate(SIZE)
    for _ in range(2):
        await watcher.send(array if kind == "array" else buffer)
    pinned, queue = watcher.pinned(), watcher.near.queue("q", memoryview)
    strict_card.held.set()
    async with background(queue.send, array if kind == "array" else buffer):
        await round_trip(watcher.near, watcher.far)
    buffer.close()
    array.resize(0, refcheck=False)
    assert watcher.pinned() == pinned
    strict_card.held.clear()
    await until(lambda: watcher.pinned() == pinned - SIZE)
    assert await watcher.send(b"next") == b"next" and logs() == []
