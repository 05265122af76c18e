"""A Dask cluster of two worker processes. In seconds. Run it only where there is no network."""

import statistics
import subprocess
import sys
import time
from typing import Any

from .harness import Job, Side


def on_cluster(work: str, scheme: str) -> Job:
    async def job(side: Side) -> float:
        command = [sys.executable, "-W", "ignore", "-m", __name__, work, scheme]
        return float(subprocess.check_output(command)) if side.leads else 0

    return job


def move_arrays(client: Any) -> float:
    """1 GiB as 16 arrays, from one worker to a task on the other."""
    import distributed
    import numpy as np

    source, target = client.nthreads()
    arrays = client.map(np.full, [8 << 20] * 16, range(16), workers=[source], pure=False)
    distributed.wait(arrays)
    began = time.perf_counter()
    client.submit(len, arrays, workers=[target], pure=False).result()
    return time.perf_counter() - began


def tiny_tasks(client: Any) -> float:
    began = time.perf_counter()
    client.gather(client.map(abs, range(10000), pure=False))
    return time.perf_counter() - began


if __name__ == "__main__":
    import distributed

    work = globals()[sys.argv[1]]
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(protocol=sys.argv[2], silence_logs=50, **options) as cluster,
        cluster.get_client() as client,
    ):
        samples = [work(client) for _ in range(6 if work is move_arrays else 2)]
        print(statistics.median(samples[1:]))
