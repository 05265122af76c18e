"""`aiordma objects` with ``-r``."""

import os

import click
import pytest
from click.testing import CliRunner

from aiordma.cli import folders
from aiordma.cli.objects import objects
from aiordma.objects import ObjectInfo

from ..fsspec.conftest import contents, fill, served
from ..support.helpers import MIB, noise
from ..support.programs import cli, run, serving


def test_a_folder_goes_there_and_back(tmp_path):
    (source := tmp_path / "source").joinpath("a b/模型").mkdir(parents=True)
    for size in (0, 1, 256 << 10, 5 * MIB, *range(100, 140)):
        (source / ["", "a b", "a b/模型"][size % 3] / str(size)).write_bytes(noise(size))
    os.mkfifo(source / "pipe")
    (store := tmp_path / "store").mkdir()
    (store / "runs").write_bytes(b"beside it")
    with serving(store) as server:
        result = cli("objects", "put", "-r", "run/", f"{source}/", server.option, status=1)
        assert "pipe': it is not a plain file" in result.stderr
        cli("objects", "get", "-r", "./run", tmp_path / "new/copy", server.option)
        assert contents(tmp_path / "new/copy") == contents(store / "run") == contents(source)
        assert "unset variable" in cli("objects", "rm", "-r", "", server.option, status=2).stderr
        cli("objects", "rm", "-r", "run", server.option)
        assert "no object" in cli("objects", "get", "-r", "run", server.option, status=1).stderr
    assert contents(store) == {"runs": b"beside it"}


class Listing:
    def __init__(self, key):
        self.key = key

    async def scan(self, prefix, strict):
        yield ObjectInfo(self.key, 15, 0.0)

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


@pytest.fixture
def store(tmp_path):
    (store := tmp_path / "store").mkdir()
    return store


@pytest.fixture
def command(store):
    """Runs a command in this process, and gives its output. URL stands for the server's."""

    def command(*arguments, status=0):
        words = [str(each).replace("URL", f"aiordma://{address}") for each in arguments]
        words += [] if words != list(map(str, arguments)) else ["--server", address]
        result = CliRunner().invoke(objects, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    with served(store) as address:
        command.address = address
        yield command


def test_every_command_reads_a_key_alike(command, store, tmp_path):
    fill(store, {"model/w": b"1", "models": b"2"})
    for top in ("/", ".", "./", "URL", "URL/"):
        assert command("ls", top) == "model/w\nmodels\n"
    for model in ("model", "/model", "./model", "//model", "URL/model"):
        assert command("ls", model) == "model/w\nmodels\n"
        assert command("ls", model + "//") == "model/w\n"
        command("get", model + "/./w", tmp_path / "x")
        command("put", model + "/", tmp_path / "x")
        assert (store / "model/x").read_bytes() == b"1"
        command("rm", model + "//x")
        for name in ("get", "rm"):
            assert "needs -r" in command(name, model, status=1)
    assert "cannot be a key" in command("ls", "model/../m", status=1)
    assert "unknown scheme" in command("ls", "s3://bucket/model", status=2)
    assert "one server" in command("ls", "URL/model", "--server=127.0.0.1:1", status=2)
    assert "sesame" not in command("ls", "aiordma://me:sesame@127.0.0.1/model", status=2)


def test_rm_takes_only_what_was_meant(command, store):
    files = fill(store, {"a": b"1", "d/f": b"2", "other/g": b"3"})
    (store / "d/link").symlink_to("../other")
    for everything in ("/", "//", ".", "./", "", "URL", "URL/"):
        assert "--no-preserve-root" in command("rm", "-r", "a", everything, status=2)
    command("rm", "-r", "a", "d/..", status=1)
    command("rm", "-r", "a/", status=1)
    assert contents(store) == files
    command("rm", "-r", "d", "a")
    assert (os.listdir(store), contents(store)) == (["other"], {"other/g": b"3"})
    command("rm", "-r", "--no-preserve-root", "/")
    assert os.listdir(store) == []


@pytest.mark.parametrize("arguments", [("-r", "d"), ("d/f",)])
def test_get_keeps_a_files_mode(command, store, tmp_path, arguments):
    fill(store, {"d/f": b"new"})
    fill(out := tmp_path / "out", {"f": b"old"})
    (out / "f").chmod(0o600)
    command("get", *arguments, out)
    assert ((out / "f").stat().st_mode & 0o777, contents(out)) == (0o600, {"f": b"new"})


def test_a_killed_gets_partial_file_is_neither_stored_nor_kept(command, store, tmp_path):
    fill(out := tmp_path / "out", {"d/f": b"1", "d/.aiordma-partial-0123456789abcdef": b"half"})
    command("put", "-r", "k", out)
    command("get", "-r", "k", out)
    assert contents(out) == contents(store / "k") == {"d/f": b"1"}


def test_links_that_stay_inside_are_followed_and_anything_left_out_is_an_error(
    command, store, tmp_path
):
    fill(top := store / "k", {"d/f": b"1"})
    (top / "link").symlink_to("d")
    for number, target in enumerate([None, tmp_path, ".", "absent"]):
        if target:
            (top / "bad").unlink(missing_ok=True)
            (top / "bad").symlink_to(target)
        got = command("get", "-r", "k", tmp_path / str(number), status=int(bool(target)))
        put = command("put", "-r", number, top, status=int(bool(target)))
        assert ("bad" in got) == ("bad" in put) == bool(target)
        for copy in (tmp_path / str(number), store / str(number)):
            assert contents(copy) == {"d/f": b"1", "link/f": b"1"}


def test_a_listing_that_is_empty_for_its_links_says_why(command, store, tmp_path):
    (store / "k").mkdir()
    (store / "k/blob").symlink_to(tmp_path)
    assert "Warning" in (said := command("ls", "k/")) and "blob" in said
    assert command("ls", "absent/") == ""


def test_an_unreadable_folder_is_an_error(store, tmp_path):
    fill(store, {"k/f": b"1", "k/closed/g": b"2"})
    (store / "k/closed").chmod(0)
    program = f"""if True:
        import fsspec, pytest
        from tests.support.programs import cli, serving
        with serving({str(store)!r}) as server:
            for words in ("get", "k", "{tmp_path}/out"), ("put", "new", "{store}/k"):
                print(cli("objects", *words, "-r", server.option, status=1).stderr)
            with pytest.raises(PermissionError, match="closed"):
                fsspec.filesystem("aiordma").find(server.address)
    """
    try:  # in a user namespace with no ids, even root is held to a file's mode
        output = run("-c", program, wrapper=("unshare", "--user")).stdout
    finally:
        (store / "k/closed").chmod(0o700)
    assert output.count("closed") == 2
    assert contents(tmp_path / "out") == contents(store / "new") == {"f": b"1"}
