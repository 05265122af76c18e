"""One process of a weights benchmark. Rank 0 is the trainer.

It runs one round for each line of its input, and answers with a line of JSON.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from aiordma import sync

TENSORS, PORT = 16, 7500
State = dict[str, Any]


def _join(store: str, rank: int, size: int) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


def _gloo(state: State) -> Callable[[int], object]:
    def broadcast(_: int) -> None:
        for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in state.values()]:
            work.wait()

    return broadcast


def _traffic() -> list[int]:
    """Bytes in and out, by the kernel's count."""
    with open("/proc/self/net/dev") as table:
        fields = next(line for line in table if os.environ["GLOO_SOCKET_IFNAME"] in line)
    return [int(count) for count in fields.partition(":")[2].split()[:9:8]]


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(kind: str, rank: int, size: int, mib: int, trainer: str, store: str) -> None:
    torch.set_num_threads(1)
    is_sharded = kind == "sharded" and rank > 0
    shape = mib * 256 // TENSORS, 1024 // (size - 1 if is_sharded else 1)
    state: State = {f"layer{n}": torch.full(shape, -1.0) for n in range(TENSORS)}
    held, step, baseline = list(state.values()), _gloo(state), _peak_mib()
    with ExitStack() as stack:
        if is_sharded:
            _join(store, rank - 1, size - 1)
            mesh = init_device_mesh("cpu", (size - 1,))
            state = {name: DTensor.from_local(x, mesh, [Shard(1)]) for name, x in state.items()}
        if kind == "gloo":
            _join(store, rank, size)
        elif rank == 0:
            publisher = stack.enter_context(sync.Publisher(trainer, PORT))
            step = lambda version: publisher.publish(state, version)  # noqa: E731
        else:
            subscriber = stack.enter_context(sync.Subscriber(f"{trainer}:{PORT}"))
            step = lambda version: subscriber.update(state, version=version)  # noqa: E731
        print("{}", flush=True)
        for version, _ in enumerate(sys.stdin):
            for tensor in held if rank == 0 else ():
                tensor[-1] = version
            began = time.monotonic()
            step(version)
            report = {"began": began, "ended": time.monotonic(), "traffic": _traffic()}
            assert all(tensor[-1, -1] == version for tensor in held)
            print(json.dumps(report | {"growth": _peak_mib() - baseline}), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
