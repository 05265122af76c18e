"""Writing a file that appears whole, and is never open to more people than the one it replaces.

Every call blocks.
"""

import errno
import fcntl
import os
import secrets
import stat
from contextlib import suppress
from typing import Self

PARTIAL = ".aiordma-partial-"  # begins the name of a file that is still being written
_ACL = "system.posix_acl_access"
_NO_ACL = errno.ENODATA, errno.EOPNOTSUPP
_NO_NAMELESS_FILES = errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL, errno.ENOSYS


class PartialFile:
    """A file to write by `fd`, and then `publish` as `path`. Closing it before that discards it.

    It is made in the folder of `path`, which guards it, and gives it the group and ACL of any new
    file there. It has no name, so a process that is killed leaves nothing. Where the file system
    cannot do that, as on NFS, its name begins with `PARTIAL`: see `remove_if_abandoned`.

    Args:
        like: A file whose owner, group, mode and ACL it takes if it replaces none.
    """

    def __init__(self, path: str, *, like: str | None = None) -> None:
        self._path = path
        self._name: str | None = None
        folder, model = os.path.dirname(path) or ".", path if os.path.isfile(path) else like
        mode = 0o666 if model is None else 0o600
        try:
            self.fd = os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode)
        except OSError as error:
            if error.errno not in _NO_NAMELESS_FILES:
                raise
            self._name = _new_name(os.path.realpath(folder))
            self.fd = os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            with suppress(OSError):  # not every file system has locks
                fcntl.flock(self.fd, fcntl.LOCK_EX)
            if model is not None:
                _copy_access(model, self.fd)
        except BaseException:
            self.close()
            raise

    def publish(self, path: str | None = None, *, exclusive: bool = False) -> None:
        """Put it in place, atomically. A symbolic link there is replaced. It does not sync.

        Args:
            path: By default, the one that it was made for.
            exclusive: Raise `FileExistsError` if something is there.
        """
        path = path or self._path
        if exclusive:
            return self._link(path)
        if os.path.isfile(path):  # again, since it may have been made or closed off meanwhile
            _copy_access(path, self.fd)
        if self._name is None:
            with suppress(FileExistsError):
                return self._link(path)
            self._link(name := _new_name(os.path.realpath(os.path.dirname(path))))
            self._name = name
        os.rename(self._name, path)
        self._name = None

    def _link(self, path: str) -> None:
        # The path is absolute, so `src_dir_fd` only makes Python call `linkat`, which can follow.
        source = self._name or f"/proc/self/fd/{self.fd}"
        os.link(source, path, src_dir_fd=self.fd, follow_symlinks=True)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        try:
            if fd >= 0:
                os.close(fd)  # first, or NFS would keep it under another name
        finally:
            if self._name is not None:
                with suppress(FileNotFoundError):
                    os.unlink(self._name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def remove_if_abandoned(path: str) -> bool:
    """Remove `path` if it is a partial file that no process is writing, and say whether it was."""
    if not os.path.basename(path).startswith(PARTIAL):
        return False
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(path)
            return True
        finally:
            os.close(fd)
    return False


def _new_name(folder: str) -> str:
    return os.path.join(folder, PARTIAL + secrets.token_hex(8))


def _copy_access(model: str, fd: int) -> None:
    """Open `fd` to those who may open `model`. Where that cannot be done, it is open to fewer."""
    try:
        wanted, acl = os.stat(model), _acl_of(model)
    except FileNotFoundError:
        return
    mode, ours = wanted.st_mode & 0o777, os.fstat(fd)
    owners = wanted.st_uid, wanted.st_gid
    if (ours.st_uid, ours.st_gid, stat.S_IMODE(ours.st_mode), _acl_of(fd)) == (*owners, mode, acl):
        return
    with suppress(OSError):  # not every file system has owners or modes
        os.fchmod(fd, 0o600)
        with suppress(OSError):
            os.fchown(fd, -1, wanted.st_gid)  # needs a member of the group
            os.fchown(fd, wanted.st_uid, -1)  # needs root
        if os.fstat(fd).st_gid != wanted.st_gid:
            everybody = 0 if acl else mode & mode >> 3 & 0o7
            mode, acl = mode & 0o700 | everybody << 3 | everybody, None
        if acl:
            os.setxattr(fd, _ACL, acl)
        elif _acl_of(fd):  # from the folder
            os.removexattr(fd, _ACL)
        os.fchmod(fd, mode)


def _acl_of(file: str | int) -> bytes | None:
    try:
        return os.getxattr(file, _ACL)
    except OSError as error:
        if error.errno not in _NO_ACL:
            raise
        return None
