"""Which block a message gets, and how much memory the blocks keep."""

import random
from contextlib import closing
from pathlib import Path

import pytest

from aiordma._base.raw import reclaim
from aiordma._loop import current_driver
from aiordma._memory import blocks

from ..support.helpers import KIB, MIB, lend_everything, noise, resident_bytes, until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
async def cache(monkeypatch):
    monkeypatch.setattr(blocks, "_census", blocks._Census())
    with closing(blocks.BlockCache(current_driver())) as cache:
        yield cache


async def test_the_block_that_came_back_last_is_used_first(cache):
    taken = [cache.take(MIB) for _ in range(3)]
    messages = [cache.lend(block, MIB) for block in taken]
    for index in (1, 2, 0):
        messages[index] = None
    assert [cache.take(MIB - KIB) for _ in taken] == [taken[0], taken[2], taken[1]]


@pytest.mark.parametrize(("least", "most"), [(1, 4), (128, 1024), (1024, 1024)])
async def test_messages_of_any_sizes_soon_need_no_new_blocks(cache, least, most):
    sizes, used, held = random.Random(0), set(), []
    for _ in range(300):
        size = sizes.randint(least * MIB, most * MIB)
        used.add(block := cache.take(size))
        held = [*held[-1:], cache.lend(block, size)]
    assert len(used) < 15 and cache.nbytes <= max(256, 3 * most) * MIB


async def test_a_small_message_that_is_kept_does_not_keep_all_of_a_large_block(cache, monkeypatch):
    monkeypatch.setattr(blocks, "_IDLE_SECONDS", 0.01)
    block = cache.take(32 * MIB)
    block.view[:] = b"x" * (32 * MIB)
    cache.give_back(block)
    assert cache.take(4 * MIB + 1) is block
    message, before = cache.lend(block, 4 * MIB + 1), resident_bytes()
    await until(lambda: not cache.nbytes)
    assert resident_bytes() < before - 24 * MIB
    assert bytes(message) == b"x" * (4 * MIB + 1)


async def test_connections_that_are_busy_in_turn_do_not_each_keep_their_blocks(cache, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BYTES", 8 * MIB)
    caches, before = [blocks.BlockCache(current_driver()) for _ in range(12)], resident_bytes()
    for each in caches:
        for block in [each.take(MIB) for _ in range(4)]:
            reclaim(block.mapping)
            each.give_back(block)
    assert resident_bytes() < before + 16 * MIB and caches[-2].nbytes == 4 * MIB
    for each in caches:
        each.close()


async def test_a_block_may_use_each_huge_page_that_it_fills_and_no_more(cache):
    block = cache.take(5 * MIB)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        areas = Path("/proc/self/smaps").read_text()
        area = areas.partition(f"{block.address:x}-{block.address + 4 * MIB:x} ")[2]
        assert "hg" in area.partition("VmFlags:")[2].partition("\n")[0].split()
    assert block.address % (2 * MIB) == 0


@pytest.mark.transports("strict")
async def test_a_block_is_reclaimed_before_a_card_writes_to_it(pair, monkeypatch):
    """Or the kernel could drop its pages as unused, if they have been in the reserve."""
    reclaimed = []
    monkeypatch.setattr("aiordma._memory.buffer.reclaim", reclaimed.append)
    await lend_everything(pair[0]).queue("q", memoryview).send(noise(MIB))
    assert await pair[1].queue("q", memoryview).recv() == noise(MIB)
    assert reclaimed == [block.mapping for block in pair[1]._queues.blocks._blocks] != []
