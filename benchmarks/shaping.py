"""Running a job's two processes in a network namespace of their own, whose loopback has limits.

The namespace ends with them, however they end, and its limits go with it.
"""

import ctypes
import functools
import os
import subprocess
import sys
from typing import Any

from .harness import Job, Side

_CLONE_NEWNET = 0x40000000
_CLASSES = 4093  # a prime, and no fewer than the ports, so that flows to one listener never share
# Classic BPF: load both ports as one word, take the remainder, and return that class, from 1:1 on.
_CLASS_BY_PORTS = f"4,32 0 0 34,148 0 0 {_CLASSES},4 0 0 {0x10001},22 0 0 0"
_SET_UP = f"""set -e
    echo 40000 {40000 + _CLASSES - 1} > /proc/sys/net/ipv4/ip_local_port_range
    ip link set lo mtu 9000 up
    tc -batch -
"""


def each_flow(rate: str) -> str:
    """The `tc` commands that give each direction of each connection its own cap."""
    limit = f"htb rate {rate} burst 128kb cburst 128kb quantum 65536"
    return "\n".join(
        [
            "qdisc add dev lo root handle 1: htb",
            *(f"class add dev lo parent 1: classid 1:{n + 1:x} {limit}" for n in range(_CLASSES)),
            f'filter add dev lo parent 1: bpf bytecode "{_CLASS_BY_PORTS}"\n',
        ]
    )


def whole_link(rate: str, burst: str, latency: str) -> str:
    """Both directions share the one queue, so a round trip waits in it twice."""
    return f"qdisc add dev lo root tbf rate {rate} burst {burst} latency {latency}\n"


@functools.cache
def is_possible(limits: str, title: str) -> bool:
    trial = subprocess.run(
        f"unshare -n sh -c '{_SET_UP}'", shell=True, input=limits, text=True, capture_output=True
    )
    if trial.returncode:
        reason = trial.stderr.partition("\n")[0]
        print(f"{title} is left out: it needs `unshare -rn` and `tc`. {reason}", file=sys.stderr)
    return not trial.returncode


def _call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def shaped(limits: str, job: Job) -> Job:
    async def inside(side: Side) -> Any:
        if side.leads:
            _call("unshare", _CLONE_NEWNET)
            subprocess.run(_SET_UP, shell=True, input=limits, text=True, check=True)
            side.swap(os.getpid())
        else:
            with open(f"/proc/{side.swap()}/ns/net") as namespace:
                _call("setns", namespace.fileno(), _CLONE_NEWNET)
        return await job(side)

    return inside
