"""The card that the benchmarks simulate refuses and charges as it says, or their figures lie."""

import shutil
import subprocess
from pathlib import Path

import pytest

from ..support.programs import ROOT


@pytest.mark.skipif(
    not (shutil.which("gcc") and Path("/usr/include/infiniband/verbs.h").exists()),
    reason="it needs gcc and libibverbs' headers",
)
def test_the_simulated_card_checks_keys_limits_reads_and_skips_only_payload(tmp_path):
    benchmarks, program = ROOT / "benchmarks", tmp_path / "checks"
    sources = Path(__file__).with_name("card_checks.c"), *benchmarks.glob("card*.c")
    subprocess.run(["gcc", "-Wall", "-I", benchmarks, "-o", program, *sources], check=True)
    subprocess.run([program], check=True, timeout=60)
