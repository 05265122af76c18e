"""The few verbs that aiordma uses, as one interface over two bindings.

A binding opens devices, registers memory, and makes and connects queues. Posting, polling and
arming are not here: the engine in `_transports/verbs/` calls the driver for those itself, through
each queue's `handle`. Failures are `OSError`. The numbers are libibverbs' own, which are ABI.
"""

import importlib
import os
from collections.abc import Iterator
from typing import NamedTuple, Protocol, cast

from .._base.config import BINDINGS, VerbsConfig
from . import forks

LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ = 1, 2, 4  # access
RELAXED_ORDERING = 1 << 20  # optional access, which a kernel or card that lacks it ignores
WRITE, WRITE_WITH_IMM, READ = 0, 1, 4  # opcodes
SIGNALED, INLINE = 2, 8  # send flags
RELIABLE_CONNECTED = 2
INIT, READY_TO_RECEIVE, READY_TO_SEND, ERROR = 1, 2, 3, 6  # queue pair states
STATE_MASK = 1
SUCCESS, FLUSHED, REMOTE_ACCESS_ERROR, RETRIES_EXCEEDED = 0, 5, 10, 12

_STATUS_TEXT = {
    1: "local length error",
    2: "local queue pair error",
    4: "local protection error",
    FLUSHED: "the queue pair was flushed after an error",
    9: "the peer's card found the request invalid",
    REMOTE_ACCESS_ERROR: "the peer's card denied access",
    11: "the peer's card failed",
    RETRIES_EXCEEDED: "no answer from the peer's card",
    13: "the peer had no receive posted",
}


def status_text(status: int) -> str:
    return f"{_STATUS_TEXT.get(status, 'the work failed')} (completion status {status})"


class Limits(NamedTuple):
    max_region: int
    max_cq_depth: int
    max_queue_depth: int
    max_rd_atomic: int


class PortLimits(NamedTuple):
    mtu: int
    max_transfer: int


class Route(NamedTuple):
    """All that a queue pair needs to reach a peer's port, other than the peer's `Handle`."""

    port: int
    gid_index: int | None  # None on InfiniBand, which goes by LID
    peer_gid: bytes
    peer_lid: int
    mtu: int
    timeout: int
    max_rd_atomic: int
    largest_work: int  # bytes in one work request
    config: VerbsConfig

    def address_fields(self) -> dict[str, int]:
        return {
            "port_num": self.port,
            "dlid": self.peer_lid,
            "sl": self.config.service_level,
            "is_global": int(self.gid_index is not None),
        }

    def global_fields(self) -> dict[str, int]:
        return {
            "sgid_index": self.gid_index or 0,
            "hop_limit": self.config.hop_limit,
            "traffic_class": self.config.traffic_class,
        }


class Handle(NamedTuple):
    """What one end of a queue pair tells the other."""

    number: int
    psn: int


ADDRESS_MASK = 1 << 7
_FIELD_MASKS = {
    "qp_state": STATE_MASK,
    "qp_access_flags": 1 << 3,
    "pkey_index": 1 << 4,
    "port_num": 1 << 5,
    "path_mtu": 1 << 8,
    "timeout": 1 << 9,
    "retry_cnt": 1 << 10,
    "rnr_retry": 1 << 11,
    "rq_psn": 1 << 12,
    "max_rd_atomic": 1 << 13,
    "min_rnr_timer": 1 << 15,
    "sq_psn": 1 << 16,
    "max_dest_rd_atomic": 1 << 17,
    "dest_qp_num": 1 << 20,
}


def transitions(route: Route, psn: int, peer: Handle) -> Iterator[tuple[int, dict[str, int]]]:
    """The three calls of ibv_modify_qp that connect a queue pair, as (mask, fields)."""
    steps = [
        {
            "qp_state": INIT,
            "pkey_index": route.config.pkey_index,
            "port_num": route.port,
            "qp_access_flags": REMOTE_WRITE | REMOTE_READ,
        },
        {
            "qp_state": READY_TO_RECEIVE,
            "path_mtu": route.mtu.bit_length() - 8,
            "dest_qp_num": peer.number,
            "rq_psn": peer.psn,
            "max_dest_rd_atomic": route.max_rd_atomic,
            "min_rnr_timer": 12,
        },
        {
            "qp_state": READY_TO_SEND,
            "sq_psn": psn,
            "timeout": route.timeout,
            "retry_cnt": route.config.retry_count,
            "rnr_retry": 6,  # credits keep receives posted, so this is only a backstop
            "max_rd_atomic": route.max_rd_atomic,
        },
    ]
    for fields in steps:
        mask = sum(_FIELD_MASKS[name] for name in fields)
        yield mask | (ADDRESS_MASK if fields["qp_state"] == READY_TO_RECEIVE else 0), fields


class Region(Protocol):
    lkey: int
    rkey: int

    def close(self) -> None: ...


class CQ(Protocol):
    """A completion queue with a channel of its own."""

    fd: int
    handle: int  # the address of its `ibv_cq`

    def clear(self) -> None:
        """Get and acknowledge one event, if there is one."""

    def resize(self, depth: int) -> None: ...
    def close(self) -> None: ...


class QP(Protocol):
    """A reliable connected queue pair."""

    number: int
    max_inline: int
    handle: int  # the address of its `ibv_qp`

    def connect(self, route: Route, psn: int, peer: Handle) -> None:
        """On RoCE it resolves the peer's address, which blocks for a second if nobody answers."""

    def failed(self) -> bool: ...
    def fail(self) -> None: ...
    def close(self) -> None: ...


class Context(Protocol):
    """An open device, with one protection domain."""

    command_fd: int
    event_fd: int
    limits: Limits
    vectors: int  # interrupts, each of which the kernel handles on some core

    def query(self, port: int) -> PortLimits: ...
    def take_events(self) -> list[int]:
        """The asynchronous events so far, acknowledged."""

    def register(self, address: int, length: int, access: int) -> Region: ...
    def register_dmabuf(self, fd: int, address: int, length: int, access: int) -> Region:
        """All of a dma-buf, whose first byte work will then know as `address`."""

    def create_cq(self, depth: int, vector: int = 0) -> CQ: ...
    def create_qp(self, cq: CQ, sends: int, recvs: int, inline: int) -> QP:
        """Never with sq_sig_all: mlx5 would finish small reads by a CPU copy, even into a GPU."""

    def close(self) -> None: ...


class Binding(Protocol):
    NAME: str

    def open_device(self, name: str) -> Context: ...


_REMEDIES = {
    "pyverbs": "install rdma-core's (Debian: python3-pyverbs, in a venv with system packages)",
    "ibverbs": "install the system's libibverbs (Debian: ibverbs-providers)",
}


def load(choice: str | None) -> Binding:
    """The chosen binding, or else our own. pyverbs needs all that ours does, and holds the GIL."""
    # Without this, every destroy fails on a removed device, and its file descriptors stay open.
    os.environ.setdefault("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
    name = choice or BINDINGS[0]
    try:
        library = cast(Binding, importlib.import_module(f".via_{name}", __package__))
    except (ImportError, OSError) as error:
        raise OSError(f"{name} does not import ({error}): {_REMEDIES[name]}") from None
    forks.protect_queues()
    return library
