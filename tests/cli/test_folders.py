"""`aiordma objects` with ``-r``."""

import os

import click
import pytest

from aiordma.cli import folders

from ..support.helpers import MIB, noise
from ..support.programs import cli, serving


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_a_folder_goes_there_and_back(tmp_path):
    (source := tmp_path / "source").joinpath("a b/模型").mkdir(parents=True)
    for size in (0, 1, 256 << 10, 5 * MIB, *range(100, 140)):
        (source / ["", "a b", "a b/模型"][size % 3] / str(size)).write_bytes(noise(size))
    os.mkfifo(source / "pipe")
    (store := tmp_path / "store").mkdir()
    (store / "runs").write_bytes(b"beside it")
    with serving(store) as server:
        assert "Left out" in cli("objects", "put", "-r", "run/", f"{source}/", server.option).stderr
        cli("objects", "get", "-r", "./run", tmp_path / "new/copy", server.option)
        assert contents(tmp_path / "new/copy") == contents(store / "run") == contents(source)
        assert "give /" in cli("objects", "rm", "-r", "", server.option, status=2).stderr
        cli("objects", "rm", "-r", "run", server.option)
        assert "no object" in cli("objects", "get", "-r", "run", server.option, status=1).stderr
    assert contents(store) == {"runs": b"beside it"}


class Listing:
    def __init__(self, key):
        self.key = key

    async def list(self, prefix):
        return [self.key]

    async def get(self, key, into):
        return memoryview(b"from the server")


@pytest.mark.anyio
@pytest.mark.parametrize("key", ["k/../out/x", "k//x", "/x", "other/x", "k/link/x", "k/link/y/x"])
async def test_no_key_leads_out_of_the_folder(tmp_path, key):
    (outside := tmp_path / "out").mkdir()
    (target := tmp_path / "target").mkdir()
    (target / "link").symlink_to(outside)
    with pytest.raises(click.ClickException, match=r"must not|would leave"):
        await folders.get("k", str(target), Listing(key))
    assert (os.listdir(outside), os.listdir(target)) == ([], ["link"])
