"""Blocks: memory for large incoming messages, reused as fresh pages are slow to fault and pin."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .._base.interruptions import raise_if_from_signal
from .._base.raw import Memory
from .._base.workers import run_in_thread
from .._loop import Driver, Stop, nothing
from .._rdma.regions import finish_unpinning
from . import borrow, scratch
from .reserve import Reserve

_MAX_BYTES = 256 << 20
_IDLE_SECONDS = 1.0

T = TypeVar("T")

_caches: weakref.WeakValueDictionary[int, "BlockCache"] = weakref.WeakValueDictionary()


class Block:
    """Memory for one message at a time."""

    def __init__(self, mapping: Memory, was_in_reserve: bool) -> None:
        self.mapping = mapping
        self.was_in_reserve = was_in_reserve  # so a card may write to it only after `reclaim`
        self.nbytes = nbytes = len(mapping)
        self._buffer = scratch(mapping)
        self.address = self._buffer._address
        self.loan = borrow(self._buffer, write=True)
        (self.view,) = self.loan.views(0, nbytes)
        self.key = b""  # by which the peer writes into it, once it is pinned
        self.key_edition = 0
        self.filling = True
        self.lease: _Lease | None = None

    def close(self) -> None:
        """Unpin it. The pages stay for as long as a received message uses them."""
        self.lease = None
        self.view = memoryview(b"")
        self.loan.close()
        self._buffer.close()


class _Lease(weakref.ref[Memory]):
    """Follows the program's use of a block, which ends when its last view goes, in any thread."""

    __slots__ = ("block",)
    block: Block


class BlockCache:
    """The blocks of one connection, so that no peer ever sees or can reach another's data.

    A queue's receiver calls `take`, and then `lend` for a whole message or `give_back` for an
    abandoned one. A block is never reused while the program has a view of it. Blocks that are not
    being filled are dropped beyond `_MAX_BYTES`, and when none has been taken for `_IDLE_SECONDS`.
    Their pages are then unpinned, and go to the `Reserve`.

    Once the other connections together hold `_MAX_BYTES`, one that needs a new block first frees
    those that it is not using. So each of many holds little more than its messages.
    """

    def __init__(self, driver: Driver) -> None:
        self.nbytes = 0
        self._driver = driver
        self._blocks: dict[Block, None] = {}  # an ordered set
        self._free: defaultdict[int, list[Block]] = defaultdict(list)  # by size
        self._ended_leases: list[_Lease] = []
        self.reserve = Reserve(_MAX_BYTES)
        self._used = False
        self._stop_timer: Stop = nothing
        _caches[id(self)] = self

    def take(self, nbytes: int) -> Block:
        nbytes = _rounded_up(nbytes)
        self._used = True
        if self._stop_timer is nothing:
            self._stop_timer = self._driver.call_later(_IDLE_SECONDS, self._trim)
        self._collect_ended_leases()
        free = self._free[nbytes]
        while free:
            if (block := free.pop()) in self._blocks:
                block.filling = True
                return block
        block = Block(*self.making_room(lambda: self.reserve.take(nbytes)))
        if not block.was_in_reserve and _others_hold_too_much(self):
            self._free_unused()
        self._blocks[block] = None
        self.nbytes += nbytes
        return block

    def making_room(self, allocate: Callable[[], T]) -> T:
        """If memory has run out, try again without all that this loop's connections only keep."""
        try:
            return allocate()
        except (OSError, MemoryError) as error:
            raise_if_from_signal(error)
        for cache in _every_cache():
            if cache._driver.is_current():
                cache._free_unused()
        finish_unpinning()
        return allocate()

    def _collect_ended_leases(self) -> None:
        while self._ended_leases:
            block = self._ended_leases.pop().block
            self._free[block.nbytes].append(block)

    def _free_unused(self) -> None:
        self._collect_ended_leases()
        self.reserve.close()  # so that it keeps none of these
        for blocks in self._free.values():
            for block in filter(self._blocks.__contains__, blocks):
                self._drop(block)
        self._free.clear()
        self.reserve = Reserve(_MAX_BYTES)

    def lend(self, block: Block, nbytes: int) -> Memory:
        """The filled block, which comes back when the last view of it is gone."""
        memory = Memory(block.address, nbytes, block.view)
        block.lease = _Lease(memory, self._ended_leases.append)
        block.lease.block = block
        block.filling = False
        if self.nbytes > _MAX_BYTES:
            self._shrink(_MAX_BYTES)
        return memory

    def for_good(self, nbytes: int) -> Memory:
        """Memory for the program that no peer writes to. It works even once the loop has ended."""
        mapping, _ = self.making_room(lambda: self.reserve.take(_rounded_up(nbytes)))
        memory = Memory(mapping._address, nbytes, mapping)
        self.reserve.keep_after(memory, mapping)
        return memory

    def give_back(self, block: Block) -> None:
        block.filling = False
        self._free[block.nbytes].append(block)
        self._shrink(_MAX_BYTES)

    def _shrink(self, limit: int) -> None:
        for block in list(self._blocks):
            if self.nbytes <= limit:
                break
            if not block.filling:
                self._drop(block)

    def _drop(self, block: Block) -> None:
        del self._blocks[block]
        self.nbytes -= block.nbytes
        message = block.lease() if block.lease else None
        was_pinned = block.loan.pins[0].pinned_bytes()
        block.close()
        keep = self.reserve.keep if message is None else partial(self.reserve.keep_after, message)
        if was_pinned:
            run_in_thread(partial(_once_unpinned, keep, block.mapping))
        else:
            keep(block.mapping)
        del block.mapping  # which would stay mapped for as long as a stale list names the block

    def _trim(self) -> None:
        self._stop_timer = nothing
        if not self._used:
            self._shrink(0)
            self._free.clear()
        self._used = False
        if self._blocks:
            self._stop_timer = self._driver.call_later(_IDLE_SECONDS, self._trim)

    @property
    def pinned_bytes(self) -> int:
        return sum(block.loan.pins[0].pinned_bytes() for block in list(self._blocks))

    def close(self) -> None:
        _caches.pop(id(self), None)
        self._stop_timer()
        self.reserve.close()
        for block in list(self._blocks):
            self._drop(block)


def _every_cache() -> list[BlockCache]:
    """By a copy of the references, since other threads have connections too."""
    return [cache for reference in _caches.valuerefs() if (cache := reference()) is not None]


def _others_hold_too_much(cache: BlockCache) -> bool:
    others = (each for each in _every_cache() if each is not cache)
    return sum(each.nbytes + each.reserve.nbytes for each in others) > _MAX_BYTES


def _once_unpinned(keep: Callable[[Memory], None], mapping: Memory) -> None:
    """Unpinning marks pages as written, which would undo what the reserve tells the kernel."""
    finish_unpinning()
    keep(mapping)


def _rounded_up(nbytes: int) -> int:
    """By at most an eighth, so that messages of about one size can use the same memory."""
    step = 1 << max(0, nbytes.bit_length() - 4)
    return -(-nbytes // step) * step
