"""One read or write, as it is cut into batches of work requests."""

from collections import deque
from typing import NamedTuple

from ..._base.errors import Error
from ..._loop import Flag
from ..._memory.spans import Spans
from ..direct import Target
from .rail import Rail

Span = tuple[int, int, int]  # local offset, remote offset, length


class Keys(NamedTuple):
    lkey: int
    rkey: int


class Transfer:
    """The progress of one read or write. `VerbsAccess` waits for `idle`; `Lanes` does the work.

    `idle` is set only when no batch is in flight and none will follow, even after `stop`.
    """

    def __init__(
        self,
        target: Target,
        write: bool,
        local_address: int,
        remote_address: int,
        keys: dict[Rail, Keys],
        spans: Spans,
        idle: Flag,
    ) -> None:
        self.target = target
        self.write = write
        self.local_address = local_address
        self.remote_address = remote_address
        self.keys = keys
        self.idle = idle  # set for good once the card is done with local memory
        self.error: Error | None = None
        self.faults = 0  # since the last batch that succeeded
        self._spans = spans
        self._again: deque[list[Span]] = deque()
        self._in_flight = 0

    @property
    def has_more(self) -> bool:
        return self.error is None and bool(self._spans.remaining or self._again)

    def next_batch(self, most_bytes: int, most_spans: int, longest: int) -> list[Span]:
        self._in_flight += 1
        if self._again:
            return self._again.popleft()
        return self._spans.take(most_bytes, most_spans, longest)

    def batch_ended(self, unfinished: list[Span] | None = None) -> None:
        """A batch has left the card. If its lane failed, `unfinished` is to be posted again."""
        self._in_flight -= 1
        if unfinished:
            self._again.append(unfinished)
        else:
            self.faults = 0
        self._settle()

    def stop(self, error: Error) -> None:
        """Start nothing more. What is in flight is waited out."""
        if self.error is None and not self.idle.is_set:
            self.error = error
            self._settle()

    def _settle(self) -> None:
        if not self._in_flight and not self.has_more:
            self.idle.set()
