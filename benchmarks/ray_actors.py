"""64 MiB from one Ray actor into a tensor that another already has, in ms."""

import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import Any

from .harness import Job, Side


def transfer(way: str) -> Job:
    """`way` is "aiordma", "gloo" or "store". Ray runs in a process that nothing was forked into."""

    async def job(side: Side) -> float:
        if not side.leads:
            return 0
        with tempfile.TemporaryDirectory() as home:
            variables = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
            variables |= {"AIORDMA_SECRET": "benchmark", "GLOO_SOCKET_IFNAME": "lo"}
            command = sys.executable, "-m", __name__, way
            output = subprocess.check_output(command, env=os.environ | variables, stderr=-3)
        return float(json.loads(output.splitlines()[-1]))

    return job


def _main(way: str) -> float:
    import ray
    import torch
    from ray.experimental import set_target_for_ref
    from ray.experimental.collective import create_collective_group

    import aiordma.ray

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    aiordma.ray.register()

    @ray.remote(enable_tensor_transport=True)
    class Actor:
        def __init__(self, value: float) -> None:
            aiordma.ray.register()
            self.tensor = torch.full((16 << 20,), value)

        def get(self) -> Any:
            return self.tensor

        def put(self) -> list[Any]:
            return [ray.put(self.tensor, _tensor_transport="aiordma")]

        def copy(self, tensor: Any) -> float:
            return float(self.tensor.copy_(tensor)[-1])

        def fill(self, refs: list[Any]) -> float:
            set_target_for_ref(refs[0], [self.tensor])
            ray.get(refs[0])
            return float(self.tensor[-1])

    source, target = Actor.remote(1.0), Actor.remote(0.0)
    if way == "gloo":
        create_collective_group([source, target], backend="gloo")
    get = source.get.options(tensor_transport="gloo") if way == "gloo" else source.get
    # Ray offers the receiver's own memory only to one-sided transports.
    make, take = (source.put, target.fill) if way == "aiordma" else (get, target.copy)
    samples = []
    for _ in range(25):
        began = time.perf_counter()
        assert ray.get(take.remote(make.remote())) == 1
        samples.append(time.perf_counter() - began)
    ray.shutdown()
    return median(samples[10:]) * 1e3


if __name__ == "__main__":
    print(_main(sys.argv[1]))
