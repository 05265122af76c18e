"""`DirectoryStore`: the asynchronous side of a `Folder`."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing
from functools import partial

from anyio.to_thread import run_sync

import aiordma

from ._errors import ChangedError
from ._fd_budget import held_open, run_job
from ._folder import Folder, info_of
from ._mover import Mover
from ._scanning import scan
from ._store import ObjectInfo, Page, Picker

_COPY_STEP = 64 << 20


class _File:
    """An object open for reading. A `put` renames another file into place, so this one is kept."""

    def __init__(self, key: str, fd: int, status: os.stat_result) -> None:
        self.fd = fd
        self.info = info_of(key, status)
        self._contents = status.st_size, status.st_mtime_ns

    @classmethod
    def open(cls, folder: Folder, key: str) -> "_File":
        return cls(key, fd := folder.open(key), os.fstat(fd))

    def require_unchanged(self, *, was_whole: bool) -> None:
        status = os.fstat(self.fd)
        if not was_whole or (status.st_size, status.st_mtime_ns) != self._contents:
            raise ChangedError(errno.ESTALE, "another program changed the file while it was read")

    def peek(self, pick: Picker) -> bytearray:
        offset, length = pick(self.info)
        self._fill(offset, memoryview(data := bytearray(length)), 0)
        return data

    async def send(self, mover: Mover, offset: int, remote: aiordma.RemoteBuffer) -> None:
        await mover.write_from_disk(remote, partial(self._fill, offset))

    def _fill(self, offset: int, buffer: memoryview, position: int) -> None:
        filled = 0
        while filled < len(buffer):
            if not (count := os.preadv(self.fd, [buffer[filled:]], offset + position + filled)):
                break
            filled += count
        self.require_unchanged(was_whole=filled == len(buffer))

    def close(self) -> None:
        os.close(self.fd)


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

    async def copy(self, source: _File) -> None:
        while left := min(source.info.size - self._size, _COPY_STEP):
            count = await run_sync(os.sendfile, self._fd, source.fd, self._size, left)
            source.require_unchanged(was_whole=count > 0)
            self._size += count

    def _seal(self) -> None:
        # The kernel's own time stamp moves only once a tick, and an inode's number is reused at
        # once. So two puts could otherwise have the same version.
        os.utime(self._fd, ns=(now := time.time_ns(), now))
        os.fsync(self._fd)

    async def commit(self, *, exclusive: bool = False) -> None:
        await run_sync(self._seal)
        publish = partial(self._folder.publish, self._name, self._key, exclusive=exclusive)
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
        self._can_ask_the_cache = True

    def open(self, key: str) -> AbstractAsyncContextManager[_File]:
        return held_open(partial(_File.open, self._folder, key), _File.close)

    def create(self, key: str) -> AbstractAsyncContextManager[_Upload]:
        return held_open(partial(_Upload, self._folder, key), _Upload.close)

    async def stat(self, key: str) -> ObjectInfo:
        return info_of(key, await run_job(partial(self._folder.stat, key)))

    async def peek(self, key: str, pick: Picker) -> bytearray:
        def job() -> bytearray:
            with closing(_File.open(self._folder, key)) as file:
                return file.peek(pick)

        return await run_job(job)

    def peek_at_once(self, key: str, pick: Picker) -> bytearray | None:
        """A thread takes longer to wake than a short file does to copy from the kernel's cache."""
        if not self._can_ask_the_cache or (opened := self._folder.open_cached(key)) is None:
            return None
        file = _File(key, *opened)
        try:
            offset, length = pick(file.info)
            if os.preadv(file.fd, [data := bytearray(length)], offset, os.RWF_NOWAIT) < length:
                return None
            file.require_unchanged(was_whole=True)
            return data
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:  # as over a network, where opening waits too
                self._can_ask_the_cache = False
            return None
        finally:
            file.close()

    async def scan(self, prefix: str, after: str, recursive: bool) -> Page:
        return await run_job(partial(scan, self._folder, prefix, after, recursive))

    async def delete(self, key: str) -> None:
        await _change(partial(self._folder.unlink, key), partial(self._folder.prune, key))
