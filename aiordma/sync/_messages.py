"""Blocking `send` and `recv`, which need no task unless they must wait for room.

It is compiled, with the types in `_messages.pxd`. The main thread acts as the loop only for steps
that are compiled from their first change of state to their last, since a signal handler could
raise in any other. Other threads get no signals.
"""

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from .._base.errors import QueueEmpty
from .._base.interruptions import forget_locals
from .._connection.addons import EMPTY, QueueParts
from ._call import ALL_OR_NOTHING, CANCEL, Call
from ._gate import Gate


class QueueEnds:
    """What the blocking calls on one queue share.

    Attributes:
        leftovers: Messages taken by an interrupted `recv`, as (item, encoded) pairs.
        waiting_sends: How many sends a new one must not overtake.
    """

    def __init__(self, gate: Gate, parts: QueueParts) -> None:
        self.gate, self.parts = gate, parts
        self.leftovers: list[tuple[Any, Any]] = []
        self.waiting_sends = 0
        self.receiver, self.inflow = parts.receiver, parts.receiver.flow
        self.parked: Any = parts.receiver.waiters.parked
        self.offer, self.restart_time_slice = parts.offer, parts.restart_time_slice
        self.sends_compiled = parts.sends_compiled


class Send(Call):
    """`send_later(item, is_encoded)` runs on the loop thread if the item cannot go at once."""

    def __init__(
        self,
        ends: QueueEnds,
        item: object,
        timeout: float | None,
        send_later: Callable[[Any, bool], Awaitable[None]],
    ) -> None:
        self.ends, self.item, self.is_encoded = ends, item, False
        self.set_up(self.ends.gate, send_later, timeout, ALL_OR_NOTHING)
        self.uses_memory = True

    def try_here(self, gets_signals: bool) -> None:
        ends = self.ends
        if (gets_signals and not ends.sends_compiled) or not self.gate.enter():
            return
        try:
            if not (ends.waiting_sends or self.gate.inbox):
                ends.restart_time_slice()  # the loop gets its turn between any two calls
                self.item, self.is_encoded = ends.offer(self.item), True
                self.has_ended = self.item is None
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            self.gate.leave()

    def start(self) -> None:
        self.function, self.item = partial(self.function, self.item, self.is_encoded), None
        Call.start(self)


class Receive(Call):
    """It waits among the queue's tasks, where it stands in for an asyncio future."""

    def __init__(self, ends: QueueEnds, timeout: float | None, may_wait: bool = True) -> None:
        self.ends, self.may_wait, self.was_woken = ends, may_wait, False
        self.encoded: Any = None  # the message that it has taken
        self.set_up(self.ends.gate, None, timeout, CANCEL)
        self.leftovers = self.ends.leftovers

    def try_here(self, gets_signals: bool) -> None:
        if not self.gate.enter():
            return
        try:
            if self.gate.inbox or (gets_signals and self.ends.inflow.account.need):
                return
            if self.leftovers or not gets_signals or self.must_wait():
                self.has_started = True
                self.start()
            elif (item := self.ends.inflow.take_quietly()) is not EMPTY:
                self.leftovers = None  # it is returned before any signal handler can run
                self.end(item, None)
        finally:
            self.gate.leave()

    def must_wait(self) -> bool:
        inflow = self.ends.inflow
        return self.may_wait and (inflow.is_held if inflow.unread else not self.ends.receiver.error)

    def start(self) -> None:
        ends = self.ends
        if self.has_ended:
            return
        ends.inflow.expect()
        if self.leftovers:
            item, self.encoded = self.leftovers.pop(0)
            self.end(item, None)
            if self.was_woken and ends.inflow.unread:
                ends.receiver.waiters.wake()
        elif self.must_wait():
            if ends.inflow.unread:
                ends.receiver.turn_away(self.was_woken)
            if self.future is None:
                self.expect_to_sleep()
            ends.parked[self] = None
        else:
            try:
                if not ends.inflow.unread and ends.receiver.error is None:
                    ends.parts.poll()
                if not ends.inflow.unread or ends.inflow.is_held:
                    ends.receiver.check()
                    raise QueueEmpty("no message is waiting")
                self.encoded = ends.inflow.oldest()
                item = ends.parts.queue.recv_nowait()
            except BaseException as error:
                self.end(None, error)
            else:
                self.end(item, None)

    def stop(self) -> None:
        if self.ends.parked.pop(self, True):  # it was woken, so another must be instead
            self.ends.receiver.waiters.wake()
        self.end(None, CancelledError())

    def give_back(self, value: Any) -> None:
        self.ends.leftovers.insert(0, (value, self.encoded))
        wake = Call(self.gate, self.ends.receiver.waiters.wake)  # another thread may be waiting
        wake.hand_over()

    def done(self) -> bool:
        return False

    def set_result(self, _: None) -> None:
        self.was_woken = True
        self.gate.woken.append(self)
