"""The local side of `put` and `get`. Every call may block."""

import errno
import glob
import os
from pathlib import PurePosixPath
from typing import Any

from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import stringify_path

from .._base.partial_file import PARTIAL
from ..objects._trees import local_tree, make_folder
from ._listing import depth_below
from ._paths import check_distinct, listed


def sources(given: Any, *, recursive: bool, maxdepth: int | None) -> tuple[dict[str, bool], bool]:
    """Each path that `given` names, with whether it is a folder; and whether it is a pattern.

    Anything that would be left out is an error.
    """
    found, is_pattern = dict[str, bool](), False
    for path in map(absolute, listed(given)):
        is_pattern = glob.has_magic(path) and not os.path.lexists(path)
        depth = depth_below(recursive=recursive, maxdepth=maxdepth, is_pattern=is_pattern)
        for top in _matches(path, maxdepth) if is_pattern else [path]:
            os.stat(top)
            is_listed, found[top] = depth is None and top in found, os.path.isdir(top)
            if found[top] and depth != 0 and not is_listed:
                files, folders, left_out = local_tree(top, depth)
                if left_out:
                    raise left_out[0]
                found |= {os.path.join(top, name): False for name in files}
                found |= {os.path.join(top, name): True for name in folders}
    return dict(sorted(found.items())), is_pattern


def _matches(path: str, maxdepth: int | None) -> list[str]:
    folder = path
    while not os.path.isdir(folder := os.path.dirname(folder)):
        pass
    pattern = glob.escape(folder) + path[len(folder) :]
    if not (matches := LocalFileSystem().glob(pattern, maxdepth=maxdepth, on_error=_raise)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return [each for each in matches if not os.path.basename(each).startswith(PARTIAL)]


def _raise(error: OSError) -> None:
    raise error


def absolute(path: Any) -> str:
    if not isinstance(text := stringify_path(path), str):
        raise TypeError(f"a local path is a string, not {type(path).__name__}")
    if not text:  # as an unset variable gives
        raise FileNotFoundError(errno.ENOENT, "a local path is empty", text)
    if text.lower().startswith("aiordma://"):
        raise ValueError("a local path is wanted, and not a URL; between servers, use cp")
    return str(PurePosixPath(make_path_posix(text.removeprefix("file://"))))


def prepare(targets: list[str], *, sweep: bool) -> None:
    """Make the folders for these files, unless one of them cannot be written."""
    for folder in check_distinct(targets):
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), folder)
    for path in filter(os.path.isdir, targets):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    for folder in set(map(os.path.dirname, targets)):
        make_folder(folder) if sweep else os.makedirs(folder, exist_ok=True)
