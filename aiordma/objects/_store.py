"""What the service needs of a store, and the rules for keys that all stores share."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

import msgspec

import aiordma

from ._errors import BadKey, RangeError
from ._mover import Mover

PARTIAL = ".aiordma-partial-"  # begins the name of a file that is still being written
_MAX_KEY, _MAX_PART, _MAX_DEPTH = 1024, 255, 64


class ObjectInfo(msgspec.Struct, frozen=True):
    """An object's key, its size in bytes, and when it was stored, in seconds since the epoch.

    Attributes:
        version: Text that changes with each put. None for a folder.
    """

    key: str
    size: int
    modified: float
    version: str | None = None


class Page(NamedTuple):
    """Part of a scan, in order. If there may be more, the next is asked for after `resume`."""

    infos: list[ObjectInfo]
    resume: str | None


Picker = Callable[[ObjectInfo], tuple[int, int]]  # gives an offset and a length


class OpenObject(Protocol):
    """An object as it was when opened, whatever is put or deleted since."""

    info: ObjectInfo

    async def send(self, mover: Mover, offset: int, remote: aiordma.RemoteBuffer) -> None:
        """Fill `remote` with the bytes from `offset` on."""


class Upload(Protocol):
    """Nothing of it is seen until `commit`."""

    async def append(self, mover: Mover, remote: aiordma.RemoteBuffer) -> None: ...
    async def copy(self, source: Any) -> None:
        """Take all of an open object of the same store."""

    async def commit(self, *, exclusive: bool = False) -> None: ...


class Store(Protocol):
    def open(self, key: str) -> AbstractAsyncContextManager[OpenObject]: ...
    def create(self, key: str) -> AbstractAsyncContextManager[Upload]: ...
    async def peek(self, key: str, pick: Picker) -> bytes | bytearray:
        """A short range, which `pick` chooses once it has the object's info."""

    def peek_at_once(self, key: str, pick: Picker) -> bytes | bytearray | None:
        """As `peek`, or None if that would have to wait."""

    async def scan(self, prefix: str, after: str, recursive: bool) -> Page: ...
    async def stat(self, key: str) -> ObjectInfo: ...
    async def delete(self, key: str) -> None: ...


def flaw_of(key: str) -> str | None:
    try:
        parts = key.encode().split(b"/")
    except UnicodeEncodeError:
        return "it is not valid Unicode"
    if sum(map(len, parts)) + len(parts) - 1 > _MAX_KEY or max(map(len, parts)) > _MAX_PART:
        return f"it may have {_MAX_KEY} bytes, and {_MAX_PART} between slashes"
    if len(parts) > _MAX_DEPTH:
        return f"it may have {_MAX_DEPTH} parts"
    if {b"", b".", b".."} & set(parts):
        return "it must be a relative path with no empty part, no '.' and no '..'"
    if "\0" in key:
        return "it holds a NUL"
    if any(part.startswith(PARTIAL.encode()) for part in parts):
        return f"names that begin with {PARTIAL!r} are reserved"
    return None


def checked_key(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is a string, not {type(key).__name__}")
    if flaw := flaw_of(key):
        raise BadKey(f"{key[:200]!r} cannot be a key: {flaw}")
    return key


def length_of_range(info: ObjectInfo, offset: int, length: int | None) -> int:
    end = max(info.size, offset) if length is None else offset + length
    if not 0 <= offset <= end <= info.size:
        asked = f"offset {offset}" if length is None else f"the range {offset} to {end}"
        raise RangeError(f"{asked} goes past the end of {info.key!r}, which has {info.size} bytes")
    return end - offset
