"""A tree of files that no key can reach out of. Every call but `open_cached` blocks.

A key is followed one name at a time, with O_PATH, which touches nothing. After each step the kernel
is asked where the file descriptor really is, so a symbolic link that is swapped meanwhile changes
nothing.

However deep the key, a call has at most three file descriptors open. A call that fails for want of
one can be made again.
"""

import ctypes
import errno
import fcntl
import hashlib
import os
import secrets
import stat
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ._errors import BadKey, NoSuchKey, exists_error
from ._fd_budget import is_shortage
from ._store import PARTIAL, ObjectInfo, flaw_of

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_OPENAT2 = 437  # on every architecture
_RESOLVE_BENEATH, _RESOLVE_CACHED = 0x08, 0x20
_FROM_CACHE = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_BENEATH | _RESOLVE_CACHED)
_syscall = ctypes.PyDLL(None).syscall
_syscall.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t


def _path_of(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


@contextmanager
def _opened(name: str, flags: int, parent: int | None = None) -> Iterator[int]:
    fd = os.open(name, flags, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def _absent_as_no_key(key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _ABSENT:
            raise NoSuchKey(key) from None
        raise


def info_of(key: str, status: os.stat_result) -> ObjectInfo:
    fields = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    version = hashlib.blake2b(repr(fields).encode(), digest_size=12).hexdigest()
    return ObjectInfo(key, status.st_size, status.st_mtime, version)


def _sync(folder: int) -> None:
    with _opened(".", os.O_RDONLY, folder) as fd:
        os.fsync(fd)


class Folder:
    """The files under `path`, by key. `DirectoryStore` calls it, from several threads at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._root)
        self._locks: dict[int, threading.Lock] = {}

    @property
    def _reshaping(self) -> threading.Lock:
        """Keeps a delete from pruning what a put has just made. A forked child gets its own."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    @contextmanager
    def _walk(
        self, names: list[str], key: str, before_step: Callable[[int, str], None] | None = None
    ) -> Iterator[int]:
        """What `names` lead to. `before_step` gets each folder on the way, and the next name."""
        fd = self._root
        try:
            for name in names:
                if before_step is not None:
                    before_step(fd, name)
                parent, fd = fd, os.open(name, os.O_PATH, dir_fd=fd)
                if parent != self._root:
                    os.close(parent)
                inside = os.readlink(_path_of(self._root)).rstrip("/") + "/"
                if not (os.readlink(_path_of(fd)) + "/").startswith(inside):
                    raise BadKey(f"{key!r} leads out of the folder, by a symbolic link")
            yield fd
        finally:
            if fd != self._root:
                os.close(fd)

    @contextmanager
    def _find(self, key: str, is_wanted: Callable[[int], bool] = stat.S_ISREG) -> Iterator[int]:
        with _absent_as_no_key(key), self._walk(key.split("/") if key else [], key) as fd:
            if not is_wanted(os.fstat(fd).st_mode):
                raise NoSuchKey(key)
            yield fd

    def open(self, key: str) -> int:
        with self._find(key) as fd:
            return os.open(_path_of(fd), os.O_RDONLY)

    def open_cached(self, key: str) -> tuple[int, os.stat_result] | None:
        """As `open`, if the kernel can find it inside the folder without waiting for a disk."""
        if (
            found := _syscall(_OPENAT2, self._root, key.encode(), _FROM_CACHE, len(_FROM_CACHE))
        ) < 0:
            return None
        try:
            if not stat.S_ISREG((status := os.fstat(found)).st_mode):
                return None
            return os.open(_path_of(found), os.O_RDONLY | os.O_NONBLOCK), status
        except OSError:
            return None
        finally:
            os.close(found)

    def stat(self, key: str) -> os.stat_result:
        with self._find(key) as fd:
            return os.fstat(fd)

    @contextmanager
    def opened_folder(self, base: str) -> Iterator[int]:
        """`base` is empty, or ends in a slash."""
        if base and flaw_of(base[:-1]):
            raise NoSuchKey(base)
        with self._find(base[:-1], stat.S_ISDIR) as folder, _opened(".", os.O_RDONLY, folder) as fd:
            yield fd

    def unlink(self, key: str) -> None:
        """Remove an object. `prune` must follow."""
        *folders, name = key.split("/")
        with self._reshaping, _absent_as_no_key(key):
            self.stat(key)
            with self._walk(folders, key) as folder:
                os.unlink(name, dir_fd=folder)

    def prune(self, key: str) -> None:
        """Remove the empty folders above `key`, so that their names can be keys again, and sync."""
        folders = key.split("/")[:-1]
        with self._reshaping:
            while folders and self._remove_if_empty(folders, key):
                folders.pop()
            with suppress(NoSuchKey), _absent_as_no_key(key), self._walk(folders, key) as folder:
                _sync(folder)

    def _remove_if_empty(self, names: list[str], key: str) -> bool:
        """Whether the folder is gone."""
        try:
            with self._walk(names[:-1], key) as parent:
                os.rmdir(names[-1], dir_fd=parent)
        except OSError as error:
            if is_shortage(error):
                raise
            return error.errno == errno.ENOENT
        return True

    def begin_partial(self, key: str) -> tuple[int, str]:
        """A new file, whose lock tells a server that starts meanwhile to leave it alone."""
        mode = None
        with suppress(NoSuchKey):
            mode = self.stat(key).st_mode & 0o777
        name = PARTIAL + secrets.token_hex(8)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        fd = os.open(name, flags, 0o666 if mode is None else mode, dir_fd=self._root)
        with suppress(OSError):  # not every file system has locks or modes
            fcntl.flock(fd, fcntl.LOCK_EX)
        with suppress(OSError):
            if mode is not None:
                os.fchmod(fd, mode)
        return fd, name

    def publish(self, partial: str, key: str, *, exclusive: bool = False) -> None:
        """Rename a partial file into place. `sync_folders` must follow."""
        *folders, name = key.split("/")
        reached: list[str] = []

        def make(parent: int, folder: str) -> None:
            with suppress(FileExistsError):
                os.mkdir(folder, dir_fd=parent)
            reached.append(folder)

        with self._reshaping:
            try:
                with self._walk(folders, key, make) as folder:
                    with suppress(OSError):
                        os.rmdir(name, dir_fd=folder)  # an empty folder is no key
                    place = os.link if exclusive else os.rename
                    place(partial, name, src_dir_fd=self._root, dst_dir_fd=folder)
                    if exclusive:
                        self.discard(partial)
            except BaseException as error:
                with suppress(OSError, BadKey):
                    while reached and self._remove_if_empty(reached, key):
                        reached.pop()
                if isinstance(error, FileExistsError):
                    raise exists_error() from None
                if isinstance(error, NotADirectoryError | IsADirectoryError):
                    raise BadKey(
                        f"{key!r} clashes with another key: "
                        "a name cannot be both a file and a folder"
                    ) from None
                raise

    def sync_folders(self, key: str) -> None:
        """Sync the object's folder, and each above it that `publish` may have changed."""
        folders, root = key.split("/")[:-1], os.fstat(self._root)
        # A folder is missing only if the object has been deleted since.
        with suppress(FileNotFoundError), self._walk(folders, key) as innermost:
            for height in range(len(folders) + 1):
                with _opened("../" * height + ".", os.O_RDONLY, innermost) as fd:
                    os.fsync(fd)
                    if os.path.samestat(os.fstat(fd), root):  # early, by a symbolic link
                        break

    def discard(self, partial: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=self._root)

    def sweep(self) -> None:
        """Remove what servers that were killed had half written."""
        for name in os.listdir(self._root):
            if name.startswith(PARTIAL):
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                with suppress(OSError), _opened(name, flags, self._root) as fd:
                    fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    self.discard(name)
