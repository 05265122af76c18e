"""Open files as `io` objects. Their calls run on the loop thread, so Ctrl-C cancels them."""

import io
import os
import warnings
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import aiordma

from ..sync._call import Call
from ..sync._future import submit
from ..sync._thread import loop_thread
from ._open import Reading, Writing, flat

T = TypeVar("T")

_READ_AHEAD = 128 << 10


def blocking(call: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    return Call(loop_thread(), partial(call, *arguments)).result


class _Unbuffered(io.RawIOBase):
    mode = "rb"

    def __init__(self, reading: Reading) -> None:
        self.name = reading.path
        self._reading = reading

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._reading.seek(offset, whence)

    def readinto(self, into: Any) -> int:
        return blocking(self._reading.readinto, into)

    def readall(self) -> bytes:
        return blocking(self._reading.read)


class ReadFile(io.BufferedReader):
    """One version of an object. A long `readinto` goes straight into the caller's memory."""

    def __init__(self, fs: Any, details: dict[str, Any], block_size: int | None = None) -> None:
        super().__init__(_Unbuffered(Reading(fs.servers, details)), block_size or _READ_AHEAD)
        self.fs, self.details, self.blocksize = fs, details, block_size or _READ_AHEAD
        self.path, self.size = details["name"], details["size"]

    def info(self) -> dict[str, Any]:
        return self.details

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _reopen, (self.fs, self.details, self.blocksize, self.tell())


def _reopen(fs: Any, details: dict[str, Any], block_size: int, position: int) -> ReadFile:
    (file := ReadFile(fs, details, block_size)).seek(position)
    return file


class WriteFile(io.BufferedIOBase):
    """An object that shows once it is closed. Leaving `with` by an exception stores nothing."""

    mode = "wb"

    def __init__(self, writing: Writing, *, autocommit: bool) -> None:
        self.path = self.name = writing.path
        self.autocommit = autocommit  # or else a transaction calls `commit`
        self._writing = writing
        self._process = os.getpid()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._writing.tell()

    def write(self, data: Any) -> int:
        if self.closed or os.getpid() != self._process:
            raise ValueError("the file is closed, or belongs to the parent process")
        if self._writing.collect(view := flat(data)):
            return len(view)
        return blocking(self._writing.write, view)

    def commit(self) -> None:
        blocking(self._writing.close)

    def discard(self) -> None:
        self.autocommit = False
        blocking(self._writing.discard)

    def close(self) -> None:
        try:
            if self.autocommit and not self.closed and os.getpid() == self._process:
                self.commit()
        finally:
            super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and os.getpid() == self._process:
            self.discard()
        self.close()

    def __del__(self) -> None:
        """A file that was dropped unclosed may be incomplete, so it is not stored."""
        if self.autocommit and not self.closed and os.getpid() == self._process:
            self.autocommit = False
            warnings.warn(f"{self.path} was not closed, so it is not stored", stacklevel=1)
            with suppress(aiordma.Error):
                submit(self._writing.discard)
