"""The tensor transport, in the real Ray."""

import os
import secrets
import subprocess
import sys
import tempfile

import pytest

from ..support.programs import ROOT

# The PID namespace ends whatever Ray leaves running.
CONTAINED = "unshare", "-rnmpf", "--mount-proc", "--kill-child"


def test_tensors_pass_between_actors_on_two_nodes():
    if subprocess.run([*CONTAINED, "true"]).returncode:
        pytest.skip("user namespaces are not allowed here")
    command = *CONTAINED, sys.executable, "-m", "tests.support.ray_program"
    with tempfile.TemporaryDirectory() as home:  # short, since Ray's sockets go there
        variables = os.environ | {"AIORDMA_SECRET": "on both", "HOME": home, "RAY_TMPDIR": home}
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        result = subprocess.run(
            command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=200
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"moved", "filled", "freed", "spared"} <= set(result.stdout.splitlines())
