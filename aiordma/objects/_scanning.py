"""Listing a `Folder` in order, a page at a time. It blocks."""

import bisect
import errno
import heapq
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from .._base.partial_file import PARTIAL, remove_if_abandoned
from ._errors import BadKey, NoSuchKey
from ._fd_budget import is_shortage
from ._folder import Folder, info_of, path_of
from ._store import Entry, ObjectInfo, flaw_of, page_of
from ._wire import NO_OBJECT, Failure, Page, Scan

KEEP_SECONDS = 30.0  # for a listing that no scan has come back to
_CIRCLE = "it is a link to a folder that holds it"
_RUN = 8192  # names that are sorted at once, which holds the GIL
_LITTER_SECONDS = 3600  # by then a partial file's writer has surely taken its lock


class _Listing:
    """The names in a folder that begin with `start`, in sorted runs. A folder's ends in a slash.

    A link that `leads_back` is no folder, or whoever walks from folder to folder would never end.
    """

    def __init__(self, fd: int, start: str, leads_back: Callable[[str], bool]) -> None:
        self._leads_back = leads_back
        self.made = self.used = time.monotonic_ns()
        status = os.fstat(fd)
        self.identity = status.st_dev, status.st_ino
        self.unusual: set[str] = set()  # links, pipes and the like
        self._runs: list[list[str]] = []
        with os.scandir(fd) as entries:
            names = self._names(fd, (each for each in entries if each.name.startswith(start)))
            while run := sorted(itertools.islice(names, _RUN)):
                self._runs.append(run)

    def _names(self, fd: int, entries: Iterator[os.DirEntry[str]]) -> Iterator[str]:
        for entry in entries:
            if entry.name.startswith(PARTIAL):
                with suppress(OSError):
                    if entry.stat(follow_symlinks=False).st_mtime < time.time() - _LITTER_SECONDS:
                        remove_if_abandoned(path_of(fd, entry.name))
            elif entry.is_file(follow_symlinks=False):
                yield entry.name
            elif entry.is_dir(follow_symlinks=False):
                # Most disks have this one, which is root's alone and holds nothing of the user's.
                if entry.name != "lost+found" or os.access(path_of(fd, entry.name), os.R_OK):
                    yield entry.name + "/"
            else:
                is_folder = os.path.isdir(path_of(fd, name := entry.name))
                self.unusual.add(name := name + "/" * (is_folder and not self._leads_back(name)))
                yield name

    def names_from(self, first: str) -> Iterator[str]:
        self.used = time.monotonic_ns()
        rests = ((run, range(bisect.bisect_left(run, first), len(run))) for run in self._runs)
        return heapq.merge(*(map(run.__getitem__, rest) for run, rest in rests))


class Scanner:
    """Keeps the listings of the folders in which a page ended, so that each is read only once.

    Scans share them. One serves any scan that began before it was made.
    """

    def __init__(self, folder: Folder) -> None:
        self.listings: dict[str, _Listing] = {}  # by what their keys begin with
        self._folder = folder

    def page(self, scan: Scan) -> Page:
        scan.began = scan.began or time.monotonic_ns()
        base = scan.key[: scan.key.rfind("/") + 1]
        if base and flaw_of(base[:-1]):
            return Page([], None, None)
        with closing(_Walk(self._folder, self.listings, scan)) as walk:
            return page_of(scan, walk.entries_in(base, ()))

    def forget_unused(self) -> None:
        for prefix, listing in self.listings.copy().items():
            if time.monotonic_ns() - listing.used > KEEP_SECONDS * 1e9:
                self.listings.pop(prefix, None)


class _Walk:
    """One page's way through the tree. Only the folder that it last used is open."""

    def __init__(self, folder: Folder, listings: dict[str, _Listing], scan: Scan) -> None:
        self._folder, self._listings, self._scan = folder, listings, scan
        self._open: tuple[str, int] | None = None

    def _fd_of(self, base: str) -> int:
        if self._open is None or self._open[0] != base:
            self.close()
            self._open = base, self._folder.open_folder(base[:-1])
        return self._open[1]

    def close(self) -> None:
        opened, self._open = self._open, None
        if opened is not None:
            os.close(opened[1])

    def entries_in(self, base: str, above: tuple[object, ...]) -> Iterator[Entry]:
        def leads_back(name: str) -> bool:
            return self._folder.leads_back(base + name)

        scan, prefix = self._scan, max(base, self._scan.key)
        try:
            listing = self._listings.get(prefix)
            if listing is None or listing.made < (scan.began or 0):
                listing = _Listing(self._fd_of(base), prefix[len(base) :], leads_back)
            if listing.identity in above:
                raise OSError(errno.ELOOP, _CIRCLE)
        except (OSError, BadKey, NoSuchKey) as error:
            yield from self._left_out(base, error)
            return
        self._listings[prefix] = listing
        rest = scan.after[len(base) :] if scan.after.startswith(base) else ""
        for name in listing.names_from(rest[: rest.find("/") + 1 or None]):
            try:
                if (key := base + name) == scan.after:
                    continue
                if flaw := flaw_of(key.removesuffix("/")):
                    raise OSError(errno.EINVAL, f"it cannot be a key: {flaw}")
                if scan.recursive and name.endswith("/"):
                    yield from self.entries_in(key, (*above, listing.identity))
                elif name in listing.unusual:
                    yield from self._unusual(base, name)
                elif name.endswith("/"):
                    yield ObjectInfo(key, 0, self._status(base, name).st_mtime)
                else:
                    yield key if scan.keys_only else info_of(key, self._status(base, name))
            except (OSError, BadKey, NoSuchKey) as error:
                yield from self._left_out(key, error)
        self._listings.pop(prefix, None)

    def _status(self, base: str, name: str) -> os.stat_result:
        return os.lstat(name.removesuffix("/"), dir_fd=self._fd_of(base))

    def _unusual(self, base: str, name: str) -> Iterator[Entry]:
        """Without `recursive`, a strict scan shows a link wherever it leads."""
        key, own, scan = base + name, self._status(base, name), self._scan
        try:
            info = info_of(key, self._folder.stat(key.removesuffix("/")))
            yield key if scan.keys_only else info
        except (NoSuchKey, BadKey, PermissionError) as error:
            if scan.recursive and self._folder.leads_back(key):
                raise OSError(errno.ELOOP, _CIRCLE) from None
            if scan.recursive:
                nothing = OSError(errno.EINVAL, "it is no file or folder, nor a link to one")
                raise (nothing if isinstance(error, NoSuchKey) else error) from None
            is_folder_inside = name.endswith("/") and isinstance(error, NoSuchKey)
            if is_folder_inside or (scan.strict and stat.S_ISLNK(own.st_mode)):
                yield ObjectInfo(key, 0, own.st_mtime)

    def _left_out(self, key: str, error: Exception) -> Iterator[Failure]:
        """Nothing, if it has been deleted meanwhile."""
        if isinstance(error, BadKey):
            error = OSError(errno.EXDEV, "a symbolic link leads out of the store's folder")
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            if is_shortage(error):
                raise error
            if self._scan.strict or error.errno not in NO_OBJECT:
                text = f"{key[:200]!r} is left out: {error.strerror}"
                yield Failure("store", text, error.errno or errno.EIO)
