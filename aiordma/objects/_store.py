"""What the service needs of a store, and the rules for keys that all stores share."""

import time
from collections.abc import Awaitable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import aiordma

from .._base.partial_file import PARTIAL as PARTIAL
from ._errors import BadKey, RangeError, changed_error
from ._fd_budget import Client
from ._mover import Mover
from ._wire import Failure, Get, Got, Page, Put, Scan, graver
from ._wire import ObjectInfo as ObjectInfo  # older pickles name this module

_MAX_KEY, _MAX_PART, _MAX_DEPTH = 1024, 255, 64
_INFO_BYTES = 80  # the most that an encoded `ObjectInfo` has beside its key

Entry = str | ObjectInfo | Failure  # a key, a key with its details, or what cannot be listed


class OpenObject(Protocol):
    """An object as it was when opened, whatever is put or deleted since."""

    size: int

    @property
    def version(self) -> str | None: ...

    async def send(self, mover: Mover, offset: int, remote: aiordma.RemoteBuffer) -> None:
        """Fill `remote` with the bytes from `offset` on."""

    async def peek(self, get: Get) -> Got:
        """Answer a get that has no `remote`."""


class Upload(Protocol):
    """Nothing of it is seen until `commit`."""

    async def append(self, mover: Mover, put: Put) -> None: ...
    async def commit(self, put: Put) -> None: ...


class Store(Protocol):
    def open(self, key: str, client: Client) -> AbstractAsyncContextManager[OpenObject]: ...
    def create(self, key: str, client: Client) -> AbstractAsyncContextManager[Upload]: ...
    def copy(self, source: str, key: str) -> AbstractAsyncContextManager[Upload]: ...
    def peek(self, get: Get) -> Awaitable[Got]: ...
    async def scan(self, scan: Scan) -> Page: ...
    async def stat(self, key: str) -> ObjectInfo: ...
    async def delete(self, key: str) -> None: ...


def flaw_of(key: str) -> str | None:
    path, is_short = f"/{key}/", len(key) < 2 * _MAX_DEPTH and key.isascii()
    if is_short and "/." not in path and "//" not in path and "\0" not in path:
        return None  # the usual key needs no more than this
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


def length_of(get: Get, opened: OpenObject) -> int:
    """How many bytes of that object are asked for."""
    if get.version is not None and get.version != opened.version:
        raise changed_error()
    offset, length, size = get.offset, get.length, opened.size
    end = max(size, offset) if length is None else offset + length
    if not 0 <= offset <= end <= size:
        asked = f"offset {offset}" if length is None else f"the range {offset} to {end}"
        raise RangeError(f"{asked} goes past the end of {get.key!r}, which has {size} bytes")
    return end - offset


def page_of(scan: Scan, entries: Iterator[Entry]) -> Page:
    """As many of `entries` as fit, and at least one."""
    page, room = Page([], scan.began or time.monotonic_ns(), None), scan.room
    for entry in entries:
        if isinstance(entry, Failure):
            page.left_out = graver(page.left_out, entry)
            continue
        key, beside = (entry, 3) if isinstance(entry, str) else (entry.key, _INFO_BYTES)
        if (room := room - len(key.encode()) - beside) < 0 and page.entries:
            return page
        page.entries.append(entry)
    page.began = None
    return page
