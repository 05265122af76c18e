from collections import deque
from collections.abc import Callable
from typing import Protocol, Self, final

from ..._loop import Driver
from ..._memory import Loan
from ..._memory.spans import Layout, Spans
from ..direct import Target
from .engine import Member
from .waitable import Waitable

LANE_DEPTH: int

@final
class Keys:
    rails: int
    def __new__(cls, by_part: list[list[int | None]], width: int) -> Self: ...

@final
class Transfer(Waitable):
    target: Target
    rails: int
    faults: int
    detours: int

@final
class Lane(Member):
    id: int
    rail: int
    is_ready: bool
    allowed_bytes: int
    def __init__(
        self,
        scheduler: Scheduler,
        id: int,
        rail: int,
        depth: int,
        usual_bytes: int,
        flush_address: int,
        flush_key: int,
    ) -> None: ...
    def transfers(self) -> list[Transfer]: ...

class _Policy(Protocol):
    def prepare(self, transfer: Transfer) -> int: ...
    def work_failed(self, lane: Lane, status: int) -> None: ...
    def fault(self, lane: Lane, reason: str) -> None: ...

@final
class Scheduler:
    waiting: deque[Transfer]
    posted: int
    wakeups: int
    is_paused: bool
    is_closed: bool
    find_keys: Callable[[Transfer], object]
    on_moved: Callable[[], object] | None
    settled_rails: int
    def __init__(self, driver: Driver, policy: _Policy, largest_work: int) -> None: ...
    def transferred_bytes(self, rail: int) -> int: ...
    def moved_for_grants(self) -> tuple[int, int]: ...
    def waiting_for(self, target: Target) -> list[Transfer]: ...
    def add(self, lane: Lane) -> None: ...
    def remove(self, lane: Lane) -> None: ...
    def start(self, target: Target, local: Loan, spans: Spans, write: bool) -> Transfer: ...
    def submit(self, transfer: Transfer, lkeys: Keys, remote: Layout, rkeys: Keys) -> None: ...
    def pump(self) -> int: ...
