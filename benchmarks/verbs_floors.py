"""What RDMA costs without aiordma: perftest, and libibverbs' own ping-pong."""

import subprocess
import time
from collections.abc import Callable
from typing import Any

import aiordma

from .harness import Job, Side


def endpoint() -> Any:
    """The device, port and GID that aiordma would choose, for the others to use too."""
    from aiordma._transports.verbs.setup import Survey

    return Survey(aiordma.Config().verbs, "").endpoints[0]


def _between_processes(
    arguments: list[str], gid_option: str, figure: Callable[[str], float]
) -> Job:
    async def job(side: Side) -> float:
        end = endpoint()
        command = [*arguments, "-d", end.device, gid_option, str(end.gid_index or 0)]
        if not side.leads:
            subprocess.run(command, check=True, capture_output=True)
            return 0
        for _ in range(40):  # until the other side listens
            time.sleep(0.5)
            client = subprocess.run([*command, "127.0.0.1"], capture_output=True, text=True)
            if client.returncode == 0:
                return figure(client.stdout)
        raise RuntimeError(client.stderr)

    return job


def perftest(program: str, size: int, count: int) -> Job:
    """Its average bandwidth in GB/s, with its own default depth."""
    arguments = f"{program} -F -s {size} -n {count} --report_gbits --output=bandwidth"
    return _between_processes(arguments.split(), "-x", lambda text: float(text.split()[-1]) / 8)


def pingpong(size: int, count: int) -> Job:
    """Its mean round trip in microseconds, sleeping on the completion channel."""
    arguments = f"ibv_rc_pingpong -e -s {size} -n {count}"
    return _between_processes(arguments.split(), "-g", lambda text: float(text.split()[-2]))
