"""Every kind of memory through every call, in a child process, so that a crash shows."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("family", ["arrays", "tensors"])
def test_each_kind_arrives_equal_or_is_refused(family, transport):
    if family == "tensors" and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    command = [sys.executable, "-m", "tests.support.every_call", family, transport]
    child = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=230
    )
    last_case = child.stdout.rstrip().rpartition("\n")[2]
    assert (child.returncode, last_case) == (0, "done"), child.stderr[-4000:]
