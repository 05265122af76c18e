"""The Dask backend, with no network, since Dask finds its address by routing to a public one."""

import os
import subprocess
import sys

import pytest

import aiordma
from aiordma._base.secret import secret_of

from ..support.programs import NO_NETWORK, ROOT


def run_dask(program, transport, wrapper=NO_NETWORK):
    command = [*wrapper, sys.executable, "-m", "tests.support.dask_programs", program]
    variables = os.environ | {"AIORDMA_TRANSPORTS": transport}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    assert secret_of(aiordma.Config()).value.decode() not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("program", "over"),
    [
        ("contract", "shm"),
        ("contract", "tcp"),
        ("small_arrays", "shm"),
        ("blocked_loops", "tcp"),
        ("cluster", "shm"),
        ("commands", "tcp"),
        pytest.param("small_arrays", "tcp", marks=pytest.mark.long),
        pytest.param("blocked_loops", "shm", marks=pytest.mark.long),
        pytest.param("cluster", "tcp", marks=pytest.mark.long),
        pytest.param("commands", "shm", marks=pytest.mark.long),
    ],
)
def test_dask(program, over):
    run_dask(program, over)


@pytest.mark.device
@pytest.mark.guest  # which has no route out, and whose device no other namespace could use
@pytest.mark.timeout(900)
@pytest.mark.sample
def test_a_small_run_on_verbs():
    run_dask("small_run", "verbs", wrapper=())


def test_without_dask_the_extra_is_named():
    program = "import sys; sys.modules['distributed'] = None; import aiordma.dask"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'aiordma[dask]'" in result.stderr
