"""Totals over all connections of the process, past and present."""

import os
import threading
from collections import Counter
from collections.abc import Callable

import msgspec

from .._base.config import TRANSPORTS
from .._protocol.flow import Gate
from .._rdma.device import pinned_bytes
from .._remote_memory.transfers import Transfers

_MESSAGE_COUNTS = ("messages_sent", "bytes_sent", "messages_received", "bytes_received")
_TRANSFER_COUNTS = ("bytes_written", "bytes_read")


class TransportTotals(msgspec.Struct, frozen=True, kw_only=True):
    """One transport's connections. All but `connections` count from the start of the process."""

    connections: int = 0  # open now
    connections_opened: int = 0
    messages_sent: int = 0
    bytes_sent: int = 0
    messages_received: int = 0
    bytes_received: int = 0
    bytes_written: int = 0
    bytes_read: int = 0


class ProcessStatistics(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of the process."""

    transports: dict[str, TransportTotals]
    pinned_bytes: int


class _Census:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # a signal handler may ask, or interrupt the holder
        self.live: dict[Gate, tuple[str, Transfers]] = {}
        self.ended = {transport: Counter[str]() for transport in TRANSPORTS}


_census = _Census()
os.register_at_fork(after_in_child=_census.__init__)  # type: ignore[misc]


def _counts(gate: Gate, transfers: Transfers) -> dict[str, int]:
    messages = {name: getattr(gate, name) for name in _MESSAGE_COUNTS}
    moved = {name: getattr(transfers, name) for name in _TRANSFER_COUNTS}
    return {"connections_opened": 1} | messages | moved


def enrol(transport: str, gate: Gate, transfers: Transfers) -> Callable[[], None]:
    """Count a connection. Returns what to call when it has ended."""

    def retire() -> None:
        with _census.lock:
            if _census.live.pop(gate, None):
                _census.ended[transport].update(_counts(gate, transfers))

    with _census.lock:
        _census.live[gate] = transport, transfers
    return retire


def statistics() -> ProcessStatistics:
    """Totals for each transport, and the memory that is pinned. Any thread may call it."""
    with _census.lock:
        live = _census.live.copy()
        totals = {transport: counts.copy() for transport, counts in _census.ended.items()}
    for gate, (transport, transfers) in live.items():
        totals[transport].update(_counts(gate, transfers), connections=1)
    transports = {transport: TransportTotals(**counts) for transport, counts in totals.items()}
    return ProcessStatistics(transports=transports, pinned_bytes=pinned_bytes())
