"""The completion queues that connections and lanes share, and the loop's watch on each."""

import os
from contextlib import suppress

from ..._base import fork
from ..._loop import Driver
from ..._rdma.device import OpenDevice, event_lock
from .engine import Engine

_FIRST_DEPTH = 1023  # a connection and two lanes; a card adds one, and rounds up to a power of two

_queues: dict[tuple[object, OpenDevice], list["CompletionQueue"]] = {}
os.register_at_fork(after_in_child=_queues.clear)


class CompletionQueue:
    """One loop's completion queue on one device, with its engine. Get it from `with_room`.

    It is always deep enough for a completion of every request that its queue pairs can hold, since
    a fault completes them all at once, and a queue that overflows is dead. It grows as far as the
    card allows, and only then does the loop get a second. It closes with its last user.
    """

    def __init__(self, driver: Driver, device: OpenDevice, depth: int) -> None:
        # A driver of its own, since it outlives any one connection.
        self._driver = type(driver)()  # type: ignore[call-arg]
        self._key = self._driver.identity, device
        self._users: set[object] = set()
        self._depth = depth
        self._largest = device.context.limits.max_cq_depth
        self.cq = device.context.create_cq(depth, device.next_vector())
        self.engine = Engine(self.cq)
        self._device: OpenDevice | None = device.share()
        self._fd = fork.WithheldFd(self.cq.fd, owned=False)
        self._stop = self._driver.watch(self.cq.fd, self.engine.readable)
        self._driver.on_interrupt.append(self._watch_again)
        self.engine.fall_asleep()
        fork.notify(self)

    @staticmethod
    def with_room(
        driver: Driver, device: OpenDevice, entries: int, user: object
    ) -> "CompletionQueue":
        """Give those entries to its engine before anything else runs, and `release` it later."""
        key = driver.identity, device
        found = next((each for each in _queues.get(key, ()) if each._make_room(entries)), None)
        if found is None:
            depth = min(max(entries, _FIRST_DEPTH), device.context.limits.max_cq_depth)
            found = CompletionQueue(driver, device, depth)
            _queues.setdefault(key, []).append(found)
        found._users.add(user)
        return found

    def _make_room(self, entries: int) -> bool:
        needed = self.engine.reserved + entries
        if self._depth < needed <= self._largest:
            depth = min((1 << needed.bit_length()) - 1, self._largest)
            try:
                self.cq.resize(depth)
                self._depth = depth
            except OSError:  # not every card can
                self._largest = self._depth
        return needed <= self._depth

    def _watch_again(self, interruption: BaseException) -> None:
        """The watch may have been what it hit, and other connections go on."""
        self._stop()
        if self._users:
            self._stop = self._driver.watch(self.cq.fd, self.engine.readable)

    def release(self, user: object) -> None:
        """The user's queue pair must be destroyed first. It can be repeated."""
        self._users.discard(user)
        if self._users or self._device is None:
            return
        if others := [each for each in _queues.get(self._key, ()) if each is not self]:
            _queues[self._key] = others
        else:
            _queues.pop(self._key, None)
        self.engine.close()
        self._stop()
        self._fd.close()
        device, self._device = self._device, None
        with suppress(OSError), event_lock():
            self.cq.close()
        device.release()

    def _forked(self) -> None:
        self._device = None
        self.engine.close()
