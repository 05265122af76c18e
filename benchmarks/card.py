"""Running a measurement over the simulated RDMA card, in a process of its own.

The card is a stand-in for libibverbs (see `card.h`), so aiordma and its binding run unchanged. The
one patch is where aiordma looks for sysfs.
"""

import ctypes
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from aiordma._rdma import sysfs

_HERE = Path(__file__).parent
_LIBRARY = "libibverbs.so.1"
_PATIENCE_SECONDS = 240  # after which a measurement that hangs is ended


class Unavailable(Exception):
    """The card cannot be built here."""


class Card(NamedTuple):
    """By default it is idle: every request completes at once."""

    devices: int = 1
    gigabits: int = 0
    latency_ns: int = 0

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"card{index}" for index in range(self.devices))

    def busy_seconds(self) -> float:
        """For how long this process's outgoing wires have been busy, on average."""
        busy = ctypes.PyDLL(_LIBRARY).card_busy_seconds
        busy.restype = ctypes.c_double
        return float(sum(map(busy, range(self.devices)))) / self.devices


@contextmanager
def built() -> Iterator[Path]:
    """A temporary folder with the compiled library."""
    with tempfile.TemporaryDirectory(prefix="aiordma-card-") as folder:
        command = ["gcc", "-O2", "-Wall", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
        command += [f"-Wl,-soname,{_LIBRARY}", "-o", f"{folder}/{_LIBRARY}"]
        try:
            subprocess.run([*command, _HERE / "card.c", _HERE / "card_setup.c"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable("the simulated card needs gcc and libibverbs' headers") from error
        yield Path(folder)


def run(folder: Path, card: Card, function: str, *arguments: object) -> Any:
    """Call `function(card, *arguments)`, and return what it hands back.

    `folder` is from `built`, and `function` is "module.name" in this package. Arguments and results
    travel as JSON. The function may fork, for a process at each end of the cables.
    """
    # The user's settings would change what is measured.
    variables = {k: v for k, v in os.environ.items() if not k.startswith("AIORDMA_")}
    search = [str(folder), *filter(None, [variables.get("LD_LIBRARY_PATH")])]
    variables["LD_LIBRARY_PATH"] = os.pathsep.join(search)
    order = json.dumps([card, function, arguments])
    command = [sys.executable, "-m", __name__, order]
    return json.loads(subprocess.check_output(command, cwd=_HERE.parent, env=variables))


def hand_back(result: object) -> None:
    """Give `run` its result, from any one of the function's processes."""
    print(json.dumps(result), flush=True)


def _write_sysfs(root: Path, card: Card) -> None:
    for index, name in enumerate(card.names):
        files = {
            "state": "4: ACTIVE",
            "link_layer": "Ethernet",
            "rate": f"{card.gigabits} Gb/sec",
            # A subnet for each cable, so that aiordma pairs its ends. No packet is sent there.
            "gids/0": f"0000:0000:0000:0000:0000:ffff:0a00:{index:02x}01",
            "gid_attrs/types/0": "RoCE v2",
        }
        for entry, text in files.items():
            path = root / name / "ports/1" / entry
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def _child(settings: list[int], function: str, arguments: list[object]) -> None:
    signal.alarm(_PATIENCE_SECONDS)
    card = Card(*settings)
    ctypes.CDLL(_LIBRARY).card_start(*card)
    module, name = function.split(".")
    measure = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    with tempfile.TemporaryDirectory(prefix="aiordma-sysfs-") as root:
        sysfs.ROOT = Path(root)
        _write_sysfs(sysfs.ROOT, card)
        measure(card, *arguments)


if __name__ == "__main__":
    _child(*json.loads(sys.argv[1]))
