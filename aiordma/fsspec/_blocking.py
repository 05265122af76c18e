"""The blocking twins of the file system's async calls."""

import asyncio
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.exceptions import FSTimeoutError

from .._base.log import log
from ..sync._thread import loop_thread
from ._paths import listed
from ._servers import blocking
from ._write_file import is_leaving_by_exception


def _twin(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(AbstractFileSystem, name))
    def twin(self: Any, *arguments: Any, timeout: float | None = None, **options: Any) -> Any:
        call = functools.partial(getattr(self, "_" + name), *arguments, **options)
        try:
            return blocking(call, timeout=timeout or None)
        except TimeoutError as error:
            if not timeout:
                raise
            raise FSTimeoutError(*error.args) from None

    return twin


def _callers() -> tuple[set[str], FrameType]:
    """The modules of fsspec through which a call has come, and the frame that called into them."""
    modules, frame = set(), sys._getframe(2)
    while (name := frame.f_globals.get("__name__", "")).startswith("fsspec.") and frame.f_back:
        modules.add(name)
        frame = frame.f_back
    return modules, frame


# A mapper passes its keys as patterns, and `fsspec.get_mapper` lets no other class be used.
_MAPPER = "fsspec.mapping"
# `simplecache::` and its kin upload a file on closing it, however its `with` has ended.
_CACHE = "fsspec.implementations.cached"

_cat, _expand_path, _put, _rm = map(_twin, ("cat", "expand_path", "put", "rm"))


class BlockingCalls(AsyncFileSystem):
    """With the twins that fsspec makes, a call goes on after Ctrl-C, even if it removes files."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Where the blocking calls run. Unlike fsspec's own, it works after a fork."""
        return loop_thread().loop

    cat_file, pipe, pipe_file = map(_twin, ("cat_file", "pipe", "pipe_file"))
    info, exists, isdir, isfile = map(_twin, ("info", "exists", "isdir", "isfile"))
    ls, find, glob, du = map(_twin, ("ls", "find", "glob", "du"))
    get, get_file, put_file = map(_twin, ("get", "get_file", "put_file"))
    copy, cp_file, mv, rm_file = map(_twin, ("copy", "cp_file", "mv", "rm_file"))

    def walk(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        steps = self._walk(*arguments, **options)
        while step := blocking(anext, steps, None):
            yield step

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        options.setdefault("assume_literal", _MAPPER in _callers()[0])
        return _cat(self, path, recursive, on_error, **options)

    def expand_path(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("assume_literal", _MAPPER in _callers()[0])  # through a cache
        return _expand_path(self, *arguments, **options)

    def put(self, lpath: Any, *arguments: Any, **options: Any) -> None:
        modules, caller = _callers()
        if _CACHE in modules and is_leaving_by_exception(caller):
            for unfinished in listed(lpath):  # or the cache would serve it
                with suppress(FileNotFoundError):
                    os.remove(unfinished)
        else:
            _put(self, lpath, *arguments, **options)

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> Any:
        if _MAPPER not in _callers()[0]:
            return _rm(self, path, recursive, maxdepth, **options)
        try:
            names = [place.full_name for place in self.paths.places(path)]
            return _rm(self, names, recursive, assume_literal=True)
        except OSError as error:
            if not isinstance(error, FileNotFoundError | IsADirectoryError):
                # The mapper will swallow it, or say that there is no such key.
                log("error", "a mapper could not remove its keys", why=str(error))
            raise
