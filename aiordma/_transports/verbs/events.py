"""Watching a device's asynchronous events, such as a port that goes down, on the event loop."""

from collections.abc import Callable
from functools import partial

from ..._loop import Driver, Stop, current_driver, nothing
from ..._rdma.device import OpenDevice


class _EventWatch:
    """One loop's watch on a device's events, shared since a loop can watch an fd only once.

    It keeps the device open until it has stopped. So an exception half way through a connection's
    ending can leak it, but cannot leave the loop watching a number that another file will get.
    """

    def __init__(self, identity: object, device: OpenDevice) -> None:
        self._key = identity, device
        self._device = device.share()
        self._driver = current_driver()  # its own, since it outlives any one connection
        self._driver.on_interrupt.append(self._watch_again)
        self._observers: set[Callable[[], None]] = set()
        self._stop: Stop = nothing

    def add(self, observer: Callable[[], None]) -> None:
        if not self._observers:
            self._watch_again()
        self._observers.add(observer)
        self._device.observers.add(observer)

    def remove(self, observer: Callable[[], None]) -> None:
        self._device.observers.discard(observer)
        self._observers.discard(observer)
        if not self._observers and _watches.get(self._key) is self:
            self._stop()
            del _watches[self._key]
            self._device.release()

    def _watch_again(self, interruption: BaseException | None = None) -> None:
        self._stop()
        if _watches.get(self._key) is self:
            self._stop = self._driver.watch(self._device.context.event_fd, self._readable)

    def _readable(self) -> None:
        if not self._device.handle_events():
            self._stop()


_watches: dict[tuple[object, OpenDevice], _EventWatch] = {}


def watch_events(driver: Driver, device: OpenDevice, check: Callable[[], None]) -> Stop:
    """Call `check` after each event. Neither binding says which queue pair an event is about."""
    key = driver.identity, device
    watch = _watches.get(key) or _watches.setdefault(key, _EventWatch(*key))
    observer = partial(driver.call_from_thread, check)
    watch.add(observer)
    return partial(watch.remove, observer)
