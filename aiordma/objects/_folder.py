"""A tree of files that no key can reach out of. Every call blocks.

A key is followed one name at a time, with O_PATH, which touches nothing. After each step the kernel
is asked where the descriptor really is, so a link that is swapped meanwhile changes nothing.
"""

import errno
import fcntl
import os
import secrets
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ._errors import BadKey, NoSuchKey
from ._store import PARTIAL, flaw_of

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def _path_of(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


@contextmanager
def _opened(name: str, flags: int, parent: int | None = None) -> Iterator[int]:
    fd = os.open(name, flags, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)


def _sync(folder: int) -> None:
    with _opened(".", os.O_RDONLY, folder) as fd:
        os.fsync(fd)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._root)
        self._reshaping = threading.Lock()  # a delete must not prune what a put has just made

    def _step(self, stack: ExitStack, parent: int, name: str, key: str) -> int:
        fd = stack.enter_context(_opened(name, os.O_PATH, parent))
        inside = os.readlink(_path_of(self._root)).rstrip("/") + "/"
        if not (os.readlink(_path_of(fd)) + "/").startswith(inside):
            raise BadKey(f"{key!r} leads out of the folder, by a symbolic link")
        return fd

    @contextmanager
    def _way_to(
        self, key: str, is_wanted: Callable[[int], bool] = stat.S_ISREG
    ) -> Iterator[list[int]]:
        """The root, each folder on the way, and the object's file."""
        with ExitStack() as stack:
            way = [self._root]
            try:
                for name in key.split("/") if key else ():
                    way.append(self._step(stack, way[-1], name, key))
            except OSError as error:
                if error.errno in _ABSENT:
                    raise NoSuchKey(key) from None
                raise
            if not is_wanted(os.fstat(way[-1]).st_mode):
                raise NoSuchKey(key)
            yield way

    def open(self, key: str) -> int:
        with self._way_to(key) as way:
            return os.open(_path_of(way[-1]), os.O_RDONLY)

    def stat(self, key: str) -> os.stat_result:
        with self._way_to(key) as way:
            return os.fstat(way[-1])

    def keys(self, prefix: str) -> list[str]:
        """Links to folders are not entered, unless `prefix` itself leads through them."""
        found, folders = [], [prefix[: prefix.rfind("/") + 1]]
        while folders:
            base = folders.pop()
            for name, is_folder, is_file in self._entries(base):
                key = base + name
                if not key.startswith(prefix) or flaw_of(key):
                    continue
                if is_folder:
                    folders.append(key + "/")
                elif is_file or self._holds(key):
                    found.append(key)
        return sorted(found)

    def _entries(self, base: str) -> list[tuple[str, bool, bool]]:
        if base and flaw_of(base[:-1]):
            return []
        with (
            suppress(NoSuchKey, BadKey, PermissionError),
            self._way_to(base[:-1], stat.S_ISDIR) as way,
            _opened(".", os.O_RDONLY, way[-1]) as fd,
            os.scandir(fd) as entries,
        ):
            plain = {"follow_symlinks": False}
            return [(each.name, each.is_dir(**plain), each.is_file(**plain)) for each in entries]
        return []

    def _holds(self, key: str) -> bool:
        with suppress(NoSuchKey, BadKey, PermissionError), self._way_to(key):
            return True
        return False

    def delete(self, key: str) -> None:
        """Folders that it leaves empty go too, so that their names can be keys again."""
        with self._reshaping, self._way_to(key) as way:
            steps = list(zip(way, key.split("/"), strict=False))
            changed, name = steps.pop()
            os.unlink(name, dir_fd=changed)
            _sync(_prune(steps, changed))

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

    def publish(self, partial: str, key: str) -> None:
        *folders, name = key.split("/")
        with ExitStack() as stack:
            way = [self._root]
            try:
                with self._reshaping:
                    try:
                        for folder in folders:
                            with suppress(FileExistsError):
                                os.mkdir(folder, dir_fd=way[-1])
                            way.append(self._step(stack, way[-1], folder, key))
                        with suppress(OSError):
                            os.rmdir(name, dir_fd=way[-1])  # an empty folder is no key
                        os.rename(partial, name, src_dir_fd=self._root, dst_dir_fd=way[-1])
                    except BaseException:
                        _prune(list(zip(way, folders, strict=False)), way[-1])
                        raise
            except (NotADirectoryError, IsADirectoryError):
                raise BadKey(
                    f"{key!r} clashes with another key: a name cannot be both a file and a folder"
                ) from None
            for fd in reversed(way):
                _sync(fd)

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


def _prune(steps: list[tuple[int, str]], innermost: int) -> int:
    """Remove empty folders, from the inside out. Returns the innermost that is left."""
    with suppress(OSError):
        for parent, name in reversed(steps):
            os.rmdir(name, dir_fd=parent)
            innermost = parent
    return innermost
