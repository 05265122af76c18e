"""Which paths have lately worked or failed, so that the next connect need not wait to find out."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..._rdma.inventory import Inventory
from ..handshake import Handshake
from .path import Pair

_FIRST_SECONDS = 30.0  # for which a failure counts; it doubles each time that the path fails again
_MOST_SECONDS = 600.0
_MOST_PATHS = 1 << 16


class _Outcome(NamedTuple):
    failure: str
    seconds: float
    until: float


# A host whose list of cards changes gets a new inventory, and so starts afresh.
_by_host: WeakKeyDictionary[Inventory, OrderedDict[Hashable, _Outcome]] = WeakKeyDictionary()


class History:
    """This process's memory of `pairs`, for one handshake. Only the dialling side has one."""

    def __init__(self, handshake: Handshake, host: Inventory, pairs: Iterable[Pair]) -> None:
        self._outcomes = _by_host.setdefault(host, OrderedDict())
        self._settings = handshake.config.verbs
        has_tcp = "tcp" in handshake.config.transports and "tcp" in handshake.peer_transports
        # With nothing else to use, a slow try is better than a quick refusal.
        self._may_skip = has_tcp or any(map(self.has_worked, pairs))

    def _key(self, pair: Pair) -> Hashable:
        ends = [(end.device, end.port, end.gid_index, end.gid, end.lid, end.mtu) for end in pair]
        return self._settings, *ends

    def _recent(self, pair: Pair) -> _Outcome | None:
        outcome = self._outcomes.get(self._key(pair))
        return outcome if outcome and time.monotonic() < outcome.until else None

    def has_worked(self, pair: Pair) -> bool:
        return (outcome := self._recent(pair)) is not None and not outcome.failure

    def reason_to_skip(self, pair: Pair) -> str:
        outcome = self._recent(pair) if self._may_skip else None
        return f"it failed lately: {outcome.failure}" if outcome and outcome.failure else ""

    def record(self, pair: Pair, failure: str = "") -> None:
        last = self._outcomes.pop(key := self._key(pair), None)
        seconds = _FIRST_SECONDS if failure else _MOST_SECONDS
        if failure and last and last.failure:
            # Handshakes that overlap meet one failure, and not several.
            seconds = min(last.seconds * (1 + (time.monotonic() >= last.until)), _MOST_SECONDS)
        self._outcomes[key] = _Outcome(failure, seconds, time.monotonic() + seconds)
        if len(self._outcomes) > _MOST_PATHS:
            self._outcomes.popitem(last=False)
