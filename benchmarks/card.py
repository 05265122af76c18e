"""Running a measurement over the simulated RDMA card, in a process of its own.

The card is a stand-in for libibverbs (see `card.h`), so aiordma and its binding run unchanged. The
only patches are where aiordma looks for sysfs, and that locked memory has no limit.
"""

import ctypes
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from aiordma._rdma import memlock, sysfs

_HERE = Path(__file__).parent
_LIBRARY = "libibverbs.so.1"
_PATIENCE_SECONDS = 240  # after which a measurement that hangs is ended


class Card(NamedTuple):
    """By default it is idle: every request completes at once."""

    devices: int = 1
    gigabits: int = 0
    latency_ns: int = 0
    moves_all: bool = False  # or else it skips payload, as `card_bytes.c` tells

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"card{index}" for index in range(self.devices))


def _build(folder: str) -> bool:
    command = ["gcc", "-O2", "-march=native", "-Wall", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    command += [f"-Wl,-soname,{_LIBRARY}", "-o", f"{folder}/{_LIBRARY}"]
    with suppress(OSError):
        return subprocess.run([*command, *_HERE.glob("card*.c")]).returncode == 0
    return False


def run(function: Callable[..., None], *arguments: object) -> Iterator[Any]:
    """Call `function(*arguments)`, and yield what it hands back: nothing if there is no compiler.

    `function` is found by its name. Arguments and results travel as JSON.
    """
    with tempfile.TemporaryDirectory(prefix="aiordma-card-") as folder:
        if not _build(folder):
            print("The simulated card is left out: it needs gcc and libibverbs' headers.")
            return
        # The user's settings would change what is measured.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("AIORDMA_")}
        search = [folder, *filter(None, [variables.get("LD_LIBRARY_PATH")])]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(search)
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that it finds the same aiordma
        name = f"{function.__module__}.{function.__name__}"
        command = [sys.executable, "-P", "-m", __name__, name, json.dumps(arguments)]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as child:
            yield from map(json.loads, child.stdout or ())
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, name)


def hand_back(result: object) -> None:
    """Give `run` a result."""
    print(json.dumps(result), flush=True)


@contextmanager
def plugged_in(card: Card) -> Iterator[None]:
    """For a function that `run` calls. Fork inside it, for a process at each end of the cables."""
    signal.alarm(_PATIENCE_SECONDS)
    ctypes.CDLL(_LIBRARY).card_start(*card)
    memlock.limit = lambda: None
    with tempfile.TemporaryDirectory(prefix="aiordma-sysfs-") as root:
        sysfs.ROOT = Path(root)
        _write_sysfs(sysfs.ROOT, card)
        yield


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


if __name__ == "__main__":
    module, name = sys.argv[1].rsplit(".", 1)
    getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))
