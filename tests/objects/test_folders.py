"""A `DirectoryStore`'s links, rights and partial files."""

import errno
import os
import threading

import pytest

from aiordma._base.partial_file import PARTIAL
from aiordma.objects import DirectoryStore, MemoryStore, StoreError

from ..support.helpers import background, until
from .conftest import files_open_in, once

pytestmark = pytest.mark.anyio


@pytest.fixture
def tree(folder):
    for key in ("d/a", "d/z", "other/b"):
        (folder / key).parent.mkdir(exist_ok=True)
        (folder / key).write_text(key)
    folder.chmod(0o755)
    umask = os.umask(0o022)
    yield folder
    os.umask(umask)


def mode_of(path):
    return os.stat(path).st_mode & 0o777


@once
async def test_linked_folders_that_stay_inside_are_listed(served, tree):
    (tree / "d/link").symlink_to("../other")
    (tree / "d/link.txt").symlink_to(tree / "other/b")
    async with served(DirectoryStore(tree)) as client:
        assert await client.list("d/") == ["d/a", "d/link.txt", "d/link/b", "d/z"]
        assert [info async for info in client.scan("d/l")] == [
            await client.stat(key) for key in ("d/link.txt", "d/link/b")
        ]
        level = [info.key async for info in client.scan("d/l", recursive=False)]
        assert level == ["d/link.txt", "d/link/"]


@once
@pytest.mark.parametrize(
    ("make", "why", "shown"),
    [
        (lambda path: path.symlink_to("."), "a link to a folder that holds it", ["d/m"]),
        (lambda path: path.symlink_to("../.."), "leads out", ["d/m/"]),
        (lambda path: path.symlink_to(__file__), "leads out", ["d/m"]),
        (lambda path: path.symlink_to("gone"), "no file or folder", ["d/m"]),
        (os.mkfifo, "no file or folder", []),
        (lambda path: path.with_name("m\udcff").touch(), "not valid Unicode", None),
    ],
    ids=["cycle", "folder outside", "file outside", "dangling", "pipe", "bad name"],
)
async def test_what_a_strict_scan_leaves_out_is_an_error_at_its_end(
    served, tree, monkeypatch, make, why, shown
):
    monkeypatch.setattr("aiordma.objects._client._PAGE", 1)
    make(tree / "d/m")
    async with served(DirectoryStore(tree)) as client:
        listed = []
        with pytest.raises(StoreError, match=f"'d/m.*' is left out: .*{why}"):
            async for info in client.scan(strict=True):
                listed.append(info.key)
        assert listed == ["d/a", "d/z", "other/b"]
        assert await client.list() == [info.key async for info in client.scan()] == listed
        assert [info.key async for info in client.scan("d/", recursive=False)] == ["d/a", "d/z"]
        if shown is not None:
            level = client.scan("d/m", recursive=False, strict=True)
            assert [info.key async for info in level] == shown


@once
async def test_a_disks_lost_and_found_shows_only_if_it_can_be_read(served, tree, monkeypatch):
    (tree / "lost+found").mkdir()
    (tree / "lost+found/#1").touch()
    async with served(DirectoryStore(tree)) as client:
        assert await client.list("l") == ["lost+found/#1"]
        monkeypatch.setattr(os, "access", lambda *_: False)  # since root may read anything
        for recursive in (False, True):
            assert [info async for info in client.scan("l", recursive=recursive, strict=True)] == []


@once
async def test_an_unreadable_folder_is_an_error(served, tree, monkeypatch):
    def scandir(fd, real=os.scandir):
        if os.path.samefile(fd, tree / "other"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(fd)

    monkeypatch.setattr(os, "scandir", scandir)  # since root may read anything
    (tree / "d/m").symlink_to("absent")  # which comes first, but hides no object
    async with served(DirectoryStore(tree)) as client:
        with pytest.raises(PermissionError, match="'other/' is left out: Permission denied"):
            await client.list()
        with pytest.raises(PermissionError):
            _ = [info async for info in client.scan(strict=True)]
        with pytest.raises(PermissionError):
            await anext(client.scan("other/", recursive=False))


@once
async def test_a_change_in_a_folder_that_cannot_be_listed_succeeds(served, tree, monkeypatch):
    def open_(path, flags, *arguments, real=os.open, **options):
        if flags == os.O_RDONLY and os.path.samestat(os.stat(path, **options), os.stat(tree / "d")):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_)  # since root may read anything
    async with served(DirectoryStore(tree)) as client:
        await client.put("d/a", b"new")
        await client.delete("d/z")
    assert {path.name: path.read_text() for path in (tree / "d").iterdir()} == {"a": "new"}


@once
async def test_no_file_is_lost_through_a_link(served, tree):
    (tree / "d/link").symlink_to("../other")
    (tree / "d/dangling").symlink_to("gone")
    async with served(DirectoryStore(tree)) as client:
        with pytest.raises(PermissionError, match="'link' is a linked folder"):
            await client.delete("d/link/b")
        with pytest.raises(ValueError, match="the same file"):
            await client.copy("other/b", "d/link/b")
        with pytest.raises(ValueError, match="both a file and a folder"):
            await client.put("d/link", b"")
        with pytest.raises(KeyError):
            await client.delete("d")
        for key in ("d/link", "d/dangling"):
            await client.delete(key)
        assert await client.list() == ["d/a", "d/z", "other/b"]


@once
@pytest.mark.parametrize("has_a_name", [False, True])
async def test_a_put_is_guarded_by_its_folder_from_the_start(served, tree, request, has_a_name):
    async def chunks():
        yield b"secret"
        seen.extend(os.path.dirname(path) for path in files_open_in(tree))
        DirectoryStore(tree / "d")  # which leaves a live server's partial file alone
        assert await client.list("d/") == ["d/a", "d/z"]

    if has_a_name:
        request.getfixturevalue("as_on_nfs")
    (tree / "d").chmod(0o700)
    async with served(DirectoryStore(tree)) as client:
        seen = []
        await client.put("d/new/k", chunks())
        assert seen == [str(tree / "d")]
        assert sorted(os.listdir(tree / "d")) == ["a", "new", "z"]


@once
async def test_no_change_opens_a_file_to_more_people(served, tree):
    group = 4321 if os.geteuid() == 0 else os.getgroups()[-1]
    os.chown(tree / "d/a", -1, group)
    (tree / "d/a").chmod(0o640)
    (tree / "other").chmod(0o700)
    async with served(DirectoryStore(tree)) as client:
        await client.put("d/a", b"new")
        await client.copy("d/a", "moved/a")
        for key in ("d/a", "moved/a"):
            assert (mode_of(tree / key), (tree / key).stat().st_gid) == (0o640, group)
        await client.copy("other/b", "new/other/b")
        assert [mode_of(tree / key) for key in ("new", "new/other")] == [0o755, 0o700]
        for key in ("moved/a", "other/b"):
            await client.delete(key)
        await client.put("other/b", b"again")
    assert (sorted(os.listdir(tree)), mode_of(tree / "other")) == (["d", "new", "other"], 0o700)


@once
async def test_an_old_partial_file_fails_no_call(served, tree):
    for name in (".", "d", "other", "only"):
        (tree / name).mkdir(exist_ok=True)
        (tree / name / f"{PARTIAL}old").touch()
    os.utime(tree / f"d/{PARTIAL}old", (0, 0))
    async with served(DirectoryStore(tree)) as client:
        await client.put("only", b"")
        await client.delete("other/b")
        assert await client.list() == ["d/a", "d/z", "only"]
        await client.put("other", b"")
    assert sorted(path.name for path in tree.rglob("*")) == ["a", "d", "only", "other", "z"]


@once
async def test_a_put_survives_a_delete_that_empties_its_folder(served, tree, monkeypatch):
    def open_slowly(path, flags, *arguments, real_open=os.open, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            has_found_folder.set()
            has_deleted.wait(0.3)
        return real_open(path, flags, *arguments, **options)

    has_found_folder, has_deleted = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "open", open_slowly)
    async with (
        served(DirectoryStore(tree)) as client,
        background(client.put, "other/c", b"") as put,
    ):
        await until(has_found_folder.is_set)
        await client.delete("other/b")
        has_deleted.set()
        assert (await put(), await client.list("other")) == (None, ["other/c"])


@once
async def test_a_key_that_was_a_file_is_still_checked(served, tree):
    (path := tree / "d/a").with_name("outside").symlink_to(__file__)
    async with served(DirectoryStore(tree)) as client:
        for error, replace in ((KeyError, os.mkfifo), (ValueError, (tree / "d/outside").rename)):
            await client.put("d/a", b"a")
            assert await client.get("d/a") == await client.get("d/a") == b"a"
            path.unlink()
            replace(path)
            with pytest.raises(error):
                await client.get("d/a")


@once
async def test_a_memory_store_can_refuse_clashes_as_a_folder_does(served):
    async with served(MemoryStore()) as client:
        for key in ("a", "a/b", "c/d", "e", "f0", "f.g"):
            await client.put(key, b"")
        client._as_files = True
        for key in ("c", "e/f/g"):
            with pytest.raises(ValueError, match="both a file and a folder"):
                await client.put(key, b"")
            with pytest.raises(ValueError, match="both a file and a folder"):
                await client.copy("a", key)
        await client.put("f", b"")
