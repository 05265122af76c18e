"""The time to import, in milliseconds, in a fresh interpreter with compiled files at hand."""

import os
import statistics
import subprocess
import sys

from .harness import Job, Side


def importing(modules: str) -> Job:
    timed = (
        f"import time; t = time.perf_counter(); import {modules}; print(time.perf_counter() - t)"
    )

    async def job(side: Side) -> float:
        command = [sys.executable, "-c", timed]
        variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        runs = (subprocess.check_output(command, env=variables) for _ in range(9 * side.leads))
        return 1e3 * statistics.median([*map(float, runs)] or [0])

    return job
