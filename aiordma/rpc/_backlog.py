"""Bounding the large requests that have been taken in, and wait for a handler's threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import aiordma

from .._connection import addons
from .._connection.stalls import when_stalled
from .._loop import Changes, Semaphore

_PATIENCE = 1.0  # seconds. Giving up on a client costs it nothing but its turn


class _Client:
    def __init__(self) -> None:
        self.line = Semaphore(1)  # so that clients take turns, however many calls each has
        self.stalled: set[object] = set()  # calls whose requests have stopped arriving
        self.changes = Changes()


class Backlog:
    """The requests of one handler, on one loop, may have a quarter of `listener_bytes`.

    A further one stays unread, where the listener's bound holds its sender back. There is always
    room for one more than there are threads, so none of those is kept idle.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._sizes: dict[object, int] = {}
        self._nbytes = 0
        self._line, self._changes = Semaphore(1), Changes()
        self._clients: WeakKeyDictionary[aiordma.Connection, _Client] = WeakKeyDictionary()

    async def admit(self, call: object, size: int, conn: aiordma.Connection) -> None:
        """Wait for room, which the call has until `release`."""
        client = self._clients.get(conn) or self._clients.setdefault(conn, _Client())
        room = addons.listener_bytes(addons.config_of(conn)) // 4 - size
        async with client.line:
            await client.changes.until(lambda: not client.stalled)
            async with self._line:
                await self._changes.until(
                    lambda: self._nbytes <= room or len(self._sizes) <= self._threads
                )
                self._count(call, size)

    @contextmanager
    def arriving(self, call: object, conn: aiordma.Connection) -> Iterator[None]:
        """If its client freezes meanwhile, the call's room goes to others."""
        client, size = self._clients[conn], self._sizes[call]

        def step_aside() -> None:
            client.stalled.add(call)
            self.release(call)

        stop = when_stalled(conn, _PATIENCE, step_aside)
        try:
            yield
        finally:
            stop()
            if call in client.stalled:
                client.stalled.remove(call)
                self._count(call, size)
                client.changes.announce()

    def release(self, call: object) -> None:
        self._nbytes -= self._sizes.pop(call, 0)
        self._changes.announce()

    def _count(self, call: object, size: int) -> None:
        self._sizes[call] = size
        self._nbytes += size
