"""Moving many files between local folders and a store, in a fixed amount of memory.

fsspec and the commands share it.
"""

import errno
import itertools
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from io import BufferedReader
from typing import NamedTuple, TypeVar

from .._base.partial_file import PARTIAL, PartialFile, remove_if_abandoned
from .._loop import off_loop, run_all
from ._client import ObjectClient
from ._errors import TooShort

T = TypeVar("T")
Progress = Callable[[int], object]

AT_ONCE = 16
WINDOW = 2 << 20  # for each of those
_SHORT = 256 << 10  # a thread takes longer to wake than this takes to copy


async def for_each(
    items: Collection[T], step: Callable[[T], Awaitable[object]], at_once: int = AT_ONCE
) -> None:
    """The first error cancels the other steps."""

    async def work() -> None:
        for item in remaining:
            await step(item)

    remaining = iter(items)
    await (run_all(*[work] * min(at_once, len(items))) if len(items) > 1 else work())


def folders_of(paths: Iterable[str], below: str = "") -> set[str]:
    """Every folder on the way to `paths`, but for `below` and those that hold it."""
    folders: set[str] = set()
    for path in paths:
        while len(path := path.rpartition("/")[0]) > len(below) and path not in folders:
            folders.add(path)
    return folders


async def has_keys(client: ObjectClient, folder: str) -> bool:
    async for _ in client.scan(folder + "/", recursive=False, strict=True):
        return True
    return False


async def delete(client: ObjectClient, key: str) -> bool:
    """Remove an object or a link, and say whether it was there."""
    with suppress(KeyError):
        await client.delete(key)
        return True
    return False


async def unlinked_keys(client: ObjectClient, prefix: str, depth: int | None = None) -> list[str]:
    """Remove the links to folders under `prefix`, and list what is left to remove.

    A recursive scan would enter those links, and list files that belong elsewhere.
    """

    async def enter(folder: str) -> None:
        if folder != prefix:
            await delete(client, folder[:-1])
        async for info in client.scan(folder, recursive=False, strict=True):
            (inner if info.key.endswith("/") else keys).append(info.key)

    keys, inner = list[str](), [prefix]
    for _ in itertools.count() if depth is None else range(depth):
        folders, inner = inner, []
        if not folders:
            break
        await for_each(folders, enter)
    return keys


class LocalTree(NamedTuple):
    """Paths relative to a folder, and an error for each thing in it that cannot be stored."""

    files: list[str]
    folders: list[str]
    left_out: list[OSError]


def local_tree(top: str, depth: int | None = None) -> LocalTree:
    """A link to a file is followed, and so is one to a folder if that is inside `top`."""
    tree, inside = LocalTree([], [], []), os.path.join(os.path.realpath(top), "")
    # Each folder, with the real paths of those that lead to it.
    waiting: list[tuple[str, tuple[str, ...]]] = [("", (inside,))]

    def look_at(entry: os.DirEntry[str], name: str, way: tuple[str, ...]) -> None:
        if entry.is_file():
            if not os.access(entry.path, os.R_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), entry.path)
            return tree.files.append(name)
        if not stat.S_ISDIR(entry.stat().st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file", entry.path)
        if not (real := os.path.join(os.path.realpath(entry.path), "")).startswith(inside):
            raise OSError(errno.EXDEV, "it is a link to a folder outside", entry.path)
        if any(each.startswith(real) for each in way):
            raise OSError(errno.ELOOP, "it is a link to a folder that holds it", entry.path)
        tree.folders.append(name)
        if depth is None or len(way) < depth:
            waiting.append((name + "/", (*way, real)))

    while waiting:
        folder, way = waiting.pop()
        try:
            with os.scandir(os.path.join(top, folder)) as entries:
                for entry in (each for each in entries if not each.name.startswith(PARTIAL)):
                    try:
                        look_at(entry, folder + entry.name, way)
                    except OSError as error:
                        tree.left_out.append(error)
        except OSError as error:
            tree.left_out.append(error)
    return tree


def make_folder(path: str) -> None:
    """Also removes what a download that was killed has left there."""
    os.makedirs(path, exist_ok=True)
    with suppress(PermissionError), os.scandir(path) as entries:
        for entry in entries:
            remove_if_abandoned(entry.path)


async def upload(
    client: ObjectClient,
    key: str,
    file: BufferedReader,
    progress: Progress = int,
    *,
    exclusive: bool = False,
) -> None:
    """Store the rest of `file`."""

    async def chunks() -> AsyncIterator[bytes | memoryview]:
        if start:
            yield start
            progress(len(start))
        window = memoryview(bytearray(WINDOW))
        while count := await off_loop(partial(file.readinto, window), to_the_end=is_plain):
            yield window[:count]
            progress(count)

    status = os.fstat(file.fileno())
    is_plain = stat.S_ISREG(status.st_mode)  # or else a read may never end
    is_short = is_plain and status.st_size < _SHORT
    start = file.read(_SHORT) if is_short else b""
    if is_short and len(start) < _SHORT:  # a size can be wrong, as in /proc
        await client.put(key, start, exclusive=exclusive)
        progress(len(start))
    else:
        await client.put(key, chunks(), exclusive=exclusive)


async def download(
    client: ObjectClient, key: str, size: int, write: Callable[[memoryview], Awaitable[object]]
) -> None:
    """Give `write` one version of an object, which had `size` bytes when it was listed."""
    if size <= WINDOW:
        with suppress(TooShort):
            await write(await client.get(key, into=memoryview(bytearray(size))))
            return
    async with client.open(key) as reader:
        window = memoryview(bytearray(min(reader.size, WINDOW)))
        while count := await reader.readinto(window):
            await write(window[:count])


async def download_to(
    client: ObjectClient, key: str, size: int, path: str, progress: Progress = int
) -> None:
    """The file appears when it is complete. It is synced if a crash could else lose an old one."""

    async def write(data: memoryview) -> None:
        step = partial(file.write, data)
        progress(step() if len(data) <= _SHORT else await off_loop(step, to_the_end=True))

    with PartialFile(path) as unfinished, open(unfinished.fd, "wb", closefd=False) as file:
        await download(client, key, size, write)
        file.flush()
        if os.path.lexists(path):
            await off_loop(partial(os.fsync, unfinished.fd), to_the_end=True)
        unfinished.publish()
