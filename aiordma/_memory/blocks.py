"""Blocks: memory for large incoming messages, reused as fresh pages are slow to fault and pin."""

import weakref

from .._base.raw import Memory
from .._loop import Driver, Stop, nothing
from . import borrow, scratch

_MAX_BYTES = 256 << 20
_IDLE_SECONDS = 1.0


class Block:
    """Memory for one message. It is free when it is neither `filling` nor `lent` to the program."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._buffer = scratch(nbytes)
        self.loan = borrow(self._buffer, write=True)
        self.filling = True
        self.lent = False

    def returned(self) -> None:
        self.lent = False  # all that it does, since the last view can go in any thread

    def close(self) -> None:
        """Unpin it. The pages stay for as long as a received message uses them."""
        self.loan.close()
        self._buffer.close()


class BlockCache:
    """The blocks of one connection, so that no peer ever sees or can reach another's data.

    A queue's receiver calls `take`, and then `lend` for a whole message or `give_back` for an
    abandoned one. A block is never reused while the program has a view of it. Blocks that are not
    being filled are dropped beyond `_MAX_BYTES`, and when none has been taken for `_IDLE_SECONDS`.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._blocks: list[Block] = []
        self._used = False
        self._stop_timer: Stop = nothing

    def take(self, nbytes: int) -> Block:
        step = 1 << nbytes.bit_length() - 4  # sizes are rounded up by at most an eighth
        nbytes = -(-nbytes // step) * step
        self._used = True
        if self._stop_timer is nothing:
            self._stop_timer = self._driver.call_later(_IDLE_SECONDS, self._trim)
        for block in reversed(self._blocks):
            if block.nbytes == nbytes and not block.filling and not block.lent:
                block.filling = True
                return block
        self._blocks.append(block := Block(nbytes))
        return block

    def lend(self, block: Block, nbytes: int) -> Memory:
        """The filled block, which comes back when the last view of it is gone."""
        memory = Memory(block.loan.address, nbytes, block.loan.view)
        block.lent = True
        weakref.finalize(memory, block.returned).atexit = False
        self.give_back(block)
        return memory

    def give_back(self, block: Block) -> None:
        block.filling = False
        self._shrink(_MAX_BYTES)

    def _shrink(self, limit: int) -> None:
        excess = self.nbytes - limit
        for block in [block for block in self._blocks if not block.filling] if excess > 0 else ():
            self._blocks.remove(block)
            block.close()
            if (excess := excess - block.nbytes) <= 0:
                break

    def _trim(self) -> None:
        self._stop_timer = nothing
        if not self._used:
            self._shrink(0)
        self._used = False
        if self._blocks:
            self._stop_timer = self._driver.call_later(_IDLE_SECONDS, self._trim)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    @property
    def pinned_bytes(self) -> int:
        return sum(block.loan.pins.pinned_bytes() for block in self._blocks)

    def close(self) -> None:
        self._stop_timer()
        while self._blocks:
            self._blocks.pop().close()
