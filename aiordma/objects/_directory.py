"""`DirectoryStore`: the asynchronous side of a `Folder`."""

import errno
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from functools import partial

import aiordma

from .._base.raw import blank_bytes
from .._loop import current_driver
from ._errors import ChangedError
from ._fd_budget import Client, held_open, run_job
from ._folder import Folder, info_of, version_of
from ._mover import Mover
from ._scanning import KEEP_SECONDS, Scanner
from ._store import ObjectInfo, length_of
from ._wire import Get, Got, Page, Put, Scan

_COPY_STEP = 64 << 20


class _File:
    """An object open for reading. A `put` renames another file into place, so this one is kept."""

    def __init__(self, key: str, fd: int, status: os.stat_result) -> None:
        self.key, self.fd, self.size = key, fd, status.st_size
        self._status = status

    @property
    def version(self) -> str:
        return version_of(self._status)

    @classmethod
    def open(cls, folder: Folder, key: str, stack: ExitStack) -> "_File":
        stack.callback(os.close, fd := folder.open(key))
        return cls(key, fd, os.fstat(fd))

    def require_unchanged(self, *, was_whole: bool) -> None:
        status = os.fstat(self.fd)
        if (
            not was_whole
            or status.st_size != self.size
            or status.st_mtime_ns != self._status.st_mtime_ns
        ):
            raise ChangedError(errno.ESTALE, "another program changed the file while it was read")

    async def peek(self, get: Get) -> Got:
        return await run_job(partial(self.read, get))

    def read(self, get: Get, flags: int = 0) -> Got:
        if (size := length_of(get, self)) > get.room:
            return Got(size)
        _, data = blank_bytes(size)
        self._fill(get.offset, data, 0, flags)  # all of it, or it raises
        return Got(size, data)

    async def send(self, mover: Mover, offset: int, remote: aiordma.RemoteBuffer) -> None:
        await mover.move(remote, fill=partial(self._fill, offset))

    def _fill(self, offset: int, buffer: memoryview, position: int, flags: int = 0) -> None:
        filled = 0
        while filled < len(buffer):
            start = offset + position + filled
            if not (count := os.preadv(self.fd, [buffer[filled:]], start, flags)):
                break
            filled += count
        self.require_unchanged(was_whole=filled == len(buffer))


class _Upload:
    """An object being written, to a partial file that `commit` puts into place."""

    def __init__(self, folder: Folder, key: str, source: _File | None, stack: ExitStack) -> None:
        self._folder, self._size = folder, 0
        self._modes = folder.modes_above(source.key) if source else []
        self._file = folder.begin_partial(key, (source.key, source.fd) if source else None)
        self._fd = stack.enter_context(self._file).fd

    async def append(self, mover: Mover, put: Put) -> None:
        if put.remote is not None:
            await mover.move(put.remote, drain=partial(self._drain, self._size))
        elif put.data:
            await run_job(partial(self._drain, self._size, put.data, 0))
        self._size += len(put.remote or put.data or b"")

    def _drain(self, offset: int, buffer: memoryview, position: int) -> None:
        written = 0
        while written < len(buffer):
            written += os.pwrite(self._fd, buffer[written:], offset + position + written)

    async def copy(self, source: _File) -> None:
        while left := min(source.size - self._size, _COPY_STEP):
            count = await run_job(partial(os.sendfile, self._fd, source.fd, self._size, left))
            source.require_unchanged(was_whole=count > 0)
            self._size += count

    def _seal(self) -> None:
        # The kernel's own time stamp moves only once a tick, and an inode's number is reused at
        # once. So two puts could otherwise have the same version.
        os.utime(self._fd, ns=(now := time.time_ns(), now))
        os.fsync(self._fd)

    async def commit(self, put: Put) -> None:
        def sync() -> None:
            os.fsync(self._fd)  # again, now that it has a name
            self._folder.sync_folders(put.key)

        await run_job(self._seal)
        publish = partial(self._folder.publish, self._file, put.key, put.exclusive, self._modes)
        await _change(publish, sync)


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

    Files that are there already are served, and ``a`` and ``a/b`` cannot both be keys. See
    docs/explanation/objects.md#files-on-the-server.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Folder(path)
        self._scanner = Scanner(self._folder)
        self._can_ask_the_cache = True

    def open(self, key: str, client: Client) -> AbstractAsyncContextManager[_File]:
        return held_open(partial(_File.open, self._folder, key), client)

    def create(self, key: str, client: Client) -> AbstractAsyncContextManager[_Upload]:
        return held_open(partial(_Upload, self._folder, key, None), client)

    @asynccontextmanager
    async def copy(self, source: str, key: str) -> AsyncIterator[_Upload]:
        def open_both(stack: ExitStack) -> tuple[_File, _Upload]:
            file = _File.open(self._folder, source, stack)
            return file, _Upload(self._folder, key, file, stack)

        # At once, or many copies could each hold one file descriptor, and wait for another.
        async with held_open(open_both, None, 2) as (file, upload):
            await upload.copy(file)
            yield upload

    async def stat(self, key: str) -> ObjectInfo:
        return info_of(key, await run_job(partial(self._folder.stat, key)))

    async def peek(self, get: Get) -> Got:
        return self._peek_in_cache(get) or await run_job(partial(self._peek_on_disk, get))

    def _peek_on_disk(self, get: Get) -> Got:
        with ExitStack() as stack:
            return _File.open(self._folder, get.key, stack).read(get)

    def _peek_in_cache(self, get: Get) -> Got | None:
        """A thread takes longer to wake than a short file does to copy from the kernel's cache."""
        if not self._can_ask_the_cache or (opened := self._folder.open_cached(get.key)) is None:
            return None
        try:
            return _File(get.key, *opened).read(get, os.RWF_NOWAIT)
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:  # as over a network, where opening waits too
                self._can_ask_the_cache = False
            return None
        finally:
            os.close(opened[0])

    async def scan(self, scan: Scan) -> Page:
        try:
            return await run_job(partial(self._scanner.page, scan))
        finally:
            if self._scanner.listings:
                current_driver().call_later(KEEP_SECONDS * 1.1, self._scanner.forget_unused)

    async def delete(self, key: str) -> None:
        await _change(partial(self._folder.unlink, key), partial(self._folder.prune, key))
