"""Memory that is kept for later messages, but that the kernel may take back whenever it needs to.

Faulting in fresh pages takes ten times as long as copying into them, so a message that comes after
a pause should find the pages of the last one. `MADV_FREE` keeps them at no risk to the machine: the
kernel drops them under memory pressure, with no timer or thread of ours, unless they were written
to again first.

It is compiled because memory comes back in a weak reference's callback, where an exception from a
signal handler would be swallowed. No handler runs in compiled code.
"""

import mmap
import weakref

from .._base.raw import Memory, free_lazily, free_tail, map_huge


class Reserve:
    """One connection's unused mappings. Beyond a limit, the oldest are unmapped.

    The limit is `at_least`, or three times the largest that was asked for, as for `BlockCache`.
    """

    def __init__(self, at_least: int) -> None:
        self._unused: list[Memory] = []  # oldest first
        # Mappings that the program still uses, by a weak reference to its message.
        self._awaited: dict[weakref.ref[Memory], Memory] = {}
        self._limit = at_least
        self._is_closed = False
        self.nbytes = 0

    def take(self, nbytes: int, most: int = 0) -> tuple[Memory, bool]:
        """A mapping of that size, or up to `most`, and whether it was in the reserve."""
        best = -1
        self._limit, most = max(self._limit, 3 * nbytes), max(most, nbytes)
        for index in range(len(self._unused)):
            if nbytes <= len(self._unused[index]) <= most:
                best, most = index, len(self._unused[index])
        if best < 0:
            return map_huge(nbytes), False
        self.nbytes -= most
        return self._unused.pop(best), True

    def keep(self, mapping: Memory) -> None:
        """Nothing may use or pin it any more."""
        if self._is_closed or not free_lazily(mapping):
            return
        self._unused.append(mapping)
        self.nbytes += len(mapping)
        while self.nbytes > self._limit:
            oldest = self._unused.pop(0)
            self.nbytes -= len(oldest)
            del oldest  # last, since unmapping lets other threads run

    def keep_after(self, user: Memory, mapping: Memory) -> None:
        """Keep it once `user`, which is its start, has been dropped. That may be in any thread."""
        used = len(user) + -len(user) % mmap.PAGESIZE
        if used + used // 4 < len(mapping):  # the program may keep a small message for good
            free_tail(mapping, used)
        if not self._is_closed:
            self._awaited[weakref.ref(user, self._user_dropped)] = mapping

    def _user_dropped(self, reference: weakref.ref[Memory]) -> None:
        if (mapping := self._awaited.pop(reference, None)) is not None:
            self.keep(mapping)

    def close(self) -> None:
        self._is_closed, self.nbytes = True, 0
        self._unused, self._awaited = [], {}
