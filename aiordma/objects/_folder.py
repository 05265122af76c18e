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
from pathlib import Path

from .._base.partial_file import PartialFile, remove_if_abandoned
from ._errors import BadKey, Forbidden, NoSuchKey, clash_error, exists_error
from ._fd_budget import is_shortage
from ._store import ObjectInfo

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_OPENAT2 = 437  # on every architecture
_RESOLVE = 0x08 | 0x20  # BENEATH and CACHED
_TO_FIND = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE)
_TO_READ = struct.pack("QQQ", os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC, 0, _RESOLVE)
_MOST_REMEMBERED = 4096
_syncfs = ctypes.CDLL(None).syncfs
_syscall = ctypes.PyDLL(None).syscall
_syscall.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t


def path_of(fd: int, name: str | None = None) -> str:
    return f"/proc/self/fd/{fd}" if name is None else f"/proc/self/fd/{fd}/{name}"


@contextmanager
def _absent_as_no_key(key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _ABSENT:
            raise NoSuchKey(key) from None
        raise


def version_of(status: os.stat_result) -> str:
    fields = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.blake2b(repr(fields).encode(), digest_size=12).hexdigest()


def info_of(key: str, status: os.stat_result) -> ObjectInfo:
    return ObjectInfo(key, status.st_size, status.st_mtime, version_of(status))


def _keeps_people_out(parent: int, name: str) -> bool:
    """Whether a folder that is made in its place would be open to more people."""
    outer, inner = os.fstat(parent), os.stat(name, dir_fd=parent)
    if withheld := outer.st_mode & ~inner.st_mode & 0o055:
        umask = re.findall(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())
        withheld &= ~int(umask[0], 8) if umask else withheld
    return bool(withheld) or inner.st_gid not in (outer.st_gid, os.getegid())


def _sweep(folder: str) -> bool:
    """Remove the partial files that killed programs have left. Returns whether it is empty then."""
    return not [name for name in os.listdir(folder) if not remove_if_abandoned(f"{folder}/{name}")]


def _is_named(fd: int, path: str) -> bool:
    return os.path.lexists(path) and os.path.samestat(os.lstat(path), os.fstat(fd))


class Folder:
    """The files under `path`, by key. `DirectoryStore` calls it, from several threads at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._root)
        self._locks: dict[int, threading.Lock] = {}
        self._were_files: set[str] = set()
        _sweep(path_of(self._root))  # where earlier releases wrote all of them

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
        """As `open`, if the kernel can find it inside the folder without waiting for a disk.

        Opening a pipe or device has effects, so a key is looked at first, unless it was a file.
        """
        how = _TO_READ if key in self._were_files else _TO_FIND
        if (fd := _syscall(_OPENAT2, self._root, key.encode(), how, len(how))) < 0:
            return None
        try:
            if (is_file := stat.S_ISREG((status := os.fstat(fd)).st_mode)) and how is _TO_READ:
                return fd, status
        except OSError:
            is_file = False
        os.close(fd)
        if not is_file or len(self._were_files) >= _MOST_REMEMBERED:
            self._were_files.clear()
        if is_file:
            self._were_files.add(key)
        return self.open_cached(key) if is_file else None

    def stat(self, key: str) -> os.stat_result:
        with self._find(key) as fd:
            return os.fstat(fd)

    def open_folder(self, key: str) -> int:
        with self._find(key, stat.S_ISDIR) as folder:
            return os.open(".", os.O_RDONLY, dir_fd=folder)

    def leads_back(self, key: str) -> bool:
        """Whether the linked folder `key` is one of the folders on the way to it."""
        names = key.split("/")
        with suppress(OSError):
            target = os.stat(key, dir_fd=self._root)
            above = ("/".join(names[:depth]) or "." for depth in range(len(names)))
            return any(os.path.samestat(target, os.stat(a, dir_fd=self._root)) for a in above)
        return False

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
            with suppress(NoSuchKey), self._find("/".join(folders), stat.S_ISDIR) as fd:
                self._sync(path_of(fd))

    def _remove_if_empty(self, names: list[str], key: str) -> bool:
        """Whether the folder is gone. One that guards its files stays, to guard later ones."""
        name = names[-1]
        try:
            with self._walk(names[:-1], key) as parent:
                if _keeps_people_out(parent, name):
                    return False
                os.rmdir(name, dir_fd=parent)
        except OSError as error:
            if is_shortage(error):
                raise
            return error.errno == errno.ENOENT
        return True

    def begin_partial(self, key: str, source: tuple[str, int] | None) -> PartialFile:
        """A new file, in the innermost of its folders that exists.

        Args:
            source: The key and file descriptor of the object that it is to be a copy of.
        """
        with suppress(NoSuchKey):
            self.stat(key)  # which refuses a link that leads out
        names, like = key.split("/"), source and path_of(source[1])
        with self._reshaping:
            for depth in reversed(range(len(names))):
                with suppress(NoSuchKey), self._find("/".join(names[:depth]), stat.S_ISDIR) as fd:
                    path = path_of(fd, names[depth])
                    if source and source[0] != key and _is_named(source[1], path):
                        # A move would copy it onto itself, and then delete it.
                        raise BadKey(f"{source[0]!r} and {key!r} are the same file")
                    return PartialFile(path, like=like)
        raise OSError(errno.ENOENT, "the store's folder has been removed")

    def modes_above(self, key: str) -> list[int]:
        """The modes for a copy's new folders: as in `cp -r`, those of the folders above `key`."""
        modes = []

        def note(folder: int, _: str) -> None:
            status = os.fstat(folder)
            is_ours = status.st_gid == os.getegid()  # else our group gets only what all others do
            modes.append(status.st_mode & 0o77 if is_ours else (status.st_mode & 0o7) * 0o11)

        with _absent_as_no_key(key), self._walk(key.split("/"), key, note):
            return modes[1:]

    def publish(self, partial: PartialFile, key: str, exclusive: bool, modes: list[int]) -> None:
        """Put a partial file into place. `sync_folders` must follow."""
        *folders, name = key.split("/")
        reached: list[str] = []
        modes = [0o77] * len(folders) + modes

        def make(parent: int, folder: str) -> None:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700 | modes[len(reached) - len(folders)], dir_fd=parent)
            reached.append(folder)

        with self._reshaping:
            try:
                with self._walk(folders, key, make) as folder:
                    if os.path.isdir(path := path_of(folder, name)):  # an empty one is no key
                        if os.path.islink(path) or not _sweep(path):
                            raise IsADirectoryError
                        os.rmdir(path)
                    partial.publish(path, exclusive=exclusive)
            except BaseException as error:
                with suppress(OSError, BadKey):
                    while reached and self._remove_if_empty(reached, key):
                        reached.pop()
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
                self._sync(path := path_of(innermost) + "/.." * height)
                if os.path.samestat(os.stat(path), root):  # early, by a symbolic link
                    break

    def _sync(self, folder: str) -> None:
        try:
            fd = os.open(folder, os.O_RDONLY)
        except PermissionError:  # it may be changed but not listed, and the change has been made
            if _syncfs(self._root):
                raise OSError(errno.EIO, "the disk could not be synced") from None
            return
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
