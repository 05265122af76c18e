"""`Spares`: buffers for the copies that are lent, kept for a while to be used again."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import aiordma

_KEEP_SECONDS = 60.0


class Spares:
    """Faulting in new pages takes ten times as long as a copy, and on verbs they must be pinned.

    A new buffer is made only if those of about its size are all in use, or in place of a spare.
    """

    def __init__(self) -> None:
        self._by_size: defaultdict[int, dict[object, aiordma.Buffer]] = defaultdict(dict)

    def take(self, nbytes: int) -> aiordma.Buffer:
        """At least `nbytes`, and less than twice that. Any thread may call it."""
        with suppress(KeyError):
            _, spare = self._by_size[nbytes.bit_length()].popitem()
            if len(spare) >= nbytes:
                return spare
            del spare
        return aiordma.allocate(nbytes)

    def give_back(self, buffer: aiordma.Buffer) -> None:
        spares, entry = self._by_size[len(buffer).bit_length()], object()
        spares[entry] = buffer
        asyncio.get_running_loop().call_later(_KEEP_SECONDS, spares.pop, entry, None)
