"""Running on real verbs, for noxfile.py: on this machine's device, or else in test VMs."""

import os
import shlex
import sys
from pathlib import Path

import guest
import nox
import shared_environment
from shared_environment import HAS_PYVERBS, Run

BINDINGS = ["pyverbs", "ibverbs"] if HAS_PYVERBS else ["ibverbs"]
PYTEST = "python -m pytest -q --verbs --no-skips"
_GUEST = sys.executable, "tools/guest.py"


def _has_device() -> bool:
    states = Path("/sys/class/infiniband").glob("*/ports/*/state")
    return any("ACTIVE" in state.read_text() for state in states)


def _has_guests() -> bool:
    return HAS_PYVERBS and not guest.missing_programs()


def _stop(session: nox.Session, lack: str) -> None:
    stop = session.error if os.environ.get("CI") else session.skip
    stop(f"{lack}. To enable: sudo apt-get install {guest.PACKAGES}")


def prepare(session: nox.Session, run: Run) -> None:
    """Compile what will be imported, which a test VM would do anew on each boot, slowly."""
    if not (_has_device() or _has_guests()):
        _stop(session, "no RDMA device and no test VM")
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    run("python", "-m", "compileall", "-q", "aiordma", "tests/support")
    run("pytest", "-q", "--collect-only", silent=True)
    run("python", "-c", "import aiordma.cli.main, aiordma.dask, tests.support.dask_programs")


def arguments(binding: str, command: str, *options: str) -> list[str]:
    """Those that run `command` on this machine's device, or else in one test VM."""
    command = f"AIORDMA_VERBS_BINDING={binding} {command}"
    if _has_device():
        return ["sh", "-c", command]
    return [*_GUEST, *options, f"AIORDMA_TEST_EMULATED=1 {command}"]


def test(session: nox.Session, options: list[str] | None, *, hosts: str | None = None) -> None:
    """Run pytest with each binding, and then the tests between two hosts, on one boot.

    Args:
        options: For pytest, or None to leave it out. With an empty list, the VMs share the tests.
        hosts: How many bad wires to try, "short" or "long", or None to leave those tests out.
    """
    run = shared_environment.enter(session)
    prepare(session, run)
    shared_out = options == []
    # A worker lets a long run go on after a hang in compiled code, but takes 30 s to start in a VM.
    worker = [] if shared_out else ["-n", "1"]
    pytest = None if options is None else f"{PYTEST} {shlex.join(worker + options)}"
    if pytest and _has_device():
        for binding in BINDINGS:
            run(*arguments(binding, pytest))
        pytest = None
    if not (pytest or hosts):
        return
    if not _has_guests():
        _stop(session, "the tests between two hosts need test VMs")

    def script(number: int) -> str:
        binding, side = BINDINGS[number], ("near", "far")[number]
        wires = f"AIORDMA_TEST_WIRES={hosts} python -m tests.support.two_hosts"
        alone = [f"{pytest} {f'--share={number}' * shared_out}"] if pytest else []
        if hosts and side == "near":  # whose share of the tests is the shorter
            alone.append(f"unshare -n env AIORDMA_TRANSPORTS=tcp {wires} namespaces")
        steps = [
            f"export AIORDMA_TEST_EMULATED=1 AIORDMA_VERBS_BINDING={binding}",
            f"{{ ({' && '.join(alone) or 'true'}) 2>&1 | sed -u 's/^/{binding}: /'; meet; }}",
        ]
        if hosts:
            one_card = "AIORDMA_TRANSPORTS=verbs AIORDMA_VERBS_DEVICES=rxe0"
            steps += [
                f"python -m tests.support.two_cards {side} $SELF $PEER",
                f"{one_card} {wires} {side} $SELF $PEER eth0",
            ]
        return " && ".join(steps)

    patience = () if shared_out else ("--timeout", "7200")
    run(*_GUEST, *patience, "--second", script(1), script(0))
