"""Blocks: memory for large incoming messages, reused as fresh pages are slow to fault and pin."""

import itertools
import weakref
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
_LOOSEST_FIT = 8  # a block may be this many times as large as its message

T = TypeVar("T")

_caches: weakref.WeakValueDictionary[int, "BlockCache"] = weakref.WeakValueDictionary()
_takes = itertools.count(1)


class Block:
    """Memory for one message at a time."""

    def __init__(self, mapping: Memory) -> None:
        self.mapping = mapping
        self.nbytes = nbytes = len(mapping)
        self._buffer = scratch(mapping)
        self.address = self._buffer._address
        self.loan = borrow(self._buffer, write=True)
        (self.view,) = self.loan.views(0, nbytes)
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
    being filled are dropped beyond a limit, and when none has been taken for `_IDLE_SECONDS`.
    Their pages are then unpinned, and go to the `Reserve`.

    The limit is `_MAX_BYTES`, or three of the largest message: one that the program has, one that
    it is taking, and one that arrives. `_Census` bounds what many connections keep together.
    """

    def __init__(self, driver: Driver) -> None:
        self.nbytes = 0
        self._driver = driver
        self._blocks: dict[Block, None] = {}  # an ordered set
        self._free: list[Block] = []  # in the order that they came back
        self._ended_leases: list[_Lease] = []
        self._limit = _MAX_BYTES
        self.reserve = Reserve(_MAX_BYTES)
        self._last_take = 0
        self._stop_timer: Stop = nothing
        _caches[id(self)] = self

    def take(self, nbytes: int) -> Block:
        """The last one to come back that fits well, since it may still be in the CPU's cache."""
        self._last_take = next(_takes)
        if self._stop_timer is nothing:
            self._trim_later()
        free, ended = self._free, self._ended_leases
        while ended:
            free.append(ended.pop(0).block)
        index, snug = len(free), nbytes + (nbytes >> 2)
        while index:
            index -= 1
            if nbytes <= free[index].nbytes <= snug and (block := free.pop(index)) in self._blocks:
                break
        else:
            block = self._find(nbytes, snug if _census.is_crowded else nbytes * _LOOSEST_FIT)
        block.filling = True
        return block

    def _find(self, least: int, most: int) -> Block:
        """A block that is too large is better than fresh pages."""
        if fitting := [block for block in self._unused() if least <= block.nbytes <= most]:
            self._free.remove(block := min(reversed(fitting), key=lambda block: block.nbytes))
            return block
        nbytes = _rounded_up(least)
        self._limit = max(self._limit, 3 * nbytes)
        mapping, was_in_reserve = self.making_room(lambda: self.reserve.take(nbytes, most))
        block = Block(mapping)
        self._blocks[block] = None
        self.nbytes += block.nbytes
        self._shrink(self._limit)
        if not was_in_reserve:
            _census.count(nbytes, self._limit)
        return block

    def making_room(self, allocate: Callable[[], T]) -> T:
        """If memory has run out, try again without all that this loop's connections only keep."""
        try:
            return allocate()
        except (OSError, MemoryError) as error:
            raise_if_from_signal(error)
        for cache in _caches_of_this_loop():
            cache._free_unused()
        finish_unpinning()
        return allocate()

    def _unused(self) -> list[Block]:
        while self._ended_leases:
            self._free.append(self._ended_leases.pop(0).block)
        self._free = [block for block in self._free if block in self._blocks]
        return self._free

    def _free_unused(self) -> None:
        self.reserve.close()  # so that it keeps none of these
        for block in self._unused():
            self._drop(block)
        self.reserve = Reserve(_MAX_BYTES)

    def lend(self, block: Block, nbytes: int) -> Memory:
        """The filled block, which comes back when the last view of it is gone."""
        memory = Memory(block.address, nbytes, block.view)
        block.lease = lease = _Lease(memory, self._ended_leases.append)
        lease.block = block
        block.filling = False
        if self.nbytes > self._limit:
            self._shrink(self._limit)
        return memory

    def for_good(self, nbytes: int) -> Memory:
        """Memory for the program that no card writes to. It works even once the loop has ended."""
        mapping, _ = self.making_room(lambda: self.reserve.take(_rounded_up(nbytes)))
        memory = Memory(mapping._address, nbytes, mapping)
        self.reserve.keep_after(memory, mapping)
        return memory

    def give_back(self, block: Block) -> None:
        block.filling = False
        self._free.append(block)
        self._shrink(self._limit)

    def _shrink(self, limit: int) -> None:
        if self.nbytes > limit:
            for block in (*self._unused(), *self._blocks):
                if self.nbytes > limit and block in self._blocks and not block.filling:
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

    def _trim(self, take_seen: int) -> None:
        self._stop_timer = nothing
        if self._last_take == take_seen:
            self._shrink(0)
            self._free.clear()
            self._limit = _MAX_BYTES
        if self._blocks:
            self._trim_later()

    def _trim_later(self) -> None:
        trim = partial(self._trim, self._last_take)
        self._stop_timer = self._driver.call_later(_IDLE_SECONDS, trim)

    @property
    def pinned_bytes(self) -> int:
        return sum(block.loan.pins[0].pinned_bytes() for block in list(self._blocks))

    def close(self) -> None:
        _caches.pop(id(self), None)
        self._stop_timer()
        self.reserve.close()
        for block in list(self._blocks):
            self._drop(block)


class _Census:
    """Frees what a loop's connections keep unused, beyond what one of them may, stalest first.

    Only fresh pages make a process grow, so it looks whenever enough of those have been mapped.
    """

    is_crowded = False  # several connections hold much, so none may waste room in a block
    _fresh_bytes = 0

    def count(self, fresh_bytes: int, limit: int) -> None:
        self._fresh_bytes += fresh_bytes
        if self._fresh_bytes < _MAX_BYTES // 8:
            return
        self._fresh_bytes = 0
        caches = sorted(_caches_of_this_loop(), key=lambda cache: -cache._last_take)
        self.is_crowded = sum(cache.nbytes for cache in caches[1:]) > _MAX_BYTES // 2
        for cache in caches:
            unused = cache.reserve.nbytes + sum(block.nbytes for block in cache._unused())
            limit -= unused
            if unused and limit < 0:
                cache._free_unused()


_census = _Census()


def _caches_of_this_loop() -> list[BlockCache]:
    """By a copy of the references, since other threads have connections too."""
    caches = (reference() for reference in _caches.valuerefs())
    return [cache for cache in caches if cache is not None and cache._driver.is_current()]


def _once_unpinned(keep: Callable[[Memory], None], mapping: Memory) -> None:
    """Unpinning marks pages as written, which would undo what the reserve tells the kernel."""
    finish_unpinning()
    keep(mapping)


def _rounded_up(nbytes: int) -> int:
    """By at most an eighth, so that messages of about one size can use the same memory."""
    step = 1 << max(0, nbytes.bit_length() - 4)
    return -(-nbytes // step) * step
