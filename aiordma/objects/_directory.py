"""`DirectoryStore`: the asynchronous side of a `Folder`."""

import errno
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from anyio.to_thread import run_sync

import aiordma

from ._errors import StoreError
from ._fd_budget import held_open, run_job
from ._folder import Folder
from ._mover import Mover
from ._store import ObjectInfo


class _File:
    """An object open for reading. A `put` renames another file into place, so this one is kept."""

    def __init__(self, folder: Folder, key: str) -> None:
        self._fd = folder.open(key)
        self._version = self._current_version()
        self.size = self._version[0]

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns

    async def send(self, mover: Mover, offset: int, remote: aiordma.RemoteBuffer) -> None:
        await mover.write_from_disk(remote, partial(self._fill, offset))

    def _fill(self, offset: int, buffer: memoryview, position: int) -> None:
        filled = 0
        while filled < len(buffer):
            if not (count := os.preadv(self._fd, [buffer[filled:]], offset + position + filled)):
                break
            filled += count
        if filled < len(buffer) or self._current_version() != self._version:
            raise StoreError(errno.ESTALE, "another program changed the file while it was read")

    def close(self) -> None:
        os.close(self._fd)


class _Upload:
    """An object being written, to a partial file that `commit` renames into place."""

    def __init__(self, folder: Folder, key: str) -> None:
        self._folder = folder
        self._key = key
        self._fd, self._name = folder.begin_partial(key)
        self._size = 0

    async def append(self, mover: Mover, remote: aiordma.RemoteBuffer) -> None:
        await mover.read_to_disk(remote, partial(self._drain, self._size))
        self._size += len(remote)

    def _drain(self, offset: int, buffer: memoryview, position: int) -> None:
        written = 0
        while written < len(buffer):
            written += os.pwrite(self._fd, buffer[written:], offset + position + written)

    async def commit(self) -> None:
        await run_sync(os.fsync, self._fd)
        publish = partial(self._folder.publish, self._name, self._key)
        await _change(publish, partial(self._folder.sync_folders, self._key))

    def close(self) -> None:
        try:
            self._folder.discard(self._name)
        finally:
            os.close(self._fd)


async def _change(change: Callable[[], None], finish: Callable[[], None]) -> None:
    """Run both as one job. If it runs again for want of an fd, `change` is not repeated."""
    steps = [change, finish]

    def job() -> None:
        while steps:
            steps[0]()
            del steps[0]

    await run_job(job)


class DirectoryStore:
    """Objects as plain files under `path`, with each key as the file's relative path.

    Files that are there already are served. A symbolic link is followed only within the folder.
    Making the store removes what a killed server had half written.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Folder(path)
        self._folder.sweep()

    def open(self, key: str) -> AbstractAsyncContextManager[_File]:
        return held_open(partial(_File, self._folder, key), _File.close)

    def create(self, key: str) -> AbstractAsyncContextManager[_Upload]:
        return held_open(partial(_Upload, self._folder, key), _Upload.close)

    async def stat(self, key: str) -> ObjectInfo:
        status = await run_job(partial(self._folder.stat, key))
        return ObjectInfo(key, status.st_size, status.st_mtime)

    async def keys(self, prefix: str) -> list[str]:
        return await run_job(partial(self._folder.keys, prefix))

    async def delete(self, key: str) -> None:
        await _change(partial(self._folder.unlink, key), partial(self._folder.prune, key))
