"""NIXL and Mooncake, the transfer engines beside aiordma's reads and writes. In GB/s.

Their variables (`UCX_*`, `NIXL_*`, `MC_*`) take precedence over the settings here.
"""

import ctypes
import os
import statistics
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple

import numpy as np

from .harness import Job, Side
from .memory import Pairs, seconds_each
from .verbs_floors import Port


class Work(NamedTuple):
    """`count` times, one batch that moves `size` bytes for each ``(local, remote)`` index."""

    route: str | Port  # "shm", "tcp" or an RDMA port
    kind: str  # "read" or "write"
    size: int
    pairs: Pairs
    count: int

    @property
    def total(self) -> int:
        return self.count * len(self.pairs)

    def is_source(self, side: Side) -> bool:
        return side.leads == (self.kind == "write")

    def memory(self, value: int) -> np.ndarray:
        """A row for each index."""
        # numpy asks for huge pages, which suits the engines better than memory from `allocate`.
        return np.full((max(map(max, self.pairs)) + 1, self.size), value, "u1")

    def addresses(self, local: int, remote: int) -> tuple[list[int], list[int]]:
        return (
            [local + index * self.size for index, _ in self.pairs],
            [remote + index * self.size for _, index in self.pairs],
        )


Move = Callable[[], None]  # moves one batch, and returns when it is complete
# The side that does not lead serves the other until that has left its block.
Engine = Callable[[Side, Work, np.ndarray], AbstractAsyncContextManager[Move]]


def bandwidth(engine: Engine, work: Work) -> Job:
    async def job(side: Side) -> float:
        async def step() -> None:
            move()

        memory = work.memory(work.is_source(side))
        async with engine(side, work, memory) as move:
            seconds = await seconds_each(step, work.count, statistics.fmean) if side.leads else 1
        arrived = all(memory[pair[not side.leads]].all() for pair in work.pairs)
        if not (side.swap(arrived) and arrived):
            raise RuntimeError("the engine reported a transfer that did not arrive")
        return work.size * len(work.pairs) / seconds / 1e9

    return job


def _set_defaults(**variables: object) -> None:
    for name, value in variables.items():
        if value is not None:
            os.environ.setdefault(name, str(value))


def nixl(*, progress_thread: bool, tuned: bool = True) -> Engine:
    """On UCX, with the transfer prepared once and posted again and again."""

    @asynccontextmanager
    async def open(side: Side, work: Work, memory: np.ndarray) -> AsyncIterator[Move]:
        _set_defaults(NIXL_TELEMETRY_ENABLE="n", NIXL_LOG_LEVEL="ERROR", UCX_LOG_LEVEL="error")
        if isinstance(port := work.route, Port):
            _set_defaults(
                UCX_TLS="rc",
                UCX_NET_DEVICES=f"{port.device}:{port.number}",
                UCX_IB_GID_INDEX=port.gid_index,
                NIXL_UCX_DEEPBIND=0,
            )
            # Its wheel's own libibverbs cannot load the system's drivers, such as Soft-RoCE's.
            ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)
        elif work.route == "shm":
            _set_defaults(UCX_TLS="sm,self")
        else:  # with the default segments, reads are a quarter as fast
            segment = "1M" if tuned else None
            _set_defaults(UCX_TLS="tcp", UCX_TCP_TX_SEG_SIZE=segment, UCX_TCP_RX_SEG_SIZE=segment)
        from nixl_cu12 import nixl_agent, nixl_agent_config

        config = nixl_agent_config(enable_prog_thread=progress_thread, backends=[])
        agent = nixl_agent(f"side {side.leads}", config)
        # With error handling, UCX passes over shared memory.
        agent.create_backend("UCX", {"ucx_error_handling_mode": "none"} if tuned else {})
        agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
        metadata, base = side.swap((agent.get_agent_metadata(), memory.ctypes.data))
        peer = agent.add_remote_agent(metadata)
        if side.leads:
            local, remote = (
                agent.get_xfer_descs([(address, work.size, 0) for address in addresses], "DRAM")
                for addresses in work.addresses(memory.ctypes.data, base)
            )
            handle = agent.initialize_xfer(work.kind.upper(), local, remote, peer)

        def move() -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                os.sched_yield()  # or it could spin on the core that has the work to do
                state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise RuntimeError("NIXL's transfer failed")

        yield move
        while not (side.leads or progress_thread or side.pipe.poll()):
            for _ in range(100):
                agent.get_new_notifs()  # drives UCX
                os.sched_yield()
        side.swap()

    return open


def mooncake(**variables: object) -> Engine:
    """Its batch calls, with no metadata server. It has no shared-memory transport."""

    @asynccontextmanager
    async def open(side: Side, work: Work, memory: np.ndarray) -> AsyncIterator[Move]:
        _set_defaults(MC_TE_METRIC=0, MC_LOG_LEVEL="ERROR", GLOG_minloglevel=3, **variables)
        if isinstance(port := work.route, Port):
            protocol, device = "rdma", port.device
            _set_defaults(MC_IB_PORT=port.number, MC_GID_INDEX=port.gid_index)
        else:
            protocol, device = "tcp", ""
            _set_defaults(MC_FORCE_TCP=1, MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER=65535)
        from mooncake.engine import TransferEngine

        def check(status: int) -> None:
            if status:
                raise RuntimeError(f"Mooncake returned {status}")

        engine = TransferEngine()
        check(engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, device))
        check(engine.register_memory(memory.ctypes.data, memory.nbytes))
        peer, base = side.swap((f"127.0.0.1:{engine.get_rpc_port()}", memory.ctypes.data))
        batch = *work.addresses(memory.ctypes.data, base), [work.size] * len(work.pairs)
        transfer = getattr(engine, f"batch_transfer_sync_{work.kind}")
        yield lambda: check(transfer(peer, *batch))
        side.swap()

    return open
