"""The model checker spin, on the shm ring's wake-up protocol."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[1] / "spin" / "ring.pml"


@pytest.mark.skipif(not (shutil.which("spin") or os.environ.get("CI")), reason="needs spin")
@pytest.mark.parametrize("omitted_fence", range(5))
def test_no_wake_up_is_lost_unless_a_fence_is_left_out(omitted_fence, tmp_path):
    script = f"spin -DOMIT={omitted_fence} -a {MODEL} && gcc -O1 -DSAFETY -o pan pan.c && ./pan"
    report = subprocess.check_output(script, shell=True, cwd=tmp_path, text=True)
    if omitted_fence:
        assert "invalid end state" in report and "errors: 1" in report
    else:
        assert "errors: 0" in report and "too small" not in report
        assert "Search not completed" not in report
