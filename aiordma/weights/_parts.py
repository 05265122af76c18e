"""`Parts`: one version's tensors, a few at a time."""

from collections.abc import Awaitable, Callable
from typing import Any, Self

import aiordma

from .._loop import Semaphore
from . import _shards
from ._catalog import Catalog
from ._link import Lost

_BATCH_BYTES = 64 << 20  # that are read at a time, unless one tensor is larger


class Parts:
    """One version's tensors, whole and on the CPU, as ``(name, tensor)``.

    Attributes:
        version: Its number.
    """

    def __init__(
        self, version: int, catalog: Catalog, read: Callable[[_shards.Items], Awaitable[None]]
    ) -> None:
        self.version = version
        self._catalog = catalog
        self._read = read
        self._ties = list(catalog.ties())[::-1]
        self._ready: list[tuple[str, Any]] = []  # the last is next
        self._reading = Semaphore(1)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        """If cancelled, it takes nothing.

        Raises:
            TransferError: the version was replaced, or its publisher has gone.
        """
        async with self._reading:
            if not self._ready:
                await self._read_batch()
            return self._ready.pop()

    async def _read_batch(self) -> None:
        batch: list[tuple[list[str], Any]] = []
        room = _BATCH_BYTES
        for names in reversed(self._ties):
            tensor = _shards.blank_for(self._catalog[names[0]][0][1])
            if (room := room - tensor.nbytes) < 0 and batch:
                break
            batch.append((names, tensor))
        if not batch:
            raise StopAsyncIteration
        try:
            await self._read([(names[0], tensor) for names, tensor in batch])
        except Lost:
            raise aiordma.TransferError(
                f"version {self.version} was replaced while it was being read, or its publisher "
                "has gone; start again"
            ) from None
        del self._ties[-len(batch) :]
        self._ready = [(name, tensor) for names, tensor in batch for name in names][::-1]
