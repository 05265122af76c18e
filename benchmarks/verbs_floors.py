"""What RDMA costs without aiordma: perftest, UCXX, and libibverbs' own ping-pong."""

import ipaddress
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .contenders import connection, import_ucxx, ucxx
from .harness import Contender, Job, Side, run_pair

_TIMEOUT = 150  # less than the harness allows, so that neither program outlives its job


class Port(NamedTuple):
    device: str = ""
    number: int = 1
    gid_index: int | None = None
    mtu: int = 1024


def chosen_port() -> Port:
    """The RDMA port that aiordma takes, for the others to take too."""

    async def job(side: Side) -> Port:
        async with connection(side, transports="verbs") as conn:
            path = conn.statistics().paths[0]
            await side.meet()
            return Port(path.device, path.port, path.gid_index, path.mtu)

    return run_pair(job, "asyncio")


def ucxx_on(port: Port, ucx_folder: str) -> dict[str, Contender]:
    """In both its modes, on RoCE. It connects by the IPv4 address that the port's GID holds."""
    gid = Path(f"/sys/class/infiniband/{port.device}/ports/{port.number}/gids/{port.gid_index}")
    if not (host := gid.exists() and ipaddress.IPv6Address(gid.read_text().strip()).ipv4_mapped):
        return {}
    import_ucxx(ucx_folder)  # once, since an emulated machine takes ten seconds
    variables = {
        "UCX_TLS": "rc",
        "UCX_NET_DEVICES": f"{port.device}:{port.number}",
        "UCX_IB_GID_INDEX": str(port.gid_index),
    }
    return {f"UCXX {mode}": ucxx(mode, str(host), **variables) for mode in ("polling", "blocking")}


def _between_processes(
    port: Port, arguments: str, gid_option: str, figure: Callable[[str], float]
) -> Job:
    async def job(side: Side) -> float:
        command = f"{arguments} -d {port.device} -i {port.number} -m {port.mtu}".split()
        command += [] if port.gid_index is None else [gid_option, str(port.gid_index)]
        if not side.leads:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=_TIMEOUT)
            return 0
        command.append("127.0.0.1")
        for _ in range(40):  # until the other side listens
            time.sleep(0.5)
            client = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT)
            if client.returncode == 0:
                return figure(client.stdout)
        raise RuntimeError(client.stderr)

    return job


def perftest(port: Port, kind: str, size: int, count: int, options: str = "") -> Job:
    """Its average bandwidth in GB/s."""
    arguments = f"ib_{kind}_bw -F -s {size} -n {count} {options} --report_gbits --output=bandwidth"
    return _between_processes(port, arguments, "-x", lambda text: float(text.split()[-1]) / 8)


def pingpong(port: Port, size: int, count: int) -> Job:
    """Its mean round trip in microseconds, sleeping on the completion channel."""
    arguments = f"ibv_rc_pingpong -e -s {size} -n {count}"
    return _between_processes(port, arguments, "-g", lambda text: float(text.split()[-2]))
