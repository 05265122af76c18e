"""Waiting on the event loop for a card's completions and events, and destroying queues safely."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..._base import fork
from ..._loop import Driver, Stop, current_driver, nothing
from ..._rdma.binding import CQ, QP, Completion
from ..._rdma.device import OpenDevice, event_lock


class CompletionQueue:
    """A completion queue that the loop watches. Each frame channel and each lane has one.

    Its owner sets `completed` and `failed`, and then calls `watch`. No completion is missed while
    it sleeps. An error from polling, or from `completed`, stops the watch and goes to `failed`.
    """

    completed: Callable[[list[Completion]], object]
    failed: Callable[[Exception], object]

    def __init__(self, driver: Driver, device: OpenDevice, depth: int) -> None:
        self.cq = device.context.create_cq(depth)
        self.wakeups = 0
        self._driver = driver
        self._fd = fork.WithheldFd(self.cq.fd, owned=False)
        self._depth = depth
        self._stop: Stop = nothing
        self._slept = False
        self.closed = False

    def watch(self) -> None:
        self._stop = self._driver.watch(self.cq.fd, self._readable)
        self._fall_asleep()

    def unwatch(self) -> None:
        self._stop()

    def _readable(self) -> None:
        """While there are completions the event stays unread, so the loop will call again.

        Answering a message thus waits for no system call, and a busy card need not interrupt.
        Each poll takes as much as the queue can hold, so a busy peer cannot keep us in here.
        """
        self.wakeups += self._slept
        self._slept = False
        if not self.poll():
            self._fall_asleep()

    def _fall_asleep(self) -> None:
        """Arming asks for one event for the next completion, and says nothing of earlier ones.

        So poll again after arming, or one that slipped in would wait for ever.
        """
        if self.closed:
            return
        self._slept = True
        try:
            self.cq.clear()
            self.cq.arm()
        except Exception as error:
            self._fail(error)
        else:
            self.poll()

    def poll(self) -> bool:
        """Hand what has completed to `completed`. Return False if there was nothing."""
        try:
            if self.closed or not (completions := self.cq.poll(self._depth)):
                return False
            self.completed(completions)
        except Exception as error:
            self._fail(error)
        return True

    def fail_soon(self, error: Exception) -> None:
        """Report a failed post from the loop, rather than from inside whoever posted."""
        self._driver.call_from_thread(partial(self._fail, error))

    def _fail(self, error: Exception) -> None:
        if not self.closed:
            self._stop()
            self.failed(error)

    def close(self) -> None:
        """Its queue pairs must be destroyed first."""
        if not self.closed:
            self._stop()
            self.closed = True
            self._fd.close()
            destroy_cq(self.cq)


def new_psn() -> int:
    """A queue pair's first packet sequence number.

    It is random, so that a late packet for an earlier queue pair of the same number is dropped.
    """
    return secrets.randbits(24)


def has_failed(qp: QP) -> bool:
    try:
        return qp.failed()
    except OSError:
        return True


def halt(qp: QP) -> None:
    """Stop new work on `qp`. Call it before dropping `qp`: unlike `destroy`, it can be repeated."""
    with suppress(OSError):
        qp.fail()


def destroy(qp: QP) -> None:
    """When this returns, the card no longer touches any memory on behalf of `qp`. `halt` it first.

    Halting stops new work, and destroying waits for the rest. Nothing needs the flushed
    completions, since memory is released only afterwards. Either fails only if the device is gone.
    """
    with suppress(OSError), event_lock():
        qp.close()


def destroy_cq(cq: CQ) -> None:
    with suppress(OSError), event_lock():
        cq.close()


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
