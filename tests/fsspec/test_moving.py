"""No copy, move or removal loses a file that it was not told to."""

import glob
import itertools
import os
import signal
import stat
import threading

import anyio
import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from aiordma.fsspec import _transfers
from aiordma.objects import ChangedError, ObjectClient

from .conftest import contents, fill


@pytest.mark.parametrize(
    ("source", "target"),
    [("d/f", "d/"), ("d/f", "d"), ("d/*", "d/"), ("d", "d/"), ("d", "."), (["d/f"], "d")],
)
def test_a_move_to_where_it_is_does_nothing(fs, url, folder, source, target):
    files = fill(folder, {"d/f": b"1", "d/e/g": b"2"})
    source = [f"{url}/{source[0]}"] if type(source) is list else f"{url}/{source}"
    fs.mv(source, f"{url}/{target}", recursive=True)
    assert contents(folder) == files


def test_a_move_that_would_lose_a_file_is_refused(fs, url, folder):
    files = fill(folder, {"a/f": b"1", "a/old/f": b"2", "b/f": b"3"})
    (folder / "link").symlink_to("a")
    alias = url.replace("127.0.0.1", "localhost")
    for source, target in [
        (f"{url}/a", f"{url}/a/new"),
        (f"{url}/a", f"{url}/a/old"),
        (f"{url}/a/*", f"{url}/a/old"),
        (f"{url}/a/f", f"{url}/b"),
        (f"{url}/a/", f"{url}/b"),
        (f"{url}/a/*", f"{url}/b"),
        ([f"{url}/a/f", f"{url}/b/f"], f"{url}/b"),
        (f"{url}/a/f", f"{url}/link/f"),
        (f"{url}/a/f", f"{alias}/a/f"),
        (f"{url}/a", f"{url}/b/f"),
        ([f"{url}/a/f", f"{url}/b/f"], f"{url}/c/"),
        ([f"{url}/a/f", f"{url}/b/f"], [f"{url}/b/f", f"{alias}/a/f"]),
        ([f"{url}/a", f"{url}/a/f"], f"{url}/c/"),
        ([f"{url}/a/f", f"{url}/absent"], f"{url}/c/"),
    ]:
        with pytest.raises(OSError, match=r"aiordma:|127\.0\.0\.1"):
            fs.mv(source, target, recursive=True)
        assert contents(folder) == files


def test_a_move_goes_between_servers_and_keeps_what_is_written_meanwhile(
    fs, url, folder, monkeypatch
):
    async def copy_then_write(*arguments, copy=_transfers.copy):
        await copy(*arguments)
        (folder / "b/f").write_bytes(b"newer")

    fill(folder, {"a/f": b"1", "a/d/g": b"2"})
    fs.mv(f"{url}/a", f"{url}/b".replace("127.0.0.1", "localhost"))
    assert contents(folder) == {"b/f": b"1", "b/d/g": b"2"}
    monkeypatch.setattr(_transfers, "copy", copy_then_write)
    with pytest.raises(ChangedError, match="not removed"):
        fs.mv(f"{url}/b/f", f"{url}/c")
    assert contents(folder) == {"b/f": b"newer", "b/d/g": b"2", "c": b"1"}


def test_cat_of_one_absent_file_raises(fs, url):
    with pytest.raises(FileNotFoundError):
        fs.cat(url + "/absent", on_error="omit")


def test_a_name_that_exists_is_no_pattern(fs, url, folder, tmp_path):
    fill(folder, {"r[1].csv": b"named", "r1.csv": b"other", "d[1]/x": b"named", "d1/x": b"other"})
    assert fs.cat(f"{url}/r[1].csv") == fs.get_mapper(url)["r[1].csv"] == b"named"
    assert list(fs.cat(f"{url}/d[1]/*").values()) == [b"named"]
    assert list(fs.cat(f"{url}/r[0-9].csv").values()) == [b"other"]
    fs.get(f"{url}/r[1].csv", tmp_path)
    (tmp_path / "r1.csv").write_bytes(b"other")
    fs.put(tmp_path / "r[1].csv", f"{url}/put")
    for name in ("r[1].csv", "d[1]/*"):
        fs.rm(f"{url}/{name}")
        with pytest.raises(FileNotFoundError, match="pass the list"):
            fs.rm(f"{url}/{name}")
    assert contents(folder) == {"r1.csv": b"other", "d1/x": b"other", "put": b"named"}


@pytest.mark.parametrize(
    ("names", "left"),
    [
        ("r?", ["d/f", "r[1]"]),
        ("r[0-9]", ["d/f", "r[1]"]),
        (glob.escape("r[1]"), ["d/f", "r1", "r2"]),
        ("d/../r1", ["d/f", "r2", "r[1]"]),
        (["r*", "d/f"], []),
        (["d", "gone", "r[2]"], ["r1", "r2", "r[1]"]),
    ],
)
def test_rm_takes_fsspecs_usual_forms(fs, url, folder, names, left):
    fill(folder, dict.fromkeys(("d/f", "r1", "r2", "r[1]"), b""))
    paths = f"{url}/{names}" if type(names) is str else (f"{url}/{name}" for name in names)
    fs.rm(paths, recursive=True)
    assert sorted(contents(folder)) == left


@pytest.mark.parametrize(("source", "new"), [("a/", "b"), ("a/*", "b"), ("a", "b/a")])
def test_a_move_merges_folders_as_a_copy_does(fs, url, folder, source, new):
    kept = fill(folder, {"b/d/g": b"2", "b/a/d/g": b"3"})
    fill(folder, {"a/d/f": b"1"})
    fs.mv(f"{url}/{source}", f"{url}/b", recursive=True)
    assert contents(folder) == kept | {f"{new}/d/f": b"1"}


def test_local_paths_are_read_as_fsspec_reads_them(fs, url, folder, tmp_path, monkeypatch):
    fill(tmp_path, {"s/f": b"1"})
    fill(folder, {"d/g": b"2"})
    monkeypatch.chdir(tmp_path)
    fs.put("s/.", url + "/d", recursive=True)
    fs.put(["s/f"] * 2, [url + "/twice"] * 2)
    assert contents(folder) == {"d/f": b"1", "d/g": b"2", "twice": b"1"}
    fs.get(url + "/d/g", "")
    fs.get([url + "/twice"] * 2, ["twice"] * 2)
    with pytest.raises(ValueError, match="use cp"):
        fs.get(url + "/d/g", url + "/copy")
    assert contents(tmp_path) == {"s/f": b"1", "g": b"2", "twice": b"1"}


def test_looking_passes_over_what_cannot_be_an_object(fs, url, folder, tmp_path, logs):
    fill(folder, {"run/1.pt": b"1", "run/logs/\udcff": b""})
    os.mkfifo(folder / "run/pipe")
    for name, target in {"dangling": "absent", "outside": tmp_path}.items():
        (folder / "run" / name).symlink_to(target)
    name = fs._strip_protocol(url + "/run/1.pt")
    assert fs.glob(url + "/**/*.pt") == fs.find(url) == [name]
    assert fs.glob(url + "/*/*/*.pt") == []
    assert "1.pt" in [file for _, _, files in fs.walk(url) for file in files]
    assert any("dangling" in warning["why"] for warning in logs())
    with pytest.raises(OSError, match="leads out"):
        fs.glob(url + "/run/outside/*")
    with pytest.raises(OSError, match="dangling"):
        fs.get(url + "/**", tmp_path, recursive=True)


def test_links_in_a_circle_end_a_walk_and_can_be_removed(fs, url, folder):
    fill(folder, {"a/f": b"1", "b/g": b"2"})
    for name, target in {"a/here": ".", "a/b": "../b", "b/a": "../a"}.items():
        (folder / name).symlink_to(target)
    assert len(list(itertools.islice(fs.walk(url), 20))) == 5
    fs.rm(url, recursive=True)
    assert not folder.exists()


def test_a_pattern_enters_only_the_folders_that_could_match(fs, url, folder, tmp_path):
    fill(folder, {"run/ckpt/1.pt": b"1"})
    (folder / "run/data").symlink_to(tmp_path)  # entering it would be an error
    assert list(fs.cat(url + "/*/ckpt/*.pt").values()) == [b"1"]


@pytest.mark.parametrize("chain", ["", "simplecache::", "dir"])
def test_a_mappers_key_is_never_a_pattern(fs, url, folder, chain):
    mapper = (
        DirFileSystem(url, fs).get_mapper() if chain == "dir" else fsspec.get_mapper(chain + url)
    )
    files = fill(folder, {"r1": b"1", "r2": b"2"})
    assert (mapper.get("r[1]"), mapper.get("r*")) == (None, None)
    assert mapper.getitems(["r?", "r2"], on_error="omit") == {"r2": b"2"}
    with pytest.raises(KeyError):
        del mapper["r*"]
    assert contents(folder) == files
    mapper.clear()
    assert not folder.exists()


def test_an_unset_variable_does_not_remove_everything(fs, server, url, folder):
    files = fill(folder, {"d/f": b"1"})
    for path in (f"aiordma://{server.address}/", f"{server.address}//", f"{url}/d/.."):
        with pytest.raises(OSError, match=r"unset variable|'\.\.'"):
            fs.rm(path, recursive=True)
    assert contents(folder) == files


@pytest.mark.parametrize("name", ["d", "d/link", "d/*", "d/**"])
@pytest.mark.parametrize("call", ["rm", "mv"])
def test_a_linked_folder_goes_and_not_what_it_leads_to(fs, url, folder, call, name):
    fill(folder, {"d/f": b"1", "other/g": b"2"})
    (folder / "d/link").symlink_to("../other")
    getattr(fs, call)(f"{url}/{name}", *[f"{url}/new"] * (call == "mv"), recursive=True)
    assert not os.path.lexists(folder / "d/link")
    assert contents(folder / "other") == {"g": b"2"}
    assert (b"2" in contents(folder / "new").values()) == (call == "mv")


def test_get_keeps_modes_links_and_pipes(fs, url, tmp_path):
    fs.pipe({f"{url}/{name}": b"new" for name in ("private", "link", "pipe")})
    fill(tmp_path, {"private": b"old", "linked": b"old"})
    (tmp_path / "private").chmod(0o600)
    (tmp_path / "link").symlink_to("linked")
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        fs.get(url + "/", tmp_path, recursive=True)
        assert pipe.read() == b"new"
    assert contents(tmp_path) == dict.fromkeys(("private", "link", "linked"), b"new")
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o600
    assert (tmp_path / "link").is_symlink()


def test_linked_folders_are_followed_and_nothing_is_left_out(fs, url, folder, tmp_path):
    fill(source := tmp_path / "source", {"d/f": b"1", ".aiordma-partial-0": b"half"})
    (source / "link").symlink_to("d")
    fs.put(source, url + "/good", recursive=True)
    (folder / "good/again").symlink_to("link")
    fs.get(url + "/good", tmp_path / "copy", recursive=True)
    assert contents(tmp_path / "copy") == dict.fromkeys(("d/f", "link/f", "again/f"), b"1")
    for target in (tmp_path / "copy", ".", "absent"):
        for top in (source, folder / "good"):
            (top / "bad").unlink(missing_ok=True)
            (top / "bad").symlink_to(target)
        with pytest.raises(OSError, match="bad"):
            fs.put(source, url + "/refused", recursive=True)
        with pytest.raises(OSError, match="bad"):
            fs.get(url + "/good", tmp_path / "refused", recursive=True)
    assert not fs.exists(url + "/refused")
    assert not (tmp_path / "refused").exists()


def test_ctrl_c_ends_a_removal(fs, url, folder, monkeypatch, request):
    async def delete(client, key):
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await anyio.sleep_forever()
        finally:
            ended.append(key)

    ended, _ = [], fill(folder, {"f": b"1"})
    monkeypatch.setattr(ObjectClient, "delete", delete)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        fs.rm(url + "/f", timeout=30)
    assert len(ended) == 1
