"""Today's package against each release. `nox -s release` builds those, and runs these tests.

AIORDMA_TEST_RELEASES lists a folder for each release. In it, `site` holds the built package, and
`source` holds the rest of that commit.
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
    if "block" in metafunc.fixturenames:
        cases = {
            f"{release.name}-{name}": (release, block)
            for release in releases
            for name, block in metafunc.module.python_blocks(release / "source").items()
        }
        metafunc.parametrize(("release", "block"), cases.values(), ids=cases)
    else:
        metafunc.parametrize("release", releases, ids=lambda release: release.name)


@pytest.fixture
def old(release):
    return Build(release / "site", release / "source")


@pytest.fixture
def new(release):
    """Today's package, run in the release's folder so that it gets the release's examples."""
    return Build(ROOT, release / "source")


@pytest.fixture(params=["old serves", "new serves"], ids=lambda name: name.replace(" ", "_"))
def server_and_client(request, old, new):
    return (old, new) if request.param == "old serves" else (new, old)
