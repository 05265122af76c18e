"""Running the command line and the examples as a user would."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
OBJECTS = sys.executable, "-m", "aiordma", "objects"
# For programs that use fixed ports, or find their own address by routing to a public one.
NO_NETWORK = "unshare", "-rn", "sh", "-c", 'ip link set lo up; ulimit -n 8192; exec "$@"', "-"


def run(*arguments, status=0, wrapper=(), **variables):
    command = [*wrapper, sys.executable, *arguments]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def cli(*arguments, **options):
    return run("-m", "aiordma", *arguments, **options)


@contextmanager
def started(*arguments, **options):
    command, pipe = [sys.executable, *arguments], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def expect(process, pattern):
    """Read the process's output up to the first line that matches."""
    for line in process.stdout:
        if match := re.search(pattern, line):
            return match
    raise AssertionError(f"the output ended without {pattern!r}")


@contextmanager
def serving(folder, *options, port=0):
    """`aiordma objects serve`, with its `address`, and the `option` that names it to a client."""
    with started(*OBJECTS[1:], "serve", folder, f"--listen=127.0.0.1:{port}", *options) as server:
        server.address = "127.0.0.1:" + expect(server, r"port (\d+)")[1]
        server.option = f"--server={server.address}"
        yield server
