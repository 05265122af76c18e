"""Totals over all connections of the process, past and present."""

import os
import threading
from collections import Counter

import msgspec

from .._base.config import TRANSPORTS
from .._rdma.device import pinned_bytes
from .._remote_memory.table import GrantTable
from .._remote_memory.transfers import Transfers
from .._session.session import Session


class TransportTotals(msgspec.Struct, frozen=True, kw_only=True):
    """The connections of one transport. `connections` are open now, and the rest are totals."""

    connections: int = 0
    connections_opened: int = 0
    messages_sent: int = 0
    bytes_sent: int = 0
    messages_received: int = 0
    bytes_received: int = 0
    bytes_written: int = 0
    bytes_read: int = 0
    bytes_written_by_peer: int = 0
    bytes_read_by_peer: int = 0


class ProcessStatistics(msgspec.Struct, frozen=True, kw_only=True):
    """A frozen record of the process's figures."""

    transports: dict[str, TransportTotals]
    pinned_bytes: int


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # a signal handler may ask, or interrupt the holder
        self.live: dict[Session, tuple[str, Transfers, GrantTable]] = {}
        self.ended = {transport: Counter[str]() for transport in TRANSPORTS}


_registry = _Registry()
os.register_at_fork(after_in_child=_registry.__init__)  # type: ignore[misc]


def counts(session: Session, transfers: Transfers, grants: GrantTable) -> dict[str, int]:
    """What one connection has moved, by the names of the statistics' fields."""
    read_by_peer, written_by_peer = grants.moved_by_peer()
    return {
        "messages_sent": session.sent.messages,
        "bytes_sent": session.sent.bytes,
        "messages_received": session.received.messages,
        "bytes_received": session.received.bytes,
        "bytes_written": transfers.bytes_written,
        "bytes_read": transfers.bytes_read,
        "bytes_written_by_peer": written_by_peer,
        "bytes_read_by_peer": read_by_peer,
    }


def add(transport: str, session: Session, transfers: Transfers, grants: GrantTable) -> None:
    """Count a connection, and keep its totals once it has ended."""

    def remove() -> None:
        with _registry.lock:
            if _registry.live.pop(session, None):
                moved = counts(session, transfers, grants)
                _registry.ended[transport].update(moved, connections_opened=1)

    with _registry.lock:
        _registry.live[session] = transport, transfers, grants
    session.when_freed(remove)


def statistics() -> ProcessStatistics:
    """Take the totals for each transport since the process began, and the memory that is pinned."""
    with _registry.lock:
        live = _registry.live.copy()
        totals = {transport: ended.copy() for transport, ended in _registry.ended.items()}
    for session, (transport, transfers, grants) in live.items():
        moved = counts(session, transfers, grants)
        totals[transport].update(moved, connections=1, connections_opened=1)
    transports = {transport: TransportTotals(**total) for transport, total in totals.items()}
    return ProcessStatistics(transports=transports, pinned_bytes=pinned_bytes())
