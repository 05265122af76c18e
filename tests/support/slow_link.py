"""Running a test's function over a link with a low rate, and counting what the link carries."""

import inspect
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from .programs import NO_NETWORK, run


class Result(NamedTuple):
    value: Any
    carried: int  # both ways together, with the packets' headers, which add about a twentieth


def run_on_slow_link(function, *arguments, rate="4mbit", **variables):
    """Call a module's function, async or not, in a process whose loopback has that rate.

    Only TCP is allowed there. Its arguments and its result must fit JSON.
    """
    call = json.dumps([function.__module__, function.__name__, arguments, rate])
    output = run("-m", __name__, call, wrapper=NO_NETWORK, AIORDMA_TRANSPORTS="tcp", **variables)
    return Result(*json.loads(output.stdout.splitlines()[-1]))


def carried():
    """Inside such a function: the bytes that the link has carried so far."""
    (line,) = [each for each in Path("/proc/net/dev").read_text().splitlines() if "lo:" in each]
    return int(line.partition(":")[2].split()[0])


def _main(module, name, arguments, rate):
    subprocess.run(["ip", "link", "set", "lo", "mtu", "1500"], check=True)
    shaping = f"tc qdisc add dev lo root tbf rate {rate} burst 32kb latency 100ms"
    subprocess.run(shaping.split(), check=True)
    function = getattr(import_module(module), name)
    is_async = inspect.iscoroutinefunction(function)
    value = anyio.run(function, *arguments) if is_async else function(*arguments)
    print(json.dumps([value, carried()]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
