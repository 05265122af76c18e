import itertools

import fsspec
import pytest

from ..support.programs import serving

_numbers = itertools.count()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(folder := tmp_path_factory.mktemp("served")) as server:
        server.folder = folder
        yield server


@pytest.fixture
def fs():
    return fsspec.filesystem("aiordma")


@pytest.fixture
def url(server):
    """A folder that no other test uses."""
    return f"aiordma://{server.address}/{next(_numbers)}"
