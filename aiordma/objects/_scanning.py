"""One page of a scan of a `Folder`. It blocks."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from ._errors import BadKey, NoSuchKey
from ._folder import Folder, info_of
from ._paging import PAGE, first_sorted
from ._store import ObjectInfo, Page, flaw_of

_PAST_EVERY_NAME = "\U0010ffff" * 64  # a name has 255 bytes at most


def scan(folder: Folder, prefix: str, after: str, recursive: bool) -> Page:
    """Links to folders are not entered, unless `prefix` itself leads through them."""
    found: list[ObjectInfo] = []

    def is_wanted(key: str) -> bool:
        holds_after = recursive and key.endswith("/") and after.startswith(key)
        return key.startswith(prefix) and (key > after or holds_after)

    def walk(base: str) -> str | None:
        """Returns the key to go on after, if the page ends in this folder."""
        described, last = _first_in(folder, base, is_wanted)
        for key, info in described.items():
            if recursive and key.endswith("/"):
                if len(found) >= PAGE:
                    return key
                if (resume := walk(key)) is not None:
                    return resume
            elif info is not None:
                found.append(info)
        return last + _PAST_EVERY_NAME if last and last.endswith("/") else last

    return Page(found, walk(prefix[: prefix.rfind("/") + 1]))


def _first_in(
    folder: Folder, base: str, is_wanted: Callable[[str], bool]
) -> tuple[dict[str, ObjectInfo | None], str | None]:
    """A page of the keys in one folder, and the last one that was looked at if there are more.

    What is neither a file nor a folder has no description.
    """
    described: dict[str, ObjectInfo | None] = {}
    links, last = [], None
    with suppress(NoSuchKey, BadKey, PermissionError), folder.opened_folder(base) as fd:
        with os.scandir(fd) as entries:
            names = (each.name + "/" * each.is_dir(follow_symlinks=False) for each in entries)
            keys, is_all = first_sorted(filter(is_wanted, (base + name for name in names)))
        last = None if is_all else keys[-1]
        for key in (key for key in keys if not flaw_of(key.removesuffix("/"))):
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(key[len(base) :], dir_fd=fd, follow_symlinks=False)
                if key.endswith("/"):
                    described[key] = ObjectInfo(key, 0, status.st_mtime)
                else:
                    described[key] = info_of(key, status) if stat.S_ISREG(status.st_mode) else None
                    links += [key] if stat.S_ISLNK(status.st_mode) else []
    for key in links:  # only now, since each needs file descriptors of its own
        with suppress(NoSuchKey, BadKey, PermissionError):
            described[key] = info_of(key, folder.stat(key))
    return described, last
