"""One trainer and its replicas, on one host or in network namespaces whose links have a rate."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from .harness import Job, Side

RATE = "200mbit"
_CLONE_NEWNET = 0x40000000

Member = subprocess.Popen[str]
Round = list[dict[str, Any]]  # each member's report


def _shell(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)


def _link(rank: int, member: Member) -> None:
    """This process's namespace is the switch, with a limit on each port in each direction."""
    limit = f"root tbf rate {RATE} burst 128kb latency 20ms"
    _shell(f"""
        ip link add port{rank} type veth peer name wire netns {member.pid}
        ip addr add 10.9.{rank}.1/24 dev port{rank}; ip link set port{rank} up
        tc qdisc add dev port{rank} {limit}
        nsenter -n -t {member.pid} sh -ec 'ip link set lo up; ip link set wire up
            ip addr add 10.9.{rank}.2/24 dev wire; ip route add 10.9.0.0/16 via 10.9.{rank}.1
            tc qdisc add dev wire {limit}'
    """)


@contextmanager
def _members(kind: str, replicas: int, mib: int, network: str) -> Iterator[list[Member]]:
    """`network` is a transport on one host, or "links"."""
    has_links, members = network == "links", []
    if has_links:
        if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
            raise OSError("this needs network namespaces: run it under `unshare -rn`")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    variables = os.environ | {
        "AIORDMA_SECRET": "benchmark",
        "AIORDMA_TRANSPORTS": "tcp" if has_links else network,
        "GLOO_SOCKET_IFNAME": "wire" if has_links else "lo",
    }
    waiting = ("unshare", "-n", "sh", "-c", 'echo; read go; exec "$@"', "-") if has_links else ()
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory()) + "/store"
        for rank in range(replicas + 1):
            plan = kind, rank, replicas + 1, mib, "10.9.0.2" if has_links else "127.0.0.1", store
            command = *waiting, sys.executable, "-m", f"{__name__}_member", json.dumps(plan)
            members.append(stack.enter_context(subprocess.Popen(command, env=variables, **pipes)))
            stack.callback(members[-1].kill)
            if has_links:
                members[-1].stdout.readline()
                _link(rank, members[-1])
        for member in members if has_links else ():
            print(file=member.stdin, flush=True)
        for member in members:
            member.stdout.readline()
        yield members


def _round(members: list[Member]) -> Round:
    for replica in members[1:]:
        print(file=replica.stdin, flush=True)
    time.sleep(0.3)  # so that they are waiting when the trainer begins
    print(file=members[0].stdin, flush=True)
    return [json.loads(member.stdout.readline()) for member in members]


def _job(measure: Callable[[list[Member]], float], *plan: Any) -> Job:
    async def job(side: Side) -> float:
        if not side.leads:
            return 0
        with _members(*plan) as members:
            return measure(members)

    return job


def seconds(kind: str, replicas: int, mib: int, network: str) -> Job:
    """From the start of `publish` to the last replica's end, after rounds that warm up."""

    def measure(members: list[Member]) -> float:
        warm_up, count = (1, 1) if network == "links" else (3, 5)
        rounds = [_round(members) for _ in range(warm_up + count)][warm_up:]
        return median(max(x["ended"] for x in each) - each[0]["began"] for each in rounds)

    return _job(measure, kind, replicas, mib, network)


def copies_sent(replicas: int, mib: int) -> Job:
    """By the publisher, with all headers. It has no report from after a round, but the next's."""

    def measure(members: list[Member]) -> float:
        first, _, third = (_round(members)[0]["traffic"][1] for _ in range(3))
        return (third - first) / 2 / (mib << 20)

    return _job(measure, "aiordma", replicas, mib, "links")


def shards_received(replicas: int, mib: int) -> Job:
    """What reaches a replica that holds some columns of each tensor, over the bytes of those."""

    def measure(members: list[Member]) -> float:
        first, second = (_round(members)[1]["traffic"][0] for _ in range(2))
        return (second - first) / ((mib << 20) / replicas)

    return _job(measure, "sharded", replicas, mib, "links")


def snapshots_held(mib: int) -> Job:
    """The publisher's growth over the model's size, with a replica frozen in each of 3 updates."""

    def measure(members: list[Member]) -> float:
        for replica in members[1:]:
            _round(members[:1])
            print(file=replica.stdin, flush=True)
            time.sleep(0.03)
            replica.send_signal(signal.SIGSTOP)
        return float([_round(members[:1]) for _ in range(3)][-1][0]["growth"] / mib)

    return _job(measure, "aiordma", 3, mib, "tcp")


def update_growth(mib: int) -> Job:
    """A replica's, in MiB. On TCP, where it maps none of the publisher's pages."""
    return _job(lambda members: _round(members)[1]["growth"], "aiordma", 1, mib, "tcp")
