"""One page of a scan of a `Folder`. It blocks."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from ._errors import BadKey, NoSuchKey
from ._folder import Folder, info_of
from ._paging import PAGE, first_sorted
from ._store import ObjectInfo, Page, flaw_of

_PAST_EVERY_NAME = "\U0010ffff" * 64  # a name has 255 bytes at most


def scan(folder: Folder, prefix: str, after: str, recursive: bool) -> Page:
    """Links to folders are not entered, unless `prefix` itself leads through them."""
    found: list[ObjectInfo] = []

    def wanted(base: str) -> Iterator[str]:
        for name, is_folder in folder.entries(base):
            key = base + name + "/" * is_folder
            holds_after = recursive and is_folder and after.startswith(key)
            if key.startswith(prefix) and (key > after or holds_after):
                yield key

    def walk(base: str) -> str | None:
        """Returns the key to go on after, if the page ends in this folder."""
        keys, is_all = first_sorted(wanted(base))
        for key, info in _described(folder, base, keys):
            if recursive and key.endswith("/"):
                if len(found) >= PAGE:
                    return key
                if (resume := walk(key)) is not None:
                    return resume
            elif info is not None:
                found.append(info)
        if is_all:
            return None
        return keys[-1] + _PAST_EVERY_NAME if keys[-1].endswith("/") else keys[-1]

    return Page(found, walk(prefix[: prefix.rfind("/") + 1]))


def _described(folder: Folder, base: str, keys: list[str]) -> list[tuple[str, ObjectInfo | None]]:
    """Each that is still there, with None for what is neither a file nor a folder."""
    described: dict[str, ObjectInfo | None] = {}
    links = []
    with suppress(NoSuchKey, BadKey, PermissionError), folder.opened_folder(base) as fd:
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
    return list(described.items())
