"""Watching a device's asynchronous events, such as a port that goes down, on the event loop."""

from collections.abc import Callable
from functools import partial

from ..._loop import Driver, Stop, current_driver
from ..._rdma.device import OpenDevice


class _EventWatch:
    """One loop's watch on a device's events, shared since a loop can watch an fd only once."""

    def __init__(self, device: OpenDevice) -> None:
        self.users = 0
        self._device = device
        self.stop = current_driver().watch(device.context.event_fd, self._readable)

    def _readable(self) -> None:
        if not self._device.handle_events():
            self.stop()


_watches: dict[tuple[object, OpenDevice], _EventWatch] = {}


def watch_events(driver: Driver, device: OpenDevice, check: Callable[[], None]) -> Stop:
    """Call `check` after each event. Neither binding says which queue pair an event is about."""
    key = driver.identity, device
    watch = _watches.get(key) or _watches.setdefault(key, _EventWatch(device))
    watch.users += 1
    observer = partial(driver.call_from_thread, check)
    device.observers.add(observer)

    def stop() -> None:
        if observer in device.observers:
            device.observers.remove(observer)
            watch.users -= 1
            if not watch.users:
                del _watches[key]
                watch.stop()

    return stop
