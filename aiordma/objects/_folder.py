"""A tree of files that no key can reach out of. Every call but `open_cached` blocks.

A key is followed one name at a time, with O_PATH, which touches nothing. After each step the kernel
is asked where the file descriptor really is, so a symbolic link that is swapped meanwhile changes
nothing.

However deep the key, a call has at most three file descriptors open. A call that fails for want of
one can be made again.
"""

import ctypes
import errno
import hashlib
import os
import re
import stat
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .._base.partial_file import PartialFile, remove_if_abandoned
from ._errors import BadKey, Forbidden, NoSuchKey, clash_error, exists_error
from ._fd_budget import is_shortage
from ._store import ObjectInfo

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_OPENAT2 = 437  # on every architecture
_RESOLVE_BENEATH, _RESOLVE_CACHED = 0x08, 0x20
_FROM_CACHE = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_BENEATH | _RESOLVE_CACHED)
_syscall = ctypes.PyDLL(None).syscall
_syscall.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t


def path_of(fd: int, name: str | None = None) -> str:
    return f"/proc/self/fd/{fd}" if name is None else f"/proc/self/fd/{fd}/{name}"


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


def _keeps_people_out(parent: int, name: str) -> bool:
    """Whether a folder that is made in its place would be open to more people."""
    with open("/proc/self/status", "rb") as status:
        umask = int((re.findall(rb"Umask:\s*(\d+)", status.read()) or [b"0"])[0], 8)
    outer, inner = os.fstat(parent), os.stat(name, dir_fd=parent)
    has_own_group = inner.st_gid not in (outer.st_gid, os.getegid())
    return has_own_group or bool(outer.st_mode & ~umask & ~inner.st_mode & 0o055)


def _is_empty(parent: int, name: str) -> bool:
    """It removes abandoned partial files, up to the first thing that is none."""
    if os.path.islink(path := path_of(parent, name)):
        return False
    with os.scandir(path) as entries:
        return all(remove_if_abandoned(entry.path) for entry in entries)


def _is_same_file(path: str, fd: int) -> bool:
    return os.path.lexists(path) and os.path.samestat(os.lstat(path), os.fstat(fd))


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
                inside = os.readlink(path_of(self._root)).rstrip("/") + "/"
                if not (os.readlink(path_of(fd)) + "/").startswith(inside):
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
            return os.open(path_of(fd), os.O_RDONLY)

    def open_cached(self, key: str) -> tuple[int, os.stat_result] | None:
        """As `open`, if the kernel can find it inside the folder without waiting for a disk."""
        if (
            found := _syscall(_OPENAT2, self._root, key.encode(), _FROM_CACHE, len(_FROM_CACHE))
        ) < 0:
            return None
        try:
            if not stat.S_ISREG((status := os.fstat(found)).st_mode):
                return None
            return os.open(path_of(found), os.O_RDONLY | os.O_NONBLOCK), status
        except OSError:
            return None
        finally:
            os.close(found)

    def stat(self, key: str) -> os.stat_result:
        with self._find(key) as fd:
            return os.fstat(fd)

    def open_folder(self, key: str) -> int:
        with self._find(key, stat.S_ISDIR) as folder:
            return os.open(".", os.O_RDONLY, dir_fd=folder)

    def unlink(self, key: str) -> None:
        """Remove an object, or a link that leads to a folder or to nothing. `prune` must follow."""
        *folders, name = key.split("/")
        links = []

        def note_link(parent: int, folder: str) -> None:
            if os.path.islink(path_of(parent, folder)):
                links.append(folder)

        with self._reshaping, _absent_as_no_key(key):
            with suppress(NoSuchKey):
                self.stat(key)  # which refuses a link that leads out
            with self._walk(folders, key, note_link) as folder:
                mode = os.lstat(name, dir_fd=folder).st_mode
                if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
                    raise NoSuchKey(key)
                if links:  # or deleting all that a scan lists would empty other folders too
                    advice = "delete that link, or the file by its own key"
                    raise Forbidden(errno.EPERM, f"{links[0]!r} is a linked folder; {advice}")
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
        """Whether the folder is gone. One that guards its files stays, to guard later ones."""
        name = names[-1]
        try:
            with self._walk(names[:-1], key) as parent:
                if not _is_empty(parent, name) or _keeps_people_out(parent, name):
                    return False
                os.rmdir(name, dir_fd=parent)
        except OSError as error:
            if is_shortage(error):
                raise
            return error.errno == errno.ENOENT
        return True

    def begin_partial(self, key: str, source: tuple[str, int] | None = None) -> PartialFile:
        """A new file, in the innermost of its folders that exists.

        Args:
            source: The key and file descriptor of the object that it is to be a copy of.
        """
        with suppress(NoSuchKey):
            self.stat(key)  # which refuses a link that leads out
        *folders, name = key.split("/")
        while True:
            try:
                with self._find("/".join(folders), stat.S_ISDIR) as folder:
                    path, like = path_of(folder, name), source and path_of(source[1])
                    if source and source[0] != key and _is_same_file(path, source[1]):
                        # A move would copy it onto itself, and then delete it.
                        raise BadKey(f"{source[0]!r} and {key!r} are the same file")
                    return PartialFile(path, like=like)
            except NoSuchKey:
                if not folders:
                    raise OSError(errno.ENOENT, "the store's folder has been removed") from None
                name = folders.pop()

    def publish(self, partial: PartialFile, key: str, exclusive: bool) -> None:
        """Put a partial file into place. `sync_folders` must follow."""
        *folders, name = key.split("/")
        made: list[list[str]] = []
        depths = iter(range(1, len(folders) + 1))

        def make(parent: int, folder: str) -> None:
            names = folders[: next(depths)]
            with suppress(FileExistsError):
                os.mkdir(folder, dir_fd=parent)
                made.append(names)

        with self._reshaping:
            try:
                with self._walk(folders, key, make) as folder:
                    with suppress(OSError):
                        if _is_empty(folder, name):
                            os.rmdir(name, dir_fd=folder)  # an empty folder is no key
                    if os.path.isdir(path := path_of(folder, name)):
                        raise IsADirectoryError
                    partial.publish(path, exclusive=exclusive)
            except BaseException as error:
                with suppress(OSError, BadKey):
                    while made and self._remove_if_empty(made.pop(), key):
                        pass
                if isinstance(error, FileExistsError):
                    raise exists_error() from None
                if isinstance(error, NotADirectoryError | IsADirectoryError):
                    raise clash_error(key) from None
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

    def sweep(self) -> None:
        """Remove what servers that were killed had half written in the top folder."""
        for name in os.listdir(self._root):
            remove_if_abandoned(path_of(self._root, name))
