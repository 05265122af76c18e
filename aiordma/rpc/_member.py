"""What a pool knows of one worker."""

from typing import Literal

import msgspec

import aiordma

from .._base.log import log
from .._loop import Stop, nothing
from ._caller import Caller

State = Literal["connecting", "ready", "draining", "down"]


class Worker(msgspec.Struct, frozen=True, kw_only=True):
    """The state of one of a pool's workers, when it was asked for.

    Attributes:
        address: As it was added or, for one that joined, where it dialled from.
        state: ``"connecting"`` for the first time, ``"ready"``, ``"draining"``, or ``"down"`` and
            being dialled again.
        labels: Those of its `Service`.
        in_flight: Calls that it has not answered, cancelled ones included.
        transport: That of its connection, if it has one.
        error: Why it is down.
    """

    address: str
    state: State
    labels: frozenset[str]
    in_flight: int
    transport: str | None
    error: str | None


class Member:
    """A `Pool`'s live record of one worker, which outlasts each connection that it dials."""

    def __init__(self, address: str, stop_dialling: Stop = nothing) -> None:
        self.address = address
        self.conn: aiordma.Connection | None = None
        self.caller: Caller | None = None  # once the worker has told its labels
        self.labels: frozenset[str] = frozenset()
        self.error: str | None = None
        self.warned_of: str | None = None  # the error, since it last served
        self.leaving = False
        self.stop_dialling = stop_dialling
        self.calls = 0  # that someone still waits for
        self.last_chosen = 0

    @property
    def state(self) -> State:
        if self.caller is None:
            return "connecting" if self.error is None else "down"
        if self.caller.ended or not (self.conn and self.conn.is_connected):
            return "down"
        return "ready" if self.caller.accepts_calls and not self.leaving else "draining"

    @property
    def in_flight(self) -> int:
        return max(len(self.caller.pending), self.calls) if self.caller else 0

    def serves(self, label: str | None) -> bool:
        return (label is None or label in self.labels) and self.state == "ready"

    def warn_if_newly_down(self, *, needs_upgrade: bool) -> None:
        """Once, and again if it comes back with another version, since someone must then act."""
        if self.warned_of is None or (needs_upgrade and self.error != self.warned_of):
            log("warning", "a worker is down", worker=self.address, why=self.error)
        self.warned_of = self.error

    def describe(self) -> Worker:
        return Worker(
            address=self.address,
            state=self.state,
            labels=self.labels,
            in_flight=self.in_flight,
            transport=self.conn.transport if self.conn else None,
            error=self.error,
        )
