"""examples/moe. With --check, the controller compares every batch with the layer in one process."""

import os
import signal
import subprocess
import urllib.request

import pytest

from ..support.programs import expect, run, started

CONTROLLER = "examples/moe/controller.py", "--listen=127.0.0.1:0", "--check"


@pytest.mark.parametrize(
    "over, stop",
    [("shm", signal.SIGINT), pytest.param("tcp", signal.SIGTERM, marks=pytest.mark.long)],
)
def test_the_tensors_stay_right_when_a_worker_is_killed(over, stop):
    options = f"--transport={over}", "--steps=0", "--threads=2", "--metrics-port=0"
    with started(*CONTROLLER, *options, stderr=subprocess.PIPE) as controller:
        try:
            metrics = expect(controller, r"http://\S+")[0]
            pids = [int(expect(controller, r"Worker (\d+)")[1]) for _ in range(3)]
            expect(controller, f"ready, over {over}")
            expect(controller, "3 workers.*equal to one process")
            os.kill(pids[0], signal.SIGKILL)
            expect(controller, "2 workers.*equal to one process")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(metrics) as response:
                assert b'aiordma_rpc_calls_total{method="forward",side="client"}' in response.read()
        finally:
            controller.send_signal(stop)
            output, errors = controller.communicate()
    assert (controller.returncode, output.splitlines()[-1], errors) == (0, "Stopped", "")
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


ONE_THREAD = """
import asyncio, os, sys, threading, torch
sys.path.insert(0, "examples/moe")
import layer, worker
import aiordma
from aiordma import rpc

def native_threads():
    return len(os.listdir("/proc/self/task")) - threading.active_count()

async def main():
    async with rpc.Pool() as pool, aiordma.serve(pool.admit, port=0) as server:
        sys.argv[1:] = f"127.0.0.1:{server.port}", "0"
        working = asyncio.create_task(worker.main())
        await pool.wait_ready(layer.label(0))
        before = native_threads()
        await pool.call(layer.FORWARD, layer.Tokens(0, torch.ones(16, layer.WIDTH)))
        print(native_threads() - before)
        working.cancel()

asyncio.run(main())
"""


def test_the_handler_starts_no_threads_of_torchs():
    assert run("-c", ONE_THREAD, OMP_NUM_THREADS="4", MKL_NUM_THREADS="4").stdout == "0\n"
