"""Open devices, shared by every connection and buffer of the process."""

import errno
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Literal
from weakref import WeakKeyDictionary

from .._base import fork
from .._base.config import VerbsConfig
from .._base.errors import RegistrationError
from .._base.log import log
from . import binding

_EVENT_TEXT = {
    0: "completion queue overrun",
    1: "queue pair failed",
    8: "device failed",
    10: "port went down",
}
_DEVICE_FATAL = 8
_FAULTS = {2, 3, *_EVENT_TEXT}  # with a queue pair's request and access errors

# Reentrant, because the garbage collector may unpin a buffer at any moment.
_lock = threading.RLock()
_open: dict[tuple[str, str, bool], "OpenDevice"] = {}
_pinned_bytes = 0


def _forget_parents_devices() -> None:
    global _lock, _pinned_bytes
    _lock, _pinned_bytes = threading.RLock(), 0
    for device in _open.values():
        device.inherited = True
    _open.clear()


os.register_at_fork(after_in_child=_forget_parents_devices)


def event_lock() -> AbstractContextManager[object]:
    """Hold this while destroying a queue pair or completion queue.

    Destroying waits until every fetched event is acknowledged. pyverbs holds the GIL meanwhile, so
    it would deadlock with a thread that is between fetching an event and acknowledging it.
    """
    return _lock


def pinned_bytes() -> int:
    return _pinned_bytes


def count_pinned(nbytes: int) -> None:
    global _pinned_bytes
    with _lock:
        _pinned_bytes += nbytes


class OpenDevice:
    """One device, opened once for the process. Links and pinned regions share it.

    Each `acquire` or `share` needs a `release`, from any thread, and the last one closes the
    device. A forked child never closes its parent's.
    """

    def __init__(self, library: binding.Binding, name: str, relaxed_ordering: bool) -> None:
        self.name = name
        self.binding = library.NAME
        # Added to the access of payload memory. Connections that differ in it share no regions.
        self.payload_access = binding.RELAXED_ORDERING if relaxed_ordering else 0
        self._key = library.NAME, name, relaxed_ordering
        self.context = library.open_device(name)
        fds = self.context.command_fd, self.context.event_fd
        self._fds = [fork.WithheldFd(fd, owned=False) for fd in fds]
        self.inherited = self._gone = False
        self.observers: set[Callable[[], None]] = set()  # called from any thread after a fault
        # Which memory connections have pinned here: any, or what is nearest. `Buffer.pin` follows.
        self.takes: Literal["any", "nearest"] | None = None
        self.deep_rings: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # with their sizes
        self._users = 0
        self._queues = itertools.count(os.getpid())  # so that processes start at different vectors

    @staticmethod
    def acquire(config: VerbsConfig, name: str) -> "OpenDevice":
        library = binding.load(config.binding)
        with _lock:
            device = _open.get((library.NAME, name, config.relaxed_ordering))
            if device is None:
                device = OpenDevice(library, name, config.relaxed_ordering)
                _open[device._key] = device
            return device.share()

    @staticmethod
    def acquire_those_in_use() -> list["OpenDevice"]:
        with _lock:
            return [device.share() for device in list(_open.values())]

    def next_vector(self) -> int:
        """For a new completion queue. On one vector, a single core would take every interrupt."""
        return next(self._queues) % max(self.context.vectors, 1)

    def share(self) -> "OpenDevice":
        with _lock:
            self._users += 1
        return self

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        with _lock:
            if not self._users:
                raise RegistrationError(errno.ENODEV, f"{self.name} is no longer open")
            self.share()
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users or self.inherited:
                return
            self._stop_sharing()
            for fd in self._fds:
                fd.close()
            with suppress(OSError):  # the device may have been removed
                self.context.close()

    def _stop_sharing(self) -> None:
        with _lock:
            if _open.get(self._key) is self:
                del _open[self._key]

    def handle_events(self) -> bool:
        """Acknowledge asynchronous events. Returns False once the device is gone for good."""
        with _lock:
            events = self.context.take_events()
        for event in events:
            if event in _EVENT_TEXT:
                log("warning", "RDMA device event", device=self.name, what=_EVENT_TEXT[event])
        if _FAULTS.intersection(events):  # each observer makes slow calls to the card
            for observer in list(self.observers):
                observer()
        if _DEVICE_FATAL in events:
            self._gone = True
            self._stop_sharing()
        return not self._gone
