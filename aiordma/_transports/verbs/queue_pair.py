"""One queue pair, from making it on the shared completion queue to destroying it safely."""

import secrets
from collections.abc import Callable
from contextlib import suppress

from ..._loop import Driver, call_off_loop
from ..._rdma.binding import Handle, Route
from ..._rdma.device import OpenDevice, event_lock
from .completions import CompletionQueue
from .engine import Member


class QueuePair:
    """The queue pair of a frame channel, of a lane, or of the passive end of the peer's lane.

    Its completions go to `member`. When `close` returns, the card no longer touches any memory on
    its behalf.
    """

    def __init__(
        self,
        driver: Driver,
        device: OpenDevice,
        member: Member,
        sends: int,
        recvs: int,
        inline: int = 0,
    ) -> None:
        self._driver = driver
        self._member = member
        self._connecting = self._closed = self._destroyed = False
        self._queue = queue = CompletionQueue.with_room(driver, device, sends + recvs, self)
        try:
            sizes = max(sends, 1), max(recvs, 1)
            try:
                self.qp = device.context.create_qp(queue.cq, *sizes, inline)
            except OSError:  # no call tells how much a card can send inline
                self.qp = device.context.create_qp(queue.cq, *sizes, 0)
        except OSError:
            queue.release(self)
            raise
        queue.engine.add(member, self.qp.handle, sends + recvs)
        self.poll = queue.engine.poll
        # Random, so that a late packet for an earlier queue pair of the same number is dropped.
        self.handle = Handle(self.qp.number, secrets.randbits(24))

    def connect(self, route: Route, peer: Handle, done: Callable[[OSError | None], object]) -> None:
        """In a thread. `done` is given the failure, if any, unless `close` came first."""

        def connect() -> None:
            if not self._closed:
                self.qp.connect(route, self.handle.psn, peer)

        def ended(failure: Exception | None) -> None:
            self._connecting = False
            if self._closed:
                self.close()
            elif failure is None or isinstance(failure, OSError):
                done(failure)
            else:
                raise failure

        def abandon(_: Exception | None) -> None:
            with event_lock():
                self._connecting = False
                self.close()

        self._connecting = True
        call_off_loop(self._driver, connect, ended, abandon)

    def has_failed(self) -> bool:
        try:
            return not (self._connecting or self._closed) and self.qp.failed()
        except OSError:
            return True

    def close(self) -> None:
        """It can be repeated. One that is still connecting has had no work, and goes afterwards.

        Failing it stops new work, and destroying waits for the rest. Nothing needs the flushed
        completions, since memory is released only afterwards. Either fails only if the device is
        gone.
        """
        self._closed = True
        self._queue.engine.remove(self._member)
        self._member = Member()  # it may get another queue pair, which a repeat must not take away
        if self._connecting:
            return
        if not self._destroyed:
            with suppress(OSError):
                self.qp.fail()
            self._destroyed = True
            with suppress(OSError), event_lock():
                self.qp.close()
        self._queue.release(self)
