"""Today's package against the releases. `nox -s release` builds those, and runs these tests.

AIORDMA_TEST_RELEASES lists a folder for each release, the newest last. In it, `site` holds the
built package, and `source` holds the rest of that commit.
"""

import os
from pathlib import Path

import pytest

from .builds import Build

ROOT = Path(__file__).resolve().parent.parent.parent


def pytest_generate_tests(metafunc):
    if not (folders := os.environ.get("AIORDMA_TEST_RELEASES")):
        raise pytest.UsageError("these tests need the releases built: run `nox -s release`")
    releases = [Path(folder).resolve() for folder in folders.split(os.pathsep)]
    if metafunc.definition.get_closest_marker("newest_release"):
        del releases[:-1]
    metafunc.parametrize("release", releases, ids=lambda release: release.name)
    if "block" in metafunc.fixturenames:
        blocks = metafunc.module.python_blocks(releases[-1] / "source")
        metafunc.parametrize("block", blocks.values(), ids=blocks)


@pytest.fixture
def old(release):
    return Build(release / "site", release / "source")


@pytest.fixture
def new(release):
    """Today's package, run in the release's folder so that it gets the release's examples."""
    return Build(ROOT, release / "source")
