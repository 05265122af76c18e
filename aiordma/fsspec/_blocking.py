"""The blocking twins of the file system's async calls."""

import asyncio
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.exceptions import FSTimeoutError

from .._base.log import log
from ..sync._thread import loop_thread
from ._servers import blocking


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


def _is_called_by_a_mapper() -> bool:
    """A mapper passes its keys as patterns, and `fsspec.get_mapper` lets no other class be used."""
    return sys._getframe(2).f_globals.get("__name__") == "fsspec.mapping"


_cat, _rm = _twin("cat"), _twin("rm")


class BlockingCalls(AsyncFileSystem):
    """With the twins that fsspec makes, a call goes on after Ctrl-C, even if it removes files."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Where the blocking calls run. Unlike fsspec's own, it works after a fork."""
        return loop_thread().loop

    cat_file, pipe, pipe_file = map(_twin, ("cat_file", "pipe", "pipe_file"))
    info, exists, isdir, isfile = map(_twin, ("info", "exists", "isdir", "isfile"))
    ls, find, glob, du, expand_path = map(_twin, ("ls", "find", "glob", "du", "expand_path"))
    get, get_file, put, put_file = map(_twin, ("get", "get_file", "put", "put_file"))
    copy, cp_file, mv, rm_file = map(_twin, ("copy", "cp_file", "mv", "rm_file"))

    def walk(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        steps = self._walk(*arguments, **options)
        while step := blocking(anext, steps, None):
            yield step

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        options.setdefault("assume_literal", _is_called_by_a_mapper())
        return _cat(self, path, recursive, on_error, **options)

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> Any:
        if not _is_called_by_a_mapper():
            return _rm(self, path, recursive, maxdepth, **options)
        try:
            return _rm(self, [place.full_name for place in self.paths.places(path)], recursive)
        except OSError as error:
            if not isinstance(error, FileNotFoundError | IsADirectoryError):
                # The mapper will swallow it, or say that there is no such key.
                log("error", "a mapper could not remove its keys", why=str(error))
            raise
