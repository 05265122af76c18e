"""Every kind of memory through every call, in a child process, so that a crash shows."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.helpers import SLOW


def test_each_kind_of_array_or_buffer_arrives_equal_or_is_refused(transport):
    check_in_a_child("arrays", transport)


# The emulated device would take minutes, to repeat checks that no transport takes part in.
@pytest.mark.transports("shm", "tcp", "strict", *([] if SLOW else ["verbs"]))
def test_all_kinds_of_tensors_arrive_equal_or_are_refused(transport):
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    check_in_a_child("tensors", transport)


def check_in_a_child(family, transport):
    command = [sys.executable, "-m", "tests.support.every_call", family, transport]
    child = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=230
    )
    last_case = child.stdout.rstrip().rpartition("\n")[2]
    assert (child.returncode, last_case) == (0, "done"), child.stderr[-4000:]
