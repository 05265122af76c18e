"""A file appears whole, and is never open to more people than the one that it replaces."""

import errno
import os
import struct

import pytest

from aiordma._base.partial_file import PARTIAL, PartialFile, remove_if_abandoned

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


@pytest.fixture(params=["nameless", "named"], autouse=True)
def kind(request, monkeypatch):
    def as_on_nfs(path, flags, *arguments, real_open=os.open, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real_open(path, flags, *arguments, **options)

    if request.param == "named":
        monkeypatch.setattr(os, "open", as_on_nfs)
    umask = os.umask(0o022)
    yield request.param
    os.umask(umask)


@pytest.fixture
def other_group():
    groups = {4321} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    return groups.pop() if groups else pytest.skip("this user has only one group")


def access(file):
    status = os.stat(file)
    return status.st_mode & 0o7777, status.st_gid


def acl_with_reader(user):
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def replace(path, **options):
    with PartialFile(str(path), **options) as partial:
        os.write(partial.fd, b"new")
        partial.publish()


def test_it_appears_only_when_published(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with PartialFile(str(path)) as partial:
        os.write(partial.fd, b"dropped")
        with pytest.raises(FileExistsError):
            partial.publish(exclusive=True)
    assert path.read_bytes() == b"old"
    replace(path)
    with PartialFile(str(tmp_path / "other")) as partial:
        partial.publish(exclusive=True)
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {"file": b"new", "other": b""}
    assert access(tmp_path / "other")[0] == 0o644


def test_it_has_the_mode_and_group_of_the_old_file_from_the_start(tmp_path, other_group):
    (path := tmp_path / "file").touch(0o640)
    os.chown(path, -1, other_group)
    replace(tmp_path / "copy", like=str(path))
    assert access(tmp_path / "copy") == (0o640, other_group)
    with PartialFile(str(path)) as partial:
        assert access(partial.fd) == (0o640, other_group)
        path.chmod(0o600)
        partial.publish()
    assert access(path) == (0o600, other_group)


@pytest.mark.parametrize(("old", "new"), [(0o640, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_a_group_that_cannot_be_kept_passes_on_no_rights(
    tmp_path, other_group, monkeypatch, old, new
):
    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "file").touch()
    path.chmod(old)
    os.chown(path, -1, other_group)
    monkeypatch.setattr(os, "fchown", refuse)
    replace(path)
    assert access(path) == (new, os.getegid())


def test_an_acl_comes_from_the_old_file_and_else_from_the_folder(tmp_path):
    for name in ("plain", "shared"):
        (tmp_path / name).touch(0o640)
    os.setxattr(tmp_path / "shared", ACL, acl_with_reader(os.geteuid()))
    os.setxattr(tmp_path, DEFAULT_ACL, acl_with_reader(4321))
    for name in ("plain", "shared", "new"):
        replace(tmp_path / name)
    assert ACL not in os.listxattr(tmp_path / "plain")
    assert os.getxattr(tmp_path / "shared", ACL) == acl_with_reader(os.geteuid())
    assert os.getxattr(tmp_path / "new", ACL) == acl_with_reader(4321)


def test_only_an_abandoned_partial_file_is_removed(tmp_path, kind):
    for name in ("file", PARTIAL + "old"):
        (tmp_path / name).touch()
    with PartialFile(str(tmp_path / "new")):
        removed = [p.name for p in list(tmp_path.iterdir()) if remove_if_abandoned(str(p))]
        assert removed == [PARTIAL + "old"]
        assert len(os.listdir(tmp_path)) == (2 if kind == "named" else 1)
