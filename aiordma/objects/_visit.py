"""`Visit`: what the server keeps for one connection."""

import errno
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, TypeVar

import aiordma

from .._base.log import address_text, log
from .._loop import Semaphore, Stop, nothing
from ._errors import StoreError
from ._frozen import when_frozen
from ._mover import DiskBuffers, Mover

T = TypeVar("T")

_MOST_HELD = 1024  # far more than an `ObjectClient` opens
_FROZEN_SECONDS = 600.0  # long, since nobody may need what a client in a debugger holds


class Held:
    """An open object or an upload. `opened` is None until it has opened, and once it has closed."""

    def __init__(self) -> None:
        self.opened: Any = None
        self.stack = AsyncExitStack()
        self.turn = Semaphore(1)  # a cancelled step may still be using the file


class Visit:
    """The objects that a client holds open, by handle. It loses them if it stays frozen."""

    def __init__(self, conn: aiordma.Connection, disk_buffers: DiskBuffers) -> None:
        self.conn = conn
        self.mover = Mover(conn, disk_buffers)
        self.held: dict[int, Held] = {}
        self._uses = 0
        self._stop_watching: Stop = nothing

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Marks a block that keeps memory or a file for as long as the client takes."""
        if not self._uses:
            self._stop_watching = when_frozen(self.conn, _FROZEN_SECONDS, self._drop)
        self._uses += 1
        try:
            yield
        finally:
            self._uses -= 1
            if not self._uses:
                self._stop_watching()

    def _drop(self) -> None:
        peer = address_text(self.conn.peer_address)
        log("warning", "dropped a client that froze in the middle of an object", peer=peer)
        self.conn.abort()

    async def hold(self, handle: int, opening: AbstractAsyncContextManager[T]) -> T:
        if handle in self.held or len(self.held) >= _MOST_HELD:
            raise StoreError(errno.EMFILE, "the client holds too many objects, or that handle")
        self.held[handle] = held = Held()  # at once, since a call to close it may follow
        async with held.turn:
            try:
                held.stack.callback(self.held.pop, handle)
                held.stack.enter_context(self.watched())
                held.opened = opened = await held.stack.enter_async_context(opening)
                held.stack.callback(setattr, held, "opened", None)
                return opened
            except BaseException:
                await held.stack.aclose()
                raise

    @asynccontextmanager
    async def turn(self, handle: int) -> AsyncIterator[Held]:
        """One that is not held comes as one that has closed."""
        async with (held := self.held.get(handle) or Held()).turn:
            yield held

    async def close(self, handle: int) -> None:
        async with self.turn(handle) as held:
            await held.stack.aclose()

    async def close_all(self) -> None:
        async with AsyncExitStack() as stack:  # so that a cancellation skips none
            for handle in self.held:
                stack.push_async_callback(self.close, handle)
