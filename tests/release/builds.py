"""Running programs on a chosen build of the package."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Build:
    site: Path  # holds the package
    folder: Path  # where programs run

    @property
    def package(self):
        return str(self.site / "aiordma")

    @contextmanager
    def started(self, *arguments, wrapper=(), stderr=None, **settings):
        """Start Python. Leaving the block kills it and its children."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("AIORDMA_")}
        with subprocess.Popen(
            [*wrapper, sys.executable, *arguments],
            cwd=self.folder,
            env=inherited | {"PYTHONPATH": str(self.site)} | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            process_group=0,
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, *arguments, statuses=(0,), input="", **options):
        """Run Python to its end, and return its standard output."""
        with self.started(*arguments, stderr=subprocess.PIPE, **options) as process:
            output, errors = process.communicate(input)
        assert process.returncode in statuses, output + errors
        assert not re.search(r"Traceback|\wWarning: ", errors), errors
        return output

    def cli(self, *arguments, **options):
        return self.run("-m", "aiordma", *arguments, **options)


def expect(process, pattern):
    """Read the process's output up to the first line that matches."""
    seen = []
    for line in process.stdout:
        if match := re.search(pattern, line):
            return match
        seen.append(line)
    raise AssertionError(f"the output ended without {pattern!r}:\n{''.join(seen)}")


def address_of(server):
    return "127.0.0.1:" + expect(server, r"port (\d+)")[1]
