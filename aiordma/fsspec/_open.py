"""A file that is open for reading or writing, with async calls."""

import asyncio
import errno
import io
import operator
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Self

from aiordma import objects

from .._base.log import log, printable
from .._base.raw import blank_bytes
from .._loop import Changes, despite_cancellation
from ._paths import Place
from ._servers import Servers, as_os_errors

_CHUNK = 8 << 20


class Reading:
    """Reads the version that `details` names, or raises `ChangedError`."""

    def __init__(self, servers: Servers, place: Place, details: dict[str, Any]) -> None:
        self.details = details
        self.path: str = details["name"]
        self.size: int = details["size"]
        self.position = 0
        self._servers, self._place = servers, place

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}
        if whence not in origins or (position := origins[whence] + operator.index(offset)) < 0:
            raise self._place.error(errno.EINVAL)
        self.position = position
        return position

    async def readinto(self, into: Any) -> int:
        def get(client: objects.ObjectClient, key: str) -> Any:
            version = self.details["version"]
            return client.get(key, into=into, offset=start, length=count, version=version)

        start, nbytes = self.position, getattr(into, "nbytes", None) or len(into)
        if (count := min(nbytes, self.size - start)) <= 0:
            return 0
        await self._servers.run(self._place, get)
        self.position = start + count
        return count

    async def read(self, length: int | None = -1) -> bytes:
        left = max(0, self.size - self.position)
        if not (count := left if length is None or length < 0 else min(length, left)):
            return b""
        data, view = blank_bytes(count)
        await self.readinto(view)
        return data

    async def close(self) -> None:
        """It holds nothing."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass


class Writing:
    """Nothing of it shows until `close`. After a failed write, nothing ever does.

    A long one streams on a connection of its own, since a shared one takes only so many at once.
    """

    def __init__(self, servers: Servers, place: Place, *, exclusive: bool) -> None:
        self.path = place.name
        self.position = 0
        self.process = os.getpid()
        self._servers, self._place = servers, place
        self._exclusive = exclusive
        self._collected = bytearray()
        self._streaming: asyncio.Task[None] | None = None
        self._offered: Any = None  # to that task, until it has been stored
        self._changes = Changes()
        self._has_ended = self._is_complete = False

    def tell(self) -> int:
        return self.position

    def collect(self, data: bytes | memoryview) -> bool:
        """Take `data`, if that needs no waiting."""
        if self._has_ended:
            raise OSError(errno.EBADF, "it is closed, or an earlier write failed", self.path)
        if fits := len(self._collected) + len(data) < _CHUNK:
            self._collected += data
            self.position += len(data)
        return fits

    async def write(self, data: Any) -> int:
        if self.collect(view := flat(data)):
            return len(view)
        try:
            await self._offer([self._collected, view])
        except BaseException:
            await self.discard()
            raise
        self._collected = bytearray()
        self.position += len(view)
        return len(view)

    async def _offer(self, chunk: Any) -> None:
        if self._streaming is None:
            self._streaming = asyncio.create_task(self._stream())
            self._streaming.add_done_callback(lambda _: self._changes.announce())
        streaming, self._offered = self._streaming, chunk
        self._changes.announce()
        await self._changes.until(lambda: self._offered is None or streaming.done())
        if streaming.done():
            streaming.result()

    async def _stream(self) -> None:
        async def chunks() -> AsyncIterator[Any]:
            while True:
                await self._changes.until(lambda: self._offered or self._is_complete)
                if self._offered is None:
                    return
                yield self._offered
                self._offered = None
                self._changes.announce()

        with as_os_errors(self._place):
            dial = self._servers.dial(self._place.address)
            try:
                _, client = await dial.result()
                await client.put(self._place.key, chunks(), exclusive=self._exclusive)
            finally:
                dial.abort()

    async def close(self) -> None:
        if self._has_ended:
            if not self._is_complete:
                raise OSError(errno.EIO, "a write failed, so nothing was stored", self.path)
            return
        try:
            if self._streaming is None:
                await self._servers.run(
                    self._place, self._put_whole, may_repeat=not self._exclusive
                )
            else:
                await self._offer([self._collected])
                self._is_complete = True
                self._changes.announce()
                await self._streaming
            self._is_complete = True
        finally:
            await self.discard()

    async def close_if_new(self) -> None:
        """As `close`, but raises `FileExistsError` rather than replace an object."""
        self._exclusive = True
        if self._streaming is not None:  # its put has begun, so it is too late to tell the server
            try:
                with suppress(FileNotFoundError):
                    await self._servers.run(self._place, objects.ObjectClient.stat)
                    raise self._place.error(errno.EEXIST)
            except BaseException:
                await self.discard()
                raise
        await self.close()

    def _put_whole(self, client: objects.ObjectClient, key: str) -> Any:
        return client.put(key, self._collected, exclusive=self._exclusive)

    async def discard(self) -> None:
        self._has_ended = True
        if (streaming := self._streaming) is not None:
            streaming.cancel()
            await despite_cancellation(lambda: asyncio.wait([streaming]))
            if not streaming.cancelled():
                streaming.exception()  # or asyncio would log it
        self._collected, self._offered = bytearray(), None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await (self.close() if kind is None else self.discard())

    def __del__(self) -> None:
        if not self._has_ended and self.process == os.getpid():
            log("error", "a file was not closed, so it is not stored", path=printable(self.path))


def flat(data: Any) -> memoryview:
    view = memoryview(data)
    if not view.c_contiguous:
        raise io.UnsupportedOperation("the data is not contiguous")
    return view.cast("B") if view.nbytes else memoryview(b"")
