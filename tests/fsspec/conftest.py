import itertools
from contextlib import contextmanager

import fsspec
import pytest

from aiordma import sync
from aiordma.objects import DirectoryStore, MemoryStore, ObjectService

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


@pytest.fixture
def folder(server, url):
    """Where the server keeps that."""
    (folder := server.folder / url.rpartition("/")[2]).mkdir()
    return folder


@contextmanager
def served(folder=None, **options):
    """The address of a server in this process, of a folder or else of memory."""
    store = MemoryStore() if folder is None else DirectoryStore(folder)
    with sync.serve(ObjectService(store), port=0, **options) as server:
        yield f"127.0.0.1:{server.port}"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return files
